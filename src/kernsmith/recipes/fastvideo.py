"""FastVideo's kernel package, built and installed."""

import platform
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from kernsmith import arch
from kernsmith.arch import Arch
from kernsmith.errors import SettingError
from kernsmith.lifecycle.build import Build
from kernsmith.lifecycle.execution import recipe
from kernsmith.python import interpreter
from kernsmith.python.interpreter import Python
from kernsmith.runtime import machine
from kernsmith.runtime.runner import Runner
from kernsmith.settings.options import Source, detected, git_ref, location, option, switch
from kernsmith.toolchain.cuda import nvcc
from kernsmith.tools import cmake, git
from kernsmith.wheels import builder as wheels
from kernsmith.wheels.builder import CMakeOptions, Tree

_REPO = "https://github.com/hao-ai-lab/FastVideo.git"
_SUBFOLDER = "fastvideo-kernel"


@dataclass(frozen=True)
class FastVideoOptions(CMakeOptions):
    repo: str | Path = option("URL", "Repository", location, _REPO)
    ref: str | None = option("REF", "Clone this branch, tag or commit", git_ref)
    install: bool = switch("Install the wheel into the target Python", True)


@recipe(FastVideoOptions, unsafe=cmake.UNSAFE)
def fastvideo_kernel(build: Build, options: FastVideoOptions) -> None:
    """Build and install FastVideo's kernels."""
    clones = bool(options.ref) or options.is_given("repo")
    if clones and options.source:
        raise SettingError("both a source and a repository are named", "Keep one of them.")
    adjust = partial(_with_special_instructions, build.runner)
    plan = wheels.plan(
        build, options, lambda python: partial(_visible, python), adjust, torch=clones
    )
    has_hopper = any(each.name == "90a" for each in plan.toolchain.archs)
    kittens = "ON" if has_hopper and platform.machine() != "aarch64" else "OFF"
    tree = _remote(build, options) if clones else Tree(_local(build, options))
    wheels.build_wheel(
        build, options, plan, replace(tree, defines={"FASTVIDEO_KERNEL_BUILD_TK": kittens})
    )


def _visible(python: Python | None, runner: Runner, _: object) -> tuple[list[Arch], Source]:
    """Ask the target's torch. Without one, the driver knows as well."""
    if python and python.torch and machine.has_nvidia_driver():  # Importing torch takes seconds.
        capabilities = interpreter.ask(python.executable, "--gpus")["capabilities"]
        archs = arch.merge(Arch(major * 10 + minor) for major, minor in capabilities)
    else:
        archs = nvcc.visible_archs()
    if not archs:
        fix = "Pass --arch (9.0a for Hopper), or set TORCH_CUDA_ARCH_LIST."
        runner.missing("no GPU is visible", fix)
    return archs or [Arch(90)], detected("the visible GPUs")


def _with_special_instructions(runner: Runner, archs: list[Arch]) -> list[Arch]:
    """Without the suffix, upstream silently leaves out its Hopper, Blackwell and FP4 kernels."""
    plain = (Arch(90), Arch(100), Arch(120))
    for each in filter(plain.__contains__, archs):
        runner.say(f"Building {each} as {each}a, which FastVideo's kernels for that GPU need.")
    return arch.merge(replace(each, suffix="a") if each in plain else each for each in archs)


def _remote(build: Build, options: FastVideoOptions) -> Tree:
    clone, repo, ref = build.work / "clone", options.repo, options.ref or "HEAD"

    def fetch() -> Path:
        git.checkout(
            build.runner,
            "FastVideo",
            repo,
            ref,
            clone,
            offline=options.offline,
            submodules=_SUBFOLDER,
        )
        return clone / _SUBFOLDER if (clone / _SUBFOLDER).is_dir() else clone

    return Tree(build.runner.do(git.remote_state, repo, ref, options.offline) or "", fetch)


def _local(build: Build, options: FastVideoOptions) -> Path:
    folder = options.source or (options.root if options.from_flag("root") else options.started_in)
    if (folder / _SUBFOLDER).is_dir():
        folder /= _SUBFOLDER
    if not options.source and not (folder / "CMakeLists.txt").exists():
        fix = "Pass --source DIR, or --ref to clone it."
        raise SettingError(f"{folder} is not FastVideo's kernel project", fix)
    build.runner.note_setting("source", folder, options.sources["source"])
    return folder
