"""kernsmith wheel, on small setup.py projects with the habits of real ones; and on real ones."""

import functools
import http.server
import json
import shutil
import sys
import threading
import zipfile

import pytest
from projects import KERNEL, module
from support import needs, other_python, snapshot, virtualenv, write
from upstreams import UV, commit

HOPPER_ONLY = '__global__ void k() { asm volatile("wgmma.fence.sync.aligned;"); }\n'
SETUP = """
import os, subprocess
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

NINE = [f"-gencode=arch=compute_{n},code=sm_{n}" for n in (53, 62, 70, 72, 75, 80, 87, 90, 100)]
SOURCES = {"k.cu": NINE, **MORE} if os.environ.get("MY_CUDA_BUILD", DEFAULT) == "1" else {}

class Build(build_ext):
    def build_extension(self, extension):
        os.makedirs(self.build_temp, exist_ok=True)
        for source, archs in SOURCES.items():
            made = f"{self.build_temp}/{source}.o"
            if not os.path.exists(made):
                nvcc = [os.environ["CUDA_HOME"] + "/bin/nvcc", "--threads", "4", "-Xcompiler=-fPIC"]
                subprocess.run([*nvcc, *archs, "-c", source, "-o", made], check=True)
            extension.extra_objects.append(made)
        super().build_extension(extension)

cuda = dict(libraries=["cudart_static", "stdc++"],
            library_dirs=[os.environ["CUDA_HOME"] + "/lib64"])
setup(name="mine", version="1.0", packages=["mine"], cmdclass={"build_ext": Build},
      ext_modules=[Extension("mine._C", ["m.c"], **cuda)])
"""


def project(folder, more=None, default="1"):
    script = SETUP.replace("MORE", repr(more or {})).replace("DEFAULT", repr(default))
    files = {"k.cu": KERNEL, "h.cu": HOPPER_ONLY.replace("k()", "h()"), "m.c": module("_C")}
    return write(folder, {"setup.py": script, "mine/__init__.py": "from mine import _C", **files})


def only(outcome):
    [(name, archs)] = outcome.ok().archs.items()
    return name, archs


@needs("ccache")
def test_hard_coded_archs_give_way_and_nothing_compiles_twice(user, tmp_path):
    user.env["KERNSMITH_CACHE"] = "ccache"
    before = snapshot(tree := project(tmp_path / "mine"))
    first = user("wheel", tree, "--arch=9.0")
    assert only(first)[1] == ["sm_90"] and only(first)[0].startswith("mine-1.0+cu130-")
    assert (
        "archs 53 62 70 72 75 80 87 90 100 became 90" in first.out and "files] k.cu in" in first.out
    )
    second = user("wheel", tree, "--arch=8.9", "--no-local-version")
    assert only(second)[1] == ["sm_89"] and only(second)[0].startswith("mine-1.0-cp")
    assert second.compiled == ["k.cu"] and snapshot(tree) == before
    assert user("wheel", tree, "--arch=8.9", "--no-local-version").ok().report["steps"] == []

    # The same sources from an sdist and from git, in other folders.
    sdist = shutil.make_archive(tmp_path / "mine-1.0", "gztar", tmp_path, "mine")
    commit(tree, "v1")
    python = virtualenv(tmp_path / "venv")
    for source in (sdist, f"git+{tree.as_uri()}@v1"):
        again = user("wheel", source, "--arch=8.9", "--install", f"--python={python}").ok()
        assert again.report["cache"] == {"kind": "ccache", "hits": 2, "misses": 0}
    user.run(python, "-c", "import mine").ok()


def test_a_hopper_only_file_keeps_its_arch(user):
    tree = project(user.cwd / "mine", {"h.cu": ["-gencode", "arch=compute_90a,code=sm_90a"]})
    built = user("wheel", tree, "--arch=8.9")
    assert only(built)[1] == ["sm_89", "sm_90a"] and "kept its own archs: 90a" in built.out


def test_a_build_that_falls_back_to_the_cpu_fails_and_says_what_to_set(user):
    project(user.cwd / "mine", default="0")
    user("wheel", "mine", "--arch=8.9").fails("holds no GPU code", "MY_CUDA_BUILD", "projects.mine")
    config = "[tool.kernsmith.projects.mine]\nenv = { MY_CUDA_BUILD = 1 }\n"
    config += '[tool.kernsmith.wheel]\nsource = "mine"'
    write(user.cwd, {"pyproject.toml": config})
    name, _ = only(user("wheel", "--arch=8.9"))

    # A binary that lies in the tree is no build.
    zipfile.ZipFile(user.cwd / "dist" / name).extractall(user.cwd / "old")
    setup = "from setuptools import setup\n"
    setup += 'setup(name="mine", packages=["mine"], package_data={"mine": ["*.so"]})'
    write(user.cwd / "old", {"setup.py": setup})
    user("wheel", "old", "--arch=8.9").fails("was not compiled in this build")


def test_sources_that_cannot_be_built_are_refused_before_any_step(user):
    write(project(user.cwd / "mine"), {"PKG-INFO": "Name: mine\n"})
    for path in (user.cwd / "mine").glob("*.cu"):
        path.unlink()
    cases = {
        "mine": "lacks its sources",
        "./absent": "is not a folder",
        ".": "no setup.py",
        "git+": "git+URL",
    }
    for source, words in cases.items():
        assert user("wheel", source, "--arch=8.9").fails(words).report["steps"] == []
    user("wheel", "--arch=8.9").fails("no project is named")


