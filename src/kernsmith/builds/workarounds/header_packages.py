"""Supply well-known headers that a tree lacks, from their makers or from conda-forge.

Only what this table lists is ever fetched. No package is guessed from a header's name.
"""

import re
from dataclasses import dataclass
from pathlib import Path

from kernsmith.core.runtime import storage
from kernsmith.core.runtime.runner import Runner
from kernsmith.toolchain import downloads
from kernsmith.toolchain.tools.uv import Uv


@dataclass(frozen=True)
class HeaderPackage:
    """A package of headers, and the folders in it to put on the include path."""

    headers: str  # A pattern.
    spec: str
    folders: tuple[str, ...]  # Linked one by one, so that nothing else of the package is found.
    is_on_pypi: bool = False


PACKAGES = {
    "Eigen": HeaderPackage(
        r"(eigen3/|unsupported/)?Eigen/\S+",
        "eigen=3.4",
        ("include/eigen3", "include/eigen3/Eigen", "include/eigen3/unsupported"),
    ),
    "GLM": HeaderPackage(r"glm/\S+", "glm", ("include/glm",)),
    # From 0.7, glog's headers can be used only through its CMake target.
    "glog": HeaderPackage(r"g(log|flags)/\S+", "glog=0.6", ("include/glog", "include/gflags")),
    "sparsehash": HeaderPackage(
        r"(google/(dense|sparse)_hash|sparsehash/)\S+",
        "sparsehash",
        ("include/google", "include/sparsehash"),
    ),
    "nlohmann-json": HeaderPackage(r"nlohmann/\S+", "nlohmann_json", ("include/nlohmann",)),
    "tvm-ffi": HeaderPackage(
        r"(tvm/ffi|dlpack)/\S+",
        "apache-tvm-ffi",
        ("tvm_ffi/include/tvm", "tvm_ffi/include/dlpack"),
        is_on_pypi=True,
    ),
    "pybind11": HeaderPackage(
        r"pybind11/\S+", "pybind11", ("pybind11/include/pybind11",), is_on_pypi=True
    ),
}


def missing_in(errors: str) -> list[str]:
    """Return the packages of which a failed compile has missed a header."""
    return [
        name
        for name, package in PACKAGES.items()
        if re.search(rf"[ '](?:{package.headers})(: No such file|' file not found)", errors)
    ]


def reason(name: str) -> str:
    """Say what supplying a package's headers means."""
    origin = "PyPI" if PACKAGES[name].is_on_pypi else "conda-forge"
    return f"The source includes {name}, which isn't there, so its headers come from {origin}."


def provide(runner: Runner, uv: Uv, name: str) -> Path:
    """Download a package, and return a folder with its headers alone."""
    package = PACKAGES[name]
    place = downloads.folder() / f"headers-{name}"

    def download() -> None:
        if package.is_on_pypi:
            downloads.from_pypi(runner, uv, name, place / "package", ["--no-deps", package.spec])
        else:
            downloads.from_conda_forge(runner, uv, name, place / "package", [package.spec])
        include = storage.emptied(place / "include")
        for folder in package.folders:
            (include / Path(folder).name).symlink_to(f"../package/{folder}")

    downloads.once(runner, place, download)
    return place / "include"
