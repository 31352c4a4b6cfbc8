"""FlashInfer wheels that hold their prebuilt kernels."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path

from kernsmith import arch
from kernsmith.arch import Arch
from kernsmith.environment import Needs
from kernsmith.errors import SettingError
from kernsmith.lifecycle.build import Build
from kernsmith.lifecycle.execution import recipe
from kernsmith.recipes.flashinfer import tree as flashinfer_tree
from kernsmith.recipes.flashinfer.aot import Aot
from kernsmith.recipes.flashinfer.tree import Tree
from kernsmith.runtime import storage
from kernsmith.runtime.runner import Runner
from kernsmith.settings.options import git_ref, location, names, option, switch, words
from kernsmith.toolchain.cuda import nvcc
from kernsmith.tools import git, sdists
from kernsmith.wheels import builder as wheels
from kernsmith.wheels.builder import PackageOptions
from kernsmith.wheels.shortcut import Shortcut

_REPO = "https://github.com/flashinfer-ai/flashinfer.git"


@dataclass(frozen=True)
class FlashInferOptions(PackageOptions):
    arch: str | None = option(
        "LIST",
        "GPU targets, in any spelling",
        env=("FLASHINFER_CUDA_ARCH_LIST", "TORCH_CUDA_ARCH_LIST"),
        repeats=True,
    )
    ref: str | None = option("REF", "Branch, tag or commit", git_ref, env=("FLASHINFER_GIT_REF",))
    repo: str | Path = option("URL", "Repository", location, _REPO, env=("FLASHINFER_GIT_REPO",))
    source: Path | None = option(
        "DIR", "Build a copy of this tree or sdist instead of cloning", Path
    )
    ops: tuple[str, ...] = option("NAMES", "Ops, by name or pattern", names, ("*",), repeats=True)
    list_ops: bool = switch("List the ops, and build nothing", in_config=False)
    aot_args: tuple[str, ...] = option("ARGS", "Flags for flashinfer.aot", words, (), repeats=True)
    install: bool = switch(
        "Install into the target Python instead of keeping wheels",
        env=("BUILD_WHEEL",),
        env_negated=True,
    )


@recipe(
    FlashInferOptions,
    work_folder=lambda options: storage.cached_work(options.root) / "flashinfer_wheel",
    unsafe=nvcc.UNSAFE + " :;&|()<>#*?[\\",  # Upstream writes paths into its ninja files unquoted.
)
def flashinfer_wheel(build: Build, options: FlashInferOptions) -> None:
    """Build FlashInfer wheels with prebuilt kernels."""
    runner = build.runner
    keeps_wheels = not options.list_ops and (not options.install or options.output_dir is not None)
    output = options.root / "flashinfer-dist" if keeps_wheels else build.work / "checked"
    default, adjust = nvcc.as_far_as_known(arch.RELEASE), partial(_without_ptx, runner)
    choose = partial(nvcc.choose, runner, options, default=default, adjust=adjust)
    plan = build.plan(
        Needs(choose, output, disk_gib=10, torch=True, install=options.install, cache=True)
    )
    nvcc.require_at_least(plan.toolchain.archs, plan.toolchain.arch_source, Arch(75), "FlashInfer")

    source = _source(runner, options)
    state = source or runner.do(git.remote_state, options.repo, options.ref or "", options.offline)
    shortcut = Shortcut(build, plan, state or "")
    if not runner.do(shortcut.is_taken):
        tree = _fetch(build, options, source)
        plan = plan.with_torch(below=tree.torch_below)
        environment = build.prepare(plan, tree.needs, tree.imports(plan.toolchain), complete=True)
        aot = Aot(environment, tree)
        ops = aot.choose_ops(
            options.ops, options.sources["ops"], options.aot_args, options.list_ops
        )
        build.report.results["ops"] = list(ops)
        if not options.list_ops:
            aot.compile(ops)
            for first, *others in filter(None, [aot.package(ops, shortcut.content)]):
                check = partial(aot.check_found_at_run_time, ops)
                build.publish(
                    first, beside=others, codes=(), check=check, manylinux=options.manylinux
                )
        runner.do(shortcut.remember, environment)
    if options.list_ops:
        runner.say("\n".join(build.report.results["ops"]))
    elif options.install:
        wheels.install(build, plan)


def _without_ptx(runner: Runner, archs: list[Arch]) -> list[Arch]:
    if any(each.ptx for each in archs):
        runner.warn("FlashInfer builds no PTX: every arch gets a cubin, and nothing more")
    return [Arch(each.number, each.suffix) for each in archs]


def _source(runner: Runner, options: FlashInferOptions) -> Path | None:
    """The tree to build. None if a ref is to be cloned."""
    if options.from_flag("source") and options.from_flag("ref"):
        raise SettingError("--source and --ref name two different trees", "Pass one of them.")
    if not options.source and not options.ref:
        fix = "Pass --ref or --source, or set FLASHINFER_GIT_REF."
        raise SettingError("no FlashInfer version is named", fix)
    if not options.source or options.from_flag("ref"):
        return None
    if options.source.is_file():
        return sdists.unpacked(runner, options.source)
    storage.require_file(
        options.source, "flashinfer/aot.py", "a FlashInfer tree", options.sources["source"]
    )
    return options.source


def _fetch(build: Build, options: FlashInferOptions, source: Path | None) -> Tree:
    runner, offline = build.runner, options.offline
    if source:
        skip = [build.output_dir, *flashinfer_tree.leftovers(source)]
        folder = git.private_copy(runner, source, build.work / "copy", skip, offline)
        name = str(source)
    else:
        folder, name = build.work / "clone", f"FlashInfer at {options.ref}"
        git.checkout(runner, "FlashInfer", options.repo, options.ref or "", folder, offline=offline)
    return runner.do(flashinfer_tree.read, folder, name) or Tree(folder)
