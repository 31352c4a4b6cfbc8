"""Targets that a project declares, torch extensions among them."""

import os
import sys

import pytest
from support import append, declare, needs, our_sources, python_with_torch, script, write

KERNEL = "__global__ void k(int* x) { *x = 1; }\n"
HOPPER_ONLY = '__global__ void k() { asm volatile("wgmma.fence.sync.aligned;"); }\n'


def test_each_key_reaches_the_compilers(user):
    files = {
        "src/a.cu": '#include "a.h"\nint pair[] = {PAIR};\n' + KERNEL,
        "src/b.cpp": '#include <thrust/version.h>\nextern "C" int entry() { return FROM_CXX; }\n',
        "src/more/b.cpp": "#include <cmath>\ndouble root(double x) { return std::cbrt(x); }\n",
        "inc/a.h": "static_assert(FROM_NVCC == 1 && sizeof(TEXT) == 6);\n",
    }
    config = """
        [tool.kernsmith.targets.mine]
        kind = "cuda-library"
        output = "libmine.so"
        sources = ["src/*.cu", "src/**/*.cpp"]
        includes = ["inc"]
        defines = ['TEXT="a $ b"', "PAIR=1,2"]
        flags = { nvcc = ["-DFROM_NVCC=1"], cxx = ["-DFROM_CXX=7"], corex = ["--never"] }
        libraries = ["m"]
        exports = ["entry"]

        [tool.kernsmith.targets.other]
        kind = "c-library"
        sources = ["absent.c"]
    """
    write(user.cwd, {**files, "pyproject.toml": config})
    built = user("build-ex", "--target=mine").ok()
    assert list(built.archs) == ["libmine.so"] and len(built.compiled) == 3
    call = "import ctypes; print(ctypes.CDLL('build/libmine.so').entry())"
    assert user.run(sys.executable, "-c", call).ok().out == "7\n"
    user("build-ex", "--target=mien").fails("Did you mean 'mine'?")
    user("build-ex").fails("other", "absent.c is missing")


def test_a_changed_static_library_is_linked_again(user):
    more = 'libraries = ["part"]\nlibrary-dirs = ["."]'
    declare(user.cwd, {"a.c": "int part(); int entry() { return part(); }"}, "a", "c-library", more)
    call = "import ctypes; print(ctypes.CDLL('build/a.so').entry())"
    for answer in (1, 2):
        write(user.cwd, {"part.c": f"int part() {{ return {answer}; }}"})
        user.run("sh", "-c", "gcc -fPIC -c part.c && ar rcs libpart.a part.o").ok()
        user("build-ex").ok()
        assert user.run(sys.executable, "-c", call).ok().out == f"{answer}\n"


def test_a_target_can_restrict_its_archs(user):
    declare(user.cwd, {"h.cu": HOPPER_ONLY})
    user("build-ex", "--arch=9.0a;12.0").fails("wgmma", "Restrict the target")
    append(user.cwd / "pyproject.toml", 'arch = "9.0a"\n')
    assert user("build-ex", "--arch=9.0a;12.0").ok().archs == {"one.so": ["sm_90a"]}
    user("build-ex", "--arch=12.0").fails("only for 9.0a")


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ('include = ["x"]', ["'include'", "Did you mean 'includes'?"]),
        ('flags = { nvc = ["x"] }', ["Did you mean 'nvcc'?"]),
        ('flags = ["-O3"]', ["must be a table"]),
        ("defines = [true]", ["defines", "True"]),
        ('output = "../x.so"', ["not a library's name"]),
        ("[tool.kernsmith]\ncuda-verison = 13.0", ["Did you mean 'cuda-version'?"]),
        ("[tool.kernsmith.flashinfer_wheel]\nop = 'x'", ["Did you mean 'ops'?"]),
        ("[tool.kernsmit]\njobs = 1", ["Name it [tool.kernsmith]"]),
        ("= 1", ["not valid TOML", "line 4"]),
    ],
)
def test_mistakes_in_the_file_are_named(user, text, words):
    declare(user.cwd, {"a.cu": KERNEL}, more=text)
    user("build-ex", "--dry-run").fails(*words)


