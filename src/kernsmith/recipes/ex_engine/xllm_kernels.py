"""xllm's fused QK-norm and RoPE module, and any torch extension that a project declares."""

from kernsmith.builds.build import Build
from kernsmith.builds.targets.builder import build_targets
from kernsmith.core.settings.targets import TORCH_EXTENSION
from kernsmith.recipes.ex_engine import layout
from kernsmith.recipes.options import XllmOptions


def run(build: Build, options: XllmOptions) -> None:
    """Build xllm's module and declared torch extensions."""
    kinds = (TORCH_EXTENSION,)
    known = layout.known_targets(build.runner, options, "ex_engine/xllm_kernels", kinds)
    output_dir = layout.usual_output_dir(options)
    if options.uses_corex and not layout.has_own_layout(options):
        output_dir = options.root / "qwen3_6_scripts/prebuilt/corex-3.2.3-ivcore10"
    build_targets(build, options, known, kinds, output_dir)
