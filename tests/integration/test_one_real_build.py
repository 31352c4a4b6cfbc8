"""A backend builds once, with real objects. What is done ahead of it changes only the time."""

import sys

import pytest
from projects import KERNEL, answer, cmake_project, members, module, setup_project, unpacked
from support import needs, write

EXTENSIONS = """
import os
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
extensions = [
    Extension(f"mine.{{name}}", [f"{{name}}.c", "../shared.c"], define_macros=[("VALUE", value)])
    for name, value in [("a", "1"), ("b", "2"), ("c", "3")]
]
class Build(build_ext):
    pass
{more}
setup(name="mine", version="1", packages=["mine"], ext_modules=extensions,
      cmdclass=dict(build_ext=Build))
"""


def extensions(user, more=""):
    """Three modules that each compile one shared file, from above the project, in their own way."""
    files = {f"mine/{name}.c": module(name) for name in "abc"}
    files["mine/setup.py"] = EXTENSIONS.format(more=more)
    files |= {"mine/mine/__init__.py": "", "shared.c": "int entry(void) { return VALUE; }\n"}
    write(user.cwd / "tree", files)
    user.run("git", "init", "--quiet", "tree").ok()
    user.run("git", "-C", "tree", "add", ".").ok()
    return user.cwd / "tree/mine"


def build(user, tree, *flags, **env):
    return user("wheel", tree, "--arch=8.9", *flags, **env)


def checked(outcome):
    return sorted(path.rpartition("/")[2] for path in outcome.ok().report["results"]["checked"])


def compiler(tmp_path, script):
    """A gcc that runs a line of shell before each real compile."""
    path = tmp_path / "gcc"
    path.write_text(f'#!/bin/sh\ncase "$*" in *" -c "*) {script};; esac\nexec gcc "$@"\n')
    path.chmod(0o755)
    return path


def test_extensions_that_share_a_source_compile_together_and_once(user, tmp_path):
    tree = extensions(user)
    # Each compile waits until those of all three extensions have begun.
    wait = f"""case "$*" in *VALUE=*) touch {tmp_path}/began.$$
        for _ in $(seq 200); do [ $(ls {tmp_path}/began.* | wc -l) -ge 6 ] && break; sleep 0.1; done
        ls {tmp_path}/began.* | wc -l >> {tmp_path}/seen;; esac"""
    built = build(user, tree, "--jobs=6", "--cache=none", CC=compiler(tmp_path, wait)).ok()
    assert (tmp_path / "seen").read_text().split() == ["6"] * 6
    libraries = sorted(unpacked(built.wheel, tmp_path / "out").glob("mine/*.so"))
    assert [answer(user, library) for library in libraries] == [1, 2, 3]


def test_only_an_edited_file_compiles_and_a_check_lists_just_that(user):
    tree = extensions(user)
    assert checked(build(user, tree, "--check")) == ["a.c", "b.c", "c.c", *["shared.c"] * 3]
    build(user, tree).ok()
    write(tree, {"b.c": module("b") + "int more;\n"})
    assert checked(build(user, tree, "--check")) == ["b.c"]
    assert build(user, tree).ok().compiled == ["b"]


def test_objects_are_where_a_project_looks_for_them(user):
    more = """
class Build(build_ext):
    def build_extensions(self):
        super().build_extensions()
        assert all(os.path.exists(f"{self.build_temp}/{name}.o") for name in "abc")
"""
    build(user, extensions(user, more)).ok()


def test_an_optional_extension_may_fail(user):
    tree = extensions(user, "extensions[1].optional = True")
    write(tree, {"b.c": "#include <nowhere.h>\n"})
    build(user, tree, "--check").ok()
    modules = [name.partition(".")[0] for name in members(build(user, tree).ok().wheel)]
    assert sorted(modules) == ["mine/__init__", "mine/a", "mine/c"]


