"""Download a toolkit or a host compiler into the user's cache."""

from __future__ import annotations

import os
import platform
import shutil
import sys
from collections.abc import Callable
from pathlib import Path

from kernsmith import environment, storage
from kernsmith.build import Build
from kernsmith.diagnose import CommandError
from kernsmith.errors import MachineError
from kernsmith.toolchain import cuda, overlay
from kernsmith.toolchain.cuda import Toolkit

# Every part is named, or crt and nvvm resolve to a newer version than nvcc.
_WHEEL_PARTS = "nvcc,cccl,cudart,crt,nvvm,profiler,curand"
_CONDA_PARTS = ["cuda-nvcc-impl", "cuda-cudart-dev", "cuda-cudart-static", "cuda-cccl"]
_CONDA_PARTS += ["cuda-driver-dev", "cuda-cuobjdump", "cuda-profiler-api", "libcurand-dev"]


def micromamba() -> str | None:
    return shutil.which(os.environ.get("MAMBA_EXE") or "micromamba") or shutil.which("micromamba")


def _conda_create(prefix: Path, packages: list[str]) -> list[str | Path]:
    create = [micromamba() or "micromamba", "create", "--yes"]
    channel = ["--override-channels", "--channel", "conda-forge"]
    return [*create, *channel, "--prefix", prefix, *packages]


def _once(build: Build, folder: Path, make: Callable[[], None]) -> None:
    """Run `make` unless `folder` is complete. What an interrupted run left is thrown away."""
    if build.dry_run:
        make()
        return
    storage.claim(folder.parent)
    with storage.locked(folder.parent, lambda: build.say("Waiting for another download...")):
        if not storage.is_stamped(folder, folder.name):
            storage.remove(folder)
            make()
            storage.stamp(folder, folder.name)


def toolkit(build: Build, wanted: Toolkit) -> Toolkit:
    """`wanted`, downloaded first if it isn't installed."""
    if wanted.release:
        return wanted
    version, home = wanted.version, wanted.home
    yourself = f"Install CUDA {version} from NVIDIA, and pass --cuda-home."
    missing = f"CUDA {version} is not installed"
    if build.options.offline:
        build.lacks(f"{missing}, and --offline downloads nothing", yourself)
    elif version.major < 12:
        build.lacks(f"{missing}, and only CUDA 12 and later can be downloaded", yourself)
    elif version.major == 12 and not micromamba():
        build.lacks(
            f"{missing}, and downloading it takes micromamba", f"Install that. Or: {yourself}"
        )
    origin = "conda-forge" if version.major == 12 else "NVIDIA's wheels on PyPI"
    if build.dry_run:
        build.warn(f"{missing}: it would be provisioned from {origin}")
    else:
        build.say(f"{missing}: provisioning it from {origin} into {home}.")

    def download() -> None:
        packages = home / "packages"
        if version.major == 12:
            command = _conda_create(packages, [f"cuda-version={version}", *_CONDA_PARTS])
        else:
            packages, site = packages / f"nvidia/cu{version.major}", packages
            wheels = f"cuda-toolkit[{_WHEEL_PARTS}]=={version}.*"
            command = environment.uv(build, "pip", "install", "--target", site, wheels)
            command += ["--python", sys.executable]
        try:
            build.run(f"Download CUDA {version}", command)
        except CommandError as error:
            raise MachineError(
                f"CUDA {version} can't be had from {origin}",
                f"Check the version and the network. Or: {yourself}",
                details=error.details,
            ) from None
        if not build.dry_run:
            overlay.assemble(_working(packages), home)

    _once(build, home, download)
    return wanted if build.dry_run else _working(home)


def _working(home: Path) -> Toolkit:
    if found := cuda.probe(home / "bin/nvcc"):
        return found
    raise MachineError(
        f"the downloaded nvcc in {home} doesn't run",
        "Run `kernsmith clean --toolkits` and try again, or pass --cuda-home.",
    )


def gcc(build: Build, major: int) -> Path:
    """conda-forge's g++ of that major version."""
    folder = cuda.cached_toolkits() / f"gcc-{major}"
    cpu = platform.machine()
    command = _conda_create(folder, [f"gxx_impl_linux-{cpu.removeprefix('x86_')}={major}"])
    _once(build, folder, lambda: build.run(f"Download gcc {major}", command))
    return folder / f"bin/{cpu}-conda-linux-gnu-g++"
