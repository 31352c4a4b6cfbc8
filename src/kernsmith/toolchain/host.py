"""Host C and C++ compilers that fit the toolkit."""

from __future__ import annotations

import os
import re
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from kernsmith import run, storage
from kernsmith.build import Build
from kernsmith.diagnose import CommandError
from kernsmith.errors import SettingError
from kernsmith.options import absolute, words
from kernsmith.toolchain import provision
from kernsmith.toolchain.cuda import Toolkit


@dataclass(frozen=True)
class Compiler:
    path: Path
    version: str = ""  # Empty in a dry run, for one that is missing.
    gcc: int | None = None  # Its major version, if it is gcc.

    @property
    def identity(self) -> str:
        """Changes with the compiler or its wrapper script, but not with where it is installed."""
        return f"{self.version} {file_identity(self.path)}"

    def __str__(self) -> str:
        return f"{self.path} ({self.version})"


def file_identity(path: Path) -> str:
    """The content of a script or a driver; for a large program, its size will do."""
    size = path.stat().st_size if path.exists() else 0
    return storage.sha256(path) if 0 < size < 4 << 20 else str(size)


def probe(name: str | Path) -> Compiler | None:
    if not (path := shutil.which(name)):
        return None
    macros = run.capture([path, "-dM", "-E", "-x", "c", os.devnull]).out
    version = re.search(r'#define __VERSION__ "(.*)"', macros)
    gnu = re.search(r"#define __GNUC__ (\d+)", macros)
    if not version:
        return None
    major = int(gnu[1]) if gnu and "__clang__" not in macros else None
    return Compiler(Path(path).absolute(), version[1], major)


def installed() -> Iterator[Compiler]:
    """The default g++, then the numbered ones, newest first."""
    for name in ("g++", "c++", *(f"g++-{major}" for major in range(20, 6, -1))):
        if compiler := probe(name):
            yield compiler


def _from_variable(build: Build, *variables: str) -> tuple[Compiler, str] | None:
    for variable in variables:
        if not (value := os.environ.get(variable, "").strip()):
            continue
        if "-conda" in Path(value).name and os.environ.get("CONDA_PREFIX"):
            build.say(f"Ignoring {variable}={value}, which conda's activation set.")
            continue
        parts = [value] if shutil.which(value) else words(value)
        parts = [part for part in parts if Path(part).name not in ("ccache", "sccache")]
        if len(parts) != 1:
            raise SettingError(
                f"${variable} must name one program, not {value!r}",
                "Move the flags to CFLAGS or CXXFLAGS.",
            )
        name = absolute(Path(parts[0]), build.options.started_in) if "/" in parts[0] else parts[0]
        if not (compiler := probe(name)):
            build.lacks(f"${variable} is {value}, which doesn't run", "Correct it, or unset it.")
        return compiler or Compiler(Path(name)), f"${variable}"
    return None


def choose(build: Build, toolkit: Toolkit | None) -> tuple[Compiler, Compiler]:
    """The C and the C++ compiler."""
    cxx, source = _from_variable(build, "CUDAHOSTCXX", "NVCC_CCBIN", "CXX") or (None, "detected")
    limit = toolkit.newest_gcc if toolkit else None
    if "-allow-unsupported-compiler" in nvcc_variables():
        limit = None

    def fits(compiler: Compiler) -> bool:
        return not (limit and compiler.gcc and compiler.gcc > limit)

    if cxx is None:
        cxx = next(filter(fits, installed()), None) or next(installed(), None)
        if cxx and limit and not fits(cxx):
            cxx = _downloaded(build, limit) or cxx
    if cxx is None:
        build.lacks("no C++ compiler was found", "Install g++, or set CXX.")
        cxx = Compiler(Path("g++"))
    elif not fits(cxx):
        build.lacks(
            f"{toolkit} takes gcc {limit} at most, but {cxx.path} ({source}) is gcc {cxx.gcc}",
            f"Install g++-{limit} and set CXX to it, or pass a newer --cuda-version.",
        )
    build.settle("cxx", cxx.path, source)

    cc, source = _from_variable(build, "CC") or (None, "detected")
    sibling = cxx.path.with_name(cxx.path.name.replace("clang++", "clang").replace("g++", "gcc"))
    cc = cc or (probe(sibling) if sibling != cxx.path else None) or probe("gcc") or probe("cc")
    if cc is None:
        build.lacks("no C compiler was found", "Install gcc, or set CC.")
        cc = Compiler(Path("gcc"))
    build.settle("cc", cc.path, source)
    return cc, cxx


def _downloaded(build: Build, major: int) -> Compiler | None:
    if build.options.offline or not provision.micromamba():
        return None
    try:
        path = provision.gcc(build, major)
    except CommandError:
        return None
    return probe(path) or Compiler(path)


def nvcc_variables() -> str:
    """The flags that nvcc takes from the environment, unseen by ninja and ccache."""
    return " ".join(os.environ.get(f"NVCC_{end}_FLAGS", "") for end in ("PREPEND", "APPEND"))
