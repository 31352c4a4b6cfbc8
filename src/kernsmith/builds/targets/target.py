"""A library, an extension or a program: as it was declared, and once that has been read."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from kernsmith.core import arch
from kernsmith.core.arch import Arch
from kernsmith.core.errors import SettingError
from kernsmith.core.settings import config
from kernsmith.toolchain.base import Toolchain

KINDS = ("c-library", "cuda-library", "torch-extension", "torch-library", "executable")
C_LIBRARY, CUDA_LIBRARY, TORCH_EXTENSION, TORCH_LIBRARY, EXECUTABLE = KINDS


@dataclass(frozen=True)
class TargetDeclaration:
    """A target as it was written. Text in a path may be a pattern, and a Path stands for itself."""

    table: config.Table  # With the keys of docs/targets.md.
    where: str  # How an error names it.
    compiler: str = ""  # nvcc or corex, if it names one.
    default_kinds: Collection[str] = KINDS  # If it is of another, it is built only on demand.
    default_archs: tuple[Arch, ...] = ()  # Those of its command, for a user who names none.


class LinkFlag(NamedTuple):
    """A flag that keeps its place among a target's libraries, as -Wl,--whole-archive must."""

    word: str


@dataclass(frozen=True)
class Target:
    """One library, extension or program to build."""

    name: str
    kind: str
    output: str
    sources: Mapping[Path, str]  # With the language of each.
    includes: tuple[Path, ...]
    defines: tuple[str, ...]
    flags: Mapping[str, tuple[str, ...]]
    libraries: tuple[str | Path | LinkFlag, ...]
    library_dirs: tuple[Path, ...]
    exports: tuple[str, ...]
    provided: tuple[str, ...]
    only_archs: tuple[Arch, ...]
    min_arch: Arch | None
    depends: tuple[str, ...]
    rdc: bool
    requires: tuple[str, ...]
    declaration: TargetDeclaration  # With what it inherits.
    root: Path

    @property
    def languages(self) -> set[str]:
        """The languages of its sources: c, cxx or cuda."""
        return set(self.sources.values())

    @property
    def library_files(self) -> list[Path]:
        """The libraries that it names by their path."""
        return [library for library in self.libraries if isinstance(library, Path)]

    @property
    def uses_torch(self) -> bool:
        """Whether it compiles and links against torch."""
        return self.kind in (TORCH_EXTENSION, TORCH_LIBRARY)

    @property
    def uses_gpu_toolchain(self) -> bool:
        """Whether it needs more than the host's compilers."""
        if self.kind == EXECUTABLE:
            return "cuda" in self.languages or self.mentions("cuda") or self.mentions("corex")
        return self.kind != C_LIBRARY

    def mentions(self, folder: str) -> bool:
        """Tell whether any of its settings holds a placeholder that starts with ${folder."""
        return any("${" + folder in text for text in _texts(self.declaration.table))

    def archs_within(self, tools: Toolchain) -> list[Arch]:
        """Return the build's archs that this target takes. 9.0 restricted to 9.0a is 9.0a."""
        archs = tools.archs
        if archs and tools.arch_source.kind in ("default", "detected"):
            archs = self.declaration.default_archs or archs
        if not self.only_archs:
            return list(archs)
        return arch.merge(
            replace(wanted, suffix=only.suffix or wanted.suffix)
            for wanted in archs
            for only in self.only_archs
            if only.number == wanted.number
        )


def _texts(value: object) -> Iterator[str]:
    """Yield each string in a table, however deep it lies."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _texts(item)


def strings_in(table: config.Table, key: str, where: str) -> tuple[str, ...]:
    """Return a key's values as text. Unlike `config.strings`, this takes a session's paths too."""
    items = config.as_list(table.get(key, []))
    for item in items:
        if not isinstance(item, Path | LinkFlag) and not config.is_one_line(item):
            raise SettingError(f"{where}: {key} holds {item!r}", config.WRITE_STRINGS)
    return tuple(map(str, items))
