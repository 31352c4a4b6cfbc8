"""Small projects for the tests, and a way to call what they build."""

import os
import sys
import zipfile

from support import write

KERNEL = "__global__ void k(int* x) { *x = 1; }\n"
MODULE = """
    #include <Python.h>
    DECLARE
    static PyModuleDef module = {PyModuleDef_HEAD_INIT, "NAME"};
    PyMODINIT_FUNC PyInit_NAME(void) { BODY; return PyModule_Create(&module); }
"""


def module(name, body="", declare=""):
    return MODULE.replace("NAME", name).replace("BODY", body).replace("DECLARE", declare)


def settled(root, files, when=1_000_000_000):
    """Written long ago, as far as their mtime says."""
    write(root, files)
    for name in files:
        os.utime(root / name, (when, when))
    return root


def answer(user, library, function="entry"):
    """What a function of the library returns, in a process with no build path."""
    call = f"import ctypes; print(ctypes.CDLL({str(library)!r}).{function}())"
    return int(user.run(sys.executable, "-c", call, LD_LIBRARY_PATH=None).ok().out)


def cmake_project(cmake, files=None, pyproject="", dependencies="[]"):
    """A scikit-build-core project that does without CMake's CUDA language, which is slow."""
    return {
        "pyproject.toml": f"""
[build-system]
requires = ["scikit-build-core"]
build-backend = "scikit_build_core.build"
[project]
name = "small"
version = "1.0"
dependencies = {dependencies}
{pyproject}
""",
        "CMakeLists.txt": f"""
cmake_minimum_required(VERSION 3.26)
project(small LANGUAGES C)
function(gpu_library name)
  list(TRANSFORM ARGN REPLACE "(.+)" "--generate-code=arch=compute_\\\\1,code=sm_\\\\1")
  add_custom_command(OUTPUT ${{name}}.o VERBATIM COMMAND nvcc ${{ARGN}} -Xcompiler=-fPIC
                     -c ${{CMAKE_SOURCE_DIR}}/k.cu -o ${{name}}.o)
  add_library(${{name}} SHARED ${{name}}.o)
  set_target_properties(${{name}} PROPERTIES LINKER_LANGUAGE C)
  target_link_libraries(${{name}} $ENV{{CUDA_HOME}}/lib64/libcudart_static.a stdc++ rt pthread dl)
  install(TARGETS ${{name}} DESTINATION small)
endfunction()
function(library name)
  add_library(${{name}} SHARED ${{ARGN}})
  install(TARGETS ${{name}} DESTINATION small)
endfunction()
function(extension name)
  library(${{name}} ${{ARGN}})
  set_target_properties(${{name}} PROPERTIES PREFIX "")
  target_include_directories(${{name}} PRIVATE ${{PYTHON_INCLUDE_DIR}})
endfunction()
{cmake}
""",
        "k.cu": KERNEL,
        "small/__init__.py": "",
        **(files or {}),
    }


def wheel_of(user, *flags, **env):
    return user("kernels-wheel", "--source=.", *(flags or ["--arch=8.0"]), **env)


_SETUP = """
import os, shlex, subprocess
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
{before}
class Build(build_ext):
    def build_extension(self, extension):
        os.makedirs(self.build_temp, exist_ok=True)
        for source in {kernels!r}:
            made = f"{{self.build_temp}}/{{source}}.o"
            nvcc = [os.environ["CUDA_HOME"] + "/bin/nvcc", "-Xcompiler=-fPIC", *{flags!r}]
            subprocess.run([*nvcc, "-c", source, "-o", made], check=True)
            extension.extra_objects.append(made)
        super().build_extension(extension)

cuda = dict(libraries=[*{libraries!r}, "cudart_static", "stdc++"],
            library_dirs=[os.environ["CUDA_HOME"] + "/lib64"])
setup(name={name!r}, version={version!r}, packages=[{name!r}], cmdclass={{"build_ext": Build}},
      install_requires={requires!r}, ext_modules=[Extension("{name}._C", ["m.c"], **cuda)])
"""


def setup_project(
    folder, files=None, *, version="1.0", before="", requires=(), flags=(), libraries=()
):
    """A setup.py project with a kernel and a module, named as its folder. It builds in seconds."""
    name = folder.name
    files = {"k.cu": KERNEL, "m.c": module("_C"), **(files or {})}
    script = _SETUP.format(
        name=name,
        version=version,
        before=before,
        kernels=[path for path in files if path.endswith(".cu")],
        flags=list(flags),
        libraries=list(libraries),
        requires=list(requires),
    )
    return write(folder, {"setup.py": script, f"{name}/__init__.py": "from . import _C\n", **files})


def pure_wheel(folder, name, version="1.0", requires=(), files=None):
    """A wheel as an index would have it."""
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / f"{name}-{version}-py3-none-any.whl"
    info = f"{name}-{version}.dist-info"
    fields = [f"Name: {name}", f"Version: {version}", *(f"Requires-Dist: {r}" for r in requires)]
    members = {
        **(files or {f"{name}.py": ""}),
        f"{info}/METADATA": "\n".join(["Metadata-Version: 2.1", *fields, ""]),
        f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
    }
    members[f"{info}/RECORD"] = "".join(f"{member},,\n" for member in [*members, f"{info}/RECORD"])
    with zipfile.ZipFile(path, "w") as wheel:
        for member, text in members.items():
            wheel.writestr(member, text)
    return path
