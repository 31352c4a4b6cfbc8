"""The EX engine's registry and factors, and any C or CUDA library that a project declares."""

from kernsmith.lifecycle.build import Build
from kernsmith.lifecycle.execution import recipe
from kernsmith.settings.targets import C_LIBRARY, CUDA_LIBRARY
from kernsmith.targets import declared, selection
from kernsmith.targets.selection import DeclaredOptions


@recipe(DeclaredOptions)
def build_ex(build: Build, options: DeclaredOptions) -> None:
    """Build the EX engine and declared libraries."""
    targets = selection.select(build.runner, options, (C_LIBRARY, CUDA_LIBRARY), "ex_engine/csrc")
    declared.build_targets(build, options, targets, options.usual_output_dir)
