"""xllm's fused QK-norm and RoPE module, and any torch extension that a project declares."""

from dataclasses import dataclass
from pathlib import Path

from kernsmith.lifecycle.build import Build
from kernsmith.lifecycle.execution import recipe
from kernsmith.settings.options import option
from kernsmith.settings.targets import TORCH_EXTENSION
from kernsmith.targets import declared, selection
from kernsmith.targets.selection import DeclaredOptions


@dataclass(frozen=True)
class XllmOptions(DeclaredOptions):
    output_dir: Path | None = option("DIR", "Where artifacts go", Path, positional=True)


@recipe(XllmOptions)
def xllm_kernels(build: Build, options: XllmOptions) -> None:
    """Build xllm's module and declared torch extensions."""
    targets = selection.select(build.runner, options, (TORCH_EXTENSION,), "ex_engine/xllm_kernels")
    output = options.usual_output_dir
    if options.uses_corex and not options.has_own_layout:
        output = options.root / "qwen3_6_scripts/prebuilt/corex-3.2.3-ivcore10"
    declared.build_targets(build, options, targets, output)
