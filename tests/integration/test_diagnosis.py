"""Real failures of real tools, each of which must end with its cause."""

import sys

import pytest
from projects import KERNEL, module
from support import declare, write

from kernsmith.builds.targets.commands import TORCH_DEVICE_DEFINES

HALVES = "#include <cuda_fp16.h>\n__global__ void k(__half* x) { x[0] = x[1] + x[2]; }"
CALLS_OUT = "__device__ int other(); __global__ void k(int* x) { *x = other(); }"
TOO_FAR = "static char a[1L << 31], b[1L << 31]; char* f(int i) { return i ? a : b; }"


@pytest.mark.parametrize(
    ("source", "flags", "words"),
    [
        ("int a = ;", "", ["a.cu(1): error: expected an expression"]),
        ('#include "gone.h"', "", ["gone.h", "A header is missing"]),
        ("#include <cub/gone.cuh>", "", ["A CCCL header is missing"]),
        ("#include <cublas_gone.h>", "", ["headers of a CUDA library"]),
        ("#include <Python.h>", "", ["python3-dev"]),
        ("", "-gencode=arch=compute_70,code=sm_70", ["compute_70", "this toolkit doesn't have"]),
        ("", "-U__GNUC__ -D__GNUC__=16", ["too new for this toolkit"]),
        ("#include <cuda/std/version>", "-std=c++14", ["newer C++ standard"]),
        ("void gone(); void f() { gone(); }", "", ["undefined reference", "symbol or a library"]),
        (HALVES, f"-D{TORCH_DEVICE_DEFINES[0]}", ["-U__CUDA_NO_HALF_OPERATORS__"]),
        (CALLS_OUT, "", ["Unresolved extern", "relocatable device code"]),
        (TOO_FAR, "", ["relocation truncated to fit", "too large", "fewer archs"]),
    ],
)
def test_a_compilers_failure_is_diagnosed(user, source, flags, words):
    declare(user.cwd, {"a.cu": source + "\n"})
    log = f"log: {user.cwd}/.kernsmith/build_ex/build.log"
    user("build-ex", CUDAFLAGS=flags).fails(*words, log)


def test_a_full_width_semicolon_is_named(user, tree):
    user("build-ex", "--arch=8.0\uff1b9.0").fails("U+FF1B", "fullwidth semicolon")


def test_a_libstdcxx_that_is_older_than_the_compiler_is_named(user):
    """The module is linked against a newer one, which its RUNPATH doesn't lead to."""
    newer = {"s.c": "void newest(void) {}", "s.map": "GLIBCXX_3.4.99 { newest; };"}
    link = ["-shared", "-Wl,-soname,libstdc++.so.6,--version-script=s.map", "-o", "newer.so"]
    user.run("gcc", "s.c", *link, cwd=write(user.cwd, newer)).ok()
    source = {"m.c": module("m", "newest()", "void newest(void);")}
    declare(user.cwd, source, "m", "torch-extension", 'flags.link = ["newer.so"]')
    user("xllm-kernels", f"--python={sys.executable}").fails(
        "GLIBCXX_3.4.99", "compiler that is newer"
    )
    built = user.cwd / ".kernsmith/xllm_kernels/out/m/m.so"
    assert "GLIBCXX_3.4.99 or newer" in user("inspect", built).ok().out


@pytest.mark.slow
def test_an_extension_that_is_only_a_library_of_ops_is_told_of_load_library(user):
    source = "#include <torch/csrc/stable/library.h>\n"
    source += 'STABLE_TORCH_LIBRARY(a, m) { m.def("f() -> ()"); }'
    declare(user.cwd, {"a.cpp": source}, kind="torch-extension")
    user("xllm-kernels", f"--python={sys.executable}").fails("torch.ops.load_library")


@pytest.mark.slow
def test_sccache_is_named_when_it_fails_only_with_the_real_flags(user, sccache):
    """The releases at hand take every flag, so a script refuses one for them."""
    user.put_on_path("sccache", f'case "$*" in *-rdc*) exit 2 ;; esac; exec {sccache} "$@"')
    declare(user.cwd, {"a.cu": KERNEL})
    user("build-ex", "--cache=sccache").ok()
    declare(user.cwd, {"a.cu": KERNEL}, more="rdc = true")
    user("build-ex", "--cache=sccache").fails("sccache doesn't work with nvcc", "--cache none")
