"""A wheel of kernsmith's kernels as torch ops, or of any scikit-build-core GPU project."""

from kernsmith.builds.build import Build
from kernsmith.builds.wheels import job
from kernsmith.core import arch
from kernsmith.core.runtime import storage
from kernsmith.recipes import bundled
from kernsmith.recipes.options import KernelsWheelOptions
from kernsmith.sources.folder import FolderSource


def kernels_wheel(build: Build[KernelsWheelOptions]) -> None:
    """Build a wheel of torch ops with CMake, for every GPU of a release."""
    options = build.options
    build.choose_tools(default_arch=arch.RELEASE, min_arch="" if options.source else "7.0")
    folder = options.source or options.root / "kernels"
    if not (options.source or options.is_given("root") or (folder / "pyproject.toml").exists()):
        build.say(f"{options.root} has no kernels/: building the one bundled with kernsmith.")
        folder = bundled.root() / "kernels"
    storage.require_file(folder, "pyproject.toml", "a Python project", options.origins["source"])
    # Our kernels read nothing outside their folder, so the checkout around it is no input.
    top = None if options.source else folder
    source = FolderSource(folder, job.own_files(build.context), options.offline, top)
    wheel = build.wheel(source, as_is=True)
    if options.install:
        build.install(wheel)
