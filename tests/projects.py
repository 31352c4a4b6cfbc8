"""Small projects for the tests, and a way to call what they build."""

import ast
import html
import os
import shutil
import subprocess
import sys
import sysconfig
import zipfile
from pathlib import Path

from support import write

from kernsmith.toolchain.python.installed import record_hash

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
import os, pathlib, shlex, subprocess
from setuptools import Extension, find_packages, setup
from setuptools.command.build_ext import build_ext

def note(name, value):
    pathlib.Path(f"{name}/note_{{name}}.py").write_text(repr(value))

def output(command, **more):
    return subprocess.run(command, shell=True, stdout=subprocess.PIPE, text=True, **more)

more = dict(name={name!r}, version={version!r}, install_requires={requires!r})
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
setup(packages=find_packages(include=["{name}*"]), cmdclass={{"build_ext": Build}},
      ext_modules=[Extension("{name}._C", {sources!r}, **cuda)], **more)
"""


def setup_project(
    folder, files=None, *, version="1.0", before="", requires=(), flags=(), libraries=(), sources=()
):
    """A setup.py project with a kernel and a module, named as its folder. It builds in seconds.

    The code `before` may change `more`, the keywords for setup(), and `note` a value in the wheel.
    """
    name = folder.name
    files = {"k.cu": KERNEL, "m.c": module("_C"), **(files or {})}
    script = _SETUP.format(
        name=name,
        version=version,
        before=before,
        kernels=[path for path in files if path.endswith(".cu")],
        sources=["m.c", *sources],
        flags=list(flags),
        libraries=list(libraries),
        requires=list(requires),
    )
    return write(folder, {"setup.py": script, f"{name}/__init__.py": "from . import _C\n", **files})


def pure_wheel(folder, name, version="1.0", requires=(), files=None, more=()):
    """A wheel as an index would have it."""
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / f"{name}-{version}-py3-none-any.whl"
    info = f"{name}-{version}.dist-info"
    fields = [f"Name: {name}", f"Version: {version}", *(f"Requires-Dist: {r}" for r in requires)]
    fields += more
    members = {
        **(files or {f"{name}.py": ""}),
        f"{info}/METADATA": "\n".join(["Metadata-Version: 2.1", *fields, ""]),
        f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
    }
    rows = [f"{member},{record_hash(os.fsencode(text))},\n" for member, text in members.items()]
    members[f"{info}/RECORD"] = "".join(rows) + f"{info}/RECORD,,\n"
    with zipfile.ZipFile(path, "w") as wheel:
        for member, text in members.items():
            wheel.writestr(member, text)
    return path


def members(wheel):
    """The files of a wheel, but for its metadata."""
    with zipfile.ZipFile(wheel) as packed:
        names = [name for name in packed.namelist() if ".dist-info" not in name and name[-1] != "/"]
        return {name: packed.read(name) for name in names}


def noted(wheel, name):
    """What a setup_project has passed to `note`."""
    [text] = [text for path, text in members(wheel).items() if path.endswith(f"/note_{name}.py")]
    return ast.literal_eval(text.decode())


def unpacked(wheel, folder):
    shutil.rmtree(folder, ignore_errors=True)
    shutil.unpack_archive(wheel, folder, "zip")
    return folder


def list_on_index(file, link_attributes=""):
    """Add a file in INDEX/NAME to that folder's page."""
    with (file.parent / "index.html").open("a") as page:
        page.write(f'<a href="{file.name}" {link_attributes}>{file.name}</a>\n')


def sdist_on_index(index, name, version, before="", requires_python=""):
    """Publish a setup_project on a package index in a folder."""
    info = f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n"
    info += f"Requires-Python: {requires_python}\n" if requires_python else ""
    scratch = index / ".unpacked" / version
    tree = setup_project(scratch / name, {"PKG-INFO": info}, version=version, before=before)
    stem = f"{name}-{version}"
    tree.rename(scratch / stem)
    archive = shutil.make_archive(index / name / stem, "gztar", scratch, stem)
    stated = f'data-requires-python="{html.escape(requires_python)}"' if requires_python else ""
    list_on_index(Path(archive), stated)
    return index.as_uri()


def shared_library(folder, name, source, *flags):
    """Link C source into a library in `folder`, where it also finds others. Return its bytes."""
    write(folder, {"source.c": source})
    include = sysconfig.get_path("include")
    command = ["gcc", "-shared", "-fPIC", f"-I{include}", "source.c", "-o", name, "-L.", *flags]
    subprocess.run(command, cwd=folder, check=True)
    return (folder / name).read_bytes()


