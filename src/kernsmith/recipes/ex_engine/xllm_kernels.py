"""xllm's fused QK-norm and RoPE module, and any torch extension that a project declares."""

from dataclasses import dataclass
from pathlib import Path

from kernsmith.lifecycle.build import Build
from kernsmith.lifecycle.recipe import recipe
from kernsmith.recipes.ex_engine import layout
from kernsmith.settings.options import option
from kernsmith.settings.targets import TORCH_EXTENSION
from kernsmith.targets.builder import build_targets
from kernsmith.targets.options import TargetOptions


@dataclass(frozen=True)
class XllmOptions(TargetOptions):
    """The options of `kernsmith xllm-kernels`."""

    output_dir: Path | None = option("DIR", "Where artifacts go", Path, positional=True)


@recipe(XllmOptions)
def xllm_kernels(build: Build, options: XllmOptions) -> None:
    """Build xllm's module and declared torch extensions."""
    kinds = (TORCH_EXTENSION,)
    known = layout.known_targets(build.runner, options, "ex_engine/xllm_kernels", kinds)
    output_dir = layout.usual_output_dir(options)
    if options.uses_corex and not layout.has_own_layout(options):
        output_dir = options.root / "qwen3_6_scripts/prebuilt/corex-3.2.3-ivcore10"
    build_targets(build, options, known, kinds, output_dir)
