"""The EX engine's registry and factors, and any C or CUDA library that a project declares."""

from kernsmith.lifecycle.build import Build
from kernsmith.recipes.ex_engine import layout
from kernsmith.settings.targets import C_LIBRARY, CUDA_LIBRARY
from kernsmith.targets.builder import build_targets
from kernsmith.targets.options import TargetOptions


def run(build: Build, options: TargetOptions) -> None:
    """Build the EX engine and declared libraries."""
    kinds = (C_LIBRARY, CUDA_LIBRARY)
    known = layout.known_targets(build.runner, options, "ex_engine/csrc", kinds)
    build_targets(build, options, known, kinds, layout.usual_output_dir(options))
