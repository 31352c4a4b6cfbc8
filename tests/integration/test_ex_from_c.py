"""build_ex's output as a C program and Engine see it, as far as that needs no GPU."""

import ctypes
import os
import shutil

import pytest
from support import REPO, User, clean_env, our_sources, release, write

from kernsmith.artifacts.binaries import elf
from kernsmith.core.runtime import machine
from kernsmith.ex import Engine

pytestmark = pytest.mark.xdist_group("ex-from-c")
without_driver = pytest.mark.skipif(machine.has_nvidia_driver(), reason="this machine has a driver")


@pytest.fixture(scope="module")
def shipped(toolkit, tmp_path_factory):
    """The output folder, moved away from the tree that it was built in."""
    folder = tmp_path_factory.mktemp("shipped")
    builder = User(our_sources(folder / "tree"), clean_env(folder) | {"CUDA_HOME": toolkit.home})
    builder("build-ex", "--arch=7.5").ok()
    shutil.move(builder.cwd / "ex_engine/build", folder / "out")
    shutil.rmtree(builder.cwd)
    return folder / "out"


def c_program(user, shipped, source, include=None):
    flags = [f"-I{include or shipped}", shipped / "libex_registry.so", f"-Wl,-rpath,{shipped}"]
    user.run("gcc", "-Wall", "-Werror", source, *flags, "-ldl", "-lm", "-o", "program").ok()
    assert "libex_registry.so" in elf.read(user.cwd / "program").needed  # By its SONAME.
    return user.run(user.cwd / "program", shipped)


@without_driver
def test_the_example_builds_against_the_output_folder_alone(user, shipped):
    ran = c_program(user, shipped, REPO / "examples/ex-from-c/moe.c")
    assert "bytes of scratch" in ran.out and "no NVIDIA driver" in ran.err


CALLS_ROUTING = """
    #include <stdio.h>
    #include "ex_engine.h"
    int main(int count, char** words) {
      ex_registry_t registry;
      float data[64];
      const void* aux[] = {data};
      const int64_t dims[] = {1, 8, 2};
      ex_registry_init(&registry, NULL);
      printf("%d ", ex_registry_load_dir(&registry, words[1]));
      printf("%s %d ", registry.factors[2]->name, registry.loaded_count);
      printf("%d\\n", ex_dispatch(&registry, 0, data, data, aux, 1, dims, 3, NULL));
      MORE
      ex_registry_destroy(&registry);
    }
"""


@without_driver
def test_a_program_for_the_released_header_runs(user, shipped):
    write(user.cwd, {"old.c": CALLS_ROUTING.replace("MORE", "")})
    include = release("15226cb").parent / "ex_engine/include"
    assert c_program(user, shipped, "old.c", include).ok().out == "2 moe_fused_gemm 2 -2\n"


@without_driver
def test_a_driver_that_is_too_old_is_named_and_each_status_has_a_text(user, shipped):
    more = "puts(ex_last_error()); for (int s = 0; s >= EX_NO_SCRATCH - 1; s--) puts(ex_status_text(s));"
    write(user.cwd, {"new.c": CALLS_ROUTING.replace("MORE", more)})
    _, error, *texts = c_program(user, shipped, "new.c").ok().out.splitlines()
    assert "CUDA driver version is insufficient" in error and "arch" not in error
    assert len(set(texts)) == 6


def test_engine_raises_the_reason_why_a_factor_does_not_load(shipped, tmp_path):
    assert list(Engine(shipped).factors) == [0, 2]
    folder = shutil.copytree(shipped, tmp_path / "out")
    shutil.copy(folder / "ex_factor_0.so", folder / "ex_factor_3.so")
    with pytest.raises(OSError, match="does not provide factor 3"):
        Engine(folder)
    (folder / "ex_factor_1.so").write_text("no library, but long enough to be read as one " * 9)
    with pytest.raises(OSError, match=r"factor 1 .* invalid ELF header"):
        Engine(folder)
    os.truncate(folder / "ex_factor_0.so", 20_000)
    with pytest.raises(OSError, match=r"factor 0 .* cut short"):
        Engine(folder)
    with pytest.raises(OSError, match="holds no ex_factor"):
        Engine(tmp_path)


def test_the_scratch_grows_with_the_tokens_and_is_0_for_sizes_that_are_refused(shipped):
    size = ctypes.CDLL(shipped / "ex_factor_2.so").ex_factor_scratch_bytes
    size.restype = ctypes.c_size_t
    large, refused = (
        size((ctypes.c_int64 * 5)(100_000, 8192, 8, inner, 8), 5) for inner in (64, 63)
    )
    assert 1 <= large / (2 * 100_000 * 8 * (8192 + 64)) < 1.01 and refused == 0


TWO_GPUS = """
    #include "kernels/csrc/launch.cuh"
    // We have no machine with two GPUs, so these stand in for the runtime. Each set makes a context.
    #ifndef __CUDA_ARCH__
    static int current;
    extern "C" cudaError_t cudaGetDevice(int* device) { *device = current; return cudaSuccess; }
    extern "C" cudaError_t cudaGetLastError() { return cudaSuccess; }
    extern "C" cudaError_t cudaSetDevice(int device) {
      printf("context %d\\n", current = device);
      return cudaSuccess;
    }
    int main() {
      return kernsmith::on_stream({nullptr, 1}, [](cudaStream_t) {
        printf("launch on %d\\n", current);
        return kernsmith::kOk;
      });
    }
    #endif
"""


def test_a_launch_makes_no_context_on_another_gpu(user, toolkit):
    write(user.cwd, {"two.cu": TWO_GPUS})
    nvcc = [toolkit.nvcc, f"-I{REPO}", "-cudart=shared", f"-Xlinker=-rpath={toolkit.lib}"]
    user.run(*nvcc, "two.cu", "-o", "two").ok()
    assert user.run(user.cwd / "two").ok().out == "context 1\nlaunch on 1\n"
