"""Look inside an ELF file without running it."""

import mmap
import re
import struct
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from kernsmith.arch import Arch, merge
from kernsmith.errors import CheckError

ELF_MAGIC = b"\x7fELF"
_FATBIN_MAGIC = struct.pack("<IH", 0xBA55ED50, 1)
_FATBIN = struct.Struct("<6xHQ")  # Header size, size of the images.
_IMAGE = struct.Struct("<H2xIQ12xI8xQ")  # Kind, header size, payload size, arch, flags.
_PTX, _CUBIN = 1, 2
_SUFFIX_FLAGS = {1 << 20: "a", 1 << 21: "f"}
_HIP_TARGET = re.compile(rb"hip\w*-amdgcn-amd-amdhsa--(gfx[0-9a-f]+(?::[a-z]+[+-])*)")


@dataclass
class Binary:
    name: str
    # The images of each compiled CUDA source. A GPU needs one from each that it will use.
    units: list[list[Arch]] = field(default_factory=list)
    rocm: list[str] = field(default_factory=list)
    needed: list[str] = field(default_factory=list)
    exports: set[str] = field(default_factory=set)
    cxx11_abi: bool | None = None
    glibc: str | None = None
    has_unread_device_code: bool = False

    @property
    def archs(self) -> list[Arch]:
        return merge(arch for unit in self.units for arch in unit)

    @property
    def codes(self) -> list[str]:
        return [code for arch in self.archs for code in arch.codes()] + self.rocm

    def runs_on(self, gpu: int) -> str:
        """yes, no, or partly: some of its sources were compiled for other GPUs only."""
        covered = [any(arch.runs_on(gpu) for arch in unit) for unit in self.units]
        return "no" if not any(covered) else "yes" if all(covered) else "partly"


def parse_fatbins(data: bytes | mmap.mmap, start: int, end: int) -> Iterator[list[Arch]]:
    """The images of each fat binary in a section. Only their headers are read."""
    while (start := data.find(_FATBIN_MAGIC, start, end)) >= 0:
        header, size = _FATBIN.unpack_from(data, start)
        offset, stop = start + header, start + header + size
        if header < _FATBIN.size or stop > end:
            raise ValueError("a fat binary is cut short")
        images = []
        while offset + _IMAGE.size <= stop:
            kind, header, size, number, flags = _IMAGE.unpack_from(data, offset)
            if header < _IMAGE.size:
                raise ValueError("a fat binary has a damaged header")
            if kind in (_PTX, _CUBIN):
                suffix = next((s for flag, s in _SUFFIX_FLAGS.items() if flags & flag), "")
                images.append(Arch(number, suffix, cubin=kind == _CUBIN, ptx=kind == _PTX))
            offset += header + size
        if images:
            yield images
        start = stop


def read(path: Path, name: str = "") -> Binary:
    binary = Binary(name or path.name)
    try:
        _read_into(binary, path)
    except OSError:
        raise
    except Exception as error:  # pyelftools raises many kinds for a damaged file.
        raise CheckError(
            f"{binary.name} is not a readable ELF file: {error}", "Build or download it again."
        ) from None
    return binary


def _read_into(binary: Binary, path: Path) -> None:
    from elftools.elf.dynamic import DynamicSection
    from elftools.elf.elffile import ELFFile
    from elftools.elf.gnuversions import GNUVerNeedSection

    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as data:
        elf = ELFFile(file)
        for section in elf.iter_sections():
            start = section["sh_offset"]
            end = start + section["sh_size"]
            if section.name == ".nv_fatbin":
                binary.units += parse_fatbins(data, start, end)
            elif section.name == ".hip_fatbin":
                found = _HIP_TARGET.finditer(data, start, end)
                binary.rocm = sorted({match[1].decode() for match in found})
                binary.has_unread_device_code = not binary.rocm
            elif isinstance(section, DynamicSection):
                binary.needed = [getattr(t, "needed", "") for t in section.iter_tags("DT_NEEDED")]
            elif isinstance(section, GNUVerNeedSection):
                names = [aux.name for _, auxes in section.iter_versions() for aux in auxes]
                versions = [n[6:] for n in names if re.fullmatch(r"GLIBC_\d+(\.\d+)+", n)]
                binary.glibc = max(versions, key=lambda v: [*map(int, v.split("."))], default=None)
            elif section.name == ".dynsym" and elf.elfclass == 64:
                strings = elf.get_section(section["sh_link"]).data()
                _read_symbols(binary, data[start:end], strings)


def _read_symbols(binary: Binary, table: bytes, strings: bytes) -> None:
    # Unpacked directly: pyelftools takes seconds for the symbols of a large library.
    for name, section in struct.iter_unpack("<I2xH16x", table):
        if section:
            binary.exports.add(strings[name : strings.index(b"\0", name)].decode(errors="replace"))
    if b"__cxx11" in strings or b"B5cxx11" in strings:
        binary.cxx11_abi = True
    elif re.search(rb"\0_ZNK?Ss|RKSs", strings):
        binary.cxx11_abi = False
