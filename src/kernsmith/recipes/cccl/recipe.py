"""Does a CCCL change break PyTorch's CUDA sources, and where?"""

import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from kernsmith import arch
from kernsmith.environment import Needs
from kernsmith.errors import SettingError
from kernsmith.lifecycle.build import Build
from kernsmith.lifecycle.execution import recipe
from kernsmith.recipes.cccl import bisect as cccl_bisect
from kernsmith.recipes.cccl import candidate as cccl_candidate
from kernsmith.recipes.cccl import sources as cccl_sources
from kernsmith.recipes.cccl import verdict as cccl_verdict
from kernsmith.recipes.cccl.bisect import Bisect, Span
from kernsmith.recipes.cccl.sources import Shard
from kernsmith.runtime import storage
from kernsmith.settings.options import (
    Options,
    count,
    dashed,
    git_ref,
    location,
    names,
    option,
    switch,
    words,
)
from kernsmith.toolchain.cuda import nvcc
from kernsmith.tools import cmake, git

_REPO = "https://github.com/pytorch/pytorch.git"


def infix(text: str) -> str:
    if Path(text).is_absolute() or ".." in Path(text).parts:
        raise SettingError(f"{text!r} leads out of build/", "Use a plain folder name.")
    return text


@dataclass(frozen=True)
class CcclOptions(Options):
    cccl: str | Path | None = option(
        "PLACE", "A CCCL checkout, git URL or include tree (default: the root)", location
    )
    cccl_tag: str | None = option("REF", "The CCCL to test, not HEAD", git_ref, env=("CCCL_TAG",))
    build_infix: str = option(
        "NAME", "Work in build/NAME/pytorch", infix, "", env=("CCCL_BUILD_INFIX",)
    )
    pytorch_repo: str | Path = option("URL", "PyTorch's repository", location, _REPO)
    pytorch_ref: str = option("REF", "Its branch, tag or commit", git_ref, "main")
    cmake_args: tuple[str, ...] = option(
        "ARGS", "More arguments for CMake", words, (), repeats=True
    )
    min_targets: int = option("N", "Fail if fewer CUDA targets are found", count, 100)
    shard: Shard = option("I/N", "Compile only this share of them", Shard.parse, Shard(1, 1))
    target: tuple[str, ...] = option(
        "PATTERN", "Compile only the targets that match", names, (), repeats=True
    )
    bisect: Span | None = option(
        "GOOD..BAD", "Find the first commit that breaks PyTorch", Span.parse
    )
    quick: bool = switch("The narrower check: torch's headers only, with no PyTorch clone")


def _usual_folder(options: CcclOptions) -> Path:
    return options.root / "build" / options.build_infix / "pytorch"


@recipe(CcclOptions, work_folder=_usual_folder, unsafe=cmake.UNSAFE)
def pytorch_cccl(build: Build, options: CcclOptions) -> None:
    """Check whether a CCCL change breaks PyTorch."""
    runner, cccl, quick = build.runner, options.cccl or options.root, options.quick
    choose = partial(nvcc.choose, runner, options, None, nvcc.as_far_as_known(arch.PYTORCH))
    output = (build.work if options.work_dir else _usual_folder(options)) / "build"
    plan = build.plan(Needs(lambda _: choose(), output, 2 if quick else 15, torch=quick))
    cccl_candidate.check(
        cccl, options.cccl_tag, options.sources["cccl"] if options.cccl else "the root"
    )

    tag, history = options.cccl_tag, build.work / "cccl-history"
    if ends := options.bisect and cccl_bisect.fetch_history(runner, cccl, options.bisect, history):
        cccl, tag = history, ends.good

    if quick:
        runner.say(
            "--quick is the narrower check: it covers torch's headers, not PyTorch's sources."
        )
        commit, needs = None, ["cmake", "ninja"]
    else:
        clone, repo, ref = build.work / "pytorch", options.pytorch_repo, options.pytorch_ref
        commit = git.checkout(runner, "PyTorch", repo, ref, clone, offline=options.offline)
        needs = cccl_sources.requirements_of(clone, plan.toolchain)
    environment = build.prepare(plan, needs).completed(cccl=False)
    version = cccl_candidate.use(environment, cccl, tag)
    build.report.results |= {"cccl_version": version, "quick": quick}

    if quick:
        trial, compiles = cccl_sources.quick(environment)
    else:
        trial = cccl_sources.configure(environment, options.cmake_args, commit)
        compiles = (
            runner.do(cccl_sources.cuda_targets, trial, build.output_dir, options.min_targets) or {}
        )
    for command, _ in list(compiles.values())[:1]:
        runner.do(cccl_candidate.prove, environment, command, trial.folder)
    share = cccl_sources.share(list(compiles), options.target, options.shard)
    build.report.results["targets"] = share

    def fail_anyway(targets: Sequence[str]) -> dict[str, str]:
        return trial.compile_with_own_cccl({each: compiles[each] for each in targets})

    def compile_at(commit: str, targets: Sequence[str]) -> dict[str, str]:
        cccl_candidate.use(environment, history, commit)
        with runner.console.mode(hushed=True):
            return trial.compile(f"Compile {len(targets)} target(s) at {commit[:10]}", targets)

    if compiles and not share:
        runner.warn(f"shard {options.shard} holds none of the {len(compiles)} targets")
    elif ends:
        key = storage.digest(
            environment.identity, commit, plan.toolchain.arch_names, options.cmake_args, quick
        )
        bisect = Bisect(runner, history, compile_at, fail_anyway, key)
        runner.do(bisect.find, ends, share, _command(build, options))
    else:
        failed = trial.compile("Compile the CUDA targets", share)
        anyway = fail_anyway(sorted(failed)) if failed else {}
        runner.do(cccl_verdict.judge, runner, str(version), share, failed, anyway)


def _command(build: Build, options: CcclOptions) -> list[str]:
    """One that makes the same check."""
    settled = {
        name: build.report.settings[name]["value"]
        for name in ("arch", "cuda_version", "torch", "python")
    }
    settled |= {"cccl": options.cccl or options.root, "cmake_args": shlex.join(options.cmake_args)}
    settled |= {
        n: getattr(options, n)
        for n in ("pytorch_repo", "pytorch_ref", "min_targets")
        if options.is_given(n)
    }
    flags = [f"--{dashed(name)}={value}" for name, value in settled.items() if value]
    return ["kernsmith", "pytorch-cccl", *flags, *["--quick"] * options.quick]
