"""A small project for each workaround, which builds with it and fails without."""

import sys

import pytest
from projects import KERNEL, cmake_project, pure_wheel, setup_project
from support import declare, virtualenv, write
from upstreams import UV

STUB = "template <class T> __global__ void shared(T*)"
ASK_FOR_GPU = "nvidia-smi --query-gpu=compute_cap --format=csv,noheader"
CASES = {
    "gpu-answers": {"before": f"assert subprocess.getoutput('{ASK_FOR_GPU}') == '8.9'"},
    "cuda-libraries": {"files": {"k.cu": "#include <nvrtc.h>\n" + KERNEL}},
    "driver-stub": {"libraries": ["cuda"]},
    "header-packages": {"files": {"k.cu": "#include <glm/vec2.hpp>\n" + KERNEL}},
    "older-setuptools": {"before": "import pkg_resources"},
    "standard-headers": {"files": {"k.cu": KERNEL + "float largest = FLT_MAX;\n"}},
    "thrust-headers": {
        "files": {
            "k.cu": "#include <thrust/pair.h>\nvoid f(int* x) { thrust::sort(x, x); }\n" + KERNEL
        }
    },
    "renamed-cuda-calls": {
        "files": {"k.cu": KERNEL + "void wait() { cudaThreadSynchronize(); }\n"}
    },
    "own-atomic-add": {
        "files": {
            "k.cu": "__device__ double atomicAdd(double* a, double b) { return *a += b; }\n"
            "__global__ void k(double* a, int* b) { atomicAdd(a, 1.0); atomicAdd(b, 1); }\n"
        }
    },
    "own-lerp": {
        "files": {
            "k.cu": KERNEL
            + "inline __host__ __device__ float lerp(float a, float, float) { return a; }\n"
        },
        "flags": ["-std=c++20"],
    },
    "template-stubs": {
        "files": {
            "k.cu": f"{STUB};\nvoid go() {{ shared<<<1, 1>>>((int*)0); }}\n",
            "other.cu": f"{STUB} {{}}\ntemplate __global__ void shared<int>(int*);\n",
        }
    },
    "pkg-resources": {"files": {"mine/__init__.py": "import pkg_resources\n"}},
    "older-cccl": {
        "files": {"k.cu": "#include <cub/thread/thread_operators.cuh>\ncub::Sum sum;\n" + KERNEL}
    },
}


SLOW_CASES = (
    "thrust-headers",
    "renamed-cuda-calls",
    "own-atomic-add",
    "own-lerp",
    "template-stubs",
)


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * (name in SLOW_CASES)) for name in CASES]
)
def test_a_project_builds_only_with_its_workaround(user, tmp_path, name):
    setup_project(user.cwd / "mine", **CASES[name])
    command = ["wheel", "mine", "--arch=8.9", f"--python={virtualenv(tmp_path / 'venv')}"]
    user(*command, "--no-workarounds").fails()
    built = user(*command).ok()
    assert built.report["workarounds"][name] in built.out


@pytest.mark.slow
def test_cuda_12_is_not_advised_for_a_name_that_it_lacks_too(user):
    old_source = CASES["older-cccl"]["files"]["k.cu"]
    setup_project(user.cwd / "mine", {"k.cu": old_source + "int typo = undeclared;\n"})
    assert "--cuda-version" not in user("wheel", "mine", "--arch=8.9").fails("undeclared").text
    write(user.cwd, {"mine/k.cu": old_source + "cub::GoneLongAgo gone;\n"})
    user("wheel", "mine", "--arch=8.9").fails("GoneLongAgo", "Check the name")


def test_a_build_may_import_what_the_target_has(user, tmp_path):
    python = virtualenv(tmp_path / "venv")
    user.run(UV, "pip", "install", "--python", python, pure_wheel(tmp_path, "ks_helper")).ok()
    setup_project(user.cwd / "mine", before="import ks_helper")
    command = ["wheel", "mine", "--arch=8.9", f"--python={python}", "--check"]
    user(*command, "--no-workarounds").fails("ks_helper")
    assert "target-packages" in user(*command).ok().report["workarounds"]


def test_a_wheel_that_calls_a_supplied_library_requires_and_finds_it(user, tmp_path):
    calls = "#include <nvrtc.h>\nint version(int* a) { return nvrtcVersion(a, a); }\n" + KERNEL
    setup_project(user.cwd / "mine", {"k.cu": calls}, libraries=["nvrtc"])
    python = virtualenv(tmp_path / "venv")
    built = user("wheel", "mine", "--arch=8.9", f"--python={python}", "--install").ok()
    assert "runtime-libraries" in built.report["workarounds"]
    user.run(python, "-Ic", "import mine", LD_LIBRARY_PATH=None).ok()


DISPATCH = """
    #include <ATen/Dispatch.h>
    #include <ATen/core/Tensor.h>
    void old(at::Tensor x) { AT_DISPATCH_FLOATING_TYPES(x.type(), "old", [&] {}); }
"""


