"""Does a CCCL change break PyTorch's CUDA sources, and where?"""

import re
import zlib
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple

from kernsmith import arch
from kernsmith.builders.build import Build
from kernsmith.builders.lifecycle import recipe
from kernsmith.builders.pipeline import Needs
from kernsmith.errors import SettingError
from kernsmith.recipes import cccl_candidate, cccl_sources, cccl_verdict
from kernsmith.settings.options import Options, count, git_ref, location, option, switch, words
from kernsmith.toolchain import nvcc
from kernsmith.tools import cmake, git

_REPO = "https://github.com/pytorch/pytorch.git"


class Shard(NamedTuple):
    number: int
    total: int

    @classmethod
    def parse(cls, text: str) -> "Shard":
        match = re.fullmatch(r"(\d{1,9})/(\d{1,9})", text.strip(), re.ASCII)
        if not match or not 1 <= int(match[1]) <= int(match[2]):
            raise SettingError(f"{text!r} is not a shard", "Write I/N, with I from 1 to N.")
        return cls(int(match[1]), int(match[2]))

    def holds(self, target: str) -> bool:
        """By name alone, so that jobs agree even if PyTorch gains a file between their clones."""
        return zlib.crc32(target.encode()) % self.total == self.number - 1

    def __str__(self) -> str:
        return f"{self.number}/{self.total}"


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

    if quick:
        runner.say(
            "--quick is the narrower check: it covers torch's headers, not PyTorch's sources."
        )
        commit, needs = None, ["cmake", "ninja"]
    else:
        clone, repo, ref = build.work / "pytorch", options.pytorch_repo, options.pytorch_ref
        commit = git.checkout(runner, "PyTorch", repo, ref, clone, offline=options.offline)
        needs = cccl_sources.requirements_of(clone, plan.toolchain)
    environment = build.prepare(plan, needs)
    headers = cccl_candidate.install(environment, cccl, options.cccl_tag)
    environment = environment.completed(cccl=False)
    version = headers and cccl_candidate.version(headers)
    build.report.results |= {"cccl_version": version, "quick": quick}
    if headers and (cuda := plan.toolchain.cuda):
        changed = runner.do(cccl_candidate.overlay, headers, cuda.major, build.work / "cuda")
        runner.say(f"Testing CCCL {version}; {changed or 0} header(s) differ from the last run.")

    if quick:
        trial, compiles = cccl_sources.quick(environment)
    else:
        trial = cccl_sources.configure(environment, options.cmake_args, commit)
        compiles = (
            runner.do(cccl_sources.cuda_targets, trial, build.output_dir, options.min_targets) or {}
        )
    for command, _ in list(compiles.values())[:1]:
        runner.do(cccl_candidate.prove, environment, command, trial.folder)
    build.report.results["targets"] = share = list(filter(options.shard.holds, compiles))
    if compiles and not share:
        runner.warn(f"shard {options.shard} holds none of the {len(compiles)} targets")
        return
    failed = trial.compile("Compile the CUDA targets", share)
    anyway = trial.compile_with_own_cccl({t: compiles[t] for t in sorted(failed)}) if failed else {}
    runner.do(cccl_verdict.judge, runner, str(version), share, failed, anyway)
