"""Model glibc's dynamic loader, to tell what would be missing if a library were opened."""

import fnmatch
import functools
import os
import re
import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from kernsmith.artifacts.binaries import elf as elves
from kernsmith.artifacts.binaries.elf import Elf
from kernsmith.core.errors import CheckError
from kernsmith.core.runtime import process
from kernsmith.toolchain.python.interpreter import Python

# The libraries and symbols that NVIDIA's driver brings. A machine with no GPU has none of them.
DRIVER = ("libcuda.so*", "libnvidia-*", "libnvcuvid.so*", "cu[A-Z]*", "nvml[A-Z]*")
_DEFAULT_FOLDERS = ("/lib64", "/usr/lib64", "/lib", "/usr/lib")


@dataclass
class Unresolved:
    """What keeps a library from loading. It is false if nothing does."""

    libraries: list[str] = field(default_factory=list)
    versions: dict[str, Path] = field(default_factory=dict)  # With the library that lacks each.
    symbols: list[str] = field(default_factory=list)
    loaded: list[Elf] = field(default_factory=list)  # The library, then all that it brings.

    def __bool__(self) -> bool:
        return bool(self.libraries or self.versions or self.symbols)

    def without(self, is_excused: Callable[[str], object]) -> "Unresolved":
        """Return the gaps without the libraries and the symbols that someone else supplies."""
        libraries = [name for name in self.libraries if not is_excused(name)]
        symbols = [name for name in self.symbols if not is_excused(name)]
        return replace(self, libraries=libraries, symbols=symbols)


def matching(*patterns: str) -> Callable[[str], bool]:
    """Return a test for names that fit any of these shell patterns."""
    return lambda name: any(fnmatch.fnmatchcase(name, pattern) for pattern in patterns)


def library_path() -> list[str]:
    return list(filter(None, os.environ.get("LD_LIBRARY_PATH", "").split(os.pathsep)))


@functools.cache
def _system_libraries() -> dict[str, list[str]]:
    ldconfig = shutil.which("ldconfig") or "/sbin/ldconfig"
    listing = process.capture(process.program(ldconfig)["-p"]).out
    paths: dict[str, list[str]] = {}
    for name, path in re.findall(r"^\s+(\S+) .*=> (.+)$", listing, re.M):
        paths.setdefault(name, []).append(path)
    return paths


def by_file_name(folders: Sequence[Path]) -> dict[str, Path]:
    """Return the shared libraries in these folders, for `Loader.by_hand`."""
    return {path.name: path for folder in reversed(folders) for path in folder.glob("*.so*")}


