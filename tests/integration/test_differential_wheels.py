"""Random moves, and after each, `wheel` or `install` with its usual reuse beside a clean one.

KERNSMITH_TEST_WHEEL_STEPS sets the steps for each backend and command, and KERNSMITH_TEST_SEED picks
other moves.
"""

import os
import random
import shutil
from pathlib import Path

import pytest
from projects import members, module, pure_wheel
from support import REPO, append, clean_env, needs, snapshot, virtualenv, write
from upstreams import commit, git

pytestmark = needs("ccache", "make", "pkg-config")
STEPS = int(os.environ.get("KERNSMITH_TEST_WHEEL_STEPS", "2"))
SEED = os.environ.get("KERNSMITH_TEST_SEED", "0")

# Each backend finds out the same things in its own way, and hands them to this file.
PART = """#include <outside.h>
#if __has_include(<optional.h>)
int optional = 1;
#endif
int patched = 0;
int values[] = {OUTSIDE, LEVEL + 0, TOOL, PACKAGE + 0, EXTRA + 0, %d};
const char *history = "HISTORY" TAG;
"""
PATCH = "--- a/m.c\n+++ b/m.c\n@@ -1,2 +1,3 @@\n+int patched%d = 1;\n \n #include <Python.h>\n"
SETUP = """
import os, subprocess, ks_tool
from setuptools import Extension, setup

def output(command):
    return subprocess.run(command, shell=True, capture_output=True, text=True).stdout.strip()
"""
WITH_SETUPTOOLS = """
macros = {
    "LEVEL": os.environ.get("LEVEL", ""),
    "TOOL": str(ks_tool.VALUE),
    "PACKAGE": output("pkg-config --variable=value ks_package"),
    "EXTRA": open(os.environ["EXTRA_FILE"]).read(),
    "TAG": '"%s"' % output("git describe --tags --abbrev=0"),
}
extension = Extension("mine._C", ["m.c", "part.c"], define_macros=[*macros.items()])
setup(name="mine", version="1.0", packages=["mine"], ext_modules=[extension])
"""
WITH_MAKE = """
subprocess.run(["make", f"TOOL={ks_tool.VALUE}"], check=True)
setup(name="mine", version="1.0", packages=["mine"], package_data={"": ["*.so"]},
      ext_modules=[Extension("mine._C", ["m.c"])])
"""
MAKEFILE = """
DEFINES = -DLEVEL=$(LEVEL) -DTOOL=$(TOOL) -DEXTRA=$(shell cat $(EXTRA_FILE))
DEFINES += -DPACKAGE=$(shell pkg-config --variable=value ks_package)
DEFINES += -DTAG='"$(shell git describe --tags --abbrev=0)"'
mine/libpart.so: part.c
\t$(CC) $(CFLAGS) $(DEFINES) -shared -fPIC part.c -o $@
"""
CMAKE = """
cmake_minimum_required(VERSION 3.26)
project(mine LANGUAGES C)
include(ExternalProject)
function(ask name)
  execute_process(COMMAND ${ARGN} OUTPUT_VARIABLE answer OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET
                  WORKING_DIRECTORY ${CMAKE_SOURCE_DIR})
  set(${name} "${answer}" PARENT_SCOPE)
endfunction()
ask(TOOL ${Python_EXECUTABLE} -c "print(__import__('ks_tool').VALUE)")
ask(PACKAGE pkg-config --variable=value ks_package)
ask(TAG git describe --tags --abbrev=0)
file(READ $ENV{EXTRA_FILE} EXTRA)
ExternalProject_Add(part SOURCE_DIR ${CMAKE_SOURCE_DIR}/external BINARY_DIR ${CMAKE_BINARY_DIR}/part
  CMAKE_ARGS -DTOOL=${TOOL} -DPACKAGE=${PACKAGE} -DTAG=${TAG} -DEXTRA=${EXTRA} INSTALL_COMMAND "")
install(FILES ${CMAKE_BINARY_DIR}/part/libpart.so DESTINATION mine)
add_library(_C MODULE m.c)
set_target_properties(_C PROPERTIES PREFIX "")
target_include_directories(_C PRIVATE ${PYTHON_INCLUDE_DIR})
install(TARGETS _C DESTINATION mine)
"""
EXTERNAL = """
cmake_minimum_required(VERSION 3.26)
project(part LANGUAGES C)
add_library(part SHARED ../part.c)
target_compile_definitions(part PRIVATE LEVEL=0$ENV{LEVEL} TOOL=${TOOL} PACKAGE=0${PACKAGE}
                           EXTRA=${EXTRA} TAG="${TAG}")
"""
SETUPTOOLS = '[build-system]\nrequires = ["setuptools", "ks_tool"]\n'
SCIKIT_BUILD = """
[build-system]
requires = ["scikit-build-core", "ks_tool"]
build-backend = "scikit_build_core.build"
[project]
name = "mine"
version = "1.0"
"""
BACKENDS = {
    "setuptools": {"pyproject.toml": SETUPTOOLS, "setup.py": SETUP + WITH_SETUPTOOLS},
    "make": {"pyproject.toml": SETUPTOOLS, "setup.py": SETUP + WITH_MAKE, "Makefile": MAKEFILE},
    "scikit-build": {
        "pyproject.toml": SCIKIT_BUILD,
        "CMakeLists.txt": CMAKE,
        "external/CMakeLists.txt": EXTERNAL,
    },
}