@pytest.mark.slow
def test_setuptools_stops_at_a_missing_header_before_any_other_compile(user):
    tree = extensions(user)
    write(tree, {"c.c": "#include <nowhere.h>\n"})
    build(user, tree, "--check").fails("nowhere.h")
    assert build(user, tree).fails("nowhere.h").compiled == []
    write(tree, {"c.c": "only a compiler would mind this"})
    assert build(user, tree, "--check").ok().report["status"] == "checked"
    assert not (user.cwd / "dist").exists()
    build(user, tree).fails("c.c")


def test_ninja_stops_at_a_missing_header_before_any_other_compile(user):
    files = {f"{name}.c": f"int {name};\n" for name in "abcde"} | {"z.c": "#include <nowhere.h>\n"}
    tree = write(user.cwd / "mine", cmake_project(f"library(all_of {' '.join(files)})", files))
    (tree / "k.cu").unlink()
    build(user, tree, "--check", "--jobs=1").fails("nowhere.h")
    assert build(user, tree, "--jobs=1").fails("nowhere.h").compiled == []


@pytest.mark.slow
def test_a_header_that_the_graph_generates_is_not_missing(user):
    cmake = """
        add_executable(generate generate.c)
        add_custom_command(OUTPUT made.h COMMAND generate > made.h DEPENDS generate)
        library(uses uses.c made.h)
        target_include_directories(uses PRIVATE ${CMAKE_BINARY_DIR})
        gpu_library(gpu 89)
    """
    files = {
        "generate.c": '#include <stdio.h>\nint main(void) { puts("#define MADE 5"); }\n',
        "uses.c": "#include <made.h>\nint entry(void) { return MADE; }\n",
    }
    tree = write(user.cwd / "mine", cmake_project(cmake, files))
    check = build(user, tree, "--check", "--jobs=1")
    assert checked(check) == ["generate.c", "k.cu"] and "Not checked: " in check.out
    site = unpacked(build(user, tree).ok().wheel, user.cwd / "out")
    assert answer(user, site / "small/libuses.so") == 5


@pytest.mark.slow
def test_an_external_projects_library_is_real(user):
    cmake = """
        include(ExternalProject)
        ExternalProject_Add(inner SOURCE_DIR ${CMAKE_SOURCE_DIR}/inner BINARY_DIR inner
                            INSTALL_COMMAND "")
        install(FILES ${CMAKE_BINARY_DIR}/inner/libinner.so DESTINATION small)
        gpu_library(gpu 89)
    """
    inner = "cmake_minimum_required(VERSION 3.26)\nproject(inner CXX)\n"
    files = {
        "inner/CMakeLists.txt": inner + "add_library(inner SHARED inner.cpp)\n",
        "inner/inner.cpp": 'extern "C" int entry() { return 7; }\n',
    }
    tree = write(user.cwd / "mine", cmake_project(cmake, files))
    assert checked(build(user, tree, "--check")) == ["inner.cpp", "k.cu"]
    site = unpacked(build(user, tree).ok().wheel, user.cwd / "out")
    assert answer(user, site / "small/libinner.so") == 7


@needs("make")
def test_a_check_leaves_no_object_for_make_to_trust(user, tmp_path):
    rules = "".join(f"{tmp_path}/{name}.o: {name}.cpp\n\t$(CXX) -c $< -o $@\n" for name in "xy")
    files = {"x.cpp": "int x;\n", "y.cpp": "int y;\n"}
    files["Makefile"] = f"all: {tmp_path}/x.o {tmp_path}/y.o\n{rules}"
    before = "import sys\nif 'bdist_wheel' in sys.argv: output('make', check=True)"
    tree = setup_project(user.cwd / "mine", files, before=before)
    check = build(user, tree, "--check")
    assert checked(check) == ["x.cpp", "y.cpp"] and not list(tmp_path.glob("*.o"))
    assert "whether it compiles for the GPU at all" in check.report["results"]["unchecked"]


def test_a_probe_in_the_build_folder_gets_its_true_answer(user):
    probe = """
os.makedirs("build", exist_ok=True)
for name, text in [("yes", "int yes;"), ("no", "int no = undeclared;")]:
    pathlib.Path(f"build/{name}.cpp").write_text(text)
    failed = output(f"$CXX -c build/{name}.cpp -o build/{name}.o").returncode
    assert bool(failed) == (name == "no")
"""
    tree = setup_project(user.cwd / "mine", before=probe)
    assert checked(build(user, tree, "--check")) == ["k.cu"]
    build(user, tree).ok()


