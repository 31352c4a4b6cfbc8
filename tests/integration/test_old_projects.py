"""Projects that were written for older tools. Each builds, or gets a fix that works."""

import re
import shlex
import sys
import zipfile

import pytest
import upstreams
from projects import (
    KERNEL,
    c_project,
    cmake_project,
    members,
    module,
    noted,
    setup_project,
    value_in,
)
from support import KERNSMITH, needs, python_with_torch, virtualenv, write

WHEEL = ("wheel", "mine", "--arch=8.9")
CLOCK_RATE = KERNEL + "int rate(cudaDeviceProp p) { return p.clockRate; }\n"


def requires(wheel):
    with zipfile.ZipFile(wheel) as packed:
        [name] = [name for name in packed.namelist() if name.endswith("/METADATA")]
        return re.findall(r"Requires-Dist: (.*)", packed.read(name).decode())


def follow_command(user, failed):
    """Run the kernsmith command in an error's fix."""
    words = shlex.split(re.search(r"fix: .*?kernsmith (.*)", failed.err)[1])
    return user.run(*KERNSMITH, *words, f"--report={user.report}")


TORCH_1 = """
    #include <ATen/ATen.h>
    #include <c10/util/Logging.h>
    #include <THC/THC.h>
    #include <THC/THCDeviceUtils.cuh>
    extern THCState* state;
    __global__ void k(float* x) { x[THCCeilDiv(3, 2)] = 1; }
    void launch(at::Tensor x) {
      THCState* own = at::globalContext().lazyInitCUDA();
      AT_CHECK(x.is_cuda(), "x must be on a GPU");
      CHECK_EQ(x.dim(), 1);
      THArgCheck(x.dim() == 1, 1, "x has %d dimensions", int(x.dim()));
      float* scratch = (float*)THCudaMalloc(own, 16);
      k<<<THCCeilDiv(x.numel(), 4L), 1, 0, THCState_getCurrentStream(state)>>>(scratch);
      THCudaCheck(cudaGetLastError());
      THCudaFree(own, scratch);
    }
"""
TORCH_1_BINDING = """
    #include <Python.h>
    #include <TH/TH.h>
    extern "C" int entry() {  // By columns: a is [1 3 5; 2 4 6].
      float a[] = {1, 2, 3, 4, 5, 6}, x[] = {1, 10}, y[] = {0, 0, 0}, c[] = {1, 1, 1, 1};
      THFloatBlas_gemv('t', 2, 3, 1, a, 2, x, 1, 0, y, 1);
      THFloatBlas_gemm('n', 't', 2, 2, 3, 1, a, 2, a, 2, 2, c, 2);
      AT_CHECK(y[0] == 21 && y[2] == 65 && c[0] == 37 && c[1] == 46 && c[3] == 58, "wrong");
      return 7;
    }
    static PyModuleDef module = {PyModuleDef_HEAD_INIT, "old"};
    PyMODINIT_FUNC PyInit_old() { return entry() == 7 ? PyModule_Create(&module) : nullptr; }
"""


@pytest.mark.slow
@pytest.mark.parametrize("check", [["--check"], []])
def test_names_from_torch_1_get_their_workaround(user, check):
    setup = """
        from setuptools import setup
        from torch.utils.cpp_extension import BuildExtension, CUDAExtension
        setup(name="old", version="1", cmdclass={"build_ext": BuildExtension},
              ext_modules=[CUDAExtension("old", ["binding.cpp", "k.cu"])])
    """
    write(user.cwd / "mine", {"setup.py": setup, "k.cu": TORCH_1, "binding.cpp": TORCH_1_BINDING})
    built = user(*WHEEL, f"--python={sys.executable}", *check).ok()
    assert "torch-1-names" in built.report["workarounds"]


def test_at_check_alone_gets_the_workaround_for_torch_1(user):
    source = '#include <c10/util/Exception.h>\nvoid f(int x) { AT_CHECK(x, "no ", x); }\n'
    code = "import torch\noutput(f'$CXX -std=c++20 -I{torch.__path__[0]}/include -c old.cpp', check=True)"
    setup_project(user.cwd / "mine", {"old.cpp": source}, before=code)
    assert "torch-1-names" in user(*WHEEL, f"--python={sys.executable}").ok().report["workarounds"]