TORCH_SETUP = """
from setuptools import setup
from torch.utils.cpp_extension import BuildExtension, CUDAExtension
flags = {"cxx": ["-std=c++17"], "nvcc": ["-std=c++17"]}
setup(name="serial", version="1.0",
      cmdclass={"build_ext": BuildExtension.with_options(use_ninja=False)},
      ext_modules=[CUDAExtension("serial", ["a.cu", "b.cu", "m.cpp"], extra_compile_args=flags)])
"""


@pytest.mark.slow
def test_a_torch_project_with_no_ninja_and_an_old_standard_compiles_side_by_side_with_torchs_standard(
    user, tmp_path
):
    """Each CUDA file waits for the other to start, which only works if they compile at once."""
    calls = module(
        "serial",
        "c10::GetCurrentNUMANode()",
        "#include <c10/util/numa.h>\nstatic_assert(__cplusplus > 201703);",
    )
    files = {
        "setup.py": TORCH_SETUP,
        "m.cpp": calls,
        "a.cu": KERNEL,
        "b.cu": KERNEL.replace("k(", "b("),
    }
    meet = f"""case "$*" in *_a.cudafe1.cpp*) touch {tmp_path}/a ;; *_b.cudafe1.cpp*) touch {tmp_path}/b ;;
        *) exec {shutil.which("g++")} "$@" ;; esac
        timeout 60 sh -c 'until [ -e {tmp_path}/a -a -e {tmp_path}/b ]; do sleep 0.1; done' &&
        exec {shutil.which("g++")} "$@"
    """
    cxx = user.put_on_path("meeting-g++", meet)
    built = user(
        "wheel", write(user.cwd / "serial", files), "--arch=8.9", "--jobs=2", CXX=cxx, CC=cxx
    )
    assert "+cu130torch2." in only(built)[0] and "C++17 became C++20" in built.out
    assert (tmp_path / "a").exists() and (tmp_path / "b").exists()
    write(user.cwd / "serial", {"b.cu": "oops"})
    user("wheel", "serial", "--arch=8.9", "--jobs=2", CXX=cxx, CC=cxx).fails("b.cu(1): error")


@needs("ccache")
@pytest.mark.slow
def test_a_matrix_shares_its_compiles_and_its_index_serves_pip_and_uv(user, tmp_path):
    other, minor = other_python()
    pythons = [f"3.{sys.version_info.minor}", f"3.{minor}"]
    config = '[tool.kernsmith]\narch = "8.0"\ncache = "ccache"\n'
    config += '[tool.kernsmith.wheel]\nsource = "mine"\nmanylinux = true\n'
    config += '[tool.kernsmith.matrix]\nbuilds = ["wheel"]\ncuda = ["12.8", "13.0"]\n'
    config += f"python = {json.dumps(pythons)}"
    write(
        project(user.cwd / "mine").parent,
        {"pyproject.toml": config, "noxfile.py": "import kernsmith\nkernsmith.matrix_sessions()"},
    )
    user.env |= {"CUDA_HOME": None, "KERNSMITH_CACHE": None}
    user.env["PATH"] = f"{other.rpartition('/')[0]}:{user.env['PATH']}"
    user.run(sys.executable, "-m", "nox", "--no-venv", "-s", "matrix").ok()
    second = json.loads(
        (user.cwd / f"dist/wheel-cuda13.0-python{pythons[1]}/report.json").read_text()
    )
    assert second["cache"]["misses"] == 1  # Only the file that includes Python.h.

    cells = sorted((user.cwd / "dist").iterdir())
    for some in (cells[:1], cells):  # Wheels are added to those that are there.
        said = user("index", *some, "--output-dir=site").ok().out
    assert (
        "cu128: pip install" in said
        and "mine==1.0+cu130" in (user.cwd / "site/index.html").read_text()
    )
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=user.cwd / "site")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        roots = [(user.cwd / "site").as_uri(), f"http://127.0.0.1:{server.server_port}"]
        pip = [virtualenv(tmp_path / "pip", "pip"), "-m", "pip", "--isolated"]
        cases = [(r, i) for r in roots for i in ("pip", "uv")]
        for number, (root, installer) in enumerate(cases):
            cuda, python = ("cu128", "cu130")[number // 2], (sys.executable, other)[number % 2]
            site = tmp_path / f"site{number}"
            start = (
                [*pip, "--python", python, "install"]
                if installer == "pip"
                else [UV, "pip", "install", "--python", python]
            )
            user.run(
                *start,
                "--target",
                site,
                "--index-url",
                f"{root}/{cuda}/",
                "mine",
                no_proxy="127.0.0.1",
            ).ok()
            assert (site / f"mine-1.0+{cuda}.dist-info").is_dir() and "manylinux" in next(
                site.glob("*/WHEEL")
            ).read_text()
            user.run(python, "-c", "import mine", cwd=site).ok()
        server.shutdown()


@pytest.mark.upstream
@pytest.mark.parametrize("source", ["torch-linear-assignment==0.1.0", "causal-conv1d==1.7.0"])
def test_real_projects_build_for_the_named_arch_with_no_warning(user, source):
    built = user("wheel", source, "--arch=8.9")
    assert only(built)[1] == ["sm_89"] and "+cu130torch2." in only(built)[0]
    assert [each for each in built.report["warnings"] if "minor version" not in each] == []