class Differs(AssertionError):
    pass


class World:
    """A project, and all around it that its build reads."""

    def __init__(self, user, folder, backend, command):
        self.user, self.folder, self.command = user, folder, command
        self.tree = write(user.cwd / "mine", BACKENDS[backend])
        write(self.tree, {"m.c": module("_C"), "mine/__init__.py": ""})
        self.edit_source(1)
        commit(self.tree, "v1")
        self.edit_outside_header(1)
        self.edit_file_that_a_variable_names(1)
        self.releases = 0
        self.release_build_requirement(1)
        self.flags = ["--arch=8.0"]
        self.env = {
            "CPATH": f"{folder}/first:{folder}/second",
            "PKG_CONFIG_PATH": folder / "packages",
            "EXTRA_FILE": folder / "extra",
            "UV_FIND_LINKS": folder / "links",
        }
        self.target = virtualenv(folder / "target")
        self.outcomes = []

    def run(self, python, *flags, **env):
        variables = self.env | env
        return self.user(
            self.command, "./mine", f"--python={python}", *self.flags, *flags, **variables
        )

    def result(self, python, *flags, **env):
        outcome = self.run(python, *flags, **env).ok()
        if self.command == "wheel":
            return outcome, members(outcome.wheel)
        [package] = python.parents[1].glob("lib/*/site-packages/mine")
        return outcome, {
            name: data for name, data in snapshot(package).items() if "pyc" not in name
        }

    def compare(self):
        outcome, usual = self.result(self.target)
        scratch = self.folder / "clean"
        shutil.rmtree(scratch, ignore_errors=True)
        home = {"KERNSMITH_HOME": clean_env(scratch)["KERNSMITH_HOME"]}
        flags = ["--cache=none", f"--output-dir={scratch}/dist"]
        _, clean = self.result(virtualenv(scratch / "target"), *flags, **home)
        if usual != clean:
            raise Differs([name for name in usual | clean if usual.get(name) != clean.get(name)])
        was_built = "Build the wheel" in [step["name"] for step in outcome.report["steps"]]
        self.outcomes.append("built" if was_built else "reused")

    def edit_source(self, value):
        write(self.tree, {"part.c": PART % value})

    def edit_outside_header(self, value):
        write(self.folder, {"second/outside.h": f"#define OUTSIDE {value}"})

    def shadow_outside_header(self, value):
        self.toggle("first/outside.h", f"#define OUTSIDE 1{value}")

    def toggle_optional_header(self, _):
        self.toggle("second/optional.h", "")

    def toggle_system_package(self, value):
        self.toggle(
            "packages/ks_package.pc", f"value={value}\nName: k\nDescription: k\nVersion: 1\n"
        )

    def toggle(self, name, text):
        path = self.folder / name
        path.unlink() if path.exists() else write(self.folder, {name: text})

    def edit_file_that_a_variable_names(self, value):
        write(self.folder, {"extra": str(value)})

    def set_projects_variable(self, value):
        self.env["LEVEL"] = value

    def set_compilers_variable(self, value):
        self.env["CFLAGS"] = f"-Dpatched=patched{value}0"

    def set_unrelated_variable(self, value):
        self.env["UNRELATED"] = value

    def release_build_requirement(self, value):
        self.releases += 1
        self.rebuild_build_requirement(value)

    def rebuild_build_requirement(self, value):
        files = {"ks_tool.py": f"VALUE = {value}"}
        pure_wheel(self.folder / "links", "ks_tool", str(self.releases), files=files)

    def move_tag(self, value):
        git(self.tree, "tag", "--delete", *git(self.tree, "tag").split())
        git(self.tree, "tag", f"v{value}")

    def commit(self, value):
        write(self.tree, {"notes": git(self.tree, "rev-parse", "HEAD")})
        git(self.tree, "add", "--all")
        git(self.tree, "commit", "--quiet", "--message=More")

    def change_patch(self, value):
        (self.user.cwd / "fix.patch").write_text(PATCH % value)
        self.flags[1:] = ["--patch=fix.patch"] * (value > 1)

    def check_another_source_first(self, value):
        self.edit_source(value)
        self.user("wheel", "./mine", "--check", *self.flags, **self.env).ok()

    def fail_first(self, value):
        append(self.folder / "second/outside.h", "\n#error broken")
        (self.folder / "first/outside.h").unlink(missing_ok=True)
        self.run(self.target).fails()
        self.edit_outside_header(value)

    def delete_output(self, _):
        shutil.rmtree(self.user.cwd / "dist", ignore_errors=True)

    def clean(self, _):
        self.user("clean").ok()

    def change_nothing(self, _):
        pass


