"""The built-in builds. Each has a module with a function `run`, and only what is particular to it.

Every command needs all the builds' names and options, but the code of one at most. So this table
imports a module only when its build runs, which keeps a build with nothing to do quick.
"""

import shutil
from importlib import import_module
from pathlib import Path

from kernsmith.builds.recipe import RECIPES, BuildFunction, Recipe, register
from kernsmith.builds.targets.options import TargetOptions
from kernsmith.builds.wheels.options import UNSAFE_FOR_BACKENDS, CMakeOptions
from kernsmith.core.runtime import storage
from kernsmith.recipes.cccl.options import CcclOptions
from kernsmith.recipes.options import (
    AnyWheelOptions,
    FastVideoOptions,
    FlashInferOptions,
    InstallOptions,
    XllmOptions,
)
from kernsmith.toolchain.cuda import nvcc
from kernsmith.toolchain.tools import cmake

__all__ = ["RECIPES"]


def _run_of(module: str) -> BuildFunction:
    return lambda build, options: import_module(f"{__name__}.{module}").run(build, options)


def _install_folder(options: InstallOptions) -> Path:
    """Return a folder for this target alone, whose lock keeps two commands from changing it."""
    target = options.python or shutil.which("python3")
    return storage.cached_work(options.root) / f"install-{storage.digest(target)}"


def _wheel_folder(options: AnyWheelOptions) -> Path:
    """Return a folder for this project alone, outside every tree."""
    from kernsmith.builds.wheels import foreign

    name = foreign.work_folder_name(options.source or "", options.base_of("source"))
    return storage.cached_work(options.root) / ("wheels" if options.has_many else name)


register(
    Recipe(
        "install",
        InstallOptions,
        _run_of("install"),
        summary="Install packages, and build those that need it. This runs their code.",
        work_folder=_install_folder,
        unsafe=UNSAFE_FOR_BACKENDS,
    ),
    Recipe(
        "wheel",
        AnyWheelOptions,
        _run_of("wheel"),
        summary="Build a wheel of any GPU project. This runs the project's code.",
        work_folder=_wheel_folder,
        unsafe=UNSAFE_FOR_BACKENDS,
    ),
    Recipe(
        "build",
        TargetOptions,
        _run_of("ex_engine.build"),
        summary="Build all the targets that pyproject.toml declares.",
    ),
    Recipe(
        "build_ex",
        TargetOptions,
        _run_of("ex_engine.build_ex"),
        summary="Build the EX engine and declared libraries.",
    ),
    Recipe(
        "xllm_kernels",
        XllmOptions,
        _run_of("ex_engine.xllm_kernels"),
        summary="Build xllm's module and declared torch extensions.",
    ),
    Recipe(
        "flashinfer_wheel",
        FlashInferOptions,
        _run_of("flashinfer.recipe"),
        summary="Build FlashInfer wheels with prebuilt kernels.",
        work_folder=lambda options: storage.cached_work(options.root) / "flashinfer_wheel",
        # Upstream writes paths into its ninja files unquoted.
        unsafe=nvcc.UNSAFE + " :;&|()<>#*?[\\",
    ),
    Recipe(
        "fastvideo_kernel",
        FastVideoOptions,
        _run_of("fastvideo"),
        summary="Build and install FastVideo's kernels.",
        unsafe=cmake.UNSAFE,
    ),
    Recipe(
        "kernels_wheel",
        CMakeOptions,
        _run_of("kernels_wheel"),
        summary="Build a wheel of torch ops with CMake.",
        unsafe=cmake.UNSAFE,
    ),
    Recipe(
        "pytorch_cccl",
        CcclOptions,
        _run_of("cccl.recipe"),
        summary="Check whether a CCCL change breaks PyTorch.",
        work_folder=lambda options: options.usual_folder,
        unsafe=cmake.UNSAFE,
    ),
)
