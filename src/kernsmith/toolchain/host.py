"""Host C and C++ compilers that fit the toolkit."""

import os
import re
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from kernsmith import probes
from kernsmith.core.arch import Version
from kernsmith.core.compilers import compiler_variables, parse_search_path
from kernsmith.core.errors import SettingError
from kernsmith.core.runtime import process, storage
from kernsmith.core.runtime.process import Command
from kernsmith.core.runtime.runner import Runner
from kernsmith.core.settings.options import Options, SettingSource, detected, variable
from kernsmith.core.settings.values import absolute, words
from kernsmith.toolchain import downloads
from kernsmith.toolchain.tools.uv import Uv


@dataclass(frozen=True)
class Compiler:
    """A host compiler."""

    path: Path
    version: str = ""  # Empty for one that isn't installed.
    gcc: int | None = None  # Its major version, if it is gcc.
    glibc: Version | None = None  # That of the headers that it reads.
    search_path: tuple[str, ...] = ()  # Where it looks for headers by itself.

    @property
    def identity(self) -> str:
        """Text that changes with the compiler or its wrapper script, but not with its place."""
        return f"{self.version} {self.glibc} {file_identity(self.path)}"

    @property
    def is_to_download(self) -> bool:
        """Whether it is a gcc that has been chosen, but isn't installed yet."""
        return bool(self.gcc and not self.version)

    def __str__(self) -> str:
        return f"{self.path} ({self.version})"


def file_identity(path: Path) -> str:
    """Return the digest of a script or a driver. For a large program, its size will do."""
    size = path.stat().st_size if path.exists() else 0
    return storage.sha256(path) if 0 < size < 4 << 20 else str(size)


def probe(name: str | Path) -> Compiler | None:
    """Ask a compiler what it is. Return None if it doesn't run."""
    path = shutil.which(str(name))
    if not path:
        return None
    command = process.program(path)["-dM", "-E", "-v", "-x", "c", probes.path("libc.h")]
    answer = process.capture_once(command.with_env(LC_ALL="C"))
    macros = dict(re.findall(r"^#define (__[A-Za-z_]+__) (.*)", answer.out, re.M))
    if "__VERSION__" not in macros:
        return None
    is_gcc = "__GNUC__" in macros and "__clang__" not in macros
    glibc_minor = macros.get("__GLIBC_MINOR__")
    return Compiler(
        path=Path(path).absolute(),
        version=macros["__VERSION__"].strip('"'),
        gcc=int(macros["__GNUC__"]) if is_gcc else None,
        glibc=Version(2, int(glibc_minor)) if glibc_minor else None,
        search_path=tuple(map(os.path.realpath, parse_search_path(answer.err))),
    )


def banner_version(compiler: Command) -> str:
    """Return the version that a compiler prints for --version."""
    version = re.search(r"version:? (.+)", process.capture(compiler["--version"]).out)
    return version[1] if version else ""


def installed() -> Iterator[Compiler]:
    """Yield the default g++, and then the numbered ones, newest first."""
    for name in ("g++", "c++", *(f"g++-{major}" for major in range(20, 6, -1))):
        if compiler := probe(name):
            yield compiler


def _from_variable(runner: Runner, cwd: Path, *names: str) -> tuple[Compiler | None, SettingSource]:
    for name in names:
        if not (value := os.environ.get(name, "").strip()):
            continue
        if "-conda" in Path(value).name and os.environ.get("CONDA_PREFIX"):
            runner.say(f"Ignoring {name}={value}, which conda's activation set.")
            continue
        parts = [value] if shutil.which(value) else words(value)
        parts = [part for part in parts if Path(part).name not in ("ccache", "sccache")]
        if len(parts) != 1:
            raise SettingError(
                f"${name} must name one program, not {value!r}",
                "Move the flags to CFLAGS or CXXFLAGS.",
            )
        path = absolute(Path(parts[0]), cwd) if "/" in parts[0] else Path(parts[0])
        if not (compiler := probe(path)):
            runner.missing(f"${name} is {value}, which doesn't run", "Correct it, or unset it.")
        return compiler or Compiler(path), variable(name)
    return None, detected()


def preferred(runner: Runner, options: Options) -> tuple[Compiler | None, SettingSource]:
    """Return the C++ compiler that a variable names, or else the machine's first."""
    cxx, source = _from_variable(runner, options.started_in, "CUDAHOSTCXX", "NVCC_CCBIN", "CXX")
    return cxx or next(installed(), None), source


@dataclass(frozen=True)
class GccLimit:
    """The newest gcc that a toolkit takes."""

    major: int
    toolkit: str

    def allows(self, compiler: Compiler) -> bool:
        """Tell whether the toolkit takes this compiler."""
        return not compiler.gcc or compiler.gcc <= self.major


def choose(
    runner: Runner,
    options: Options,
    limit: GccLimit | None = None,
    first: tuple[Compiler | None, SettingSource] | None = None,
) -> tuple[Compiler, Compiler]:
    """Return the C and the C++ compiler, which may have yet to be downloaded.

    `first` is what `preferred` has returned, if the caller has asked already.
    """
    cxx, source = first or preferred(runner, options)
    is_forced = "-allow-unsupported-compiler" in " ".join(compiler_variables().values())
    if cxx is None:
        runner.missing("no C++ compiler was found", "Install g++, or set CXX.")
        cxx = Compiler(Path("g++"))
    elif limit and not is_forced and not limit.allows(cxx):
        older = _older_gcc(limit, offline=options.offline) if source.kind == "detected" else None
        if not older:
            runner.missing(
                f"{limit.toolkit} takes gcc {limit.major} at most, "
                f"but {cxx.path} ({source}) is gcc {cxx.gcc}",
                f"Install g++-{limit.major} and set CXX to it, or pass a newer --cuda-version.",
            )
        cxx = older or cxx
    runner.note_setting("cxx", cxx.path, source)
    return _c_compiler(runner, options, cxx), cxx


def _older_gcc(limit: GccLimit, *, offline: bool) -> Compiler | None:
    """Return an installed g++ within the limit, or else one to download."""
    if compiler := next(filter(limit.allows, installed()), None):
        return compiler
    path = downloads.gcc_path(limit.major)
    if downloads.has(path):
        return probe(path)
    return None if offline else Compiler(path, gcc=limit.major)


def _c_compiler(runner: Runner, options: Options, cxx: Compiler) -> Compiler:
    """Return the C compiler that CC names, or else the one that belongs with `cxx`."""
    cc, source = _from_variable(runner, options.started_in, "CC")
    sibling = cxx.path.with_name(cxx.path.name.replace("clang++", "clang").replace("g++", "gcc"))
    if not cc and sibling != cxx.path:
        cc = Compiler(sibling) if cxx.is_to_download else probe(sibling)
    cc = cc or probe("gcc") or probe("cc")
    if not cc:
        runner.missing("no C compiler was found", "Install gcc, or set CC.")
        cc = Compiler(Path("gcc"))
    runner.note_setting("cc", cc.path, source)
    return cc


def provide(runner: Runner, uv: Uv, cc: Compiler, cxx: Compiler) -> tuple[Compiler, Compiler]:
    """Download the compilers that `choose` has picked, if they aren't installed."""
    if not cxx.is_to_download or not cxx.gcc:
        return cc, cxx
    downloads.gcc(runner, uv, cxx.gcc)
    return probe(cc.path) or cc, probe(cxx.path) or cxx
