"""Download a toolkit or a host compiler into the user's cache."""

import os
import platform
import shutil
import sys
from collections.abc import Callable
from pathlib import Path

from kernsmith.errors import MachineError
from kernsmith.runtime import process, storage
from kernsmith.runtime.diagnose import CommandError
from kernsmith.runtime.process import Command
from kernsmith.runtime.runner import Runner
from kernsmith.toolchain import overlay, toolkits
from kernsmith.toolchain.toolkits import Toolkit
from kernsmith.tools.uv import uv

# Every part is named, or crt and nvvm resolve to a newer version than nvcc.
_WHEEL_PARTS = "nvcc,cccl,cudart,crt,nvvm,profiler,curand"
_CONDA_PARTS = ["cuda-nvcc-impl", "cuda-cudart-dev", "cuda-cudart-static", "cuda-cccl"]
_CONDA_PARTS += ["cuda-driver-dev", "cuda-cuobjdump", "cuda-profiler-api", "libcurand-dev"]


def micromamba() -> str | None:
    return shutil.which(os.environ.get("MAMBA_EXE") or "micromamba") or shutil.which("micromamba")


def _conda_create(prefix: Path, packages: list[str]) -> Command:
    create = process.program(micromamba() or "micromamba")["create", "--yes", "--prefix", prefix]
    return create["--override-channels", "--channel", "conda-forge", packages]


def _once(runner: Runner, folder: Path, make: Callable[[], None]) -> None:
    """Run `make` unless `folder` is complete. What an interrupted run left is thrown away."""
    runner.do(storage.claim, folder.parent)
    with runner.lock(folder.parent, "another download"):
        if not storage.is_stamped(folder, folder.name):
            runner.do(storage.remove, folder)
            make()
            runner.do(storage.stamp, folder, folder.name)


def _yourself(toolkit: Toolkit) -> str:
    return f"Install CUDA {toolkit.version} from NVIDIA, and pass --cuda-home."


def check_toolkit(runner: Runner, wanted: Toolkit, offline: bool) -> None:
    missing = f"CUDA {wanted.version} is not installed, and"
    if wanted.release:
        return
    if offline:
        runner.missing(f"{missing} --offline downloads nothing", _yourself(wanted))
    elif wanted.version.major < 12:
        runner.missing(f"{missing} only CUDA 12 and later can be downloaded", _yourself(wanted))
    elif wanted.version.major == 12 and not micromamba():
        runner.missing(f"{missing} downloading it takes micromamba", _yourself(wanted))


def toolkit(runner: Runner, wanted: Toolkit, offline: bool) -> Toolkit:
    """`wanted`, downloaded first if it isn't installed."""
    if wanted.release:
        return wanted
    version, home, packages = wanted.version, wanted.home, wanted.home / "packages"
    if version.major == 12:
        origin = "conda-forge"
        download = _conda_create(packages, [f"cuda-version={version}", *_CONDA_PARTS])
    else:
        origin, wheels = "NVIDIA's wheels on PyPI", f"cuda-toolkit[{_WHEEL_PARTS}]=={version}.*"
        download = uv(offline)["pip", "install", "--target", packages, wheels]
        download, packages = (
            download["--python", sys.executable],
            packages / f"nvidia/cu{version.major}",
        )
    runner.fetching(f"CUDA {version} is not installed: provisioning it from {origin} into {home}.")

    def make() -> None:
        try:
            runner.run(f"Download CUDA {version}", download)
        except CommandError as error:
            raise MachineError(
                f"CUDA {version} can't be had from {origin}",
                f"Check the version and the network. Or: {_yourself(wanted)}",
                details=error.details,
            ) from None
        runner.do(lambda: overlay.assemble(_working(packages), home))

    _once(runner, home, make)
    return runner.do(_working, home) or wanted


def _working(home: Path) -> Toolkit:
    if toolkit := toolkits.probe(home / "bin/nvcc"):
        return toolkit
    raise MachineError(
        f"the downloaded nvcc in {home} doesn't run",
        "Run `kernsmith clean --toolkits` and try again, or pass --cuda-home.",
    )


def gcc_path(major: int) -> Path:
    return toolkits.cached_toolkits() / f"gcc-{major}/bin/{platform.machine()}-conda-linux-gnu-g++"


def can_have_gcc(major: int, offline: bool) -> bool:
    folder = gcc_path(major).parents[1]
    return storage.is_stamped(folder, folder.name) or bool(micromamba() and not offline)


def gcc(runner: Runner, major: int) -> None:
    """conda-forge's g++ of that major version."""
    folder, cpu = gcc_path(major).parents[1], platform.machine().removeprefix("x86_")
    download = _conda_create(folder, [f"gxx_impl_linux-{cpu}={major}"])
    _once(runner, folder, lambda: runner.run(f"Download gcc {major}", download))
