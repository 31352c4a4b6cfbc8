"""xllm's fused QK-norm and RoPE module, and any torch extension that a project declares."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from kernsmith.build import Build
from kernsmith.options import option
from kernsmith.recipes import declared
from kernsmith.recipes.declared import DeclaredOptions, Setup
from kernsmith.recipes.recipe import Recipe
from kernsmith.targets import TORCH_EXTENSION

_TREE = "ex_engine/xllm_kernels"
_COREX_OUTPUT = "qwen3_6_scripts/prebuilt/corex-3.2.3-ivcore10"


@dataclass(frozen=True)
class XllmOptions(DeclaredOptions):
    output_dir: Path | None = option("DIR", "Where artifacts go", Path, positional=True)


def prepare(build: Build, options: XllmOptions) -> Setup:
    return declared.prepare(
        build, options, declared.select(build, options, (TORCH_EXTENSION,), _TREE)
    )


def run(build: Build, options: XllmOptions, setup: Setup) -> None:
    folder = declared.default_output(options)
    if setup.toolchain.kind == "corex" and folder == options.root / declared.EX_OUTPUT:
        folder = options.root / _COREX_OUTPUT
    declared.run(build, options, setup, folder)


RECIPE = Recipe(
    "xllm_kernels", "Build xllm's module and declared torch extensions.", XllmOptions, prepare, run
)
