"""What is published loads where its user will load it; and nothing of the user's is lost."""

import json
import os
import shutil
import zipfile
from importlib.metadata import version as metadata_version

import pytest
from projects import answer, cmake_project, module, wheel_of
from support import User, clean_env, declare, needs, snapshot, write
from upstreams import UV

GPU = "gpu_library(gpu 80)\n"
DEP = {"dep.c": "int dep(void) { return 7; }"}
USES_DEP = {"body": "dep()", "declare": "int dep(void);"}


def test_a_target_finds_the_shared_library_that_it_links(user, tmp_path):
    source = {"a.c": "int dep(void);\nint entry(void) { return dep(); }"}
    declare(user.cwd, source, kind="c-library", more='libraries = ["dep"]\nlibrary-dirs = ["lib"]')
    write(user.cwd / "lib", DEP)
    user.run("gcc", "-shared", "lib/dep.c", "-o", "lib/libdep.so").ok()
    [artifact] = user("build-ex").ok().report["artifacts"]
    moved = shutil.move(user.cwd, tmp_path / "moved")
    user.cwd = moved
    assert answer(user, "build/one.so") == 7 and artifact["checks"] == ["symbols"]


@pytest.mark.parametrize(("kind", "name"), [("c-library", "a.c"), ("cuda-library", "a.cpp")])
def test_an_undefined_symbol_is_refused_unless_the_host_has_it(user, kind, name):
    source = {
        name: '#ifdef __cplusplus\nextern "C"\n#endif\nint host_call();\n'
        "int f() { return host_call(); }"
    }
    declare(user.cwd, source, kind=kind)
    user("build-ex").fails("host_call", "provided")
    assert not (user.cwd / "build/one.so").exists()
    for saying in ('provided = ["host_*"]', 'flags.link = ["-Wl,-z,undefs"]'):
        declare(user.cwd, source, kind=kind, more=saying)
        assert user("build-ex").ok().report["artifacts"][0]["unchecked"]


OUTSIDE = """
    add_library(dep SHARED dep.c)
    extension(a a.c)
    target_link_libraries(a dep)
    set_target_properties(a PROPERTIES INSTALL_RPATH ${CMAKE_BINARY_DIR})
"""
ONE_RUNPATH = """
    library(dep dep.c)
    foreach(name a b)
      extension(${name} ${name}.c)
      target_link_libraries(${name} dep)
    endforeach()
    set_target_properties(a PROPERTIES INSTALL_RPATH $ORIGIN)
"""
BROKEN_WHEELS = {
    "another PyInit": ("extension(_C m.c)", {"m.c": module("other")}, "", "exports PyInit_other"),
    "undefined symbol": (
        "library(ops m.c)",
        {"m.c": "int gone(void); int f(void) { return gone(); }"},
        "",
        "gone",
    ),
    "one RUNPATH": (
        ONE_RUNPATH,
        {**DEP, **{f"{n}.c": module(n, **USES_DEP) for n in "ab"}},
        "",
        "b.so won't load",
    ),
    "a build folder": (OUTSIDE, {**DEP, "a.c": module("a", **USES_DEP)}, "", "libdep.so"),
    "another arch": ("gpu_library(second 90)", {}, "", "libsecond.so lacks code for sm_80"),
    "false abi3": (
        "extension(m m.c)",
        {"m.c": module("m", "PyUnicode_New(0, 0)")},
        '[tool.scikit-build]\nwheel.py-api = "cp310"',
        "PyUnicode_New",
    ),
    "undeclared import": (
        "",
        {"small/__init__.py": "import pytest"},
        "",
        "No module named 'pytest'",
    ),
}


@pytest.mark.parametrize("what", BROKEN_WHEELS)
def test_an_unusable_wheel_is_refused(user, what):
    cmake, files, more, words = BROKEN_WHEELS[what]
    write(user.cwd, cmake_project(GPU + cmake, files, more))
    wheel_of(user).fails(words)
    assert not (user.cwd / "dist").exists()


@pytest.fixture(scope="module")
def doubtful(toolkit, tmp_path_factory):
    """A first build and a rerun of a wheel that has all that a user may mean."""
    cmake = """
        gpu_library(old 80)
        gpu_library(new 90)
        library(runtime r.c)
        target_link_libraries(runtime $ENV{CUDA_HOME}/lib64/libcudart.so)
        library(stack s.c)
        target_link_options(stack PRIVATE -Wl,-z,execstack)
        target_compile_options(stack PRIVATE -march=native)
    """
    files = {"r.c": "int cudaFree(void*); int f(void) { return cudaFree(0); }", "s.c": "int s;"}
    files["small/__init__.py"] = "raise RuntimeError('0 active drivers')"
    root = write(tmp_path_factory.mktemp("doubtful") / "work", cmake_project(cmake, files))
    user = User(root, clean_env(root.parent) | {"CUDA_HOME": toolkit.home})
    return [wheel_of(user, "--arch=8.0,9.0").ok() for _ in range(2)]


