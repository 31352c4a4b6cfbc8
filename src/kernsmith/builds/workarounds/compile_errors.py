"""The workarounds that a failed compile or link calls for. The build then starts again."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from kernsmith.builds.workarounds import cuda_libraries, header_packages
from kernsmith.builds.workarounds.base import AttemptSetup, Failure, Workaround
from kernsmith.core.arch import Version

_TOO_OLD_PYBIND11 = (
    r"pybind11/\S+\.h\W.*error.*(PyFrameObject|_frame\b|PyThreadState|_ts\b|_Py|PyUnicode_)"
)
_REMOVED_FROM_CCCL = (
    r"error.*\b(cub|thrust)(::\w+)*\W* has no member|error.*no instance of .*\b(cub|thrust)::"
    r"|error.*is not a member of .(cub|thrust)|(cub|thrust)/\S+: No such file"
)


@dataclass(frozen=True)
class MissingCudaLibrary(Workaround):
    name = "cuda-libraries"
    library: str
    cuda: Version

    @classmethod
    def matches(cls, failure: Failure) -> Iterator[Workaround]:
        if failure.cuda:
            for library in cuda_libraries.missing_in(failure.all_errors):
                yield cls(library, failure.cuda)

    def apply(self, setup: AttemptSetup) -> None:
        site = cuda_libraries.provide(setup.runner, setup.uv, self.cuda, self.library)
        setup.library_sites.append(site)
        setup.links_from_toolkit = True

    def sentence(self) -> str:
        return (
            f"The toolkit lacks {self.library}, so NVIDIA's wheel for CUDA {self.cuda} supplies it."
        )


@dataclass(frozen=True)
class DriverStub(Workaround):
    name = "driver-stub"

    @classmethod
    def matches(cls, failure: Failure) -> Iterator[Workaround]:
        if re.search(r"cannot find -lcuda\b", failure.all_errors):
            yield cls()

    def apply(self, setup: AttemptSetup) -> None:
        setup.links_from_toolkit = True

    def sentence(self) -> str:
        return "The project links the driver's libcuda, so its stub is put on the link path."


@dataclass(frozen=True)
class SuppliedHeaders(Workaround):
    """A well-known package of headers, at the end of the include path."""

    name = "header-packages"
    package: str
    target: str  # Among declared targets, only this one gets it.

    @classmethod
    def matches(cls, failure: Failure) -> Iterator[Workaround]:
        """Yield one for each package of which a header is missing."""
        for package in header_packages.missing_in(failure.error):
            yield cls(package, failure.target)

    def apply(self, setup: AttemptSetup) -> None:
        setup.supplied.append(header_packages.provide(setup.runner, setup.uv, self.package))

    def sentence(self) -> str:
        package = header_packages.PACKAGES[self.package]
        origin = "PyPI" if package.is_on_pypi else "conda-forge"
        what = "its headers and its library" if package.libraries else "its headers"
        return f"The source uses {self.package}, which isn't there, so {what} come from {origin}."


@dataclass(frozen=True)
class SharedTemplateStubs(Workaround):
    """Lets a kernel template be launched in one file and instantiated in another, as before CUDA 13."""

    name = "template-stubs"
    flag = "-static-global-template-stub=false"

    @classmethod
    def matches(cls, failure: Failure) -> Iterator[Workaround]:
        is_hidden = re.search(
            r"(hidden|internal) symbol .*isn't defined|undefined hidden symbol", failure.all_errors
        )
        if is_hidden and failure.cuda and failure.cuda.major >= 13:
            yield cls()

    def apply(self, setup: AttemptSetup) -> None:
        setup.nvcc_flags.append(self.flag)

    def sentence(self) -> str:
        return (
            f"A kernel template is launched in another file than its own, so nvcc gets {self.flag}."
        )


@dataclass(frozen=True)
class OlderCccl(Workaround):
    """An older CUB and Thrust, first on the include path."""

    name = "older-cccl"
    cuda: Version

    @classmethod
    def matches(cls, failure: Failure) -> Iterator[Workaround]:
        """Yield one if there is an older CCCL for this toolkit."""
        cuda = failure.cuda
        if cuda and cuda.major in cuda_libraries.OLDER_CCCL and is_too_old_for_cccl(failure.error):
            yield cls(cuda)

    def apply(self, setup: AttemptSetup) -> None:
        include = cuda_libraries.provide_older_cccl(setup.runner, setup.uv, self.cuda)
        setup.flags_first.append(f"-I{include}")

    def sentence(self) -> str:
        return (
            "The source uses parts of CUB or Thrust that this toolkit has dropped, "
            "so it gets an older CCCL."
        )


def is_too_old_for_cccl(error: str) -> bool:
    """Tell whether a compile has failed on something that CUB or Thrust no longer has."""
    return bool(re.search(_REMOVED_FROM_CCCL, error))


@dataclass(frozen=True)
class NewerPybind11(Workaround):
    """Today's pybind11, ahead of a copy in the tree that doesn't know this Python."""

    name = "newer-pybind11"
    torchs_own: Path | None  # Two copies in one module would disagree.

    @classmethod
    def matches(cls, failure: Failure) -> Iterator[Workaround]:
        if re.search(_TOO_OLD_PYBIND11, failure.error):
            yield cls(failure.torch.folder / "include" if failure.torch else None)

    def apply(self, setup: AttemptSetup) -> None:
        include = (
            self.torchs_own or header_packages.provide(setup.runner, setup.uv, "pybind11").include
        )
        setup.flags_first.append(f"-I{include}")

    def sentence(self) -> str:
        return "The project's own pybind11 is older than this Python, so it gets today's."


@dataclass(frozen=True)
class OldNvtx(Workaround):
    name = "old-nvtx"
    cuda: Version

    @classmethod
    def matches(cls, failure: Failure) -> Iterator[Workaround]:
        is_missed = re.search(
            r"[ ']nvToolsExt\w*\.h(: No such|' file not)|cannot find -lnvToolsExt"
            r"|CUDA::nvToolsExt|Failed to find nvToolsExt",
            failure.all_errors,
        )
        if is_missed and failure.cuda:
            yield cls(failure.cuda)

    def apply(self, setup: AttemptSetup) -> None:
        setup.library_sites += cuda_libraries.provide_old_nvtx(setup.runner, setup.uv, self.cuda)
        setup.links_from_toolkit = True

    def sentence(self) -> str:
        return "The project uses nvToolsExt, which this toolkit lacks, so NVTX 3 stands in for it."


@dataclass(frozen=True)
class CommonVariables(Workaround):
    name = "common-variables"

    @classmethod
    def matches(cls, failure: Failure) -> Iterator[Workaround]:
        if re.search(r"\(\.bss\S*\): multiple definition of", failure.error):
            yield cls()

    def apply(self, setup: AttemptSetup) -> None:
        setup.c_flags.append("-fcommon")

    def sentence(self) -> str:
        return "Several files define one variable, as C could before gcc 10, so C gets -fcommon."
