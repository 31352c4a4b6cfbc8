"""A wheel of kernsmith's kernels as torch ops, or of any scikit-build-core GPU project."""

from kernsmith import arch
from kernsmith.arch import Arch
from kernsmith.lifecycle.build import Build
from kernsmith.lifecycle.execution import recipe
from kernsmith.runtime import storage
from kernsmith.settings import targets
from kernsmith.toolchain.cuda import nvcc
from kernsmith.tools import cmake
from kernsmith.wheels import builder as wheels
from kernsmith.wheels.builder import CMakeOptions, Tree


@recipe(CMakeOptions, unsafe=cmake.UNSAFE)
def kernels_wheel(build: Build, options: CMakeOptions) -> None:
    """Build a wheel of torch ops with CMake."""
    plan = wheels.plan(build, options, lambda _: nvcc.as_far_as_known(arch.RELEASE))
    folder, tools = options.source or options.root / "kernels", plan.toolchain
    if not options.source:
        nvcc.require_at_least(tools.archs, tools.arch_source, Arch(70), "kernsmith-kernels")
        if not (folder / "pyproject.toml").exists() and not options.is_given("root"):
            build.runner.say(
                f"{options.root} has no kernels/: building the one bundled with kernsmith."
            )
            folder = targets.bundled_root() / "kernels"
    storage.require_file(folder, "pyproject.toml", "a Python project", options.sources["source"])
    build.runner.note_setting("source", folder, options.sources["source"])
    wheels.build_wheel(build, options, plan, Tree(folder))