CHECK_ERRORS = """
import sys, torch
sys.path.insert(0, sys.argv[1])
from xllm_fused_qknorm_rope import fused_qk_norm_rope
half = dict(dtype=torch.half)
good = dict(qkv=torch.zeros(3, 256, **half), num_heads_q=2, num_heads_k=1, num_heads_v=1,
            head_dim=64, eps=1e-6, q_weight=torch.ones(64, **half), k_weight=torch.ones(64, **half),
            cos_sin_cache=torch.zeros(9, 32), interleaved=False, position_ids=torch.zeros(3).long())
for bad in (dict(qkv=torch.zeros(3, 256)), dict(qkv=torch.zeros(256, 3, **half).T),
            dict(head_dim=96), dict(k_weight=torch.ones(32, **half)), dict(q_weight=[1]),
            dict(cos_sin_cache=torch.zeros(9, 33)), dict(position_ids=torch.zeros(3).int()), {}):
    try:
        fused_qk_norm_rope(**{**good, **bad})
    except (TypeError, ValueError) as error:
        print(error)
"""


def test_xllm_builds_and_imports_with_no_gpu(user):
    root = our_sources(user.cwd / "it's here")
    built = user("xllm-kernels", "--root", root, "--output-dir", "o'ut").ok()
    assert built.archs == {"xllm_fused_qknorm_rope.so": ["sm_75", "compute_75"]}
    assert built.step("Import")["status"] == "ok"
    assert user.run(sys.executable, "-c", CHECK_ERRORS, "o'ut").ok().out.splitlines() == [
        "qkv must be float16 or bfloat16, not torch.float32",
        "qkv must be contiguous, but its stride in dimension 1 is 3",
        "head_dim must be 64, 128 or 256, not 96",
        "k_weight must have size 64 in dimension 0, not 32",
        "q_weight must be a torch.Tensor, not <class 'list'>",
        "cos_sin_cache must have an even width up to head_dim, not 33",
        "position_ids must be int64, not torch.int32",
        "qkv must be on a GPU, not cpu",
    ]
    assert user("xllm-kernels", "o'ut", "--root", root).ok().report["steps"] == []
    append(root / "kernels/binding/tensor.h", "oops")
    user("xllm-kernels", "o'ut", "--root", root).fails("stale", "oops")


@pytest.mark.slow
def test_an_ordinary_torch_extension_builds_and_runs(user):
    binding = """
        #include <torch/extension.h>
        #include <ATen/cuda/CUDAContext.h>
        static_assert(_GLIBCXX_USE_CXX11_ABI == 1);
        void start(float* data, cudaStream_t stream);
        void fill(torch::Tensor x) { start(x.data_ptr<float>(), at::cuda::getCurrentCUDAStream()); }
        PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) {
          m.def("fill", &fill);
          m.def("twice", [](torch::Tensor x) { return x * 2; });
        }
    """
    kernel = """
        #include <c10/util/Half.h>
        __global__ void k(float* x) { *x = c10::Half(1.0f); }
        void start(float* data, cudaStream_t stream) { k<<<1, 1, 0, stream>>>(data); }
    """
    more = 'defines = ["_GLIBCXX_USE_CXX11_ABI=0"]\nflags.cxx = ["-O0"]'
    declare(user.cwd, {"bind.cpp": binding, "k.cu": kernel}, "plain", "torch-extension", more)
    user("xllm-kernels", CI="true").ok()
    assert not list(user.cwd.rglob("*.gch"))
    call = "import torch, plain; print(plain.twice(torch.tensor(21)).item())"
    assert user.run(sys.executable, "-c", call, cwd=user.cwd / "build").ok().out == "42\n"
    assert "c++-header" in user("xllm-kernels", "--dry-run").ok().out


MODULE = """
    #include <Python.h>
    #include <mark.h>
    void absent();
    PyMODINIT_FUNC PyInit_tiny() {
      static PyModuleDef module = {PyModuleDef_HEAD_INIT, "tiny"};
      BODY;
      return PyModule_Create(&module);
    }
"""


