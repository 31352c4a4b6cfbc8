"""What the dynamic loader sees of an ELF file."""

import functools
import re
import struct
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from kernsmith.errors import CheckError
from kernsmith.launcher.inputs import Signature, signature

MAGIC = b"\x7fELF"
_GLOBAL, _EXECUTABLE = 1, 1  # A symbol's binding; a segment's flag.


@dataclass(eq=False)
class Elf:
    path: Path
    kind: str = ""  # Such as ET_DYN.
    machine: str = ""
    flags: int = 0
    abi_version: int = 0
    sections: dict[str, tuple[int, int]] = field(default_factory=dict)  # Start and end.
    soname: str = ""
    needed: list[str] = field(default_factory=list)
    rpath: list[str] = field(default_factory=list)
    runpath: list[str] = field(default_factory=list)
    version_needs: dict[str, list[str]] = field(default_factory=dict)  # By library.
    versions: set[str] = field(default_factory=set)
    is_program: bool = False
    has_executable_stack: bool = False
    symbols: bytes = b""
    strings: bytes = b""

    def _names(self, is_defined: bool) -> Iterator[str]:
        # Unpacked directly: pyelftools takes seconds for the symbols of a large library.
        strings = self.strings.decode("latin-1")
        for start, info, section in struct.iter_unpack("<IBxH16x", self.symbols):
            if info >> 4 and section if is_defined else info >> 4 == _GLOBAL and not section:
                yield strings[start : strings.find("\0", start)]

    @functools.cached_property
    def exports(self) -> set[str]:
        return set(self._names(is_defined=True))

    @functools.cached_property
    def undefined(self) -> list[str]:
        """Without the weak ones, which may stay so."""
        return list(self._names(is_defined=False))

    @property
    def cxx11_abi(self) -> bool | None:
        if b"__cxx11" in self.strings or b"B5cxx11" in self.strings:
            return True
        return False if re.search(rb"\0_ZNK?Ss|RKSs", self.strings) else None

    @property
    def calls_torch(self) -> bool:
        """Whether it uses torch's C++ interface, which changes with each minor release."""
        return any(map(is_torch_symbol, self.undefined))

    @property
    def links_torch(self) -> bool:
        return any(name.startswith(("libc10", "libtorch.", "libtorch_")) for name in self.needed)

    @property
    def module_inits(self) -> list[str]:
        if b"PyInit_" not in self.strings:
            return []
        return sorted(name for name in self.exports if name.startswith("PyInit_"))

    def floor(self, family: str) -> str | None:
        """The newest version that it needs of GLIBC or of GLIBCXX."""
        names = (name for names in self.version_needs.values() for name in names)
        numbers = [m[1] for name in names if (m := re.fullmatch(rf"{family}_(\d[\d.]*\d)", name))]
        return newest(numbers)


def newest(versions: list[str]) -> str | None:
    return max(versions, key=lambda version: [*map(int, version.split("."))], default=None)


def is_torch_symbol(name: str) -> bool:
    return bool(re.match(r"_Z(T[VIST]|GV|Z)*NK?(3c10|2at|5torch|6caffe2)", name))


def is_elf(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(4) == MAGIC


def read(path: Path, name: str = "") -> Elf:
    try:
        return _read(path, signature(str(path)))
    except OSError:
        raise
    except Exception as error:  # pyelftools raises many kinds for a damaged file.
        problem = f"{name or path.name} is not a readable ELF file: {error}"
        raise CheckError(problem, "Build or download it again.") from None


@functools.lru_cache(maxsize=128)
def _read(path: Path, _: Signature) -> Elf:
    from elftools.elf.elffile import ELFFile

    with path.open("rb") as file:
        source: Any = ELFFile(file)
        elf = Elf(path, source["e_type"], str(source["e_machine"]), source["e_flags"])
        elf.abi_version = source["e_ident"]["EI_ABIVERSION"]
        # By their headers: pyelftools parses a hash table whole when it makes the section.
        for number in range(source.num_sections()):
            header = source._get_section_header(number)
            start, kind = header["sh_offset"], header["sh_type"]
            elf.sections[source._get_section_name(header)] = start, start + header["sh_size"]
            if kind == "SHT_DYNAMIC":
                _read_dynamic(elf, source.get_section(number))
            elif kind == "SHT_GNU_verneed":
                needs = source.get_section(number).iter_versions()
                elf.version_needs = {of.name: [each.name for each in names] for of, names in needs}
            elif kind == "SHT_GNU_verdef":
                versions = source.get_section(number).iter_versions()
                elf.versions = {next(names).name for _, names in versions}
            elif kind == "SHT_DYNSYM" and source.elfclass == 64:
                table = source.get_section(number)
                elf.symbols, elf.strings = table.data(), table.stringtable.data()
        headers = map(source._get_segment_header, range(source.num_segments()))
        flags = {header["p_type"]: header["p_flags"] for header in headers}
    elf.is_program = "PT_INTERP" in flags and not elf.soname
    elf.has_executable_stack = bool(flags.get("PT_GNU_STACK", 0) & _EXECUTABLE)
    return elf


def _read_dynamic(elf: Elf, section: Any) -> None:
    for tag in section.iter_tags():
        elf.needed += [tag.needed] if hasattr(tag, "needed") else []
        elf.soname = getattr(tag, "soname", elf.soname)
        elf.rpath += filter(None, getattr(tag, "rpath", "").split(":"))
        elf.runpath += filter(None, getattr(tag, "runpath", "").split(":"))