RUNS_CMAKE = """
subprocess.run("cmake -S vendored -B made".split(), check=True)
flags.append("-DVALUE=" + pathlib.Path("made/value").read_text())
"""


def vendored(body):
    text = f"cmake_minimum_required(VERSION 2.8)\nproject(old NONE)\n{body}\n"
    return {"vendored/CMakeLists.txt": text + 'file(WRITE ${CMAKE_BINARY_DIR}/value "${VALUE}")\n'}


@pytest.mark.parametrize(
    "body", ["", pytest.param("cmake_policy(SET CMP0026 OLD)", marks=pytest.mark.slow)]
)
def test_an_old_minimum_under_a_setup_py_that_runs_cmake_builds(user, body):
    c_project(user.cwd / "mine", RUNS_CMAKE, vendored(f"{body}\nset(VALUE 5)"))
    built = user(*WHEEL).ok()
    assert "older-cmake" in built.report["workarounds"]
    assert value_in(user, built.wheel) == 5


@pytest.mark.slow
def test_cmakes_fix_works_and_cmake_args_reach_a_setup_py_that_ignores_them(user):
    c_project(user.cwd / "mine", RUNS_CMAKE, vendored(""))
    command = [*WHEEL, "--no-workarounds", "--cmake-args=-DVALUE=6"]
    name, value = re.search(r"fix: Set (\w+)=(\S+)", user(*command).fails("CMake 4").err).groups()
    assert value_in(user, user(*command, **{name: value}).wheel) == 6


def cython_project(folder, source):
    setup = """
        from setuptools import setup
        from Cython.Build import cythonize
        NAME = "Known.To_Setup"
        setup(name=NAME, version="1", ext_modules=cythonize("old.pyx"))
    """
    return write(folder, {"setup.py": setup, "old.pyx": source})


@pytest.mark.slow
def test_a_pyx_for_an_older_cython_gets_that_cython(user, tmp_path):
    cython_project(user.cwd / "mine", "def f(x):\n    return isinstance(x, long)\n")
    command = [*WHEEL, f"--python={virtualenv(tmp_path / 'venv')}"]
    if sys.version_info < (3, 13):
        assert {"older-cython", "undeclared-packages"} == user(*command).ok().report[
            "workarounds"
        ].keys()

    failed = user(*command, "--no-workarounds").fails("Cython")
    table, setting = re.search(r"(\[tool\S+\]), as (requires = \S+\])", failed.err).groups()
    assert table == "[tool.kernsmith.projects.known-to-setup]"
    write(user.cwd, {"pyproject.toml": f"{table}\n{setting}\n"})
    user(*command, "--no-workarounds").fails("old.pyx:2:", "undeclared name not builtin: long")
    write(user.cwd, {"pyproject.toml": f'{table}\nrequires = ["cython<3.1"]\n'})
    user(*command, "--no-workarounds").ok()


@pytest.mark.slow
def test_a_mistake_in_a_pyx_is_shown_as_todays_cython_sees_it(user):
    cython_project(user.cwd / "mine", "def f():\n    return nowhere\n")
    failed = user(*WHEEL).fails("old.pyx:2:", "nowhere")
    assert "older-cython" not in failed.report["workarounds"]


MAKEFILE = """\
CUDA = {folder}
made.o: kernel.cuda
\t$(CUDA)/bin/nvcc -x cu -I$(CUDA)/include -arch=sm_35 -Xcompiler=-fPIC -c $< -o $@
"""


def make_project(folder, toolkit, before="subprocess.run(['make'], check=True)"):
    setup = f"""
import os, subprocess
from setuptools import Extension, setup
{before}
made = ["made.o"] if os.path.exists("made.o") else []
setup(name="mine", version="1", ext_modules=[Extension("mine", ["m.c"], extra_objects=made,
      libraries=["cudart_static", "stdc++"] if made else [], library_dirs=["{toolkit}/lib64"])])
"""
    files = {"Makefile": MAKEFILE.format(folder=toolkit), "kernel.cuda": KERNEL, "unused.cu": ""}
    return write(folder, {"setup.py": setup, "m.c": module("mine"), **files})


