"""The builds. Adding one is a module with a RECIPE, and a line here."""

from typing import Any

from kernsmith.recipes import build_ex, fastvideo, flashinfer, kernels_wheel, pytorch_cccl, xllm
from kernsmith.recipes.recipe import Recipe

RECIPES: dict[str, Recipe[Any, Any]] = {
    recipe.name: recipe
    for recipe in (
        build_ex.RECIPE,
        xllm.RECIPE,
        flashinfer.RECIPE,
        fastvideo.RECIPE,
        kernels_wheel.RECIPE,
        pytorch_cccl.RECIPE,
    )
}
OPTIONS = {name: recipe.options for name, recipe in RECIPES.items()}
