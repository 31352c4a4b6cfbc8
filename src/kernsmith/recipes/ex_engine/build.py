"""All of a project's declared targets, of every kind."""

from kernsmith.builds.build import Build
from kernsmith.builds.targets.builder import build_targets
from kernsmith.builds.targets.options import TargetOptions
from kernsmith.core.settings.targets import KINDS
from kernsmith.recipes.ex_engine import layout


def run(build: Build, options: TargetOptions) -> None:
    """Build all the targets that pyproject.toml declares."""
    known = layout.known_targets(build.runner, options, "ex_engine")
    build_targets(build, options, known, KINDS, layout.usual_output_dir(options))
