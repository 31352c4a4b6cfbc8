"""A wheel of kernsmith's kernels as torch ops, or of any scikit-build-core GPU project."""

from kernsmith import arch
from kernsmith.arch import Arch
from kernsmith.lifecycle.build import Build
from kernsmith.runtime import storage
from kernsmith.settings import targets
from kernsmith.sources.folder import FolderSource
from kernsmith.toolchain.cuda import archs
from kernsmith.toolchain.cuda.archs import ArchPolicy
from kernsmith.wheels import job
from kernsmith.wheels.builder import WheelSpec
from kernsmith.wheels.options import CMakeOptions


def run(build: Build, options: CMakeOptions) -> None:
    """Build a wheel of torch ops with CMake."""
    plan = job.plan(build, options, lambda _: ArchPolicy(archs.supported_of(arch.RELEASE)))
    folder = options.source or options.root / "kernels"
    top = None
    if not options.source:
        tools = plan.toolchain
        archs.require_at_least(tools.archs, tools.arch_source, Arch(70), "kernsmith-kernels")
        if not (folder / "pyproject.toml").exists() and not options.is_given("root"):
            build.runner.say(
                f"{options.root} has no kernels/: building the one bundled with kernsmith."
            )
            folder = targets.bundled_root() / "kernels"
        top = folder  # Our kernels read nothing outside their folder.
    storage.require_file(folder, "pyproject.toml", "a Python project", options.sources["source"])
    build.runner.note_setting("source", folder, options.sources["source"])
    source = FolderSource(folder, job.own_files(build), options.offline, top)
    job.run(build, options, plan, source, WheelSpec())
