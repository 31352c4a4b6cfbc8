"""All of a project's declared targets, of every kind."""

from kernsmith.builders import declared, selection
from kernsmith.builders.build import Build
from kernsmith.builders.lifecycle import recipe
from kernsmith.builders.selection import DeclaredOptions
from kernsmith.settings.targets import KINDS


@recipe(DeclaredOptions)
def build(build: Build, options: DeclaredOptions) -> None:
    """Build all the targets that pyproject.toml declares."""
    targets = selection.select(build.runner, options, KINDS, "ex_engine", or_bundled=False)
    declared.build_targets(build, options, targets, options.usual_output_dir)
