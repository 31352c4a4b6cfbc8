"""Download a toolkit or a host compiler into the user's cache."""

import os
import platform
import shutil
import sys
from collections.abc import Callable
from pathlib import Path

from kernsmith import probes
from kernsmith.errors import MachineError
from kernsmith.runtime import process, storage
from kernsmith.runtime.diagnose import CommandError
from kernsmith.runtime.runner import Runner
from kernsmith.toolchain.cuda import overlay, toolkits
from kernsmith.toolchain.cuda.toolkits import Toolkit
from kernsmith.tools.uv import uv

# Every part is named, or crt and nvvm resolve to a newer version than nvcc.
_WHEEL_PARTS = "nvcc,cccl,cudart,crt,nvvm,profiler,curand"
_CONDA_PARTS = ["cuda-nvcc-impl", "cuda-cudart-dev", "cuda-cudart-static", "cuda-cccl"]
_CONDA_PARTS += ["cuda-driver-dev", "cuda-cuobjdump", "cuda-profiler-api", "libcurand-dev"]


def _conda_create(runner: Runner, name: str, prefix: Path, packages: list[str]) -> None:
    """With the user's micromamba, which knows their mirror, or else with py-rattler."""
    named = os.environ.get("MAMBA_EXE", "")
    if mamba := shutil.which(named) or shutil.which("micromamba"):
        channel = os.environ.get("KERNSMITH_CONDA_CHANNEL") or "conda-forge"
        create = process.program(mamba)["create", "--yes", "--override-channels"]
        create = create["--channel", channel]
        runner.run(f"Download {name}", create["--prefix", prefix, packages])
        return
    rattler = toolkits.cached_toolkits() / f"rattler-python{sys.version_info[1]}"
    if not storage.is_stamped(rattler, rattler.name):
        install = uv(False)["pip", "install", "--python", sys.executable, "--target", rattler]
        runner.run("Install py-rattler", install["py-rattler>=0.15"])
        runner.do(storage.stamp, rattler, rattler.name)
    script = process.program(sys.executable)[probes.path("conda_create.py"), rattler, prefix]
    runner.run(f"Download {name}", script[packages])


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


def toolkit(runner: Runner, wanted: Toolkit, offline: bool) -> Toolkit:
    """`wanted`, downloaded first if it isn't installed."""
    if wanted.release:
        return wanted
    version, home, packages = wanted.version, wanted.home, wanted.home / "packages"
    origin = "conda-forge" if version.major == 12 else "NVIDIA's wheels on PyPI"
    runner.fetching(f"CUDA {version} is not installed: provisioning it from {origin} into {home}.")

    def download() -> Path:
        if version.major == 12:
            _conda_create(
                runner, f"CUDA {version}", packages, [f"cuda-version={version}", *_CONDA_PARTS]
            )
            return packages
        install = uv(offline)["pip", "install", "--target", packages]
        wheels = f"cuda-toolkit[{_WHEEL_PARTS}]=={version}.*"
        runner.run(f"Download CUDA {version}", install[wheels, "--python", sys.executable])
        return packages / f"nvidia/cu{version.major}"

    def make() -> None:
        try:
            downloaded = download()
        except CommandError as error:
            raise MachineError(
                f"CUDA {version} can't be had from {origin}",
                f"Check the version and the network. Or: {_yourself(wanted)}",
                details=error.details,
            ) from None
        runner.do(lambda: overlay.assemble(_working(downloaded), home))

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


def ccache_path() -> Path:
    return toolkits.cached_toolkits() / "ccache/bin/ccache"


def is_provided(program: Path) -> bool:
    return storage.is_stamped(program.parents[1], program.parents[1].name)


def gcc(runner: Runner, major: int) -> None:
    """conda-forge's g++ of that major version, with the headers of an old C library."""
    folder, cpu = gcc_path(major).parents[1], platform.machine().removeprefix("x86_")
    packages = [f"gxx_impl_linux-{cpu}={major}", f"sysroot_linux-{cpu}=2.28"]
    _once(runner, folder, lambda: _conda_create(runner, f"gcc {major}", folder, packages))


def ccache(runner: Runner) -> None:
    folder = ccache_path().parents[1]
    _once(runner, folder, lambda: _conda_create(runner, "ccache", folder, ["ccache>=4.7"]))