@needs("make")
def test_a_makefile_that_names_its_authors_toolkit_gets_ours(user):
    tree = make_project(user.cwd / "mine", "/usr/local/cuda-9.2")
    user(*WHEEL, "--no-workarounds").fails("/usr/local/cuda-9.2/bin/nvcc", "CUDA_HOME")
    built = user(*WHEEL).ok()
    assert "toolkit-folder" in built.report["workarounds"]
    assert list(built.archs.values()) == [["sm_89"]]
    assert "cuda-9.2" in (tree / "Makefile").read_text()
    assert user(*WHEEL).ok().report["steps"] == []


@pytest.mark.slow
@pytest.mark.parametrize("check", [[], ["--check"]])
def test_a_project_that_builds_for_the_cpu_without_its_authors_toolkit_gets_ours(user, check):
    folder = "/home/someone/cuda-10.1"
    make_project(
        user.cwd / "mine", folder, f"os.path.isdir('{folder}') and subprocess.run(['make'])"
    )
    assert "toolkit-folder" in user(*WHEEL, *check).ok().report["workarounds"]


@pytest.mark.slow
def test_a_setup_py_that_runs_pip_never_reaches_the_users(user, tmp_path):
    user.put_on_path("pip", f"touch {tmp_path}/touched")
    files = {"prepare.sh": "pip uninstall -y mine && pip --version"}
    before = "assert 'site-packages' in output('sh prepare.sh')"
    c_project(user.cwd / "mine", before, files)
    assert (
        "own-pip"
        in user(*WHEEL, f"--python={virtualenv(tmp_path / 'venv')}").ok().report["workarounds"]
    )
    assert not (tmp_path / "touched").exists()


@pytest.mark.slow
def test_what_a_builds_pip_installs_is_gone_in_the_next_build(user):
    install = "subprocess.run('python -m pip install -q --user six'.split(), check=True)\n"
    uses = "flags.append('-DVALUE=' + output('python -c \"import six\" && echo 1 || echo 2'))\n"
    c_project(user.cwd / "mine", install + uses)
    assert value_in(user, user(*WHEEL).wheel) == 1
    c_project(user.cwd / "mine", "'pip'\n" + uses)
    assert value_in(user, user(*WHEEL).wheel) == 2


@pytest.mark.slow
def test_a_vendored_pybind11_that_is_older_than_the_python_is_replaced(user):
    old = upstreams.sdist("pybind11", "2.6.2") / "pybind11/include"
    source = '#include <pybind11/pybind11.h>\nPYBIND11_MODULE(mine, m) { m.attr("a") = 1; }\n'
    setup = f"""
        from setuptools import Extension, setup
        setup(name="mine", version="1", ext_modules=[Extension("mine", ["m.cpp"], ["{old}"])])
    """
    write(user.cwd / "mine", {"setup.py": setup, "m.cpp": source})
    assert "newer-pybind11" in user(*WHEEL).ok().report["workarounds"]


@pytest.mark.slow
def test_nvtoolsext_is_supplied_by_nvtx_3(user):
    source = '#include <nvToolsExt.h>\nvoid mark() { nvtxRangePushA("a"); }\n' + KERNEL
    setup_project(user.cwd / "mine", {"k.cu": source}, libraries=["nvToolsExt"])
    assert "old-nvtx" in user(*WHEEL).ok().report["workarounds"]


@pytest.mark.slow
def test_a_wheel_that_links_nvtx_3_requires_a_release_that_exists(user, tmp_path):
    before = "os.environ['LDFLAGS'] = '-Wl,--no-as-needed'"
    source = "#include <nvtx3/nvToolsExt.h>\n" + KERNEL
    setup_project(user.cwd / "mine", {"k.cu": source}, before=before, libraries=["nvtx3interop"])
    python = virtualenv(tmp_path / "venv")
    built = user(*WHEEL, f"--python={python}", "--install").ok()
    assert "nvidia-nvtx==13.*" in requires(built.wheel)
    user.run(python, "-Ic", "import mine", LD_LIBRARY_PATH=None).ok()


@pytest.mark.slow
def test_blas_is_supplied_and_goes_into_the_wheel(user):
    if not user.run("sh", "-c", "echo '#include <cblas.h>' | cpp").status:
        pytest.skip("this machine has a BLAS of its own")
    dot = (
        "#include <cblas.h>\nstatic float x[] = {3, 4};\n#define VALUE cblas_sdot(2, x, 1, x, 1)\n"
    )
    folder = c_project(user.cwd / "mine", files={"value.h": dot})
    setup = (folder / "setup.py").read_text()
    write(folder, {"setup.py": setup.replace("extra_compile", "libraries=['blas'], extra_compile")})
    assert value_in(user, user(*WHEEL).wheel) == 25


