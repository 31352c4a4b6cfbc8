"""Small projects for the tests, and a way to call what they build."""

import os
import sys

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
