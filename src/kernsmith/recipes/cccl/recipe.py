"""Does a CCCL change break PyTorch's CUDA sources, and where?"""

import shlex
from collections.abc import Sequence
from dataclasses import replace

from kernsmith.builds.build import Build
from kernsmith.builds.plan import Needs, Plan
from kernsmith.core import arch
from kernsmith.core.compilers import compiler_variables
from kernsmith.core.runtime import process
from kernsmith.core.settings.options import dashed
from kernsmith.recipes.cccl import bisect, candidate, sources, verdict
from kernsmith.recipes.cccl.bisect import Bisect
from kernsmith.recipes.cccl.options import CcclOptions
from kernsmith.recipes.cccl.verdict import Compiles, NinjaFolder
from kernsmith.sources.checkout import check_out
from kernsmith.toolchain.cuda import archs, nvcc


def run(build: Build, options: CcclOptions) -> None:
    """Check whether a CCCL change breaks PyTorch."""
    runner = build.runner
    # The check is of every header that PyTorch includes, so none may be left out.
    plan = replace(_plan(build, options), options=replace(options, headers="full"))
    cccl = options.cccl or options.root
    tag = options.cccl_tag
    candidate.check(cccl, tag, options.sources["cccl"] if options.cccl else "the root")
    ends = None
    if options.bisect:
        ends = bisect.fetch_history(runner, cccl, options.bisect, build.work / "cccl-history")
        cccl = build.work / "cccl-history"
        tag = ends.good

    commit, needs = _fetch_pytorch(build, options, plan)
    environment = plan.prepare(needs).completed(with_cccl=False)
    version = candidate.use(environment, cccl, tag)
    build.report.results |= {"cccl_version": version, "quick": options.quick}
    if options.quick:
        ninja, compiles = sources.quick(environment)
    else:
        ninja = sources.configure(environment, options.cmake_args, commit)
        compiles = (
            runner.do(sources.cuda_targets, ninja, build.output_dir, options.min_targets) or {}
        )
    if compiles:
        first_command, _ = next(iter(compiles.values()))
        runner.do(candidate.prove, environment, first_command, ninja.folder)

    targets = sources.share(list(compiles), options.target, options.shard)
    build.report.results["targets"] = targets
    if compiles and not targets:
        runner.warn(f"shard {options.shard} holds none of the {len(compiles)} targets")
    elif ends:
        search = _bisect(ninja, compiles, commit)
        runner.do(search.find, ends, targets, _command(build, options))
    else:
        failed = ninja.compile("Compile the CUDA targets", targets)
        again = {target: compiles[target] for target in sorted(failed)}
        anyway = ninja.compile_with_own_cccl(again) if failed else {}
        runner.do(verdict.judge, runner, str(version), targets, failed, anyway)


def _plan(build: Build, options: CcclOptions) -> Plan:
    policy = archs.ArchPolicy(archs.supported_of(arch.PYTORCH))
    needs = Needs(
        toolchain=lambda settled, _: nvcc.choose(build.runner, settled, None, policy),
        output_dir=(build.work if options.work_dir else options.usual_folder) / "build",
        disk_gib=2 if options.quick else 15,
        torch=options.quick,
    )
    return build.plan(needs)


def _fetch_pytorch(build: Build, options: CcclOptions, plan: Plan) -> tuple[str | None, list[str]]:
    """Return PyTorch's commit, and what configuring it takes. The quick check has no PyTorch."""
    if options.quick:
        build.runner.say(
            "--quick is the narrower check: it covers torch's headers, not PyTorch's sources."
        )
        return None, ["cmake", "ninja"]
    clone = build.work / "pytorch"
    repo = options.pytorch_repo
    commit = check_out(
        build.runner, "PyTorch", repo, options.pytorch_ref, clone, offline=options.offline
    )
    return commit, sources.requirements_of(clone, plan.toolchain)


def _bisect(ninja: NinjaFolder, compiles: Compiles, pytorch_commit: str | None) -> Bisect:
    environment = ninja.environment
    history = environment.work / "cccl-history"

    def compile_at(commit: str, targets: Sequence[str]) -> dict[str, str]:
        candidate.use(environment, history, commit)
        with environment.runner.console.mode(hushed=True):
            return ninja.compile(f"Compile {len(targets)} target(s) at {commit[:10]}", targets)

    def compile_with_own_cccl(targets: Sequence[str]) -> dict[str, str]:
        return ninja.compile_with_own_cccl({target: compiles[target] for target in targets})

    commands = [process.argv_of(command) for command, _ in compiles.values()]
    conditions = (environment.identity, compiler_variables(), pytorch_commit, commands)
    return Bisect(environment.runner, history, compile_at, compile_with_own_cccl, conditions)


def _command(build: Build, options: CcclOptions) -> list[str]:
    """Return a command that makes the same check."""
    values = {
        name: build.report.settings[name]["value"]
        for name in ("arch", "cuda_version", "torch", "python")
    }
    values["cccl"] = options.cccl or options.root
    values["cmake_args"] = shlex.join(options.cmake_args)
    for name in filter(options.is_given, ("pytorch_repo", "pytorch_ref", "min_targets")):
        values[name] = getattr(options, name)
    flags = [f"--{dashed(name)}={value}" for name, value in values.items() if value]
    if options.quick:
        flags.append("--quick")
    return ["kernsmith", "pytorch-cccl", *flags]
