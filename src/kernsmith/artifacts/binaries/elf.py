"""Read what the dynamic loader sees of an ELF file."""

import functools
import re
import struct
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from kernsmith.core import fingerprint
from kernsmith.core.errors import CheckError

MAGIC = b"\x7fELF"
_BINDING_LOCAL = 0
_BINDING_GLOBAL = 1
_SEGMENT_EXECUTABLE = 1
_VERSION_WEAK = 2
_VERSION_HIDDEN = 0x8000  # The symbol is name@version, and not the default name@@version.


class Reference(NamedTuple):
    """A symbol that a file needs from another, with the version that it asks for, if any."""

    name: str
    version: str


@dataclass(eq=False)
class Elf:
    """One ELF file. With only a path, it stands for a file of another format."""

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
    versions: set[str] = field(default_factory=set)  # Those that it defines.
    is_program: bool = False
    has_executable_stack: bool = False
    symbols: bytes = b""
    symbol_versions: bytes = b""
    version_names: dict[int, str] = field(default_factory=dict)  # By their index.
    strings: bytes = b""

    def _dynamic_symbols(self, *, defined: bool) -> Iterator[tuple[str, int]]:
        """Yield names with their version index. pyelftools takes seconds for a large library."""
        strings = self.strings.decode("latin-1")
        indexes = memoryview(self.symbol_versions).cast("H")
        table = struct.iter_unpack("<IBxH16x", self.symbols)
        for number, (start, info, section) in enumerate(table):
            binding = info >> 4
            if defined:
                is_wanted = section and binding != _BINDING_LOCAL
            else:
                is_wanted = not section and binding == _BINDING_GLOBAL
            if is_wanted:
                yield strings[start : strings.find("\0", start)], indexes[number] if indexes else 1

    @functools.cached_property
    def exports(self) -> set[str]:
        """The names of the symbols that it defines."""
        return {name for name, _ in self._dynamic_symbols(defined=True)}

    @functools.cached_property
    def references(self) -> list[Reference]:
        """The symbols that it needs, without the weak ones, which may stay undefined."""
        symbols = self._dynamic_symbols(defined=False)
        return [Reference(name, self.version_names.get(index, "")) for name, index in symbols]

    @property
    def undefined(self) -> list[str]:
        return [reference.name for reference in self.references]

    @functools.cached_property
    def _definitions(self) -> dict[str, list[int]]:
        definitions: dict[str, list[int]] = {}
        for name, index in self._dynamic_symbols(defined=True):
            definitions.setdefault(name, []).append(index)
        return definitions

    def defines(self, reference: Reference) -> bool:
        """Tell whether glibc would bind a reference to a symbol of this file."""
        if reference.name not in self.exports:
            return False
        if not self.versions:
            return True
        for index in self._definitions[reference.name]:
            number = index & ~_VERSION_HIDDEN
            if reference.version:
                fits = index == 1 or self.version_names.get(number) == reference.version
            else:  # The default version will do, and so will the oldest.
                fits = index == number or number <= 2
            if fits:
                return True
        return False

    @property
    def cxx11_abi(self) -> bool | None:
        """Whether it uses libstdc++'s new ABI. None if none of its symbols tells."""
        if b"__cxx11" in self.strings or b"B5cxx11" in self.strings:
            return True
        return False if re.search(rb"\0_ZNK?Ss|RKSs", self.strings) else None

    @property
    def calls_torch(self) -> bool:
        """Whether it uses torch's C++ interface, which changes with each minor release."""
        return any(map(is_torch_symbol, self.undefined))

    @property
    def links_torch(self) -> bool:
        """Whether it needs one of torch's libraries."""
        return any(map(is_torch_library, self.needed))

    @property
    def cuda_runtime(self) -> int | None:
        """The major version of the shared CUDA runtime that it needs, if it needs one."""
        major = re.search(r"^libcudart\b.*\.so\.(\d+)", "\n".join(self.needed), re.M)
        return int(major[1]) if major else None

    @property
    def module_inits(self) -> list[str]:
        if b"PyInit_" not in self.strings:
            return []
        return sorted(name for name in self.exports if name.startswith("PyInit_"))

    def floor(self, family: str) -> str | None:
        """Return the newest version that it needs of GLIBC or of GLIBCXX."""
        names = "\n".join(name for names in self.version_needs.values() for name in names)
        return newest(re.findall(rf"^{family}_(\d[\d.]*\d)$", names, re.M))


