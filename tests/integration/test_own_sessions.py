"""A user's own noxfile, tasks and scripts; and a tree that the first release built."""

import os
import sys

import pytest
from projects import cmake_project
from support import LIBRARIES, declare, nox_session, other_python, release, snapshot, write

BODY = """
        library = build.work / "attention.so"
        flags = ["-shared", "-Xcompiler=-fPIC"]
        build.run(build.nvcc[build.arch_flags, flags, "attention.cu", "-o", library])
        build.publish(library, exports=["attend"])
"""
PROJECT = {
    "attention.cu": '__global__ void k() {}\nextern "C" void attend() { k<<<1, 1>>>(); }\n',
    "pyproject.toml": '[tool.kernsmith.matrix]\nbuilds = ["build_ex"]\ncuda = [12.8, 13.0]\n',
    "noxfile.py": f"""
import nox
import kernsmith

@nox.session(venv_backend="uv")
def attention(session):
    session.install("jinja2")
    with kernsmith.building(session, arch="8.0;9.0a") as build:{BODY}
        build.run(build.python["-c", "import jinja2"])

kernsmith.matrix_sessions()
""",
    "tasks.py": f"""
import invoke
import kernsmith

@invoke.task
def attention(c):
    with kernsmith.building(c, arch="8.0;9.0a") as build:{BODY}""",
}


@pytest.mark.parametrize("door", [["nox", "-s"], ["invoke"]])
def test_a_session_of_ones_own_plans_builds_and_is_cleaned(user, door):
    write(user.cwd, PROJECT)

    def attention(*flags):
        return user.run(*door, "attention", "--", *flags, "--report", user.report)

    planned = attention("--dry-run", "--arch", "8.9").ok()
    assert "sm_89" in planned.out and planned.report["status"] == "planned"
    assert not (user.cwd / "build").exists() and not (user.cwd / ".kernsmith").exists()
    assert attention().ok().archs == {"attention.so": ["sm_80", "sm_90a"]}
    before = snapshot(user.cwd / "build")
    write(user.cwd, {"attention.cu": "__global__ void k() {}\n"})
    attention().fails("doesn't export attend")
    assert snapshot(user.cwd / "build") == before
    assert "matrix(build_ex-cuda12.8)" in user.run("nox", "--list").ok().out
    user("clean").ok()
    assert os.listdir(user.cwd / "build") == []


@pytest.mark.slow
def test_built_in_builds_run_in_threads(user, tree):
    code = """if 1:
        import concurrent.futures, kernsmith
        def build(arch):
            made = kernsmith.build("build_ex", nvcc=True, arch=arch, work_dir=arch, output_dir=arch)
            return made.artifacts[1].archs
        print(*concurrent.futures.ThreadPoolExecutor().map(build, ["8.0", "9.0a"]))
    """
    assert user.run(sys.executable, "-c", code).ok().out.endswith("['sm_80'] ['sm_90a']\n")


def test_a_session_keeps_its_python_and_its_packages(user, tmp_path):
    python, minor = other_python()
    declare(user.cwd, {"a.c": "int a;\n"}, kind="c-library")
    noxfile = f"""
        import nox
        import kernsmith

        @nox.session(python={python!r}, venv_backend="uv")
        def mine(session):
            session.install("six")
            kernsmith.build("build_ex", session)
            session.run("python", "-c", "import six, ninja, sys; print(sys.version_info.minor)")
    """
    write(user.cwd, {"noxfile.py": noxfile})
    assert user.run("nox").ok().out.endswith(f"\n{minor}\n")


def test_install_only_and_force_python_prepare_and_build_nothing(user, tmp_path):
    python, minor = other_python()
    write(user.cwd, cmake_project("gpu_library(gpu 80)"))
    *nox, _ = nox_session("kernels_wheel", tmp_path / "envs")
    flags = ["--", "--source=.", "--arch=8.0", f"--report={user.report}"]
    prepared = user.run(*nox, "--install-only", f"--force-python={python}", *flags).ok()
    assert prepared.report["toolchain"]["python"] == f"3.{minor}" and prepared.archs == {}
    assert [*tmp_path.glob(f"envs/*/lib/python3.{minor}/site-packages/scikit_build_core")]
    assert not (user.cwd / "dist").exists()


def test_a_c_library_needs_no_cuda(user):
    user.hide("nvcc")
    declare(user.cwd, {"a.c": "int a;\n"}, kind="c-library")
    built = user(
        "build-ex", "--offline", CUDA_HOME=None, KERNSMITH_CUDA_SEARCH="", KERNSMITH_HOME="h"
    )
    assert built.ok().archs == {"one.so": []} and built.report["toolchain"]["kind"] == "host"


@pytest.mark.parametrize("rebuilds", [True, False])
def test_a_tree_that_the_first_release_built_can_still_be_cleaned(user, tree, rebuilds):
    before = snapshot(tree)
    user.run(sys.executable, "-m", "kernsmith", "build-ex", PYTHONPATH=release("1e3a3d2")).ok()
    assert (tree / ".kernsmith/build_ex/inputs.json").exists()
    if rebuilds:
        assert sorted(snapshot(tree / "ex_engine/build")) == LIBRARIES
        user("build-ex").ok()
        assert sorted(snapshot(tree / "ex_engine/build")) == ["ex_engine.h", *LIBRARIES]
        assert user("build-ex").ok().compiled == []
    user("clean").ok()
    assert snapshot(tree) == before
