"""A build's checks: they run again when their inputs change, and they excuse only what they must."""

import sys
from importlib.metadata import version

import pytest
from projects import (
    KERNEL,
    cmake_project,
    members,
    module,
    pure_wheel,
    setup_project,
    shared_library,
)
from support import declare, other_python, virtualenv, write
from upstreams import UV

slow = pytest.mark.slow
DEEP = "int deep(void) { return VALUE; }"


def chain(folder, value=1):
    """libfoo.so, which needs the libdeep.so beside it."""
    shared_library(folder, "libdeep.so", DEEP, f"-DVALUE={value}", "-Wl,-soname,libdeep.so")
    if not (folder / "libfoo.so").exists():
        calls = "int deep(void); int foo(void) { return deep(); }"
        shared_library(folder, "libfoo.so", calls, "-ldeep", "-Wl,-soname,libfoo.so,-rpath,$ORIGIN")
    return folder


def run_api(user, body, **options):
    code = f"import kernsmith\nwith kernsmith.building(name='own', **{options!r}) as build:\n"
    code += "".join(f"    {line}\n" for line in body.splitlines())
    return user.run("timeout", "60", sys.executable, "-c", code)


def test_a_check_runs_again_once_an_indirect_library_is_gone(user, tmp_path):
    libraries = chain(tmp_path / "lib")
    flags = f'flags.link = ["-L{libraries}", "-Wl,-rpath,{libraries}"]\nlibraries = ["foo"]'
    declare(
        user.cwd, {"a.c": "int foo(void); int a(void) { return foo(); }"}, "a", "c-library", flags
    )
    user("build-ex").ok()
    (libraries / "libdeep.so").unlink()
    user("build-ex").fails("libdeep.so")


@slow
def test_a_changed_library_that_manylinux_bundles_causes_a_new_wheel(user, tmp_path):
    cmake = f"gpu_library(gpu 80)\nlibrary(own a.c)\ntarget_link_libraries(own {tmp_path}/lib/libfoo.so)"
    write(user.cwd, cmake_project(cmake, {"a.c": "int foo(void); int a(void) { return foo(); }"}))
    bundled = set()
    for value in (1, 2):
        flags = ["--source=.", "--arch=8.0", "--manylinux"]
        built = user("kernels-wheel", *flags, LD_LIBRARY_PATH=chain(tmp_path / "lib", value))
        bundled |= {name for name in members(built.wheel) if "libdeep" in name}
    assert len(bundled) == 2  # auditwheel puts a hash of each in its name.


@pytest.mark.parametrize(
    ("keywords", "words"),
    [("check=lambda path: 1 / 0", "ZeroDivisionError"), ("provided=[]", "host_call")],
)
def test_publishing_again_on_other_terms_checks_again(user, keywords, words):
    shared_library(user.cwd, "a.so", "int host_call(void); int a(void) { return host_call(); }")
    run_api(user, "build.publish('a.so', provided=['host_*'])").ok()
    terms = f"dict(dict(provided=['host_*']), {keywords})"
    assert words in run_api(user, f"build.publish('a.so', **{terms})").err


@slow
def test_two_cells_of_a_matrix_keep_their_own_no_ops(user, tmp_path):
    """Cells that differ only in their Python share a work folder."""
    setup_project(user.cwd / "mine")
    pythons = {"one": virtualenv(tmp_path / "venv"), "other": other_python()[0]}
    common = ["wheel", "mine", "--arch=8.9", "--work-dir=shared"]
    cells = [
        [*common, f"--python={path}", f"--output-dir={name}"] for name, path in pythons.items()
    ]
    for cell in cells:
        user(*cell).ok()
    assert [user(*cell).ok().report["steps"] for cell in cells] == [[], []]


def build(user, tmp_path, files, python=None, **more):
    setup_project(user.cwd / "mine", files, **more)
    python = python or virtualenv(tmp_path / "venv")
    return user("wheel", "mine", "--arch=8.9", f"--python={python}")


@slow
def test_a_package_that_imports_its_extension_before_torch_is_refused(user, tmp_path):
    code = "import torch\nos.environ['LDFLAGS'] = f'-L{torch.__path__[0]}/lib -Wl,--no-as-needed'"
    more = {"before": code, "libraries": ["c10"], "requires": ["torch"]}
    files = {"mine/__init__.py": "from . import _C\nimport torch"}
    build(user, tmp_path, files, sys.executable, **more).fails("before torch")


@slow
def test_torch_does_not_warn_of_the_numpy_that_the_trial_left_out(user, tmp_path):
    files = {"mine/__init__.py": "import torch"}
    built = build(user, tmp_path, files, sys.executable, requires=["torch"]).ok()
    assert "NumPy" not in built.text


@slow
def test_an_undeclared_pynvml_is_no_lack_of_a_gpu(user, tmp_path):
    build(user, tmp_path, {"mine/__init__.py": "import pynvml"}).fails("pynvml")


@slow
def test_an_import_that_needs_a_dependency_that_cannot_be_had_is_named_as_untried(user, tmp_path):
    files = {"mine/__init__.py": "import six"}
    built = build(user, tmp_path, files, requires=["six>=999"]).ok()
    [wheel] = built.report["artifacts"]
    assert "six" in built.text and "six" in str(wheel["unchecked"])


@slow
def test_a_dependency_that_cannot_be_had_excuses_no_other_module(user, tmp_path):
    files = {"mine/__init__.py": "import mine.gone"}
    build(user, tmp_path, files, requires=["six>=999"]).fails("mine.gone")