@pytest.mark.slow
def test_a_wheel_requires_the_well_known_packages_that_it_imports_undeclared(user, tmp_path):
    c_project(
        user.cwd / "mine", files={"mine/__init__.py": "import six\nimport yaml\nfrom . import _C\n"}
    )
    command = [*WHEEL, f"--python={virtualenv(tmp_path / 'venv')}"]
    assert requires(user(*command).wheel) == ["six", "pyyaml"]
    failed = user(*command, "--no-workarounds").fails("No module named 'six'")
    flag = re.search(r"--provided \w+", failed.err)[0].split()
    assert requires(user(*command, "--no-workarounds", *flag).wheel) == []


@pytest.mark.slow
def test_torch_and_nvidia_smi_answer_for_the_builds_archs(user):
    before = """
import torch
card = torch.cuda.get_device_properties(0)
assert torch.cuda.is_available() and torch.cuda.mem_get_info()[1] == card.total_memory
note("torch", (card.warp_size, card.max_threads_per_multi_processor, torch.cuda.get_arch_list()))
note("smi", [output(f"nvidia-smi {words}").stdout.strip() for words in (
    "-i 1 --query-gpu=compute_cap --format=csv,noheader",
    "--query-gpu=memory.total --format=csv,noheader,nounits --id=0",
    "| awk 'NR == 3 { print $9 }'",
    "| grep 'CUDA Version' | awk '{ print $6 }' | cut -d. -f1",
    "-q | awk -F': ' '/Attached/ { print $2 }'",
)])
"""
    setup_project(user.cwd / "mine", before=before)
    wheel = user("wheel", "mine", "--arch=8.0;8.9", f"--python={sys.executable}").wheel
    assert noted(wheel, "torch") == (32, 2048, ["sm_80", "sm_89"])
    assert noted(wheel, "smi") == ["8.9", "16384", "13.0", "580", "2"]


def test_a_build_that_our_answers_break_is_tried_without_them(user):
    before = "watts = output('nvidia-smi --query-gpu=power.limit --format=csv,noheader').stdout\n"
    setup_project(user.cwd / "mine", before=before + "watts and float(watts)")
    assert "no-gpu-answers" in user(*WHEEL).ok().report["workarounds"]


@pytest.mark.slow
@pytest.mark.parametrize("otherwise", ["raise SystemExit('no GPU')", "pass"])
def test_the_first_error_stands_if_the_build_gets_no_further_without_our_answers(user, otherwise):
    before = f"if output('nvidia-smi -L'): raise KeyError('the true one')\nelse: {otherwise}"
    c_project(user.cwd / "mine", before, {"k.cu": KERNEL})
    failed = user(*WHEEL).fails("the true one")
    assert "no-gpu-answers" not in failed.report["workarounds"]


@pytest.mark.slow
def test_a_source_for_cuda_12_gets_that_unless_another_is_named(user, toolkit_of):
    toolkit_of("12.8")
    setup_project(user.cwd / "mine", {"k.cu": CLOCK_RATE})
    built = user(*WHEEL).ok()
    assert "+cu128" in built.wheel.name and "older-cuda" in built.report["workarounds"]
    assert user(*WHEEL).ok().report["steps"] == []
    failed = user(*WHEEL, "--cuda-version=13.0").fails("clockRate", "CUDA 13 has changed")
    assert "+cu128" in follow_command(user, failed).wheel.name


@pytest.mark.slow
def test_a_source_for_cuda_12_beside_a_torch_for_13_gets_the_command_that_builds_it(user):
    setup_project(user.cwd / "mine", {"k.cu": CLOCK_RATE}, before="import torch")
    failed = user(*WHEEL, f"--python={sys.executable}").fails("clockRate", "a torch to match")
    assert "+cu128torch2.10" in follow_command(user, failed).wheel.name