def c_project(folder, before="", files=None, keywords=""):
    """A setup.py project with no GPU code, whose `entry` returns VALUE. It builds in a second."""
    script = f"""
import os, pathlib, subprocess
from setuptools import Extension, setup

def output(command):
    return subprocess.run(command, shell=True, stdout=subprocess.PIPE, text=True).stdout.strip()

flags = []
{before}
setup(name={folder.name!r}, version="1.0", packages=[{folder.name!r}], {keywords}
      ext_modules=[Extension("{folder.name}._C", ["m.c"], extra_compile_args=flags)])
"""
    entry = '#include "value.h"\n    int entry(void) { return VALUE; }'
    own = {
        "m.c": module("_C", declare=entry),
        "value.h": "#ifndef VALUE\n#define VALUE 0\n#endif\n",
    }
    return write(
        folder, {"setup.py": script, f"{folder.name}/__init__.py": "", **own, **(files or {})}
    )


def value_in(user, wheel, pattern="*/_C*.so"):
    """What `entry` returns, in a library of a wheel."""
    return answer(user, next(unpacked(wheel, user.cwd.parent / "unpacked").glob(pattern)))


_BACKEND = """
import os, pathlib, zipfile
{before}
INFO = "{name}-{version}.dist-info"

def metadata():
    return {metadata!r}

def prepare_metadata_for_build_wheel(folder, config_settings=None):
    os.mkdir(f"{{folder}}/{{INFO}}")
    pathlib.Path(folder, INFO, "METADATA").write_text(metadata())
    return INFO

def build_wheel(folder, config_settings=None, metadata_directory=None):
    files = {{path.name: path.read_text() for path in pathlib.Path("src").iterdir()}}
    {during}
    files[f"{{INFO}}/METADATA"] = metadata()
    files[f"{{INFO}}/WHEEL"] = "Wheel-Version: 1.0\\nRoot-Is-Purelib: true\\nTag: py3-none-any\\n"
    files[f"{{INFO}}/RECORD"] = "".join(f"{{name}},,\\n" for name in [*files, f"{{INFO}}/RECORD"])
    with zipfile.ZipFile(f"{{folder}}/{name}-{version}-py3-none-any.whl", "w") as wheel:
        for name, text in files.items():
            wheel.writestr(name, text)
    return "{name}-{version}-py3-none-any.whl"
"""


def pure_project(
    folder,
    name,
    version="1.0",
    requires=(),
    *,
    code="",
    before="",
    during="",
    needs=(),
    more=(),
    tail="",
):
    """A project with a backend of its own, which alone knows its metadata. It needs no index.

    The code `before` runs as the backend is imported, and `during` may change the `files` of its wheel.
    """
    fields = [f"Name: {name}", f"Version: {version}", *(f"Requires-Dist: {r}" for r in requires)]
    metadata = "\n".join(["Metadata-Version: 2.1", *fields, *more, ""])
    backend = _BACKEND.format(
        name=name, version=version, metadata=metadata, before=before, during=during
    )
    system = f'[build-system]\nrequires = {list(needs)}\nbuild-backend = "backend"\nbackend-path = ["."]\n'
    return write(
        folder, {"backend.py": backend, "pyproject.toml": system + tail, f"src/{name}.py": code}
    )


class Index:
    """A package index in a folder."""

    def __init__(self, folder):
        self.folder = folder
        self.url = folder.as_uri()
        folder.mkdir(parents=True, exist_ok=True)

    def add(self, file, link_attributes=""):
        page = self.folder / file.name.partition("-")[0].replace("_", "-")
        page.mkdir(exist_ok=True)
        listed = Path(shutil.move(file, page))
        list_on_index(listed, link_attributes)
        return listed

    def wheel(self, name, version="1.0", requires=(), link_attributes="", **more):
        return self.add(pure_wheel(self.folder, name, version, requires, **more), link_attributes)

    def sdist(self, name, version="1.0", requires=(), **more):
        tree = pure_project(
            self.folder / f".unpacked/{name}-{version}", name, version, requires, **more
        )
        return self.pack(tree, name, version)

    def pack(self, tree, name, version="1.0"):
        write(tree, {"PKG-INFO": f"Metadata-Version: 1.0\nName: {name}\nVersion: {version}\n"})
        archive = shutil.make_archive(
            self.folder / f"{name}-{version}", "gztar", tree.parent, tree.name
        )
        return self.add(Path(archive))
