"""Supply well-known headers that a tree lacks, with their libraries, from their makers or from conda-forge.

Only what this table lists is ever fetched. No package is guessed from a header's name.
"""

import re
from collections.abc import Iterable, Sequence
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
    # Shared ones, by their soname, each before those that it needs.
    libraries: tuple[str, ...] = ()
    other_names: tuple[str, ...] = ()  # What else follows -l for the first of them.
    cmake_names: str = "(?!)"  # A pattern for what CMake's find_package calls it.


PACKAGES = {
    "Eigen": HeaderPackage(
        r"(eigen3/|unsupported/)?Eigen/\S+",
        "eigen=3.4",
        ("include/eigen3", "include/eigen3/Eigen", "include/eigen3/unsupported"),
    ),
    "GLM": HeaderPackage(r"glm/\S+", "glm", ("include/glm",)),
    # From 0.7, glog's headers can be used only through its CMake target.
    "glog": HeaderPackage(
        r"g(log|flags)/\S+",
        "glog=0.6",
        ("include/glog", "include/gflags"),
        libraries=("lib/libglog.so.1", "lib/libgflags.so.2.2"),
    ),
    "OpenBLAS": HeaderPackage(
        r"(cblas|lapacke?|f77blas|openblas_config)\.h",
        "openblas",
        tuple(
            f"include/{name}.h"
            for name in (
                *("cblas", "f77blas", "openblas_config", "lapack", "lapacke"),
                *("lapacke_config", "lapacke_mangling", "lapacke_utils"),
            )
        ),
        libraries=("lib/libopenblas.so.0", "lib/libgfortran.so.5", "lib/libquadmath.so.0"),
        other_names=("openblas", "blas", "cblas", "lapack", "lapacke"),
        cmake_names="BLAS|LAPACK",
    ),
    "Boost": HeaderPackage(r"boost/\S+", "libboost-headers", ("include/boost",)),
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
        libraries=("tvm_ffi/lib/libtvm_ffi.so",),
    ),
    "pybind11": HeaderPackage(
        r"pybind11/\S+", "pybind11", ("pybind11/include/pybind11",), is_on_pypi=True
    ),
}
SONAMES = {Path(library).name for package in PACKAGES.values() for library in package.libraries}


def missing_in(errors: str) -> list[str]:
    """Return the packages that a failed compile, link or run of CMake has missed."""
    missing = []
    for name, package in PACKAGES.items():
        signs = [rf"[ '](?:{package.headers})(: No such file|' file not found)"]
        signs += [rf"cannot find -l{library}\b" for library in package.other_names]
        signs += [f'Dependency "{library}" not found' for library in package.other_names]  # Meson.
        signs.append(rf"Could NOT find ({package.cmake_names})\b")
        if re.search("|".join(signs), errors):
            missing.append(name)
    return missing


@dataclass(frozen=True)
class SuppliedPackage:
    """A package that has been downloaded, in folders that hold nothing else."""

    include: Path
    lib: Path
    libraries: Sequence[Path]  # In `lib`, under their sonames.

    @property
    def link_flags(self) -> list[str]:
        """What links its libraries, but only those that the file really calls."""
        if not self.libraries:
            return []
        names = [f"-l:{library.name}" for library in self.libraries]
        return [f"-L{self.lib}", "-Wl,--push-state,--as-needed", *names, "-Wl,--pop-state"]


def provide(runner: Runner, uv: Uv, name: str) -> SuppliedPackage:
    """Download a package, unless that has been done."""
    package = PACKAGES[name]
    place = downloads.folder() / f"supplied-{name}"

    def lay_out() -> None:
        include = storage.emptied(place / "include")
        for folder in package.folders:
            (include / Path(folder).name).symlink_to(f"../package/{folder}")
        lib = storage.emptied(place / "lib")
        for library in package.libraries:
            soname = Path(library).name
            for spelling in {soname, f"{soname.partition('.so')[0]}.so"}:
                (lib / spelling).symlink_to(f"../package/{library}")
        for other in package.other_names:
            flags = f"Cflags: -I${{pcfiledir}}/../../include\nLibs: -L${{pcfiledir}}/.. -l{other}\n"
            storage.write(
                lib / f"pkgconfig/{other}.pc", f"Name: {other}\nDescription:\nVersion: 1\n{flags}"
            )
            if not (lib / f"lib{other}.so").is_symlink():
                (lib / f"lib{other}.so").symlink_to(f"../package/{package.libraries[0]}")

    def download() -> None:
        if package.is_on_pypi:
            downloads.from_pypi(runner, uv, name, place / "package", ["--no-deps", package.spec])
        else:
            downloads.from_conda_forge(runner, uv, name, place / "package", [package.spec])
        runner.do(lay_out)

    downloads.once(runner, place, download)
    libraries = [place / "lib" / Path(library).name for library in package.libraries]
    if storage.is_complete(place):  # Not every processor has each, as Arm has no libquadmath.
        libraries = list(filter(Path.exists, libraries))
    return SuppliedPackage(place / "include", place / "lib", libraries)


def needed_by(sonames: Iterable[str], packages: Iterable[SuppliedPackage]) -> list[Path]:
    """Return the supplied libraries that must go wherever a file that needs `sonames` does."""
    from kernsmith.artifacts.binaries import binary

    supplied = {library.name: library for package in packages for library in package.libraries}
    needed = [supplied.pop(name) for name in dict.fromkeys(sonames) if name in supplied]
    for library in needed:
        needed += [
            supplied.pop(name) for name in binary.read(library).elf.needed if name in supplied
        ]
    return needed
