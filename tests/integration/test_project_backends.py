"""What a project needs comes from its backend, and each kind of backend builds."""

import platform
from pathlib import Path

import pytest
from projects import KERNEL, cmake_project, module, noted, sdist_on_index, setup_project
from support import needs, python_with_torch, virtualenv, write

slow = pytest.mark.slow

MESON = """
project('mine', 'c')
nvcc = [find_program('nvcc'), '-Xcompiler=-fPIC', '-c', '@INPUT@', '-o', '@OUTPUT@']
kernel = custom_target('k', input: 'k.cu', output: 'k.o', command: nvcc)
python = import('python').find_installation(pure: false)
python.extension_module('_C', 'm.c', kernel, install: true, subdir: 'mine',
                        link_args: ['-LHOME/lib64', '-lcudart_static', '-lstdc++'])
"""
HATCH = """
import os, subprocess
from hatchling.builders.hooks.plugin.interface import BuildHookInterface
class Hook(BuildHookInterface):
    def initialize(self, version, data):
        subprocess.run("nvcc -shared -Xcompiler=-fPIC k.cu -o mine/libk.so".split(), check=True)
        data.update(infer_tag=True, pure_python=False, artifacts=["mine/libk.so"])
"""


def build(user, *flags, **env):
    return user("wheel", "mine", *(flags or ["--arch=8.9"]), **env)


def codes(outcome):
    [held] = outcome.ok().archs.values()
    return held


@pytest.mark.parametrize("backend", ["meson-python mesonpy", "hatchling hatchling.build"])
def test_meson_and_hatchling_build_for_the_named_arch(user, toolkit, backend):
    package, entry = backend.split()
    config = f'[build-system]\nrequires = ["{package}"]\nbuild-backend = "{entry}"\n'
    config += '[project]\nname = "mine"\nversion = "1"\n[tool.hatch.build.hooks.custom]\n'
    files = {"pyproject.toml": config, "hatch_build.py": HATCH, "mine/__init__.py": ""}
    files |= {"meson.build": MESON.replace("HOME", str(toolkit.home))}
    write(user.cwd / "mine", {**files, "k.cu": KERNEL, "m.c": module("_C")})
    assert codes(build(user)) == ["sm_89"]


def test_scikit_build_core_builds_for_the_named_arch(user):
    write(user.cwd / "mine", cmake_project("gpu_library(gpu 80)"))
    assert codes(build(user)) == ["sm_89"]


def test_the_backends_warnings_go_to_the_log(user):
    setup_project(user.cwd / "mine", before="import warnings; warnings.warn('an old ' + 'habit')")
    outcome = build(user).ok()
    assert "an old habit" not in outcome.text
    assert "an old habit" in Path(outcome.report["log"]).read_text()


ROCM_SETUP = """
import subprocess
from setuptools import Extension, setup
subprocess.run("hipcc -fPIC -c k.hip -o k.o".split(), check=True)
extension = Extension("_C", ["m.c"], extra_objects=["k.o"], libraries=["amdhip64"])
setup(name="mine", version="1", ext_modules=[extension])
"""


@needs("hipcc")
def test_a_setup_py_project_for_rocm_builds_with_hipcc(user):
    kernel = "#include <hip/hip_runtime.h>\n" + KERNEL
    write(user.cwd / "mine", {"setup.py": ROCM_SETUP, "k.hip": kernel, "m.c": module("_C")})
    built = build(user, "--rocm", PYTORCH_ROCM_ARCH="gfx90a")
    assert codes(built) == ["gfx90a"] and built.compiled


ASKING_BACKEND = """
    from setuptools.build_meta import *
    def get_requires_for_build_wheel(config_settings=None):
        return ["six"]
"""


@slow
def test_a_backend_may_ask_for_more(user):
    system = 'requires = ["setuptools"]\nbuild-backend = "asking"\nbackend-path = ["."]'
    files = {"asking.py": ASKING_BACKEND, "pyproject.toml": f"[build-system]\n{system}"}
    setup_project(user.cwd / "mine", files, before="import six")
    build(user).ok()


@slow
def test_a_name_in_setup_cfg_finds_the_projects_table(user):
    code = "dict(name='an_extension')\ndel more['name']\nnote('switch', os.environ.get('SWITCH'))"
    tree = setup_project(user.cwd / "mine", {"setup.cfg": "[metadata]\nname = real"}, before=code)
    script = (tree / "setup.py").read_text().replace("dict(name='mine'", "dict(name=None")
    config = '[tool.kernsmith.projects.real]\nenv = { SWITCH = "on" }'
    write(user.cwd, {"pyproject.toml": config, "mine/setup.py": script})
    assert noted(build(user).wheel, "switch") == "on"


