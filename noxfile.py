"""The builds and the project's checks as nox sessions. A build's options follow `--`."""

import os
import shutil
import sys
from importlib.util import find_spec

import nox

import kernsmith

TORCH = "torch==2.16.*" if sys.version_info >= (3, 11) else "torch==2.14.*"
# A GPU machine often has a torch that fits its driver, and no registry to fetch another from.
GPU_VENV = "none" if find_spec("torch") else "uv"

nox.options.default_venv_backend = "uv"
nox.options.reuse_venv = "yes"
nox.options.sessions = ["lint", "types", "tests"]


# The five ready-made builds. Each session imports its own recipe, so that it can be copied whole.


@nox.session
def build_ex(session: nox.Session) -> None:
    """Build the EX engine and declared libraries."""
    from kernsmith.recipes.ex_engine import ExOptions, build_ex

    with kernsmith.building(session, options=ExOptions) as build:
        build_ex(build)


@nox.session
def xllm_kernels(session: nox.Session) -> None:
    """Build xllm's module and declared torch extensions."""
    from kernsmith.recipes.ex_engine import XllmOptions, xllm_kernels

    with kernsmith.building(session, options=XllmOptions) as build:
        xllm_kernels(build)


@nox.session
def flashinfer_wheel(session: nox.Session) -> None:
    """Build FlashInfer wheels with prebuilt kernels."""
    from kernsmith.recipes.flashinfer.recipe import FlashInferOptions, flashinfer_wheel

    with kernsmith.building(session, options=FlashInferOptions) as build:
        flashinfer_wheel(build)


@nox.session
def fastvideo_kernel(session: nox.Session) -> None:
    """Build and install FastVideo's kernels."""
    from kernsmith.recipes.fastvideo import FastVideoOptions, fastvideo_kernel

    with kernsmith.building(session, options=FastVideoOptions) as build:
        fastvideo_kernel(build)


@nox.session
def pytorch_cccl(session: nox.Session) -> None:
    """Check whether a CCCL change breaks PyTorch."""
    from kernsmith.recipes.cccl.recipe import CcclOptions, pytorch_cccl

    with kernsmith.building(session, options=CcclOptions) as build:
        pytorch_cccl(build)


# The other builds, by name.


@nox.session
def kernels_wheel(session: nox.Session) -> None:
    """Build a wheel of torch ops with CMake."""
    kernsmith.build("kernels_wheel", session)


@nox.session
def wheel(session: nox.Session) -> None:
    """Build a wheel of any GPU project."""
    kernsmith.build("wheel", session)


@nox.session
def build(session: nox.Session) -> None:
    """Build all the targets that pyproject.toml declares."""
    kernsmith.build("build", session)


@nox.session(name="install")
def install_packages(session: nox.Session) -> None:
    """Install packages into a Python, and build those that need it."""
    kernsmith.build("install", session)


kernsmith.matrix_sessions(follow_cwd=True)


# kernsmith's own checks.


def install(session: nox.Session, group: str, *more: str) -> None:
    """Install kernsmith, a dependency group and `more` in a session."""
    session.install(
        "--quiet", "--compile-bytecode", "--editable", ".[cloud]", "--group", group, *more
    )


def gpu_python(session: nox.Session) -> str:
    """Return the Python for a session that needs a GPU."""
    if not shutil.which("nvidia-smi"):
        session.error("this needs an NVIDIA GPU, and nvidia-smi is not on PATH")
    if session.venv_backend == "none":
        return sys.executable
    install(session, "tests", TORCH)
    return "python"


@nox.session
def tests(session: nox.Session) -> None:
    """Run the tests that need no GPU."""
    install(session, "tests", TORCH)
    session.run("pytest", "-n", "auto", "--maxprocesses=8", "--dist=loadgroup", *session.posargs)


@nox.session
def tests_quick(session: nox.Session) -> None:
    """Run the tests that need no compiler and no download."""
    install(session, "tests")
    session.run("pytest", "-n", "auto", "--maxprocesses=4", "tests/unit", *session.posargs)


@nox.session
def tests_slow(session: nox.Session) -> None:
    """Run the tests that need no GPU, but take too long for every pull request."""
    install(session, "tests", TORCH)
    session.run("pytest", "-n", "auto", "--maxprocesses=8", "-m", "slow", *session.posargs)


@nox.session
def tests_lowest(session: nox.Session) -> None:
    """Run the unit tests and one build with each dependency at its declared floor."""
    install(session, "tests", "--resolution=lowest-direct")
    session.run("pytest", "tests/unit", *session.posargs)
    scratch = session.create_tmp()
    session.run("kernsmith", "build-ex", f"--output-dir={scratch}", f"--work-dir={scratch}/work")


@nox.session
def tests_upstream(session: nox.Session) -> None:
    """Build real projects, older FlashInfers, and two matrix cells."""
    install(session, "tests", TORCH)
    session.run("pytest", "-m", "upstream", *session.posargs)


@nox.session
def tests_corpus(session: nox.Session) -> None:
    """Check and build real sdists unaided, and print a table of them. Takes hours."""
    install(session, "tests", TORCH)
    session.run("python", "benchmarks/corpus.py", *session.posargs)


@nox.session
def tests_cluster(session: nox.Session) -> None:
    """Build through an sccache-dist cluster on 127.0.0.1. Needs root and bubblewrap."""
    # Without those its only test would be skipped, and the session would pass.
    if os.geteuid() != 0 or not shutil.which("bwrap"):
        session.error("this needs root and bubblewrap: install bubblewrap, and run it as root")
    install(session, "tests", "sccache==0.16.0")
    session.run("pytest", "-m", "cluster", *session.posargs)


@nox.session(venv_backend=GPU_VENV)
def tests_gpu(session: nox.Session) -> None:
    """Run the tests that need a GPU."""
    session.run(gpu_python(session), "-m", "pytest", "-m", "gpu", "tests/gpu", *session.posargs)


@nox.session(venv_backend=GPU_VENV)
def bench_kernels(session: nox.Session) -> None:
    """Check and time the kernels on a GPU."""
    session.run(gpu_python(session), "benchmarks/kernels.py", *session.posargs)


@nox.session
def bench_build(session: nox.Session) -> None:
    """Time kernsmith's builds beside the usual ways."""
    install(session, "tests", TORCH, "cmake", "pip", "setuptools", "scipy", "pybind11")
    session.run("python", "benchmarks/build.py", *session.posargs)


@nox.session
def lint(session: nox.Session) -> None:
    """Run ruff on all the code, and check the layers."""
    install(session, "lint")
    session.run("ruff", "check", ".")
    session.run("ruff", "format", "--check", ".")
    session.run("lint-imports", "--no-cache")


@nox.session
def types(session: nox.Session) -> None:
    """Run strict mypy on the source."""
    install(session, "types")
    session.run("mypy")
