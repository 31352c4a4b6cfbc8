"""The EX engine's registry and factors, and any C or CUDA library that a project declares."""

from __future__ import annotations

from kernsmith.build import Build
from kernsmith.recipes import declared
from kernsmith.recipes.declared import DeclaredOptions, Setup
from kernsmith.recipes.recipe import Recipe
from kernsmith.targets import C_LIBRARY, CUDA_LIBRARY


def prepare(build: Build, options: DeclaredOptions) -> Setup:
    targets = declared.select(build, options, (C_LIBRARY, CUDA_LIBRARY), "ex_engine/csrc")
    return declared.prepare(build, options, targets)


def run(build: Build, options: DeclaredOptions, setup: Setup) -> None:
    declared.run(build, options, setup, declared.default_output(options))


RECIPE = Recipe(
    "build_ex", "Build the EX engine and declared libraries.", DeclaredOptions, prepare, run
)