@slow
def test_torch_may_be_imported_through_a_helper(user, tmp_path):
    python = python_with_torch(tmp_path / "venv", "2.11.0", "13.0")
    files = {"helper.py": "import torch.version\nversion = torch.version.__version__"}
    setup_project(user.cwd / "mine", files, before="import helper\nnote('seen', helper.version)")
    assert noted(build(user, "--arch=8.9", f"--python={python}").wheel, "seen") == "2.11.0"


@slow
@pytest.mark.parametrize(
    ("at_build", "at_run"), [("torch==2.8.0", "torch"), ("torch", "torch<2.9")]
)
def test_a_torch_outside_the_projects_bounds_gets_a_warning(user, tmp_path, at_build, at_run):
    python = python_with_torch(tmp_path / "venv", "2.11.0", "13.0")
    system = f'[build-system]\nrequires = ["setuptools", "{at_build}"]'
    setup_project(user.cwd / "mine", {"pyproject.toml": system, "k.cu": "oops"}, requires=[at_run])
    warnings = build(user, "--arch=8.9", f"--python={python}").fails("k.cu").report["warnings"]
    assert any(max(at_build, at_run, key=len) in warning for warning in warnings)


def test_with_no_torch_chosen_the_newest_within_the_bounds_is_taken(user, tmp_path):
    config = '[build-system]\nrequires = ["setuptools", "torch<2.13"]\n[project]\nname = "mine"'
    setup_project(user.cwd / "mine", {"pyproject.toml": config})
    python = virtualenv(tmp_path / "venv")
    assert build(user, "--arch=8.9", f"--python={python}", "--dry-run").setting("torch") == "2.12"


VERSION = platform.python_version()
INVALID_BOUNDS = [">=3.6.*", "3.10"]  # uv repairs the first until 0.14, and never the second.


@slow
@pytest.mark.parametrize("bound", [f"=={VERSION}", f">={VERSION}", *INVALID_BOUNDS])
def test_requires_python_never_costs_a_release_in_silence(user, bound):
    index = user.cwd / "index"
    sdist_on_index(index, "ksdemo", "1.0", "raise ValueError('the older one')")
    url = sdist_on_index(index, "ksdemo", "2.0", "raise ValueError('the newest')", bound)
    outcome = user("wheel", "ksdemo", "--arch=8.9", UV_INDEX=url)
    warnings = "\n".join(outcome.report["warnings"])
    if bound in INVALID_BOUNDS and f"Requires-Python: {bound}" in warnings:
        outcome.fails("the older one")
    else:
        outcome.fails("the newest")


RUNS_CMAKE = """
arguments = [word for word in os.environ.get("CMAKE_ARGS", "").split(" ") if word]
subprocess.run(["cmake", "-S.", "-Bbuilt", *arguments], check=True)
subprocess.run(BUILD, check=True)
"""
WITH_CUDA = """
    cmake_minimum_required(VERSION 3.24)
    project(mine CUDA)
    add_library(k SHARED own/k.cu)
    set_target_properties(k PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${CMAKE_SOURCE_DIR}/mine)
    file(WRITE ${CMAKE_SOURCE_DIR}/mine/note_cmake.py "'${CMAKE_CUDA_ARCHITECTURES} ${MINE}'")
"""
PACKS_THE_LIBRARY = """
from setuptools import Distribution
Distribution.has_ext_modules = lambda _: True
setup(name="mine", version="1", packages=["mine"], package_data={"mine": ["*.so"]})
"""


def cmake_in_setup_py(user, command=("cmake", "--build", "built")):
    script = "import os, subprocess\nfrom setuptools import setup\n"
    script += RUNS_CMAKE.replace("BUILD", repr(command)) + PACKS_THE_LIBRARY
    files = {"setup.py": script, "CMakeLists.txt": WITH_CUDA, "own/k.cu": KERNEL}
    write(user.cwd / "mine", {**files, "mine/__init__.py": ""})


@slow
@needs("make")
def test_setup_py_may_run_cmake_and_then_make(user):
    cmake_in_setup_py(user, ["make", "-Cbuilt"])
    build(user).ok()


@slow
def test_setup_py_may_split_cmake_args_at_spaces(user):
    cmake_in_setup_py(user)
    assert noted(build(user, "--arch=8.0,8.9").wheel, "cmake") == "80-real;89-real "


@slow
def test_cmake_args_in_a_projects_env_are_kept(user):
    config = '[tool.kernsmith.projects.mine]\nenv = { CMAKE_ARGS = "-DMINE=1" }'
    write(user.cwd, {"pyproject.toml": config})
    setup_project(user.cwd / "mine", before="note('arguments', os.environ['CMAKE_ARGS'])")
    assert "-DMINE=1" in noted(build(user).wheel, "arguments")


@slow
def test_cmake_may_write_its_library_into_the_package(user):
    cmake_in_setup_py(user)
    assert codes(build(user)) == ["sm_89"]