_NO_MOVES = ("run", "result", "compare", "toggle")
MOVES = [name for name in vars(World) if name[0] != "_" and name not in _NO_MOVES]
IN_CI = [("setuptools", "install"), ("make", "wheel")]
RUNS = [
    pytest.param(backend, command, marks=[pytest.mark.slow] * ((backend, command) not in IN_CI))
    for backend in BACKENDS
    for command in ("wheel", "install")
]


@pytest.mark.parametrize(("backend", "command"), RUNS)
def test_a_reused_wheel_equals_a_clean_builds(user, tmp_path, backend, command):
    dice = random.Random(f"{SEED} {backend} {command}")
    world = World(user, tmp_path, backend, command)
    world.run(world.target).ok()
    moves = [move for _ in range(STEPS) for move in dice.sample(MOVES, len(MOVES))][:STEPS]
    for move in moves:
        # Values are few, so that the moves often come back to what the store has seen.
        value = dice.randint(1, 3)
        print(move, value)
        getattr(world, move)(value)
        world.compare()
    print({outcome: world.outcomes.count(outcome) for outcome in world.outcomes})
    assert not world.run(world.target).ok().report["steps"]


# Each is broken by one replacement in one file, and shown to be by one move.
MECHANISMS = {
    "the variables that a script names": (
        ("builds/reuse/variables.py", "scripts |= program.read", "pass"),
        ("make", "set_projects_variable"),
    ),
    "the variables that Python reads": (
        ("builds/reuse/variables.py", "names |= program.python_variables", "pass"),
        ("setuptools", "set_projects_variable"),
    ),
    "the variables that CMake reads": (
        ("builds/reuse/variables.py", "names |= program.variables", "pass"),
        ("scikit-build", "set_projects_variable"),
    ),
    "the files that any program reads": (
        (
            "builds/reuse/recording.py",
            "for path in program.read - program.listed:",
            "for path in ():",
        ),
        ("make", "edit_outside_header"),
    ),
    "the names that a compile has sought": (
        ("builds/reuse/recording.py", "in read.folders.items():", "in ():"),
        ("setuptools", "toggle_optional_header"),
    ),
    "the runs of git": (
        ("builds/reuse/git_use.py", "inputs.add(HISTORY)", "pass"),
        ("setuptools", "move_tag"),
    ),
    "the releases of build requirements": (
        ("builds/reuse/recording.py", "in self._used_releases().items():", "in ():"),
        ("setuptools", "release_build_requirement"),
    ),
}


@pytest.mark.parametrize(
    "mechanism",
    [pytest.param(name, marks=[pytest.mark.slow] * bool(at)) for at, name in enumerate(MECHANISMS)],
)
def test_the_comparison_fails_without_any_one_mechanism(user, tmp_path, mechanism):
    (name, old, new), (backend, move) = MECHANISMS[mechanism]
    file = Path(shutil.copytree(REPO / "src", tmp_path / "src"), "kernsmith", name)
    assert old in file.read_text()
    file.write_text(file.read_text().replace(old, new))
    user.env["PYTHONPATH"] = tmp_path / "src"
    world = World(user, tmp_path, backend, "wheel")
    world.run(world.target).ok()
    getattr(world, move)(2)
    with pytest.raises(Differs):
        world.compare()