@dataclass
class Loader:
    """The loader's state in one process."""

    folders: Sequence[str | Path] = field(default_factory=library_path)  # As LD_LIBRARY_PATH.
    by_hand: Mapping[str, Path] = field(default_factory=dict)  # What someone loads when it lacks.
    trusts_absolute_paths: bool = True  # In a RUNPATH. Another machine may not have them.
    loaded: dict[str, Elf] = field(default_factory=dict)  # By soname.
    global_scope: list[Elf] = field(default_factory=list)  # Every library sees their symbols.
    known_good: set[Elf] = field(default_factory=set)  # They load, and so aren't looked into.
    program: Elf | None = None
    consulted: set[str] = field(default_factory=set)  # Each path that a verdict rests on.

    def fork(self) -> "Loader":
        """Return a process in the same state, in which more can be loaded."""
        return replace(
            self,
            loaded=dict(self.loaded),
            global_scope=list(self.global_scope),
            known_good=set(self.known_good),
        )

    def preload(self, path: Path, *, is_global: bool, is_known_good: bool = True) -> None:
        """Load a library with all that it needs, as an earlier import would have."""
        self.consulted.add(str(path))
        found, _ = self._closure(elves.read(path), Path(os.path.realpath(path)).parent)
        self.loaded |= found
        if is_known_good:
            self.known_good.update(found.values())
        if is_global:
            self.global_scope = list(dict.fromkeys([*self.global_scope, *found.values()]))

    def open(self, elf: Elf, origin: Path | None = None) -> Unresolved:
        """Return what dlopen would miss. `origin` is the folder that the file will lie in."""
        found, absent = self._closure(elf, origin or elf.path.parent)
        unresolved = Unresolved(absent, loaded=list(dict.fromkeys(found.values())))
        for user in unresolved.loaded:
            if user is not elf and user in self.known_good:
                continue
            for library, versions in user.version_needs.items():
                provider = found.get(library)
                if provider and (provider.versions or not provider.symbol_versions):
                    lacking = [name for name in versions if name not in provider.versions]
                    unresolved.versions |= dict.fromkeys(lacking, provider.path)
            unbound = user.references
            for provider in (*unresolved.loaded, *self.global_scope):
                unbound = [symbol for symbol in unbound if not provider.defines(symbol)]
            unresolved.symbols += sorted(
                {symbol.name for symbol in unbound} - set(unresolved.symbols)
            )
        return unresolved

    def _closure(self, first: Elf, origin: Path) -> tuple[dict[str, Elf], list[str]]:
        """Find all that a library needs, breadth first. Return those, and the names not found."""
        found = {first.soname or first.path.name: first}
        absent: list[str] = []
        program = self.program
        of_program = self._expanded(program.rpath, program.path.parent) if program else []
        queue = [(first, origin, of_program)]
        for elf, folder, inherited in queue:
            # An RPATH also serves what its library needs, unless that has a RUNPATH of its own.
            rpath = [*self._expanded([] if elf.runpath else elf.rpath, folder), *inherited]
            folders = [*self.folders, *self._expanded(elf.runpath, folder)]
            if not elf.runpath:
                folders = [*rpath, *folders]
            for name in elf.needed:
                if name in found or name in absent:
                    continue
                library = self.loaded.get(name) or self._search(name, elf, folders)
                if library:
                    found[name] = library
                    queue.append((library, library.path.parent, rpath))
                elif elf is first or elf not in self.known_good:
                    absent.append(name)
        return found, absent

    def _expanded(self, entries: list[str], origin: Path) -> list[str]:
        # An entry that starts in the current folder is true of nobody's but the builder's.
        kept = [
            entry
            for entry in entries
            if "ORIGIN" in entry or (entry.startswith("/") and self.trusts_absolute_paths)
        ]
        return [re.sub(r"\$(ORIGIN|\{ORIGIN\})", lambda _: str(origin), entry) for entry in kept]

    def _candidates(self, name: str, user: Elf, folders: Sequence[str | Path]) -> Iterator[str]:
        if "/" in name:
            yield from self._expanded([name], user.path.parent)
            return
        yield from (f"{folder}/{name}" for folder in folders)
        self.consulted.add("/etc/ld.so.cache")
        yield from _system_libraries().get(name, [])
        yield from (f"{folder}/{name}" for folder in _DEFAULT_FOLDERS)
        if name in self.by_hand:
            yield str(self.by_hand[name])

    def _search(self, name: str, user: Elf, folders: Sequence[str | Path]) -> Elf | None:
        for path in self._candidates(name, user, folders):
            self.consulted.add(path)
            if not os.path.isfile(path):
                continue
            try:
                library = elves.read(Path(path))
            except CheckError:
                return None  # glibc gives up at a damaged file, and looks no further.
            if library.machine == user.machine:
                return library
        return None


def inside(python: Python, *, with_torch: bool) -> Loader:
    """Return a process of that Python: a fresh one, or one that has imported its torch."""
    executable = Path(os.path.realpath(python.executable))
    loader = Loader(program=elves.read(executable))
    loader.preload(executable, is_global=True)
    if python.torch and with_torch:
        torch = python.torch.folder
        # torch's __init__ loads these by hand if its RUNPATH doesn't reach them.
        loader.by_hand = by_file_name(sorted(torch.parent.glob("nvidia/*/lib")))
        for path in torch.glob("lib/libtorch_global_deps.so"):
            loader.preload(path, is_global=True)
        for path in torch.glob("_C.*so"):
            loader.preload(path, is_global=False)
        loader.by_hand = {}
    return loader
