"""All of a project's declared targets, of every kind."""

from kernsmith.lifecycle.build import Build
from kernsmith.lifecycle.execution import recipe
from kernsmith.settings.targets import KINDS
from kernsmith.targets import declared, selection
from kernsmith.targets.selection import DeclaredOptions


@recipe(DeclaredOptions)
def build(build: Build, options: DeclaredOptions) -> None:
    """Build all the targets that pyproject.toml declares."""
    targets = selection.select(build.runner, options, KINDS, "ex_engine", or_bundled=False)
    declared.build_targets(build, options, targets, options.usual_output_dir)
