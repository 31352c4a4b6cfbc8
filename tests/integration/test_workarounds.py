"""A small project for each workaround, which builds with it and fails without."""

import sys

import pytest
from projects import KERNEL, pure_wheel, setup_project
from support import virtualenv, write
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


@pytest.mark.parametrize("name", CASES)
def test_a_project_builds_only_with_its_workaround(user, tmp_path, name):
    setup_project(user.cwd / "mine", **CASES[name])
    command = ["wheel", "mine", "--arch=8.9", f"--python={virtualenv(tmp_path / 'venv')}"]
    user(*command, "--no-workarounds").fails()
    built = user(*command).ok()
    assert built.report["workarounds"][name] in built.out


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
TORCH_SETUP = """
import torch
from setuptools import setup
from torch.utils.cpp_extension import BuildExtension, CUDAExtension
assert torch.cuda.is_available() and torch.cuda.get_device_capability() == (8, 9)
setup(name="mine", version="1", cmdclass={"build_ext": BuildExtension}, install_requires=["torch"],
      ext_modules=[CUDAExtension("libmine", ["old.cpp", "k.cu"])])
"""


@pytest.mark.slow
def test_an_old_torch_project_with_a_capped_setuptools(user):
    system = '[build-system]\nrequires = ["setuptools<70", "torch"]\n'
    write(
        user.cwd / "mine",
        {"setup.py": TORCH_SETUP, "old.cpp": DISPATCH, "k.cu": KERNEL, "pyproject.toml": system},
    )
    command = ["wheel", "mine", "--arch=8.9", f"--python={sys.executable}"]
    user(*command, "--no-workarounds").fails()
    assert {"type-dispatch", "gpu-answers"} <= user(*command).ok().report["workarounds"].keys()


def test_a_missing_header_is_found_before_anything_compiles(user):
    setup_project(user.cwd / "mine", {"z.cu": "#include <nowhere.h>\n"})
    failed = user("wheel", "mine", "--arch=8.9").fails("nowhere.h")
    assert "k.cu" not in failed.compiled
    write(user.cwd, {"mine/z.cu": "only a compiler would mind this"})
    checked = user("wheel", "mine", "--arch=8.9", "--check").ok()
    assert checked.report["status"] == "checked" and not (user.cwd / "dist").exists()


def test_a_patch_is_applied_to_the_copy_and_one_that_does_not_fit_is_named(user):
    setup_project(user.cwd / "mine", {"k.cu": "oops\n"})
    patch = f"--- a/k.cu\n+++ b/k.cu\n@@ -1 +1 @@\n-oops\n+{KERNEL}"
    write(user.cwd, {"fix.patch": patch, "stale.patch": patch.replace("oops", "other")})
    user("wheel", "mine", "--arch=8.9", "--patch=stale.patch").fails("stale.patch")
    user("wheel", "mine", "--arch=8.9", "--patch=fix.patch").ok()
    assert (user.cwd / "mine/k.cu").read_text() == "oops\n"