@pytest.mark.slow
def test_an_old_dispatch_macro_builds_only_with_its_workaround(user):
    code = "import torch\nassert torch.cuda.get_device_capability() == (8, 9)\n"
    code += "output(f'$CXX -std=c++20 -I{torch.__path__[0]}/include -c old.cpp', check=True)"
    setup_project(user.cwd / "mine", {"old.cpp": DISPATCH}, before=code)
    command = ["wheel", "mine", "--arch=8.9", f"--python={sys.executable}"]
    assert {"type-dispatch", "gpu-answers"} <= user(*command).ok().report["workarounds"].keys()
    setup_project(user.cwd / "mine", before=code.replace("assert", "#"))
    user(*command, "--no-workarounds").fails("DeprecatedTypeProperties")


@pytest.mark.slow
def test_a_cap_on_setuptools_that_torch_contradicts_is_dropped(user, tmp_path):
    system = '[build-system]\nrequires = ["setuptools<70", "torch"]\n'
    setup_project(user.cwd / "mine", {"pyproject.toml": system})
    python = virtualenv(tmp_path / "venv")
    command = ["wheel", "mine", "--arch=8.9", f"--python={python}", "--torch=2.16", "--check"]
    user(*command, "--no-workarounds").fails("setuptools")
    assert "tool-caps" in user(*command).ok().report["workarounds"]


def test_a_pin_that_cant_be_had_is_not_blamed_on_torch(user):
    system = '[build-system]\nrequires = ["setuptools", "numpy==0.0.123"]\n'
    setup_project(user.cwd / "mine", {"pyproject.toml": system})
    failed = user("wheel", "mine", "--arch=8.9", "--check").fails("numpy")
    assert failed.report["workarounds"] == {}


@pytest.mark.parametrize("name", ["older-cccl", "driver-stub"])
@pytest.mark.slow
def test_a_workaround_ends_with_its_cause(user, name):
    setup_project(user.cwd / "mine", **CASES[name])
    assert name in user("wheel", "mine", "--arch=8.9").ok().report["workarounds"]
    setup_project(user.cwd / "mine")
    assert user("wheel", "mine", "--arch=8.9").ok().report["workarounds"] == {}


@pytest.mark.parametrize(
    "command", [["build"], pytest.param(["wheel", "mine"], marks=pytest.mark.slow)]
)
def test_a_supplied_header_gives_way_to_one_that_is_installed(user, tmp_path, command):
    user.env |= {"CPLUS_INCLUDE_PATH": tmp_path, "TORCH_CUDA_ARCH_LIST": "8.9"}
    files = CASES["header-packages"]["files"]
    setup_project(user.cwd / "mine", files)
    declare(user.cwd, files)
    assert "header-packages" in user(*command).ok().report["workarounds"]
    assert user(*command).ok().report["steps"] == []
    write(tmp_path, {"glm/vec2.hpp": ""})
    assert user(*command).ok().report["workarounds"] == {}


def test_a_targets_supplied_header_lasts_as_long_as_the_file_that_lacked_it(user):
    files = {"a.cpp": "#include <glm/vec2.hpp>\n", "b.cpp": "int b;"}
    declare(user.cwd, files, kind="c-library")
    user("build").ok()
    write(user.cwd, {"b.cpp": "int edited;"})
    edited = user("build").ok()
    assert edited.compiled == ["b.cpp"] and "FAILED" not in edited.text
    write(user.cwd, {"a.cpp": "int mended;"})
    assert user("build").ok().report["workarounds"] == {}


def test_archs_in_an_options_file_are_replaced(user):
    files = {"flags.txt": "-gencode arch=compute_35,code=sm_35\n"}
    setup_project(user.cwd / "mine", files, flags=["--options-file", "flags.txt"])
    assert list(user("wheel", "mine", "--arch=8.9").ok().archs.values()) == [["sm_89"]]


@pytest.mark.slow
def test_cmakes_native_means_the_builds_archs(user):
    cmake = "set(CMAKE_CUDA_ARCHITECTURES native)\nenable_language(CUDA)\nlibrary(gpu k.cu)"
    write(user.cwd / "mine", cmake_project(cmake))
    assert list(user("wheel", "mine", "--arch=8.9").ok().archs.values()) == [["sm_89"]]


@pytest.mark.slow
def test_a_name_that_this_torch_has_removed_is_found_before_anything_compiles(user):
    files = {"mine/__init__.py": "import torch\n@torch.jit.script\ndef same(x): return x\n"}
    setup_project(user.cwd / "mine", files, before="import torch", requires=["torch"])
    command = ["wheel", "mine", "--arch=8.9", f"--python={sys.executable}"]
    checked = user(*command, "--check").ok()
    assert "torch.jit.script" in checked.text and "pass --torch 2.14" in checked.text
    user(*command).fails("gone after torch 2.14", "kernsmith wheel mine --arch 8.9 --torch 2.14")


def test_a_patch_is_applied_to_the_copy_and_one_that_does_not_fit_is_named(user):
    setup_project(user.cwd / "mine", {"k.cu": "oops\n"})
    patch = f"--- a/k.cu\n+++ b/k.cu\n@@ -1 +1 @@\n-oops\n+{KERNEL}"
    write(user.cwd, {"fix.patch": patch, "stale.patch": patch.replace("oops", "other")})
    user("wheel", "mine", "--arch=8.9", "--patch=stale.patch").fails("stale.patch")
    user("wheel", "mine", "--arch=8.9", "--patch=fix.patch").ok()
    assert (user.cwd / "mine/k.cu").read_text() == "oops\n"
