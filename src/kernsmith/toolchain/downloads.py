"""Download tools and headers into the user's cache, once each."""

import os
import platform
import shutil
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

from kernsmith import probes
from kernsmith.core.runtime import process, storage
from kernsmith.core.runtime.runner import Runner
from kernsmith.toolchain.tools.uv import Uv


def folder() -> Path:
    """Return the folder that holds a subfolder for each download."""
    return storage.user_cache() / "toolkits"


def once(runner: Runner, place: Path, download: Callable[[], None]) -> None:
    """Run `download` unless `place` is complete. What an interrupted run left is thrown away."""
    runner.do(storage.claim, place.parent)
    with runner.lock(place.parent, "another download"):
        if not storage.is_complete(place):
            runner.do(storage.remove, place)
            download()
            runner.do(storage.mark_complete, place)


def from_pypi(runner: Runner, uv: Uv, name: str, place: Path, arguments: Sequence[str]) -> None:
    """Unpack wheels into `place`."""
    install = uv.pip("install")["--target", place, arguments, "--python", sys.executable]
    runner.run(f"Download {name}", install)


def from_conda_forge(runner: Runner, uv: Uv, name: str, place: Path, specs: Sequence[str]) -> None:
    """Install packages with the user's micromamba, which knows their mirror, or with py-rattler."""
    mamba = shutil.which(os.environ.get("MAMBA_EXE", "")) or shutil.which("micromamba")
    if mamba:
        channel = os.environ.get("KERNSMITH_CONDA_CHANNEL") or "conda-forge"
        create = process.program(mamba)["create", "--yes", "--override-channels"]
        runner.run(f"Download {name}", create["--channel", channel, "--prefix", place, specs])
        return
    rattler = folder() / f"rattler-python{sys.version_info.minor}"
    if not storage.is_complete(rattler):
        from_pypi(runner, uv, "py-rattler", rattler, ["py-rattler>=0.15"])
        runner.do(storage.mark_complete, rattler)
    script = process.program(sys.executable)[probes.path("conda_create.py"), rattler, place]
    runner.run(f"Download {name}", script[specs])


def has(program: Path) -> bool:
    """Tell whether the download that holds this program is complete."""
    return storage.is_complete(program.parents[1])


def gcc_path(major: int) -> Path:
    return folder() / f"gcc-{major}/bin/{platform.machine()}-conda-linux-gnu-g++"


def gcc(runner: Runner, uv: Uv, major: int) -> None:
    """Download conda-forge's g++ of that major version, with the headers of an old C library."""
    place = gcc_path(major).parents[1]
    cpu = platform.machine().removeprefix("x86_")
    specs = [f"gxx_impl_linux-{cpu}={major}", f"sysroot_linux-{cpu}=2.28"]
    once(runner, place, lambda: from_conda_forge(runner, uv, f"gcc {major}", place, specs))


def ccache_path() -> Path:
    return folder() / "ccache/bin/ccache"


def ccache(runner: Runner, uv: Uv) -> None:
    """Download conda-forge's ccache."""
    place = ccache_path().parents[1]
    once(runner, place, lambda: from_conda_forge(runner, uv, "ccache", place, ["ccache>=4.7"]))