@pytest.fixture
def small_torch(user, tmp_path):
    """A stand-in for a vendor's torch 2.1: the old C++ ABI, C++17, and empty libraries."""

    def make(version, cuda):
        body = "class _C: _GLIBCXX_USE_CXX11_ABI = False\n"
        python = python_with_torch(tmp_path / "vendor", version, cuda, body)
        torch = next(tmp_path.glob("vendor/lib/*/site-packages/torch"))
        mark = "static_assert(_GLIBCXX_USE_CXX11_ABI == 0 && __cplusplus == 201703);\n"
        builder = "'-std=c++17', '-std=c++17'  # An example: -std=c++20"
        write(torch, {"utils/cpp_extension.py": builder, "include/mark.h": mark, "lib/a.c": ""})
        for name in ("c10", "c10_cuda", "torch_cpu", "torch_cuda", "torch", "torch_python"):
            user.run("gcc", "-shared", "a.c", "-o", f"lib{name}.so", cwd=torch / "lib").ok()
        user.env |= {"VIRTUAL_ENV": python.parents[1], "LD_LIBRARY_PATH": torch / "lib"}
        return torch

    return make


def test_another_torch_rebuilds_and_a_module_that_cannot_import_fails(user, small_torch):
    torch = small_torch("2.1.0+vendor", "13.0")
    declare(user.cwd, {"m.cpp": MODULE.replace("BODY", "")}, "tiny", "torch-extension")
    assert user("xllm-kernels").ok().compiled == ["m.cpp"]
    assert user("xllm-kernels").ok().compiled == []
    append(torch / "version.py", "git_version = 'another'\n")
    assert user("xllm-kernels").ok().compiled == ["m.cpp"]
    write(user.cwd, {"m.cpp": MODULE.replace("BODY", "absent()")})
    user("xllm-kernels").fails("undefined symbol", "A symbol or a library is missing", "stale")


@pytest.mark.slow
def test_a_header_is_precompiled_once_and_an_edit_takes_it(user, small_torch, tmp_path):
    write(small_torch("2.1.0+vendor", "13.0"), {"include/torch/extension.h": "#pragma once\n"})
    source = "#include <torch/extension.h>\n" + MODULE.replace("BODY", "")
    declare(user.cwd, {"m.cpp": source}, "tiny", "torch-extension")
    calls, included = tmp_path / "calls", tmp_path / "included"
    compiler = f"""
        case "$*" in
          *c++-header*) echo header >> "{calls}"; sleep 3;;
          *"-c m.cpp"*) exec g++ -H "$@" 2> "{included}";;
        esac
        exec g++ "$@"
    """
    user.env["CXX"] = script(tmp_path / "g++", compiler)
    assert "in the background" in user("xllm-kernels").ok().out
    user("xllm-kernels", "--pch").ok()
    append(user.cwd / "m.cpp", "int edited;\n")
    assert user("xllm-kernels").ok().compiled == ["m.cpp"]
    assert calls.read_text() == "header\n"
    assert included.read_text().startswith("! ")  # How -H marks a precompiled header in use.


@needs("clang++-16", "micromamba")
def test_xllm_on_corex_goes_to_the_originals_folder(user, corex, small_torch):
    torch = small_torch("2.1.0+corex.3.2.3", "10.2")
    built = user("xllm-kernels", LD_LIBRARY_PATH=f"{torch}/lib:{corex}/lib64").ok()
    folder = user.cwd / "qwen3_6_scripts/prebuilt/corex-3.2.3-ivcore10"
    assert os.listdir(folder) == ["xllm_fused_qknorm_rope.so"]
    link = " ".join(built.step("link")["argv"])
    assert "-lc10 -lc10_cuda -ltorch_cpu -ltorch_cuda -ltorch -ltorch_python -lcudart" in link
    assert "-D_GLIBCXX_USE_CXX11_ABI=0" in (corex / "calls").read_text()
