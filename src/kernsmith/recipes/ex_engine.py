"""The two scripts of the EX engine's tree: its registry and factors, and xllm's torch extension.

A target that the tree's pyproject.toml declares may depend on, extend or replace any target here.
So each build records them all, and builds the other script's only on demand.
"""

from functools import partial
from pathlib import Path

from kernsmith.builds.build import Build
from kernsmith.recipes import ex_tree
from kernsmith.recipes.options import AllTargetsOptions, ExOptions, XllmOptions

__all__ = ["AllTargetsOptions", "ExOptions", "XllmOptions", "build", "build_ex", "xllm_kernels"]

FACTORS = {0: "factor_moe_topk_softmax.cu", 2: "factor_moe_fused_gemm.cu"}


def build_ex(build: Build[ExOptions]) -> None:
    """Compile the EX engine's registry and its factors, and the libraries that are declared."""
    engine = ex_tree.find_engine(build, "ex_engine/csrc")
    if engine:
        record_registry_and_factors(build, engine)
        record_xllm_module(build, engine, by_default=False)
    build.declared_targets(kinds=["c-library", "cuda-library"])
    # One ninja graph: only what has changed, side by side, then checked and published.
    build.make(check=partial(ex_tree.check_factor, build, engine))
    ex_tree.publish_header(build, engine)
    ex_tree.warn_of_unused_sources(build, "ex_engine/csrc")


def record_registry_and_factors(
    build: Build[AllTargetsOptions], engine: Path, *, by_default: bool = True
) -> None:
    """Record the registry, which is plain C, and a library for each factor that it loads."""
    compiler = build.corex if build.options.uses_corex else build.nvcc
    include = f"-I{engine}/include"
    build.library(
        "libex_registry.so",
        build.gcc["-O2", include, "-ldl", "-Wl,-soname,libex_registry.so"],
        engine / "csrc/ex_registry.c",
        exports=["ex_registry_init", "ex_dispatch"],
        by_default=by_default,
    )
    for number, source in FACTORS.items():
        build.library(
            f"ex_factor_{number}.so",
            compiler["-std=c++17", "-O3", include, f"-Wl,-soname,ex_factor_{number}.so"],
            engine / "csrc" / source,
            exports=["ex_get_factor"],
            min_arch="7.0",
            by_default=by_default,
        )


def xllm_kernels(build: Build[XllmOptions]) -> None:
    """Compile xllm's fused QK-norm and RoPE module, and the torch extensions that are declared."""
    engine = ex_tree.find_engine(build, "ex_engine/xllm_kernels")
    if engine:
        record_xllm_module(build, engine)
        record_registry_and_factors(build, engine, by_default=False)
    build.declared_targets(kinds=["torch-extension"])
    build.make()
    ex_tree.warn_of_unused_sources(build, "ex_engine/xllm_kernels")


def record_xllm_module(
    build: Build[AllTargetsOptions], engine: Path, *, by_default: bool = True
) -> None:
    """Record the module. Its C++ standard is the one that the target Python's torch needs."""
    compiler = build.corex if build.options.uses_corex else build.nvcc
    kernels = engine / "xllm_kernels/cuda"
    build.extension(
        "xllm_fused_qknorm_rope",
        compiler["-O2", f"-I{kernels}/headers", ex_tree.flags_for_machines_glog()],
        [kernels / "fused_qknorm_rope.cu", kernels / "bindings/xllm_fused_qknorm_rope_bind.cpp"],
        min_arch="7.0",
        by_default=by_default,
    )


def build(build: Build[AllTargetsOptions]) -> None:
    """Compile every declared target, and those of both scripts if this is their tree."""
    engine = ex_tree.find_engine(build, "ex_engine", or_bundled=False)
    if engine:
        record_registry_and_factors(build, engine)
        record_xllm_module(build, engine)
    build.declared_targets()
    build.make(check=partial(ex_tree.check_factor, build, engine))
    ex_tree.publish_header(build, engine)
    ex_tree.warn_of_unused_sources(build, "ex_engine")
