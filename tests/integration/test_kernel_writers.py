"""What a kernel's writer sees: compile_commands.json, and each kernel's registers and memory."""

import json
import re
import sys

import pytest
from support import REPO, declare, needs, write

from kernsmith.compile.launcher.command import CompilerCommand

KERNELS = """
    template <int N> __global__ void spills(float* x, int i) {
        float many[N];
        for (int j = 0; j < N; j++) many[j] = x[j];
        many[i] += 1;
        x[0] = many[x[1] > 0 ? i : i + 1];
    }
    template __global__ void spills<64>(float*, int);
    extern "C" __global__ void shares(float* x) {
        __shared__ float tile[100];
        tile[threadIdx.x] = x[0];
        __syncthreads();
        x[1] = tile[3];
    }
"""
ARCHS = [f"-gencode=arch=compute_{number},code=sm_{number}" for number in (80, 90, 120)]


def said_by_ptxas(output):
    figures = {}
    for block in output.split("Compiling entry function ")[1:]:
        symbol, arch = re.match(r"'(\w+)' for '(\w+)'", block).groups()
        found = {
            "registers": re.search(r"Used (\d+) registers", block),
            "stack": re.search(r"(\d+) bytes stack frame", block),
            "shared": re.search(r"(\d+) bytes smem", block),
            "constant": re.search(r"(\d+) bytes cmem\[0\]", block),
        }
        figures[symbol, arch] = {"shared": 0} | {
            key: int(hit[1]) for key, hit in found.items() if hit
        }
    return figures


def assert_as_ptxas_says(user, nvcc, source, *flags):
    command = [nvcc, *ARCHS, "-Xptxas=-v", "-std=c++17", *flags, "-c", source, "-o", "k.o"]
    expected = said_by_ptxas(user.run(*command).ok().err)
    rows = json.loads(user("inspect", "k.o", "--kernels", "--json").ok().out)["kernels"]
    assert expected and {(row["symbol"], row["arch"]) for row in rows} == expected.keys()
    for row in rows:
        assert expected[row["symbol"], row["arch"]].items() <= row.items()


@pytest.mark.parametrize("version", ["12.8", "13.0"])
@pytest.mark.parametrize("packing", ["--no-compress", "-Xfatbin=-compress-all"])
def test_the_figures_are_those_of_ptxas(user, toolkit_of, version, packing):
    write(user.cwd, {"k.cu": KERNELS})
    assert_as_ptxas_says(user, toolkit_of(version).nvcc, "k.cu", packing)
    first_row = user("inspect", "k.o", "--kernels").ok().out.splitlines()[1]
    assert first_row.endswith("spills<64>")


@pytest.mark.slow
@pytest.mark.parametrize("version", ["12.8", "13.0"])
@pytest.mark.parametrize("packing", ["--no-compress", "-Xfatbin=-compress-all"])
def test_the_figures_of_our_own_kernels_are_those_of_ptxas(user, toolkit_of, version, packing):
    includes = [f"-I{folder}" for folder in REPO.glob("*/include")]
    for source in REPO.glob("ex_engine/csrc/factor_*.cu"):
        assert_as_ptxas_says(user, toolkit_of(version).nvcc, source, packing, *includes)


def test_a_damaged_cubin_gets_a_clear_error(user, toolkit):
    write(user.cwd, {"k.cu": KERNELS})
    user.run(toolkit.nvcc, "-arch=sm_80", "--no-compress", "-c", "k.cu").ok()
    data = bytearray((user.cwd / "k.o").read_bytes())
    cubin = data.index(b"\x7fELF", 4)
    data[cubin + 32 : cubin + 64] = b"\xff" * 32
    (user.cwd / "k.o").write_bytes(data)
    user("inspect", "k.o", "--kernels").fails("is damaged")


def test_a_stack_that_grows_is_mentioned_and_a_strangers_database_stays(user):
    declare(user.cwd, {"k.cu": KERNELS})
    write(user.cwd, {"compile_commands.json": "[]"})
    assert "stack grew" not in user("build", "--arch=8.0").ok().out
    write(user.cwd, {"k.cu": KERNELS.replace("[N]", "[2 * N]")})
    assert (
        "stack grew: spills<64> on sm_80, from 256 to 512" in user("build", "--arch=8.0").ok().out
    )
    assert (user.cwd / "compile_commands.json").read_text() == "[]"


@pytest.mark.slow
def test_clean_removes_a_database_that_two_work_folders_have_written(user, tmp_path):
    elsewhere = f"--work-dir={tmp_path / 'elsewhere'}"
    declare(user.cwd, {"one.cu": KERNELS}, name="one")
    user("build", "--arch=8.0").ok()
    declare(user.cwd, {"two.cu": KERNELS}, name="two")
    user("build", "--arch=8.0", elsewhere).ok()
    for flags in (["--dry-run"], []):
        said = user("clean", elsewhere, *flags).ok().out
        assert "kept" not in said and said.count("compile_commands.json") == 1
    assert not (user.cwd / "compile_commands.json").exists()


@needs("clangd")
def test_clangd_finds_every_header(user):
    files = {
        "k.cu": '#include <cuda_fp16.h>\n#include <ATen/core/TensorBase.h>\n#include "own.h"\n'
        "__global__ void k(int* x) { x[threadIdx.x] = OWN; }\nvoid go() { k<<<1, 1>>>(nullptr); }\n",
        "b.cpp": '#include <Python.h>\n#include <c10/core/Device.h>\n#include "own.h"\n#error not built\n',
        "inc/own.h": "#define OWN 1\n",
    }
    declare(user.cwd, files, kind="torch-extension", more='includes = ["inc"]')
    user("build", "--arch=8.0", f"--python={sys.executable}").fails("not built")
    for name in ("k.cu", "b.cpp"):
        output = user.run("clangd", f"--check={name}", "--check-lines=1").err
        assert "Loaded compilation database" in output
        assert not re.search("file_not_found|drv_|undeclared", output), output


@pytest.mark.parametrize("flag", ["-rdc=true", "-G"])
def test_a_kernels_stack_includes_what_it_calls(user, toolkit, flag):
    source = """
        __device__ __noinline__ int f(int i) { volatile int a[256]; a[i] = i; return a[255 - i]; }
        __global__ void k(int* x) { *x = f(*x); }
    """
    nvcc = [toolkit.nvcc, "-arch=sm_90", flag, "-shared", "-Xcompiler=-fPIC", "--resource-usage"]
    said = user.run(*nvcc, "k.cu", "-o", "k.so", cwd=write(user.cwd, {"k.cu": source})).ok().text
    size = re.findall(r"(\d+) (?:bytes cumulative stack|stack,)", said)[-1]
    assert int(size) >= 1024
    assert size in user("inspect", "k.so", "--kernels").ok().out.split()


def test_the_command_parser_knows_each_of_nvccs_options_that_takes_a_value(user, toolkit):
    options = re.findall(r"^(--\S+) +[<{].*\((-\S+)\)", user.run(toolkit.nvcc, "--help").out, re.M)
    assert len(options) > 40
    for name in {name for pair in options for name in pair}:
        assert CompilerCommand(["nvcc", name, "value", "-c", "k.cu"]).inputs == ["k.cu"], name
    assert CompilerCommand(["nvcc", "-t4", "-c", "k.cu"]).without("-t") == ["nvcc", "-c", "k.cu"]
