"""A wheel of kernsmith's kernels as torch ops, or of any scikit-build-core GPU project."""

from __future__ import annotations

from kernsmith import arch, targets, toolchain
from kernsmith.arch import Arch
from kernsmith.build import Build
from kernsmith.recipes import cmake_wheel
from kernsmith.recipes.cmake_wheel import Setup, WheelOptions
from kernsmith.recipes.recipe import Recipe


def prepare(build: Build, options: WheelOptions) -> Setup:
    return cmake_wheel.prepare(
        build, options, lambda toolkit, _: toolchain.release_archs(arch.RELEASE, toolkit)()
    )


def run(build: Build, options: WheelOptions, setup: Setup) -> None:
    folder = options.source or options.root / "kernels"
    if not options.source:
        toolchain.require_at_least(build, setup.toolchain.archs, Arch(70), "kernsmith-kernels")
        if not (folder / "pyproject.toml").exists() and options.sources["root"] == "default":
            build.say(f"{options.root} has no kernels/: building the one bundled with kernsmith.")
            folder = targets.bundled_root() / "kernels"
    project = cmake_wheel.local_project(build, folder, options.sources["source"])
    cmake_wheel.run(build, options, setup, project, {})


RECIPE = Recipe(
    "kernels_wheel",
    "Build a wheel of torch ops with CMake.",
    WheelOptions,
    prepare,
    run,
    runs_cmake=True,
)
