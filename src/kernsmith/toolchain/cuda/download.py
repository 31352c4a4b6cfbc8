"""Download a CUDA toolkit: version 13 from NVIDIA's wheels, and version 12 from conda-forge."""

from pathlib import Path

from kernsmith.core.errors import MachineError
from kernsmith.core.runtime.diagnose import CommandError
from kernsmith.core.runtime.runner import Runner
from kernsmith.toolchain import downloads
from kernsmith.toolchain.cuda import overlay, toolkits
from kernsmith.toolchain.cuda.toolkits import Toolkit
from kernsmith.toolchain.tools.uv import Uv

# Every part is named, or crt and nvvm resolve to a newer version than nvcc.
_WHEEL_PARTS = "nvcc,cccl,cudart,crt,nvvm,profiler,curand"
_CONDA_PARTS = (
    *("cuda-nvcc-impl", "cuda-cudart-dev", "cuda-cudart-static", "cuda-cccl"),
    *("cuda-driver-dev", "cuda-cuobjdump", "cuda-profiler-api", "libcurand-dev"),
)


def _how_to_install(toolkit: Toolkit) -> str:
    return f"Install CUDA {toolkit.version} from NVIDIA, and pass --cuda-home."


def check_possible(runner: Runner, uv: Uv, wanted: Toolkit) -> None:
    """Refuse a toolkit that is neither installed nor downloadable."""
    if wanted.release:
        return
    missing = f"CUDA {wanted.version} is not installed, and"
    if uv.offline:
        runner.missing(f"{missing} --offline downloads nothing", _how_to_install(wanted))
    elif wanted.version.major < 12:
        problem = f"{missing} only CUDA 12 and later can be downloaded"
        runner.missing(problem, _how_to_install(wanted))


def provide(runner: Runner, uv: Uv, wanted: Toolkit) -> Toolkit:
    """Return `wanted`, downloaded first if it isn't installed."""
    if wanted.release:
        return wanted
    origin = "conda-forge" if wanted.version.major == 12 else "NVIDIA's wheels on PyPI"
    runner.fetching(
        f"CUDA {wanted.version} is not installed: provisioning it from {origin} into {wanted.home}."
    )

    def download_and_lay_out() -> None:
        try:
            downloaded = _download(runner, uv, wanted)
        except CommandError as error:
            raise MachineError(
                f"CUDA {wanted.version} can't be had from {origin}",
                f"Check the version and the network. Or: {_how_to_install(wanted)}",
                details=error.details,
            ) from None
        runner.do(lambda: overlay.assemble(_working(downloaded), wanted.home))

    downloads.once(runner, wanted.home, download_and_lay_out)
    return runner.do(_working, wanted.home) or wanted


def _download(runner: Runner, uv: Uv, wanted: Toolkit) -> Path:
    version = wanted.version
    packages = wanted.home / "packages"
    if version.major == 12:
        specs = [f"cuda-version={version}", *_CONDA_PARTS]
        downloads.from_conda_forge(runner, uv, f"CUDA {version}", packages, specs)
        return packages
    wheels = [f"cuda-toolkit[{_WHEEL_PARTS}]=={version}.*"]
    downloads.from_pypi(runner, uv, f"CUDA {version}", packages, wheels)
    return packages / f"nvidia/cu{version.major}"


def _working(home: Path) -> Toolkit:
    if toolkit := toolkits.probe(home / "bin/nvcc"):
        return toolkit
    raise MachineError(
        f"the downloaded nvcc in {home} doesn't run",
        "Run `kernsmith clean --toolkits` and try again, or pass --cuda-home.",
    )
