"""A wheel of kernsmith's kernels as torch ops, or of any scikit-build-core GPU project."""

from kernsmith.builds.build import Build
from kernsmith.builds.wheels import job
from kernsmith.builds.wheels.builder import WheelSpec
from kernsmith.builds.wheels.options import CMakeOptions
from kernsmith.core import arch
from kernsmith.core.arch import Arch
from kernsmith.core.runtime import storage
from kernsmith.core.settings import targets
from kernsmith.sources.folder import FolderSource
from kernsmith.toolchain.cuda import archs
from kernsmith.toolchain.cuda.archs import ArchPolicy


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
