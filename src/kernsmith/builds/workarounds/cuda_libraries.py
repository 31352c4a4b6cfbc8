"""Supply the CUDA libraries that a small toolkit lacks, from NVIDIA's own wheels."""

import re
from dataclasses import dataclass
from pathlib import Path

from kernsmith.core.arch import Version
from kernsmith.core.runtime import storage
from kernsmith.core.runtime.runner import Runner
from kernsmith.toolchain import downloads
from kernsmith.toolchain.tools.uv import Uv


@dataclass(frozen=True)
class CudaLibrary:
    extra: str  # Its extra of the cuda-toolkit package.
    package: str  # Its own wheel.
    headers: str  # A pattern.
    libraries: str  # A pattern for what follows -l.
    has_cudas_version: bool = False  # Otherwise its wheel has the major version of its soname.

    def requirement(self, cuda: Version, soname: str) -> str:
        """Return what a wheel requires to have this soname."""
        suffix = "-cu12" if cuda.major == 12 else ""
        of_soname = soname.partition(".so.")[2].partition(".")[0]
        return f"{self.package}{suffix}=={cuda.major if self.has_cudas_version else of_soname}.*"

    def folder(self, cuda: Version) -> str:
        """Return where its libraries lie under site-packages."""
        own = self.package.removeprefix("nvidia-").replace("-", "_")
        return f"nvidia/{own}/lib" if cuda.major == 12 else f"nvidia/cu{cuda.major}/lib"


LIBRARIES = (
    CudaLibrary("cudart", "nvidia-cuda-runtime", r"cuda_runtime\.h", "cudart"),
    CudaLibrary("cublas", "nvidia-cublas", r"cublas\w*\.h", "cublas(Lt)?"),
    CudaLibrary("curand", "nvidia-curand", r"curand\w*\.h", "curand"),
    CudaLibrary("cufft", "nvidia-cufft", r"cufft\w*\.h", "cufftw?"),
    CudaLibrary("cusparse", "nvidia-cusparse", r"cusparse\w*\.h", "cusparse"),
    CudaLibrary("cusolver", "nvidia-cusolver", r"cusolver\w*\.h", "cusolver(Mg)?"),
    CudaLibrary("nvrtc", "nvidia-cuda-nvrtc", r"nvrtc\.h", "nvrtc"),
    CudaLibrary("nvjitlink", "nvidia-nvjitlink", r"nvJitLink\.h", "nvJitLink"),
    CudaLibrary("nvtx", "nvidia-nvtx", r"nvtx3/\S+", "nvtx3(interop)?", has_cudas_version=True),
    CudaLibrary("profiler", "nvidia-cuda-profiler-api", r"cuda_?[pP]rofiler\w*\.h", "(?!)"),
    CudaLibrary("cupti", "nvidia-cuda-cupti", r"cupti\w*\.h", "cupti"),
    CudaLibrary("nvml", "nvidia-nvml-dev", r"nvml\.h", "nvidia-ml"),
)


def missing_in(errors: str) -> list[str]:
    """Return the libraries whose header, -l flag or CMake target a failed build has missed."""
    found = []
    for library in LIBRARIES:
        header = rf"[ '](?:{library.headers})(: No such file|' file not found)"
        link = rf"cannot find -l(?:{library.libraries})\b|CUDA::(?:{library.libraries})\b"
        if re.search(f"{header}|{link}", errors):
            found.append(library.extra)
    return found


def with_soname(soname: str) -> CudaLibrary | None:
    """Return the library that a soname belongs to, if it is one of these."""
    fitting = (entry for entry in LIBRARIES if re.match(rf"lib({entry.libraries})\.so\.\d", soname))
    # NVML comes with the driver.
    return next((entry for entry in fitting if entry.extra != "nvml"), None)


def provide(runner: Runner, uv: Uv, cuda: Version, extra: str) -> Path:
    """Download a library in the toolkit's version, and return the folder that holds nvidia/."""
    place = downloads.folder() / f"{extra}-for-cuda-{cuda}"
    wheels = [f"cuda-toolkit[{extra}]=={cuda}.*"]
    downloads.once(runner, place, lambda: downloads.from_pypi(runner, uv, extra, place, wheels))
    return place


def provide_old_nvtx(runner: Runner, uv: Uv, cuda: Version) -> list[Path]:
    """Return the folders with NVTX 3 under the names of NVTX 2. It is all in its headers."""
    real = provide(runner, uv, cuda, "nvtx")
    place = downloads.folder() / "old-nvtx"

    def lay_out() -> None:
        home = place / "nvidia/old_nvtx"
        for part in ("", "Cuda", "CudaRt", "OpenCL", "Sync"):
            name = f"nvToolsExt{part}.h"
            storage.write(home / "include" / name, f"#include <nvtx3/{name}>\n")
        storage.write(home / "lib/libnvToolsExt.so", "/* A linker script that adds nothing. */\n")

    downloads.once(runner, place, lambda: runner.do(lay_out))
    return [place, real]  # Up to 12.8, the second has a library that the wheel would then need.


# For each major version of CUDA, the newest CCCL that still has what a later one has removed.
OLDER_CCCL = {13: "nvidia-cuda-cccl-cu12==12.9.*", 12: "nvidia-cuda-cccl-cu12==12.4.*"}


def provide_older_cccl(runner: Runner, uv: Uv, cuda: Version) -> Path:
    """Download an older CCCL, and return its include folder."""
    place = downloads.folder() / f"cccl-before-cuda-{cuda.major}"
    wheels = [OLDER_CCCL[cuda.major]]
    downloads.once(runner, place, lambda: downloads.from_pypi(runner, uv, "CCCL", place, wheels))
    return place / "nvidia/cuda_cccl/include"