def newest(versions: Iterable[str]) -> str | None:
    """Return the highest of some dotted version numbers."""
    return max(versions, key=lambda version: [*map(int, version.split("."))], default=None)


def is_torch_symbol(name: str) -> bool:
    """Tell whether a mangled name lies in one of torch's namespaces."""
    return bool(re.match(r"_Z(T[VIST]|GV|Z)*NK?(3c10|2at|5torch|6caffe2)", name))


def is_torch_library(name: str) -> bool:
    """Tell whether a soname is one of torch's own."""
    return name.startswith(("libc10", "libtorch.", "libtorch_"))


def is_elf(path: Path) -> bool:
    """Tell whether a file starts as an ELF file does."""
    with path.open("rb") as file:
        return file.read(4) == MAGIC


def read(path: Path, name: str = "") -> Elf:
    """Read an ELF file. `name` is what an error calls it."""
    try:
        return _read(path, fingerprint.signature(path))
    except (FileNotFoundError, PermissionError):
        raise
    except Exception as error:  # pyelftools raises many kinds for a damaged file.
        problem = f"{name or path.name} is not a readable ELF file: {error}"
        raise CheckError(problem, "Build or download it again.") from None


@functools.lru_cache(maxsize=256)
def _read(path: Path, _: fingerprint.Signature) -> Elf:
    with path.open("rb") as file:
        return parse(file, path)


def parse(file: BinaryIO, path: Path) -> Elf:
    from elftools.elf.elffile import ELFFile

    source: Any = ELFFile(file)
    elf = Elf(path, source["e_type"], str(source["e_machine"]), source["e_flags"])
    elf.abi_version = source["e_ident"]["EI_ABIVERSION"]
    # The public iterators parse each hash table whole, which takes seconds for a large library.
    # These private methods don't, so pyproject.toml bounds pyelftools' version.
    for number in range(source.num_sections()):
        header = source._get_section_header(number)
        start = header["sh_offset"]
        elf.sections[source._get_section_name(header)] = start, start + header["sh_size"]
        if reader := _SECTION_READERS.get(header["sh_type"]):
            reader(elf, source.get_section(number))
    headers = map(source._get_segment_header, range(source.num_segments()))
    flags = {header["p_type"]: header["p_flags"] for header in headers}
    elf.is_program = "PT_INTERP" in flags and not elf.soname
    elf.has_executable_stack = bool(flags.get("PT_GNU_STACK", 0) & _SEGMENT_EXECUTABLE)
    return elf


def _read_dynamic(elf: Elf, section: Any) -> None:
    for tag in section.iter_tags():
        if hasattr(tag, "needed"):
            elf.needed.append(tag.needed)
        elf.soname = getattr(tag, "soname", elf.soname)
        elf.rpath += filter(None, getattr(tag, "rpath", "").split(":"))
        elf.runpath += filter(None, getattr(tag, "runpath", "").split(":"))


def _read_version_needs(elf: Elf, section: Any) -> None:
    for library, versions in section.iter_versions():
        required = elf.version_needs.setdefault(library.name, [])
        for version in versions:
            elf.version_names[version["vna_other"]] = version.name
            if not version["vna_flags"] & _VERSION_WEAK:
                required.append(version.name)


def _read_version_definitions(elf: Elf, section: Any) -> None:
    for definition, names in section.iter_versions():
        name = next(names).name
        elf.versions.add(name)
        if definition["vd_ndx"] > 1:  # The first is the file's own name.
            elf.version_names[definition["vd_ndx"]] = name


def _read_symbols(elf: Elf, section: Any) -> None:
    if section.elffile.elfclass == 64:
        elf.symbols = section.data()
        elf.strings = section.stringtable.data()


def _read_symbol_versions(elf: Elf, section: Any) -> None:
    elf.symbol_versions = section.data()


_SECTION_READERS = {
    "SHT_DYNAMIC": _read_dynamic,
    "SHT_GNU_verneed": _read_version_needs,
    "SHT_GNU_verdef": _read_version_definitions,
    "SHT_DYNSYM": _read_symbols,
    "SHT_GNU_versym": _read_symbol_versions,
}
