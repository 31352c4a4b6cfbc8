"""Host C and C++ compilers that fit the toolkit."""

import os
import re
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from kernsmith import probes
from kernsmith.arch import Version
from kernsmith.errors import SettingError
from kernsmith.launcher import search_paths, step
from kernsmith.runtime import process, storage
from kernsmith.runtime.process import Command
from kernsmith.runtime.runner import Runner
from kernsmith.settings.options import Options, Source, absolute, detected, variable, words
from kernsmith.toolchain import provision
from kernsmith.toolchain.cuda.toolkits import Toolkit


@dataclass(frozen=True)
class Compiler:
    path: Path
    version: str = ""  # Empty for one that isn't installed.
    gcc: int | None = None  # Its major version, if it is gcc.
    glibc: Version | None = None  # That of the headers that it reads.
    search_path: tuple[str, ...] = ()  # Where it looks for headers by itself.

    @property
    def identity(self) -> str:
        """Changes with the compiler or its wrapper script, but not with where it is installed."""
        return f"{self.version} {self.glibc} {file_identity(self.path)}"

    def __str__(self) -> str:
        return f"{self.path} ({self.version})"


def file_identity(path: Path) -> str:
    """The content of a script or a driver; for a large program, its size will do."""
    size = path.stat().st_size if path.exists() else 0
    return storage.sha256(path) if 0 < size < 4 << 20 else str(size)


def probe(name: str | Path) -> Compiler | None:
    if not (path := shutil.which(name)):
        return None
    command = process.program(path)["-dM", "-E", "-v", "-x", "c", probes.path("libc.h")]
    _, macros, verbose = process.ask(command.with_env(LC_ALL="C"))
    folders = tuple(map(os.path.realpath, search_paths.parse(verbose)))
    version = re.search(r'#define __VERSION__ "(.*)"', macros)
    gnu = re.search(r"#define __GNUC__ (\d+)", macros)
    if not version:
        return None
    major = int(gnu[1]) if gnu and "__clang__" not in macros else None
    glibc = re.search(r"#define __GLIBC_MINOR__ (\d+)", macros)
    libc = glibc and Version(2, int(glibc[1]))
    return Compiler(Path(path).absolute(), version[1], major, libc, folders)


def banner_version(compiler: Command) -> str:
    version = re.search(r"version:? (.+)", process.ask(compiler["--version"]).out)
    return version[1] if version else ""


def installed() -> Iterator[Compiler]:
    """The default g++, then the numbered ones, newest first."""
    for name in ("g++", "c++", *(f"g++-{major}" for major in range(20, 6, -1))):
        if compiler := probe(name):
            yield compiler


def _from_variable(runner: Runner, cwd: Path, *names: str) -> tuple[Compiler | None, Source]:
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


def preferred(runner: Runner, options: Options) -> tuple[Compiler | None, Source]:
    """The C++ compiler that a variable names, or else the machine's first."""
    cxx, source = _from_variable(runner, options.started_in, "CUDAHOSTCXX", "NVCC_CCBIN", "CXX")
    return cxx or next(installed(), None), source


def choose(
    runner: Runner,
    options: Options,
    toolkit: Toolkit | None = None,
    first: tuple[Compiler | None, Source] | None = None,
) -> tuple[Compiler, Compiler]:
    """The C and the C++ compiler. They may have yet to be downloaded."""
    cxx, source = first or preferred(runner, options)
    is_forced = any("-allow-unsupported-compiler" in each for each in step.variables().values())
    limit = toolkit.newest_gcc if toolkit and not is_forced else None

    def fits(compiler: Compiler) -> bool:
        return not (limit and compiler.gcc and compiler.gcc > limit)

    if cxx and limit and not fits(cxx) and source.kind == "detected":
        path = provision.gcc_path(limit)
        ours = probe(path) if provision.is_provided(path) else None
        to_download = cxx if options.offline else Compiler(path, gcc=limit)
        cxx = next(filter(fits, installed()), ours or to_download)
    if cxx is None:
        runner.missing("no C++ compiler was found", "Install g++, or set CXX.")
        cxx = Compiler(Path("g++"))
    elif not fits(cxx):
        runner.missing(
            f"{toolkit} takes gcc {limit} at most, but {cxx.path} ({source}) is gcc {cxx.gcc}",
            f"Install g++-{limit} and set CXX to it, or pass a newer --cuda-version.",
        )
    runner.note_setting("cxx", cxx.path, source)

    cc, source = _from_variable(runner, options.started_in, "CC")
    sibling = cxx.path.with_name(cxx.path.name.replace("clang++", "clang").replace("g++", "gcc"))
    if not cc and sibling != cxx.path:
        cc = Compiler(sibling) if cxx.gcc and not cxx.version else probe(sibling)
    if not (cc := cc or probe("gcc") or probe("cc")):
        runner.missing("no C compiler was found", "Install gcc, or set CC.")
        cc = Compiler(Path("gcc"))
    runner.note_setting("cc", cc.path, source)
    return cc, cxx


def provide(runner: Runner, cc: Compiler, cxx: Compiler) -> tuple[Compiler, Compiler]:
    if cxx.version or not cxx.gcc:
        return cc, cxx
    provision.gcc(runner, cxx.gcc)
    return probe(cc.path) or cc, probe(cxx.path) or cxx
