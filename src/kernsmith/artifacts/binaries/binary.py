"""Read the GPU code in a file, without running it."""

import mmap
import re
from dataclasses import dataclass, field
from pathlib import Path

from kernsmith.artifacts.binaries import elf as elves
from kernsmith.artifacts.binaries import fatbin
from kernsmith.artifacts.binaries.elf import Elf
from kernsmith.artifacts.binaries.fatbin import Unit
from kernsmith.core.arch import Arch, merge
from kernsmith.core.errors import CheckError

_STARTS = (elves.MAGIC, b"!<arch>\n", fatbin.MAGIC)
_HIP_TARGET = re.compile(rb"hip\w*-amdgcn-amd-amdhsa--(gfx[0-9a-f]+(?::[a-z]+[+-])*)")


@dataclass
class Binary:
    """A library, a program, an object or an archive, with the GPU code in it."""

    name: str
    elf: Elf  # Empty for an archive.
    all_units: list[Unit] = field(default_factory=list)
    rocm: list[str] = field(default_factory=list)
    has_unread_device_code: bool = False
    cuda_major: int | None = None  # Of the toolkit that compiled it, as far as its code tells.

    @property
    def units(self) -> list[Unit]:
        """The compiled sources that have kernels."""
        return [unit for unit in self.all_units if unit.has_code]

    @property
    def archs(self) -> list[Arch]:
        """The NVIDIA archs that any of its kernels has code for."""
        return merge(arch for unit in self.units for arch in unit.archs)

    @property
    def codes(self) -> list[str]:
        """The names of its images, such as sm_90a, compute_120 and gfx90a."""
        return [code for arch in self.archs for code in arch.codes()] + self.rocm

    @property
    def compiled_for(self) -> list[str]:
        """Its codes or, if it has no kernel, those that its empty sources were compiled for."""
        archs = merge(arch for unit in self.all_units for arch in unit.archs)
        return self.codes or [code for arch in archs for code in arch.codes()]

    @property
    def is_module(self) -> bool:
        """Whether it exports the function that Python calls to import a file of its name."""
        return f"PyInit_{self.module_name.rpartition('.')[2]}" in self.elf.module_inits

    @property
    def module_name(self) -> str:
        """The name that Python would import it by, from its path within a wheel."""
        path = Path(installed_name(self.name))
        return ".".join([*path.parent.parts, path.name.partition(".")[0]]).removesuffix(".__init__")

    def runs_on(self, gpu: int) -> str:
        """Return yes, no, or partly: some of its sources were compiled for other GPUs only."""
        covered = [any(arch.runs_on(gpu) for arch in unit.archs) for unit in self.units]
        if not any(covered):
            return "no"
        return "yes" if all(covered) else "partly"


def installed_name(member: str) -> str:
    """Return the path under site-packages of a wheel's member."""
    return re.sub(r"^[^/]+\.data/(pure|plat)lib/", "", member)


def is_binary(start: bytes) -> bool:
    """Tell from its first eight bytes whether a file is ELF, an archive or a fat binary."""
    return start.startswith(_STARTS)


def read(path: Path, name: str = "") -> Binary:
    """Read a binary. `name` is what to call it, such as its path within a wheel."""
    name = name or path.name
    binary = Binary(name, elves.read(path, name) if elves.is_elf(path) else Elf(path))
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as data:
        try:
            binary.all_units = _units(binary.elf, data)
        except ValueError as error:
            raise CheckError(f"{name} is damaged: {error}", "Build or download it again.") from None
        binary.cuda_major = _cuda_major(binary, data)
        if hip := binary.elf.sections.get(".hip_fatbin"):
            binary.rocm = sorted({match[1].decode() for match in _HIP_TARGET.finditer(data, *hip)})
            binary.has_unread_device_code = not binary.rocm
    return binary


def _cuda_major(binary: Binary, data: mmap.mmap) -> int | None:
    """Go by the runtime that it links or, for a static one, by the note that ptxas leaves."""
    if binary.elf.cuda_runtime:
        return binary.elf.cuda_runtime
    images = [image for unit in binary.all_units for image in unit.images if image.archs[0].cubin]
    if not images:
        return None
    try:
        smallest = min(images, key=lambda image: image.header.payload_size).unpack(data)
    except ValueError:
        return None
    release = re.search(rb"Cuda compilation tools, release (\d+)", smallest)
    return int(release[1]) if release else None


def _units(elf: Elf, data: mmap.mmap) -> list[Unit]:
    if elf.machine == "EM_CUDA":
        has_code = any(name.startswith(".text.") for name in elf.sections)
        return [Unit([_arch_of_cubin(elf, data)], has_code)]
    if not elf.kind:
        return list(fatbin.parse(data, 0, len(data), strict=False))

    def in_section(name: str, *, strict: bool = True) -> list[Unit]:
        start, end = elf.sections.get(name, (0, 0))
        return list(fatbin.parse(data, start, min(end, len(data)), strict=strict)) if end else []

    units = in_section(".nv_fatbin")
    if relocatable := in_section("__nv_relfatbin"):
        # The first is the project's own. NVIDIA's device runtime may follow, with every arch.
        units = _with_ptx_of(relocatable[0], units)
        if not any(unit.has_code for unit in units):
            units = [unit for unit in relocatable if unit.archs == relocatable[0].archs]
    if any(unit.has_code for unit in units):
        return units
    # Some libraries, as cuFFT, keep their kernels as data, and load those that fit the GPU.
    names = [name for name in elf.sections if re.search("data$|^.nv", name)]
    kept = [unit for name in names for unit in in_section(name, strict=False) if unit.has_code]
    return [_as_one(kept)] if kept else units


def _as_one(units: list[Unit]) -> Unit:
    return Unit(
        archs=merge(arch for unit in units for arch in unit.archs),
        ptx_cuda=max((unit.ptx_cuda for unit in units if unit.ptx_cuda), default=None),
        images=tuple(image for unit in units for image in unit.images),
    )


def _with_ptx_of(relocatable: Unit, linked: list[Unit]) -> list[Unit]:
    """Add the sources' PTX, which the driver links for another GPU: nvlink makes only cubins."""
    ptx = [arch for arch in relocatable.archs if arch.ptx]
    return [
        unit
        if unit.ptx_cuda
        else unit._replace(archs=unit.archs + ptx, ptx_cuda=relocatable.ptx_cuda)
        for unit in linked
    ]


def _arch_of_cubin(elf: Elf, data: mmap.mmap) -> Arch:
    if stated := re.search(rb"-arch sm_(\d+)([af]?)", data):
        return Arch(int(stated[1]), stated[2].decode())
    if elf.abi_version >= 8:
        return Arch(elf.flags >> 8 & 0xFF)
    return Arch(elf.flags & 0xFF, "a" if elf.flags & 0x800 else "")