def test_a_named_torch_gets_the_toolkit_that_fits_it(user, toolkit, tmp_path):
    user.put_on_path("nvcc", f'exec {toolkit.nvcc} "$@"')
    user.env["CUDA_HOME"] = None
    setup_project(user.cwd / "mine", before="import torch")
    planned = user(*WHEEL, "--torch=2.8", "--dry-run").ok()
    assert planned.setting("cuda_version") == "12.8"
    own = python_with_torch(tmp_path / "venv", "2.8.0+cu128", "12.8")
    assert user(*WHEEL, f"--python={own}", "--dry-run").ok().setting("cuda_version") == "12.8"
    user(*WHEEL, "--torch=2.8", "--cuda-version=13.0").fails("built for CUDA 12.8")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "before", "files"),
    [
        (
            "no-werror",
            "flags += ['-Wall', '-Werror']",
            {"value.h": "static int unused;\n#define VALUE 3\n"},
        ),
        (
            "common-variables",
            "output('cc -fPIC -c b.c'); os.environ['LDFLAGS'] = 'b.o'",
            {"value.h": "int shared;\n#define VALUE 3\n", "b.c": "int shared;\n"},
        ),
        (
            "cxx-standard",
            "assert output('c++ -c old.cpp && echo made')\nflags.append('-DVALUE=3')",
            {"old.cpp": "void f() throw(int);\n"},
        ),
    ],
)
def test_c_and_cxx_for_an_older_compiler_get_their_flags(user, name, before, files):
    c_project(user.cwd / "mine", before, files)
    built = user(*WHEEL).ok()
    assert name in built.report["workarounds"] and value_in(user, built.wheel) == 3


def test_a_probe_gets_no_fix(user):
    probe = "open('p.c', 'w').write('static int unused;')\n"
    probe += "flags.append('-DVALUE=' + output('cc -Wall -Werror -c p.c && echo 1 || echo 2'))"
    c_project(user.cwd / "mine", probe)
    assert value_in(user, user(*WHEEL).wheel) == 2


@pytest.mark.slow
def test_what_an_old_cython_wrote_is_generated_again(user):
    stale = "/* Generated by Cython 0.25.2 */\n#include <longintrepr_gone.h>\n"
    setup = "from setuptools import *\nsetup(name='a', version='1', ext_modules=[Extension('m', ['m.c'])])"
    write(user.cwd / "mine", {"setup.py": setup, "m.c": stale, "m.pyx": "print 'old'\n"})
    assert "stale-cython-output" in user(*WHEEL).ok().report["workarounds"]


@pytest.mark.slow
def test_only_the_folder_that_failed_is_replaced_and_a_shipped_file_stays_as_it_was(user):
    script = (
        "/usr/local/cuda-9.2/bin/nvcc -ccbin g++-4.9 -Xcompiler=-fPIC -c k.cu -o k.o\necho done\n"
    )
    before = (
        "os.system('sh mine/make.sh')\n"
        "flags.append(f'-DVALUE={int(os.path.exists(\"/usr/local/cuda-8.0\"))}')\n"
        "os.environ['LDFLAGS'] = 'k.o -L/usr/local/cuda-9.2/lib64 -lcudart_static -lstdc++'"
    )
    files = {"mine/make.sh": script, "k.cu": KERNEL}
    c_project(user.cwd / "mine", before, files, "package_data={'mine': ['*.sh']},")
    user(*WHEEL, "--no-workarounds").fails("cuda-9.2/bin/nvcc: not found", "CUDA_HOME")
    wheel = user(*WHEEL).wheel
    assert value_in(user, wheel) == 0 and members(wheel)["mine/make.sh"] == script.encode()


@pytest.mark.slow
def test_flags_that_name_another_toolkit_get_this_builds_first(user, toolkit_of):
    other = toolkit_of("12.8").home
    value = "#include <cuda_runtime_api.h>\n#define VALUE CUDART_VERSION\n"
    c_project(user.cwd / "mine", f"flags.append('-I{other}/include')", {"value.h": value})
    assert value_in(user, user(*WHEEL).wheel) == 13000


@pytest.mark.slow
def test_findcuda_with_an_old_arch_and_nvtoolsext_builds_for_the_named_arch(user):
    lists = """
        cmake_minimum_required(VERSION 2.8)
        project(old)
        find_package(CUDA REQUIRED)
        set(CUDA_NVCC_FLAGS -gencode arch=compute_52,code=sm_52)
        cuda_add_library(old SHARED k.cu)
        target_link_libraries(old nvToolsExt)
        install(TARGETS old DESTINATION small)
    """
    write(user.cwd / "mine", {**cmake_project(""), "CMakeLists.txt": lists})
    assert list(user(*WHEEL).ok().archs.values()) == [["sm_89"]]
