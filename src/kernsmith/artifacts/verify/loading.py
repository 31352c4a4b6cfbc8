"""The one policy on whether a library loads. Builds and `inspect --against` both ask it."""

import platform
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from kernsmith.artifacts.binaries.binary import Binary
from kernsmith.artifacts.binaries.loader import DRIVER, Loader, Unresolved, matching
from kernsmith.artifacts.verify import hidden_libraries
from kernsmith.artifacts.verify.faults import Fault, explain
from kernsmith.core.arch import Version
from kernsmith.core.errors import CheckError
from kernsmith.toolchain.python.interpreter import Python

_FIXES = {
    "symbol": "Add the source or the library that defines it.",
    "library": "Link it statically, or ship it with a RUNPATH that starts at $ORIGIN.",
    "version": "Set CXX to an older compiler, or give that Python a newer libstdc++.",
}


@dataclass(frozen=True)
class LoadResult:
    """What would happen if one library were opened."""

    library: Binary
    unresolved: Unresolved  # All that the loader would miss on this machine, the excused too.
    faults: list[Fault]

    @property
    def needs_host(self) -> bool:
        """Whether it loads only where a host supplies what the user has said that it does."""
        return not self.faults and bool(self.unresolved.without(matching(*DRIVER)))

    def require(self) -> None:
        """Refuse the library of a build if it won't load."""
        if not self.faults:
            return
        kind, problem, own_fix = self.faults[0]
        if own_fix:
            raise CheckError(f"{self.library.name} won't load: {problem}", own_fix)
        fix = _FIXES.get(kind, "Rebuild what it links against this torch and this Python.")
        name = next(iter(self.unresolved.libraries), "NAME")
        cause = "A symbol or a library is missing." if kind in ("symbol", "library") else ""
        folders = [
            folder
            for folder in (*self.library.elf.runpath, *self.library.elf.rpath)
            if folder.startswith("/")
        ]
        if holder := next((folder for folder in folders if Path(folder, name).exists()), ""):
            cause = f"Only its RUNPATH leads to {holder}, which another machine may not have."
            fix = "Pass --manylinux, which puts the library in the wheel."
        raise CheckError(
            f"{self.library.name} won't load: {problem}",
            f'{fix} If its host supplies that, say so: --provided {name}, or provided = ["{name}"].',
            cause=cause,
        )


@dataclass(frozen=True)
class LoadPolicy:
    """A process that libraries are opened in, and what they may take for granted there."""

    process: Loader
    python: Python | None = None
    # Patterns of what someone else supplies. A machine that builds may have no driver.
    provided: Sequence[str] = DRIVER

    def check(self, library: Binary, origin: Path | None = None) -> LoadResult:
        """Judge a library by the loader's rules. `origin` is the folder that it will lie in."""
        unresolved = self.process.open(library.elf, origin)
        torch = self.python.torch if self.python else None
        faults = explain(unresolved.without(matching(*self.provided)), torch)
        if faults and self.process.folders and self.python:
            sites = [*self.python.sites, str(library.elf.path).removesuffix(library.name)]
            if hidden := hidden_libraries.find([*unresolved.symbols, *unresolved.versions], sites):
                faults = [Fault("hidden", hidden.problem, hidden.fix)]
        return LoadResult(library, unresolved, faults)

    def mismatches(self, library: Binary) -> Iterator[Fault]:
        """Yield the faults of a library that was built elsewhere, which no symbol would show."""
        program = self.process.program
        if program and library.elf.machine != program.machine:
            yield Fault("platform", f"built for another processor: {library.elf.machine}")
        torch = self.python.torch if self.python else None
        major = library.elf.cuda_runtime
        if (
            torch
            and torch.cuda
            and library.elf.links_torch
            and major not in (None, torch.cuda.major)
        ):
            yield Fault("cuda", f"built for CUDA {major}, but this is {torch}")
        if library.elf.has_executable_stack and Version.parse(platform.libc_ver()[1]) >= (2, 41):
            yield Fault("stack", "it asks for an executable stack, which this glibc refuses")


def helpers(libraries: Sequence[Binary]) -> set[str]:
    """Name the libraries that others of these link to. Each loads, or fails, with its user."""
    needed = {name for library in libraries for name in library.elf.needed}
    return {
        library.name
        for library in libraries
        if not library.is_module and {Path(library.name).name, library.elf.soname} & needed
    }


def has_module_suffix(name: str, python: Python) -> bool:
    """Tell whether this Python's import would look at a file of that name."""
    _, dot, rest = Path(name).name.partition(".")
    return dot + rest in python.suffixes


def python_of_suffix(name: str) -> str:
    """Return the version of Python that a module's file name is for, or ""."""
    tag = re.search(r"\.cpython-3(\d+t?)", name)
    return f"3.{tag[1]}" if tag else ""


def wrong_init(library: Binary) -> str:
    """Say why Python can't import a file that is meant as a module under another name, or ""."""
    inits = library.elf.module_inits
    if inits and not library.is_module and not Path(library.name).name.startswith("lib"):
        return f"it exports {inits[0]} instead"
    return ""
