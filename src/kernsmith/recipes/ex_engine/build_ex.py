"""The EX engine's registry and factors, and any C or CUDA library that a project declares."""

from kernsmith.builds.build import Build
from kernsmith.builds.targets.builder import build_targets
from kernsmith.builds.targets.options import TargetOptions
from kernsmith.core.settings.targets import C_LIBRARY, CUDA_LIBRARY
from kernsmith.recipes.ex_engine import layout


def run(build: Build, options: TargetOptions) -> None:
    """Build the EX engine and declared libraries."""
    kinds = (C_LIBRARY, CUDA_LIBRARY)
    known = layout.known_targets(build.runner, options, "ex_engine/csrc", kinds)
    build_targets(build, options, known, kinds, layout.usual_output_dir(options))
