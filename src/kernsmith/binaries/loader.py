"""glibc's dynamic loader, on paper: what would be missing if a library were opened."""

import fnmatch
import functools
import os
import re
import shutil
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from kernsmith.binaries import elf as elves
from kernsmith.binaries.elf import Elf
from kernsmith.errors import CheckError
from kernsmith.python.interpreter import Python
from kernsmith.runtime import process

# What NVIDIA's driver brings. A machine with no GPU has none of it.
DRIVER = ("libcuda.so*", "libnvidia-*", "libnvcuvid.so*", "cu[A-Z]*", "nvml[A-Z]*")
_DEFAULT_FOLDERS = ("/lib64", "/usr/lib64", "/lib", "/usr/lib")


@dataclass
class Gaps:
    """What keeps a library from loading."""

    libraries: list[str] = field(default_factory=list)
    versions: dict[str, Path] = field(default_factory=dict)  # With the library that lacks each.
    symbols: list[str] = field(default_factory=list)
    loaded: list[Elf] = field(default_factory=list)  # The library, then all that it brings.

    def __bool__(self) -> bool:
        return bool(self.libraries or self.versions or self.symbols)

    def without(self, is_excused: Callable[[str], object]) -> "Gaps":
        def rest(names: list[str]) -> list[str]:
            return [name for name in names if not is_excused(name)]

        return Gaps(rest(self.libraries), self.versions, rest(self.symbols), self.loaded)


def matching(*patterns: str) -> Callable[[str], bool]:
    return lambda name: any(fnmatch.fnmatchcase(name, pattern) for pattern in patterns)


def library_path() -> list[str]:
    return list(filter(None, os.environ.get("LD_LIBRARY_PATH", "").split(os.pathsep)))


@functools.cache
def _system_libraries() -> dict[str, list[str]]:
    ldconfig = shutil.which("ldconfig") or "/sbin/ldconfig"
    paths: dict[str, list[str]] = {}
    listing = process.ask(process.program(ldconfig)["-p"]).out
    for name, path in re.findall(r"^\s+(\S+) .*=> (.+)$", listing, re.M):
        paths.setdefault(name, []).append(path)
    return paths


@dataclass
class Loader:
    """One process."""

    folders: Sequence[str | Path] = field(default_factory=library_path)  # As LD_LIBRARY_PATH.
    last_resort: Sequence[str | Path] = ()  # Folders that someone loads from by hand.
    trusts_absolute_paths: bool = True  # In a RUNPATH. Another machine may not have them.
    loaded: dict[str, Elf] = field(default_factory=dict)  # By soname.
    shared: list[Elf] = field(default_factory=list)  # Those whose symbols every library sees.
    trusted: set[Elf] = field(default_factory=set)  # Known to load, and so not looked into.
    program: Elf | None = None

    def preload(self, path: Path, is_global: bool, is_trusted: bool = True) -> None:
        elf = elves.read(path)
        found = self._closure(elf, Path(os.path.realpath(path)).parent)[0]
        self.loaded |= found
        self.trusted |= set(found.values()) if is_trusted else set()
        self.shared += [e for e in found.values() if is_global and e not in self.shared]

    def open(self, elf: Elf, origin: Path | None = None) -> Gaps:
        """`origin` is the folder that it will lie in, if not where it is."""
        found, absent = self._closure(elf, origin or elf.path.parent)
        everything = list(dict.fromkeys(found.values()))
        gaps = Gaps(absent, loaded=everything)
        for each in (each for each in everything if each is elf or each not in self.trusted):
            for library, names in each.version_needs.items():
                if (provider := found.get(library)) and provider.versions:
                    gaps.versions |= {n: provider.path for n in names if n not in provider.versions}
            wanted = set(each.undefined)
            for provider in (*everything, *self.shared):
                wanted = wanted and wanted - provider.exports
            gaps.symbols += sorted(wanted - {*gaps.symbols})
        return gaps

    def _closure(self, first: Elf, origin: Path) -> tuple[dict[str, Elf], list[str]]:
        found, absent = {first.soname or first.path.name: first}, []
        inherited = (
            self._expanded(self.program.rpath, self.program.path.parent) if self.program else []
        )
        queue = [(first, origin, inherited)]
        for elf, folder, inherited in queue:
            rpath = [*self._expanded(elf.rpath, folder), *inherited]
            runpath = self._expanded(elf.runpath, folder)
            folders = [*([] if elf.runpath else rpath), *self.folders, *runpath]
            for name in elf.needed:
                if name in found or name in absent:
                    continue
                if library := self.loaded.get(name) or next(self._search(name, elf, folders), None):
                    found[name] = library
                    queue.append((library, library.path.parent, rpath))
                elif elf is first or elf not in self.trusted:
                    absent.append(name)
        return found, absent

    def _expanded(self, entries: list[str], origin: Path) -> list[str]:
        # An entry that starts in the current folder is true of nobody's but the builder's.
        kept = (e for e in entries if "ORIGIN" in e or (e[0] == "/" and self.trusts_absolute_paths))
        return [re.sub(r"\$(ORIGIN|\{ORIGIN\})", lambda _: str(origin), entry) for entry in kept]

    def _search(self, name: str, user: Elf, folders: Sequence[str | Path]) -> Iterator[Elf]:
        def candidates() -> Iterator[str | Path]:
            if "/" in name:
                yield from self._expanded([name], user.path.parent)
                return
            yield from (Path(folder, name) for folder in folders)
            yield from _system_libraries().get(name, [])
            yield from (Path(folder, name) for folder in (*_DEFAULT_FOLDERS, *self.last_resort))

        for path in map(Path, filter(os.path.isfile, candidates())):
            try:
                library = elves.read(path)
            except CheckError:
                continue
            if library.machine == user.machine:
                yield library


def inside(python: Python, with_torch: bool = True) -> Loader:
    """A process of that Python, after `import torch` if it has one."""
    executable = Path(os.path.realpath(python.executable))
    loader = Loader(program=elves.read(executable))
    loader.preload(executable, is_global=True)
    if python.torch and with_torch:
        torch = python.torch.folder
        loader.last_resort = sorted(torch.parent.glob("nvidia/*/lib"))  # As torch's __init__ does.
        for pattern, is_global in (("lib/libtorch_global_deps.so", True), ("_C.*so", False)):
            for path in torch.glob(pattern):
                loader.preload(path, is_global)
        loader.last_resort = ()
    return loader