@pytest.mark.xdist_group("doubtful")
@pytest.mark.parametrize(
    "words",
    [
        "libold.so lacks code for sm_90",
        "libnew.so lacks code for sm_80",
        "libruntime.so needs libcudart",
        "libstack.so asks for an exec",
        "s.c is compiled with -march=native",
        "not checked: import small: it needs a GPU",
    ],
)
def test_what_the_user_may_mean_gets_a_warning_that_names_the_file(doubtful, words):
    assert all(words in each.text for each in doubtful)


@pytest.mark.slow
@needs("ccache")
def test_a_wheel_that_calls_torch_is_pinned_to_it(user):
    cmake = """
        library(ops ops.c)
        find_library(c10 c10 PATHS ${CMAKE_PREFIX_PATH} ENV CMAKE_PREFIX_PATH
                     PATH_SUFFIXES torch/lib)
        target_link_libraries(ops ${c10})
    """
    symbol = "_ZN3c1018GetCurrentNUMANodeEv"
    calls = f"int {symbol}(void); int f(void) {{ return {symbol}(); }}"
    files = cmake_project(GPU + cmake, {"ops.c": calls}, dependencies='["torch", "six"]')
    files["pyproject.toml"] = files["pyproject.toml"].replace('core"]', 'core", "torch"]')
    write(user.cwd, files)

    builds = []

    def requires():
        builds.append(built := wheel_of(user).ok())
        assert [each for each in built.report["warnings"] if "minor version" not in each] == []
        metadata = zipfile.ZipFile(built.report["artifacts"][0]["path"]).read(
            "small-1.0.dist-info/METADATA"
        )
        return {line[15:] for line in metadata.decode().splitlines() if "Requires-Dist" in line}

    release = ".".join(metadata_version("torch").split(".")[:2])
    assert requires() == {"six", f"torch=={release}.*"}
    write(user.cwd, {"ops.c": "int f;"})
    assert requires() == {"six", "torch"}
    assert {"archs", "symbols", "import small"} <= {*builds[0].report["artifacts"][0]["checks"]}


def test_a_renamed_target_is_named_and_clean_still_finds_it(user):
    declare(user.cwd, {"a.c": "int a;"}, "old", "c-library")
    user("build-ex").ok()
    declare(user.cwd, {"a.c": "int a;"}, "new", "c-library")
    assert "old.so any more" in user("build-ex").ok().err
    user("clean", "--keep-artifacts").ok()
    assert (
        sorted(os.listdir(user.cwd / "build")) == ["new.so", "old.so"]
        and not (user.cwd / ".kernsmith").exists()
    )
    user("clean").ok()
    assert os.listdir(user.cwd / "build") == []


@pytest.mark.slow
@pytest.mark.parametrize("is_activated", [True, False])
def test_what_the_user_put_in_the_work_virtualenv_stays(user, is_activated):
    write(user.cwd, cmake_project(GPU))
    wheel_of(user).ok()
    venv = user.cwd / ".kernsmith/kernels_wheel/venv"
    user.run(UV, "pip", "install", "--python", venv, "six").ok()
    write(venv, {"notes.txt": "mine"})
    project = user.cwd / "pyproject.toml"
    project.write_text(project.read_text().replace('core"]', 'core", "idna"]'))
    wheel_of(user, VIRTUAL_ENV=venv if is_activated else None).ok()
    user.run(venv / "bin/python", "-c", "import six, idna").ok()
    assert (venv / "notes.txt").exists()


def test_clean_in_one_tree_leaves_another_that_shares_its_work_folder(user, tmp_path):
    user.env["KERNSMITH_WORK_DIR"] = tmp_path / "shared"
    trees = [declare(user.cwd / name, {"a.c": "int a;"}, kind="c-library") for name in "ab"]
    for tree in trees:
        user("build-ex", cwd=tree).ok()
    for tree, left in zip(trees, ([False, True], [False, False]), strict=True):
        user("clean", cwd=tree).ok()
        assert [(each / "build/one.so").exists() for each in trees] == left


def test_a_report_replaces_only_a_report(user):
    before = snapshot(declare(user.cwd, {"a.c": "int a;"}, kind="c-library"))
    user.run("kernsmith", "build-ex", "--report=pyproject.toml").fails("is not a report")
    assert snapshot(user.cwd) == before


def test_a_run_with_a_wrong_setting_replaces_the_report(user):
    more = '[tool.kernsmith]\nreport = "r.json"'
    declare(user.cwd, {"a.c": "int a;"}, kind="c-library", more=more)
    for flags, status in (([], "ok"), (["--jobs=many"], "failed")):
        user.run("kernsmith", "build-ex", *flags)
        assert json.loads((user.cwd / "r.json").read_text())["status"] == status
