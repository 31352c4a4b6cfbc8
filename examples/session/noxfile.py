"""A build script as a session. Run `nox -s saxpy -- --ref main --arch 8.9`, or add `--dry-run`."""

from dataclasses import dataclass

import nox

import kernsmith

nox.options.reuse_venv = "yes"


@dataclass(frozen=True)
class SaxpyOptions(kernsmith.Options):
    repo: str = "../.."  # This example's sources are in kernsmith's own repository.
    ref: str = kernsmith.option("REF", "Branch, tag or commit", default="HEAD", env="SAXPY_REF")
    fast_math: bool = False


@nox.session(venv_backend="uv|virtualenv")
def saxpy(session: nox.Session) -> None:
    """Clone the sources, compile a kernel and its C wrapper, and publish them with their header."""
    with kernsmith.building(session, options=SaxpyOptions, root=".") as build:
        options = build.options
        csrc = build.fetch(options.repo, options.ref) / "examples/session/csrc"
        nvcc = build.nvcc["-O3", f"-I{csrc}"]
        if options.fast_math:
            nvcc = nvcc["--use_fast_math"]
        build.library(
            "libsaxpy.so", nvcc, [csrc / "kernel.cu", csrc / "saxpy.c"], exports=["saxpy"]
        )
        build.make()
        build.copy(csrc / "saxpy.h", "include/")
