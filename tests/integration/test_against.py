"""`inspect --against` on particular wheels. test_like_the_loader.py has generated ones."""

import json
import sysconfig

import pytest
from projects import KERNEL, module, pure_wheel, shared_library
from support import python_with_torch, virtualenv, write
from upstreams import UV

SUFFIX = sysconfig.get_config_var("EXT_SUFFIX")
CALLS_FOO = module("_C", "foo()", "int foo(void);")
FOO = "int foo(void) { return 1; }"


@pytest.fixture(scope="module")
def python(tmp_path_factory):
    return virtualenv(tmp_path_factory.mktemp("against") / "venv")


@pytest.fixture
def link(tmp_path):
    return lambda *arguments: shared_library(tmp_path / "linked", *arguments)


@pytest.fixture
def judge(user, python):
    def run(files, init="from . import _C", against=python, requires=()):
        files = {f"mine/{name}": data for name, data in {"__init__.py": init, **files}.items()}
        wheel = pure_wheel(user.cwd, "mine", files=files, requires=requires)
        return user("inspect", wheel, f"--against={against}")

    return run


def test_a_library_of_the_wheels_own_with_no_runpath_to_it_wont_load(judge, link):
    files = {"lib/libfoo.so": link("libfoo.so", FOO), "_C.so": link("_C.so", CALLS_FOO, "-lfoo")}
    judge(files).fails("libfoo.so")
    preloading = judge(files, "import ctypes\nctypes.CDLL(LIBRARY)\nfrom . import _C").ok()
    assert "mine/_C.so: it loads only if libfoo.so is loaded before it" in preloading.out
    assert "will load" not in preloading.out


def test_a_runpath_does_not_reach_a_dependencys_dependency(judge, link):
    files = {"lib/libdeep.so": link("libdeep.so", "int deep;")}
    files["lib/libfoo.so"] = link("libfoo.so", FOO, "-Wl,--no-as-needed", "-ldeep")
    runpath = "-Wl,--enable-new-dtags,-rpath,$ORIGIN/lib"
    judge({**files, "_C.so": link("_C.so", CALLS_FOO, "-lfoo", runpath)}).fails("libdeep.so")


def test_a_symbol_of_a_sibling_that_is_not_linked_counts_as_missing(judge, link):
    judge({"libfoo.so": link("libfoo.so", FOO), "_C.so": link("_C.so", CALLS_FOO)}).fails("foo")


def test_a_sound_module_does_not_make_the_main_one_optional(judge, link):
    link("libfoo.so", FOO)
    files = {"_C.so": link("_C.so", CALLS_FOO, "-lfoo"), "b.so": link("b.so", module("b"))}
    judge(files).fails("libfoo.so")


def test_an_undefined_symbol_in_the_only_library_is_a_fault(judge, link):
    library = link("libonly.so", "int gone(void); int f(void) { return gone(); }")
    judge({"libonly.so": library}, "import ctypes").fails("gone")


def test_a_git_lfs_pointer_is_named_as_no_library(judge):
    judge({"_C.so": "version https://git-lfs.example/spec/v1\n"}).fails("git-lfs")


def test_a_static_runtime_of_cuda_13_under_an_old_driver_is_refused(user, judge, toolkit):
    write(user.cwd, {"k.cu": KERNEL})
    user.run(toolkit.nvcc, "-arch=sm_80", "-shared", "-Xcompiler=-fPIC", "k.cu", "-o=libk.so").ok()
    user.pretend_gpu("8.0", driver="535.54")
    judge({"libk.so": (user.cwd / "libk.so").read_bytes()}, "").fails("driver 580")


def test_an_editable_install_is_judged(user, tmp_path, link):
    python = virtualenv(tmp_path / "venv")
    config = '[project]\nname = "mine"\nversion = "1"\n'
    tree = write(
        user.cwd / "mine", {"pyproject.toml": config, "mine/__init__.py": "from . import _C"}
    )
    (tree / "mine/_C.so").write_bytes(link("_C.so", CALLS_FOO))
    user.run(UV, "pip", "install", "--python", python, "--editable", tree).ok()
    user("inspect", f"--against={python}").fails("mine", "foo")


def test_a_module_for_each_of_several_pythons_is_no_fault(judge, link):
    content = link("_C.so", module("_C"))
    files = {f"_C{SUFFIX}": content, "_C.cpython-38-x86_64-linux-gnu.so": content}
    assert "will load" in judge(files).ok().out


def test_a_bound_on_torch_is_remarked(judge, link, tmp_path):
    python = python_with_torch(tmp_path / "venv", "2.16.0", "13.2")
    files = {"_C.so": link("_C.so", module("_C"))}
    assert "torch<2.15" in judge(files, against=python, requires=["torch<2.15"]).ok().err


def test_the_advice_names_no_cuda_version_that_it_does_not_need(judge, link, tmp_path):
    python = python_with_torch(tmp_path / "venv", "2.16.0", "13.2")
    files = {"_C.so": link("_C.so", CALLS_FOO)}
    assert "--cuda-version" not in judge(files, against=python).fails("kernsmith wheel").err


def test_a_module_that_takes_torchs_symbols_without_linking_it_is_listed_as_unchecked(
    judge, link, tmp_path
):
    python = python_with_torch(tmp_path / "venv", "2.16.0", "13.2")
    torch = next(tmp_path.glob("venv/lib/*/site-packages/torch"))
    (torch / f"_C{SUFFIX}").write_bytes(link("torch.so", FOO))
    files = {
        "_C.so": link("_C.so", module("_C")),
        "bridge.so": link("bridge.so", module("bridge", "foo()", "int foo(void);")),
    }
    assert "mine/bridge.so: it loads only if torch's" in judge(files, against=python).ok().out
    judge(files, "import torch\nfrom . import _C, bridge", against=python).fails("foo")
    files["bridge.so"] = link("bridge.so", module("bridge", "gone()", "int gone(void);"))
    judge(files, against=python).fails("gone")


def test_code_for_orin_runs_on_no_other_gpu(user, toolkit):
    write(user.cwd, {"k.cu": KERNEL})
    user.run(toolkit.nvcc, "-arch=sm_87", "-cubin", "k.cu").ok()
    assert json.loads(user("inspect", "k.cubin", "--json").ok().out)["runs_on"]["8.9"] == "no"


@pytest.mark.slow
def test_a_real_environment_gives_no_false_alarm(user, tmp_path):
    python = virtualenv(tmp_path / "venv", "torch", "numpy", "scipy", "triton", "cupy-cuda13x")
    user.run(python, "-c", "import torch, numpy, scipy.linalg, triton, cupy").ok()
    judged = json.loads(user("inspect", f"--against={python}", "--json").ok().out)
    assert {"torch", "scipy", "cupy-cuda13x"} <= {each["name"] for each in judged["packages"]}
