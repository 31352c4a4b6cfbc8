"""FlashInfer wheels that hold their prebuilt kernels."""

from functools import partial

from kernsmith.artifacts.publish.metadata import Amendments
from kernsmith.artifacts.publish.publisher import Publisher
from kernsmith.artifacts.verify.checks import Promise
from kernsmith.builds.build import Build
from kernsmith.builds.plan import Needs, Plan
from kernsmith.builds.wheels import job
from kernsmith.builds.wheels.reuse import LastBuild
from kernsmith.core import arch
from kernsmith.core.arch import Arch
from kernsmith.core.errors import SettingError
from kernsmith.core.runtime import storage
from kernsmith.core.runtime.runner import Runner
from kernsmith.recipes.flashinfer import packaging, tree
from kernsmith.recipes.flashinfer.aot import Aot
from kernsmith.recipes.flashinfer.tree import FlashInferTree
from kernsmith.recipes.options import FlashInferOptions
from kernsmith.sources.archive import ArchiveSource
from kernsmith.sources.base import Source
from kernsmith.sources.folder import FolderSource
from kernsmith.sources.repository import GitSource
from kernsmith.toolchain.cuda import archs, nvcc
from kernsmith.toolchain.cuda.archs import ArchPolicy
from kernsmith.toolchain.tools.uv import Uv


def run(build: Build, options: FlashInferOptions) -> None:
    """Build FlashInfer wheels with prebuilt kernels."""
    runner = build.runner
    plan = _plan(build, options)
    source = _source(build, options)
    last_build = runner.do(LastBuild, build, plan, source)
    if not (last_build and last_build.restore()):
        folder = source.fetch(runner, build.work)
        fetched = runner.do(tree.read, folder) or FlashInferTree(folder)
        plan = plan.with_torch(below=fetched.torch_below)
        environment = plan.prepare(fetched.needs, fetched.imports(plan.toolchain)).completed()
        publisher = build.publisher(environment)
        _compile_and_publish(Aot(environment, fetched), options, source, publisher)
        if last_build:
            last_build.remember(publisher)
    if options.list_ops:
        runner.say("\n".join(build.report.results["ops"]))
    elif options.install:
        job.install(build, plan)


def _plan(build: Build, options: FlashInferOptions) -> Plan:
    keeps_wheels = not options.list_ops and (not options.install or options.output_dir is not None)
    policy = ArchPolicy(archs.supported_of(arch.RELEASE), partial(_without_ptx, build.runner))
    needs = Needs(
        toolchain=partial(nvcc.choose, build.runner, policy=policy),
        output_dir=options.root / "flashinfer-dist" if keeps_wheels else build.work / "checked",
        disk_gib=10,
        torch=True,
        install=options.install,
        cache=True,
    )
    plan = build.plan(needs)
    archs.require_at_least(plan.toolchain.archs, plan.toolchain.arch_source, Arch(75), "FlashInfer")
    return plan


def _without_ptx(runner: Runner, targets: list[Arch]) -> list[Arch]:
    if any(target.ptx for target in targets):
        runner.warn("FlashInfer builds no PTX: every arch gets a cubin, and nothing more")
    return [Arch(target.number, target.suffix) for target in targets]


def _source(build: Build, options: FlashInferOptions) -> Source:
    if options.from_flag("source") and options.from_flag("ref"):
        raise SettingError("--source and --ref name two different trees", "Pass one of them.")
    if options.ref and (not options.source or options.from_flag("ref")):
        return GitSource(options.repo, options.ref, offline=options.offline, is_whole=False)
    if not options.source:
        fix = "Pass --ref or --source, or set FLASHINFER_GIT_REF."
        raise SettingError("no FlashInfer version is named", fix)
    if options.source.is_file():
        return ArchiveSource(options.source.as_uri(), Uv.of(options))
    folder = options.source
    storage.require_file(
        folder, "flashinfer/aot.py", "a FlashInfer tree", options.sources["source"]
    )
    return FolderSource(folder, [*job.own_files(build), *tree.leftovers(folder)], options.offline)


def _compile_and_publish(
    aot: Aot, options: FlashInferOptions, source: Source, publisher: Publisher
) -> None:
    ops = aot.choose_ops(
        options.ops, options.sources["ops"], options.aot_args, only_lists=options.list_ops
    )
    aot.runner.report.results["ops"] = [op.name for op in ops]
    if options.list_ops:
        return
    aot.compile(ops)
    wheels = packaging.make_wheels(aot, ops, source)
    aot.runner.do(
        publisher.publish_wheels,
        wheels,
        Promise(provided=options.provided),
        Amendments(),
        check=partial(aot.check_found_at_run_time, ops),
        manylinux=options.manylinux,
    )
