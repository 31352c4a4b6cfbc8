"""FastVideo's kernel package, built and installed."""

from __future__ import annotations

import platform
from dataclasses import dataclass, replace
from pathlib import Path

from kernsmith import arch, machine, python, source, toolchain
from kernsmith.arch import Arch
from kernsmith.build import Build
from kernsmith.errors import SettingError
from kernsmith.options import git_ref, location, option, switch
from kernsmith.python import Python
from kernsmith.recipes import cmake_wheel
from kernsmith.recipes.cmake_wheel import Setup, WheelOptions
from kernsmith.recipes.recipe import Recipe

_REPO = "https://github.com/hao-ai-lab/FastVideo.git"
_SUBFOLDER = "fastvideo-kernel"


@dataclass(frozen=True)
class FastVideoOptions(WheelOptions):
    repo: str | Path = option("URL", "Repository", location, _REPO)
    ref: str | None = option("REF", "Clone this branch, tag or commit", git_ref)
    install: bool = switch("Install the wheel into the target Python", True)


def _detect(build: Build, target: Python) -> tuple[list[Arch], str]:
    """Ask the target's torch. Without one, the driver knows as well."""
    if target.torch and machine.has_nvidia_driver():  # Importing torch takes seconds.
        capabilities = python.ask(target.executable, "--gpus")["capabilities"]
        archs = arch.merge(Arch(major * 10 + minor) for major, minor in capabilities)
    else:
        archs = toolchain.visible_archs()
    if not archs:
        build.lacks(
            "no GPU is visible", "Pass --arch (9.0a for Hopper), or set TORCH_CUDA_ARCH_LIST."
        )
    return archs or [Arch(90)], "detected: the visible GPUs"


def _with_special_instructions(build: Build, archs: list[Arch]) -> list[Arch]:
    """Without the suffix, upstream silently leaves out its ThunderKittens and FP4 kernels."""
    plain = (Arch(90), Arch(120))
    for each in filter(plain.__contains__, archs):
        build.say(f"Building {each} as {each}a, which FastVideo's kernels for that GPU need.")
    return arch.merge(replace(each, suffix="a") if each in plain else each for each in archs)


def prepare(build: Build, options: FastVideoOptions) -> Setup:
    return cmake_wheel.prepare(
        build,
        options,
        lambda _, target: _detect(build, target),
        lambda archs: _with_special_instructions(build, archs),
    )


def _project(build: Build, options: FastVideoOptions) -> Path:
    if options.ref or options.sources["repo"] != "default":
        if options.source:
            raise SettingError("both a source and a repository are named", "Keep one of them.")
        clone, ref = build.work / "clone", options.ref or "HEAD"
        source.checkout(build, "FastVideo", options.repo, ref, clone, _SUBFOLDER)
        return clone / _SUBFOLDER if (clone / _SUBFOLDER).is_dir() else clone
    folder = options.source or (options.root if options.from_flag("root") else options.started_in)
    if (folder / _SUBFOLDER).is_dir():
        folder /= _SUBFOLDER
    if not options.source and not (folder / "CMakeLists.txt").exists():
        raise SettingError(
            f"{folder} is not FastVideo's kernel project",
            "Pass --source DIR, or --ref to clone it.",
        )
    return cmake_wheel.local_project(build, folder, options.sources["source"])


def run(build: Build, options: FastVideoOptions, setup: Setup) -> None:
    has_hopper = any(each.name == "90a" for each in setup.toolchain.archs)
    kittens = has_hopper and platform.machine() != "aarch64"
    defines = {"FASTVIDEO_KERNEL_BUILD_TK": "ON" if kittens else "OFF"}
    cmake_wheel.run(build, options, setup, _project(build, options), defines)


RECIPE = Recipe(
    "fastvideo_kernel",
    "Build and install FastVideo's kernels.",
    FastVideoOptions,
    prepare,
    run,
    runs_cmake=True,
)
