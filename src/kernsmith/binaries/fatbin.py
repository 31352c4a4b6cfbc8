"""NVIDIA's fat binaries: the images, one for each arch, that a CUDA source compiles to."""

import mmap
import struct
from collections.abc import Iterator
from typing import NamedTuple

from kernsmith.arch import Arch, Version

Data = bytes | mmap.mmap
MAGIC = struct.pack("<IHH", 0xBA55ED50, 1, 16)
_HEADER = struct.Struct("<8xQ")  # The size of the images.
# Kind, header size, payload size, packed size, format version (two), arch, flags, unpacked size.
_IMAGE = struct.Struct("<H2xIQI4xHHI8xQ8xQ")
_PTX, _CUBIN, _CONCATENATED = 1, 2, 256
_SUFFIX_FLAGS = {1 << 20: "a", 1 << 21: "f"}
_LZ4, _ZSTD = 1 << 13, 1 << 15
_LARGEST_EMPTY = 1 << 14


class Unit(NamedTuple):
    """One compiled source. A GPU needs an image from each whose kernels it will run."""

    archs: list[Arch]
    has_code: bool = True  # nvcc also makes images of sources with no kernel, and one as it links.
    ptx_cuda: Version | None = None  # The oldest CUDA whose driver can compile its PTX.


def parse(data: Data, start: int, end: int, strict: bool = True) -> Iterator[Unit]:
    """Unless `strict`, what only looks like a fat binary is passed over."""
    while (start := data.find(MAGIC, start, end - 8)) >= 0:
        first = start + _HEADER.size
        stop = first + _HEADER.unpack_from(data, start)[0]
        try:
            if stop > end:
                raise ValueError("a fat binary is cut short")
            unit = _unit(data, first, stop)
        except ValueError:
            if strict:
                raise
            unit, stop = Unit([]), first
        if unit.archs:
            yield unit
        start = stop


def _unit(data: Data, offset: int, stop: int) -> Unit:
    archs, has_code, ptx_cuda = [], False, None
    while offset + _IMAGE.size <= stop:
        kind, header, size, packed, _, _, _, flags, unpacked = _IMAGE.unpack_from(data, offset)
        payload = offset + header
        if header < _IMAGE.size or payload > stop:
            raise ValueError("a fat binary has a damaged header")
        # With --concat, a count and a header for each image follow the outer header.
        inner = range(offset + _IMAGE.size + 8, payload - _IMAGE.size + 1, _IMAGE.size)
        for at in inner if kind == _CONCATENATED else [offset]:
            own_kind, _, _, _, minor, major, number, own_flags, _ = _IMAGE.unpack_from(data, at)
            if own_kind in (_PTX, _CUBIN):
                suffix = next((s for flag, s in _SUFFIX_FLAGS.items() if own_flags & flag), "")
                archs.append(Arch(number, suffix, cubin=own_kind == _CUBIN, ptx=own_kind == _PTX))
            if own_kind == _PTX:
                ptx_cuda = _cuda_of_ptx(major, minor)
        if kind in (_PTX, _CUBIN, _CONCATENATED) and not has_code:
            is_large = max(size, unpacked) > _LARGEST_EMPTY
            has_code = is_large or _has_code(
                data[payload : payload + (packed or size)], flags, unpacked
            )
        offset = payload + size
    return Unit(archs, has_code, ptx_cuda)


def _cuda_of_ptx(major: int, minor: int) -> Version:
    """PTX 9.0 came with CUDA 13.0. CUDA 12.6 brought no new PTX, so 12.7 has 8.6."""
    return Version(major + 4, minor + (major == 8 and minor >= 6))


def _has_code(image: bytes, flags: int, unpacked: int) -> bool:
    if flags & (_LZ4 | _ZSTD):
        import cramjam

        try:
            if flags & _ZSTD:
                cramjam.zstd.decompress_into(image, buffer := bytearray(unpacked))
                image = bytes(buffer)
            else:
                image = bytes(cramjam.lz4.decompress_block(image, output_len=unpacked))
        except (cramjam.DecompressionError, OSError):
            return True
    is_readable = image.startswith(b"\x7fELF") or b".target" in image
    return not is_readable or any(mark in image for mark in (b".text.", b".entry", b".func"))
