"""The built-in builds. Each module registers one, and holds only what is particular to it."""

from kernsmith.builders.lifecycle import RECIPES

# In the order of --help.
# isort: off
from kernsmith.recipes import build_ex, xllm_kernels, flashinfer, fastvideo, kernels_wheel  # noqa: F401
from kernsmith.recipes import pytorch_cccl, wheel, build  # noqa: F401

__all__ = ["RECIPES"]
