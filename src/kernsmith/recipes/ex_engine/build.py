"""All of a project's declared targets, of every kind."""

from kernsmith.lifecycle.build import Build
from kernsmith.recipes.ex_engine import layout
from kernsmith.settings.targets import KINDS
from kernsmith.targets.builder import build_targets
from kernsmith.targets.options import TargetOptions


def run(build: Build, options: TargetOptions) -> None:
    """Build all the targets that pyproject.toml declares."""
    known = layout.known_targets(build.runner, options, "ex_engine")
    build_targets(build, options, known, KINDS, layout.usual_output_dir(options))
