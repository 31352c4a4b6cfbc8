"""The built-in builds. Each module registers one, and holds only what is particular to it."""

from kernsmith.lifecycle.execution import RECIPES

# In the order of --help.
# isort: off
from kernsmith.recipes import build_ex, xllm_kernels  # noqa: F401
from kernsmith.recipes.flashinfer import recipe as flashinfer_wheel  # noqa: F401
from kernsmith.recipes import fastvideo, kernels_wheel  # noqa: F401
from kernsmith.recipes.cccl import recipe as pytorch_cccl  # noqa: F401
from kernsmith.recipes import wheel, build  # noqa: F401

__all__ = ["RECIPES"]
