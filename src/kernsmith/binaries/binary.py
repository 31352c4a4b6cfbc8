"""The GPU code in a file, read without running it."""

import mmap
import re
from dataclasses import dataclass, field
from pathlib import Path

from kernsmith.arch import Arch, merge
from kernsmith.binaries import elf as elves
from kernsmith.binaries import fatbin
from kernsmith.binaries.elf import Elf
from kernsmith.binaries.fatbin import Unit
from kernsmith.errors import CheckError

_STARTS = (elves.MAGIC, b"!<arch>\n", fatbin.MAGIC)
_HIP_TARGET = re.compile(rb"hip\w*-amdgcn-amd-amdhsa--(gfx[0-9a-f]+(?::[a-z]+[+-])*)")


@dataclass
class Binary:
    name: str
    elf: Elf  # Empty for an archive.
    all_units: list[Unit] = field(default_factory=list)
    rocm: list[str] = field(default_factory=list)
    has_unread_device_code: bool = False

    @property
    def units(self) -> list[Unit]:
        return [unit for unit in self.all_units if unit.has_code]

    @property
    def archs(self) -> list[Arch]:
        return merge(arch for unit in self.units for arch in unit.archs)

    @property
    def codes(self) -> list[str]:
        return [code for arch in self.archs for code in arch.codes()] + self.rocm

    @property
    def compiled_for(self) -> list[str]:
        """Its codes or, if it has no kernel, those that its empty sources were compiled for."""
        archs = merge(arch for unit in self.all_units for arch in unit.archs)
        return self.codes or [code for arch in archs for code in arch.codes()]

    @property
    def is_module(self) -> bool:
        return f"PyInit_{self.module_name.rpartition('.')[2]}" in self.elf.module_inits

    @property
    def module_name(self) -> str:
        path = Path(re.sub(r"^[^/]+\.data/(pure|plat)lib/", "", self.name))
        return ".".join([*path.parent.parts, path.name.partition(".")[0]]).removesuffix(".__init__")

    def runs_on(self, gpu: int) -> str:
        """yes, no, or partly: some of its sources were compiled for other GPUs only."""
        covered = [any(arch.runs_on(gpu) for arch in unit.archs) for unit in self.units]
        return "no" if not any(covered) else "yes" if all(covered) else "partly"


def is_binary(start: bytes) -> bool:
    return start.startswith(_STARTS)


def read(path: Path, name: str = "") -> Binary:
    name = name or path.name
    binary = Binary(name, elves.read(path, name) if elves.is_elf(path) else Elf(path))
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as data:
        try:
            binary.all_units = _units(binary.elf, data)
        except ValueError as error:
            raise CheckError(f"{name} is damaged: {error}", "Build or download it again.") from None
        if hip := binary.elf.sections.get(".hip_fatbin"):
            binary.rocm = sorted({match[1].decode() for match in _HIP_TARGET.finditer(data, *hip)})
            binary.has_unread_device_code = not binary.rocm
    return binary


def _units(elf: Elf, data: mmap.mmap) -> list[Unit]:
    if elf.machine == "EM_CUDA":
        return [
            Unit([_arch_of_cubin(elf, data)], any(s.startswith(".text.") for s in elf.sections))
        ]
    if not elf.kind:
        return list(fatbin.parse(data, 0, len(data), strict=False))
    linked, relocatable = (
        list(fatbin.parse(data, span[0], min(span[1], len(data)))) if span else []
        for span in map(elf.sections.get, (".nv_fatbin", "__nv_relfatbin"))
    )
    units = _with_ptx_of(relocatable[0], linked) if relocatable else linked
    if relocatable and not any(unit.has_code for unit in units):
        # The first is the project's own. NVIDIA's device runtime may follow, with every arch.
        units = [unit for unit in relocatable if unit.archs == relocatable[0].archs]
    if any(unit.has_code for unit in units):
        return units
    # Some libraries, as cuFFT, keep their kernels as data, and load those that fit the GPU.
    spans = (span for name, span in elf.sections.items() if re.search("data$|^.nv", name))
    kept = [
        u for a, b in spans for u in fatbin.parse(data, a, min(b, len(data)), False) if u.has_code
    ]
    ptx_cuda = max((unit.ptx_cuda for unit in kept if unit.ptx_cuda), default=None)
    return [Unit(merge(a for unit in kept for a in unit.archs), True, ptx_cuda)] if kept else units


def _with_ptx_of(relocatable: Unit, linked: list[Unit]) -> list[Unit]:
    """A device link makes only cubins. For another GPU, the driver links the sources' own PTX."""
    ptx = [each for each in relocatable.archs if each.ptx]
    return [
        unit if unit.ptx_cuda else Unit(unit.archs + ptx, unit.has_code, relocatable.ptx_cuda)
        for unit in linked
    ]


def _arch_of_cubin(elf: Elf, data: mmap.mmap) -> Arch:
    if stated := re.search(rb"-arch sm_(\d+)([af]?)", data):
        return Arch(int(stated[1]), stated[2].decode())
    if elf.abi_version >= 8:
        return Arch(elf.flags >> 8 & 0xFF)
    return Arch(elf.flags & 0xFF, "a" if elf.flags & 0x800 else "")