def test_a_check_compiles_nothing_of_a_one_step_build(user):
    before = "import sys\nif 'bdist_wheel' in sys.argv: output('nvcc -shared k.cu m.c -o k.so', check=True)"
    tree = setup_project(user.cwd / "mine", {"m.c": "int m;\n"}, before=before)
    assert checked(build(user, tree, "--check")) == ["k.cu", "m.c"]


def test_a_check_refuses_a_build_that_has_fallen_back_to_the_cpu(user):
    tree = extensions(user)
    write(tree, {"unused.cu": KERNEL})
    build(user, tree, "--check").fails("holds no GPU code")
    other = write(user.cwd / "other", cmake_project("library(a a.c)", {"a.c": "int a;\n"}))
    build(user, other, "--check").fails("holds no GPU code")


def test_a_workaround_for_the_link_compiles_nothing_again(user):
    tree = setup_project(user.cwd / "mine", libraries=["cuda"])
    built = build(user, tree, "--cache=none").ok()
    assert "driver-stub" in built.report["workarounds"] and built.compiled == ["k.cu", "m"]


@pytest.mark.slow
def test_a_second_build_writes_a_compiles_side_files_again(user):
    before = """
import sys
if "bdist_wheel" in sys.argv:
    output("nvcc --fdevice-time-trace trace -c k.cu -o traced.o", check=True)
    assert os.path.exists("trace.json")
"""
    tree = setup_project(user.cwd / "mine", before=before)
    build(user, tree).ok()
    write(tree, {"mine/more.py": ""})
    build(user, tree).ok()


TORCH_EXTENSIONS = """
from setuptools import setup
from torch.utils.cpp_extension import BuildExtension, CUDAExtension
setup(name="mine", version="1", cmdclass=dict(build_ext=BuildExtension), ext_modules=[
    CUDAExtension(name, [f"{name}.cu", "shared.cpp"], extra_compile_args=[f"-DVALUE={value}"])
    for name, value in [("a", 1), ("b", 2)]
])
"""


@pytest.mark.slow
def test_torchs_extensions_are_previewed_and_then_compile_once(user, tmp_path):
    files = {"setup.py": TORCH_EXTENSIONS, "shared.cpp": 'extern "C" int entry() { return VALUE; }'}
    files |= {"a.cu": module("a") + KERNEL, "b.cu": "#include <nowhere.h>\n"}
    tree = write(user.cwd / "mine", files)
    flags = [f"--python={sys.executable}", "--cache=none"]
    slow = "constexpr int spin(int n) { for (int i = 0; i < 200000; i++) n ^= i; return 1; }\n"
    slow += "".join(f"static_assert(spin({number}));\n" for number in range(500))
    write(tree, {"shared.cpp": slow})  # It takes about a minute, unless it is stopped.
    for jobs in (1, 2, 4):  # With a preview of every file, of the extensions alone, and with none.
        failed = build(user, tree, *flags, f"--jobs={jobs}", f"--work-dir={tmp_path}/failing")
        assert "shared" not in failed.fails("nowhere.h").compiled
    write(tree, {"shared.cpp": files["shared.cpp"]})
    write(tree, {"b.cu": module("b") + KERNEL})
    assert checked(build(user, tree, *flags, "--check")) == ["a.cu", "b.cu", *["shared.cpp"] * 2]
    built = build(user, tree, *flags).ok()
    assert built.compiled == ["a", "b", "shared", "shared"]
    libraries = sorted(unpacked(built.wheel, tmp_path / "out").glob("*.so"))
    call = "import ctypes, sys, torch; print([ctypes.CDLL(each).entry() for each in sys.argv[1:]])"
    assert user.run(sys.executable, "-c", call, *libraries).ok().out == "[1, 2]\n"
