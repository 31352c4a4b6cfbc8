"""nvcc's stages, run side by side, give what nvcc gives."""

import os
import re
import subprocess
import sys

import pytest
from support import write

from kernsmith.core.compilers import parse_depfile

# It prints how many stages ran at once at most, and how often cicc was started.
STAGED = """
import sys
from kernsmith.compile.launcher import nvcc_stages, slots
most = starts = 0
start = nvcc_stages._Run._start
def counting(self, stage):
    global most, starts
    start(self, stage)
    most = max(most, self._count_running())
    starts += stage.kind == "cicc"
nvcc_stages._Run._start = counting
places = slots.Slots("slots", int(sys.argv[1]), 1)
places.admit(0)
ended = nvcc_stages.compile(sys.argv[2:], "log", places, 1, lambda: False)
print(ended and ended[0], most, starts)
"""
KERNELS = """
    #include "a b.h"
    #ifdef __CUDA_ARCH__
    #include "device.h"
    #endif
    namespace { __device__ int count; __global__ void hidden() { count++; } }
    template <class T> __global__ void scale(T* x) { int unused; *x *= sizeof(TEXT); }
    void run(float* x) { scale<<<1, 1>>>(x); hidden<<<1, 1>>>(); }
"""
HOST_ONLY_FIRST = "#ifndef __CUDA_ARCH__\nint first() { return 1; }\n#endif\n"
TWO_ARCHS = [
    "-gencode=arch=compute_80,code=[sm_80,compute_80]",
    "-gencode=arch=compute_90,code=sm_90",
]
ONE_ARCH = ["-gencode=arch=compute_80,code=sm_80"]


def compile_both(folder, nvcc, source, flags, jobs=4):
    """Return what nvcc has done, and what the staged compile has printed."""
    write(folder, {"k.cu": source, "a b.h": "", "device.h": "", "slots/.keep": ""})
    (folder / "slots/.keep").unlink()
    (folder / "temporary").mkdir()
    env = os.environ | {"TMPDIR": str(folder / "temporary")}

    def run(*command):
        return subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True)

    argv = [nvcc, *flags, '-DTEXT="a b"', "-MD", "-c", "k.cu", "-o"]
    plain = run(*argv, "plain.o")
    staged = run(sys.executable, "-c", STAGED, str(jobs), *argv, "staged.o")
    assert not staged.stderr
    assert os.listdir(folder / "temporary") == []
    return plain, staged.stdout.split()


def content(path):
    """nvcc puts its process's number in the name of a source that it makes."""
    return re.sub(rb"tmpxft_[0-9a-f]{8}", b"", path.read_bytes())


def inputs(path):
    return {os.path.realpath(path.parent / name) for name in parse_depfile(path.read_text())}


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("version", "flags"),
    [
        ("13.0", TWO_ARCHS),
        ("13.0", [*ONE_ARCH, "-rdc=true", "-O3", "-lineinfo", "--use_fast_math", "-Xptxas=-v"]),
        ("12.1", TWO_ARCHS),
        slow("12.1", [*ONE_ARCH, "-rdc=true"]),
        slow("12.8", TWO_ARCHS),
        slow("13.0", ["-arch=sm_90a", "--extended-lambda", "-std=c++20", "--compress-mode=size"]),
        slow("13.0", ["-gencode=arch=compute_80,code=compute_80"]),
    ],
)
def test_the_object_the_warnings_and_the_depfile_are_nvccs(tmp_path, toolkit_of, version, flags):
    plain, (status, most, _) = compile_both(tmp_path, toolkit_of(version).nvcc, KERNELS, flags)
    assert (plain.returncode, status) == (0, "0")
    assert int(most) > 1
    assert content(tmp_path / "staged.o") == content(tmp_path / "plain.o")
    timeless = [
        re.sub(r"[\d.]+ ms", "", text) for text in (plain.stderr, (tmp_path / "log").read_text())
    ]
    assert "unused" in timeless[0]
    assert timeless[0] == timeless[1]
    assert inputs(tmp_path / "staged.d") == inputs(tmp_path / "plain.d")


def test_an_early_stage_with_another_module_id_runs_again(tmp_path, toolkit):
    _, (status, _, starts) = compile_both(
        tmp_path, toolkit.nvcc, HOST_ONLY_FIRST + KERNELS, ONE_ARCH
    )
    assert (status, starts) == ("0", "2")
    assert content(tmp_path / "staged.o") == content(tmp_path / "plain.o")


def test_with_no_spare_slot_each_stage_runs_once_and_alone(tmp_path, toolkit):
    _, printed = compile_both(tmp_path, toolkit.nvcc, HOST_ONLY_FIRST + KERNELS, ONE_ARCH, jobs=1)
    assert printed == ["0", "1", "1"]


@pytest.mark.parametrize(
    "fault",
    ["int wrong = ;", '#ifdef __CUDA_ARCH__\n__global__ void k() { asm("nonsense;"); }\n#endif'],
)
def test_an_error_is_nvccs(tmp_path, toolkit, fault):
    plain, (status, *_) = compile_both(tmp_path, toolkit.nvcc, fault + "\n", ONE_ARCH)
    assert int(status) == plain.returncode != 0
    pathless = [
        re.sub(r"/\S+", "", text) for text in (plain.stderr, (tmp_path / "log").read_text())
    ]
    assert pathless[0] == pathless[1]
    assert not (tmp_path / "staged.o").exists()


@pytest.mark.parametrize("flag", ["--keep", "-MP", "--verbose", "-DLINES=a\nb", "--nonsense"])
def test_anything_unknown_is_left_to_nvcc(tmp_path, toolkit, flag):
    assert compile_both(tmp_path, toolkit.nvcc, "", [*ONE_ARCH, flag])[1][0] == "None"
