"""The built-in builds. Each registers itself, and holds only what is particular to it."""

from importlib import import_module

from kernsmith.lifecycle.recipe import RECIPES

__all__ = ["RECIPES"]

_IN_THE_ORDER_OF_HELP = (
    "install",
    "wheel",
    "ex_engine.build",
    "ex_engine.build_ex",
    "ex_engine.xllm_kernels",
    "flashinfer.recipe",
    "fastvideo",
    "kernels_wheel",
    "cccl.recipe",
)
for _module in _IN_THE_ORDER_OF_HELP:
    import_module(f"{__name__}.{_module}")