@slow
def test_a_top_level_module_is_imported(user, tmp_path):
    files = {"alone.py": "raise ValueError('at import')"}
    build(user, tmp_path, files, before="more['py_modules'] = ['alone']").fails("at import")


@slow
@pytest.mark.parametrize("order", [("right", "wrong"), ("wrong", "right")])
def test_each_library_of_a_block_is_held_to_the_archs(user, toolkit, order):
    write(user.cwd, {"k.cu": KERNEL})
    shared_library(user.cwd, "right.so", "int plain;")
    user.run(toolkit.nvcc, "-arch=sm_75", "-shared", "-Xcompiler=-fPIC", "k.cu", "-o=wrong.so").ok()
    body = "\n".join(f"build.publish('{name}.so')" for name in order)
    assert "lacks code for sm_89" in run_api(user, body, arch="8.9").err


def publish_beside(user, tmp_path, host_files, own_files, *packages):
    """Publish a wheel that requires `host` and `packages`, which the target Python has."""
    python = virtualenv(tmp_path / "venv", *packages)
    host = pure_wheel(tmp_path, "host", files=host_files)
    user.run(UV, "pip", "install", "--offline", "--python", python, host).ok()
    wheel = pure_wheel(user.cwd, "mine", requires=["host", *packages], files=own_files)
    return run_api(user, f"build.publish({wheel.name!r})", python=str(python))


def test_a_package_finds_its_dependencys_files_through_sysconfig(user, tmp_path):
    init = "import sysconfig\nopen(sysconfig.get_path('purelib') + '/host/data.txt')"
    publish_beside(user, tmp_path, {"host/data.txt": ""}, {"mine.py": init}).ok()


@pytest.mark.parametrize("loads", [True, False])
def test_a_module_in_a_dependencys_package_may_use_what_that_loads(user, tmp_path, loads):
    load = "import ctypes\nctypes.CDLL(__path__[0] + '/libcore.so', ctypes.RTLD_GLOBAL)"
    core = shared_library(tmp_path / "lib", "libcore.so", "int core(void) { return 1; }")
    plugin = shared_library(tmp_path / "lib", "_C.so", module("_C", "core()", "int core(void);"))
    host = {"host/__init__.py": load if loads else "", "host/libcore.so": core}
    published = publish_beside(user, tmp_path, host, {"host/_C.so": plugin})
    if loads:
        published.ok()
    else:
        published.fails("host/_C.so won't load", "core")


@slow
def test_a_dependencys_package_may_need_torch_imported_first(user, tmp_path):
    load = "import ctypes\nctypes.CDLL('libc10.so')\n"  # Only torch knows where that is.
    load += "ctypes.CDLL(__path__[0] + '/libcore.so', ctypes.RTLD_GLOBAL)"
    core = shared_library(tmp_path / "lib", "libcore.so", "int core(void) { return 1; }")
    plugin = shared_library(tmp_path / "lib", "_C.so", module("_C", "core()", "int core(void);"))
    host = {"host/__init__.py": load, "host/libcore.so": core}
    publish_beside(user, tmp_path, host, {"host/_C.so": plugin}, f"torch=={version('torch')}").ok()


RENAMED = """
import importlib.util, sys
spec = importlib.util.spec_from_file_location("_C", __path__[0] + "/_C.so")
sys.modules["_C"] = importlib.util.module_from_spec(spec)
try:
    spec.loader.exec_module(sys.modules["_C"])
except ImportError:
    pass
"""
INITIALISES_ONCE = """
#include <Python.h>
static int execute(PyObject* module) {
  static int allowed = ALLOWED;
  if (allowed-- > 0) return 0;
  PyErr_SetString(PyExc_ImportError, "cannot initialise");
  return -1;
}
static PyModuleDef_Slot slots[] = {{Py_mod_exec, execute}, {0}};
static PyModuleDef module = {PyModuleDef_HEAD_INIT, "_C", .m_slots = slots};
PyMODINIT_FUNC PyInit__C(void) { return PyModuleDef_Init(&module); }
"""


@pytest.mark.parametrize("allowed", [1, 0])
def test_a_module_that_its_package_loads_under_another_name(user, tmp_path, allowed):
    extension = shared_library(tmp_path, "_C.so", INITIALISES_ONCE, f"-DALLOWED={allowed}")
    wheel = pure_wheel(
        user.cwd, "mine", files={"mine/__init__.py": RENAMED, "mine/_C.so": extension}
    )
    published = run_api(user, f"build.publish({wheel.name!r})")
    if allowed:
        published.ok()
    else:
        published.fails("import mine._C", "cannot initialise")


def test_a_string_for_a_list_of_patterns_is_one_pattern(user):
    shared_library(user.cwd, "a.so", "int gone(void); int a(void) { return gone(); }")
    assert "gone" in run_api(user, "build.publish('a.so', provided='host_*')").err


def test_one_name_for_two_wheels_is_refused(user):
    one, two = (pure_wheel(user.cwd, name).name for name in ("one", "two"))
    failed = run_api(user, f"build.publish({one!r}, name={one!r}, beside=[{two!r}])")
    assert "can't name 2 wheels" in failed.err and not (user.cwd / "build").exists()


def test_nested_blocks_do_not_wait_for_each_other(user):
    nested = run_api(user, "with kernsmith.building(name='own'): pass")
    assert nested.status == 1 and "fix: " in nested.err
