"""Read what each kernel needs of a GPU from its cubin, where ptxas has recorded it."""

import io
import struct
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from kernsmith.artifacts.binaries import binary, contents
from kernsmith.core.arch import Arch
from kernsmith.core.errors import CheckError
from kernsmith.core.runtime import process

_IS_KERNEL = 0x10  # In a symbol's st_other.
_SYMBOL = struct.Struct("<IBBH16x")
_RECORD = struct.Struct("<BBH")  # The format, the attribute, and a value or a size.
_FORMAT_SIZED = 4
_FRAME_SIZE = 0x11
_STACK_SIZE = 0x12  # With the frames of the functions that it calls.
_UNBOUNDED = 0xFFFFFFFF  # The stack size of a kernel that recurses.
_REGISTER_COUNT = 0x2F
# From Hopper on, the driver's share of shared memory is laid out in front of each kernel's own.
_RESERVED_SHARED = 1024
_FIRST_WITH_RESERVED_SHARED = 90
_NAMES_AT_ONCE = 100


@dataclass(frozen=True)
class Kernel:
    """One kernel, as compiled for one arch. Sizes are in bytes."""

    name: str
    symbol: str
    file: str
    arch: str
    registers: int
    stack: int  # With what it calls, unless that recurses or has yet to be linked.
    local: int
    shared: int  # Static only: a launch may ask for more.
    constant: int  # Bank 0, which holds its parameters.


def read(path: Path) -> list[Kernel]:
    """Return the kernels in a binary, a wheel or a folder."""
    if path.is_dir():
        files = [
            file for file in sorted(path.rglob("*")) if file.is_file() and not file.is_symlink()
        ]
        return [kernel for file in files if _may_hold_kernels(file) for kernel in read(file)]
    if path.suffix != ".whl":
        return _demangled(list(_in_binary(path, path.name)))
    import tempfile

    kernels: list[Kernel] = []
    with tempfile.TemporaryDirectory() as scratch:
        for member in contents.unpack_binaries(path, Path(scratch)):
            kernels += _in_binary(Path(scratch, member), member)
            Path(scratch, member).unlink()
    return _demangled(kernels)


def _may_hold_kernels(path: Path) -> bool:
    with path.open("rb") as file:
        return path.suffix == ".whl" or binary.is_binary(file.read(8))


def _in_binary(path: Path, name: str) -> Iterator[Kernel]:
    from elftools.common.exceptions import ELFError

    units = binary.read(path, name).units
    data = path.read_bytes() if units else b""
    try:
        for image in (image for unit in units for image in unit.images):
            for arch, cubin in image.cubins(data):
                yield from _in_cubin(cubin, name, arch)
    except (ValueError, LookupError, OverflowError, ELFError, struct.error) as error:
        problem = f"the GPU code in {name} is damaged: {error}"
        raise CheckError(problem, "Build or download it again.") from None


def _in_cubin(cubin: bytes, file: str, arch: Arch) -> Iterator[Kernel]:
    from elftools.elf.elffile import ELFFile

    sections: dict[str, Any] = {
        section.name: section for section in ELFFile(io.BytesIO(cubin)).iter_sections()
    }
    if ".symtab" not in sections or ".nv.info" not in sections:
        return
    attributes = dict(attributes_of(sections[".nv.info"].data()))

    def size(name: str) -> int:
        return int(sections[name]["sh_size"]) if name in sections else 0

    symbols = sections[".symtab"]
    for index, (name_at, _, other, section) in enumerate(_SYMBOL.iter_unpack(symbols.data())):
        if not other & _IS_KERNEL or not section:
            continue
        symbol = symbols.stringtable.get_string(name_at)
        shared = size(f".nv.shared.{symbol}")
        if arch.number >= _FIRST_WITH_RESERVED_SHARED:
            shared = max(shared - _RESERVED_SHARED, 0)
        stack = attributes.get((_STACK_SIZE, index), _UNBOUNDED)
        if stack == _UNBOUNDED:
            stack = attributes.get((_FRAME_SIZE, index), 0)
        yield Kernel(
            name=symbol,
            symbol=symbol,
            file=file,
            arch=f"sm_{arch.name}",
            registers=attributes.get((_REGISTER_COUNT, index), 0),
            stack=stack,
            local=size(f".nv.local.{symbol}"),
            shared=shared,
            constant=size(f".nv.constant0.{symbol}"),
        )


def attributes_of(section: bytes) -> Iterator[tuple[tuple[int, int], int]]:
    """Yield each attribute of a function in .nv.info: its kind and its symbol's index, and its value."""
    offset = 0
    while offset < len(section):
        form, attribute, size = _RECORD.unpack_from(section, offset)
        offset += _RECORD.size
        if form == _FORMAT_SIZED:
            if size == 8:
                symbol, value = struct.unpack_from("<II", section, offset)
                yield (attribute, symbol), value
            offset += size


def _demangled(kernels: list[Kernel]) -> list[Kernel]:
    symbols = sorted({kernel.symbol for kernel in kernels if kernel.symbol.startswith("_Z")})
    names: dict[str, str] = {}
    for start in range(0, len(symbols), _NAMES_AT_ONCE):
        batch = symbols[start : start + _NAMES_AT_ONCE]
        answer = process.capture(process.program("c++filt")["--no-params", batch])
        names.update(zip(batch, answer.out.splitlines(), strict=False))
    return [replace(kernel, name=names.get(kernel.symbol, kernel.symbol)) for kernel in kernels]
