"""Read NVIDIA's fat binaries: the images, one for each arch, that a CUDA source compiles to."""

import mmap
import re
import struct
from collections.abc import Iterator
from typing import NamedTuple

from kernsmith.core.arch import Arch, Version

Data = bytes | mmap.mmap
MAGIC = struct.pack("<IHH", 0xBA55ED50, 1, 16)
_FILE_HEADER = struct.Struct("<8xQ")  # The size of all the images.
_IMAGE_HEADER = struct.Struct("<H2xIQI4xHHI8xQ8xQ")
_KIND_PTX = 1
_KIND_CUBIN = 2
_KIND_CONCATENATED = 256
_SUFFIX_FLAGS = {1 << 20: "a", 1 << 21: "f"}
_FLAG_LZ4 = 1 << 13
_FLAG_ZSTD = 1 << 15
_LARGEST_WITHOUT_CODE = 1 << 14
_LARGEST_IMAGE = 1 << 32


class _Header(NamedTuple):
    kind: int
    header_size: int
    payload_size: int
    packed_size: int
    format_minor: int
    format_major: int
    arch_number: int
    flags: int
    unpacked_size: int

    @classmethod
    def at(cls, data: Data, offset: int) -> "_Header":
        return cls(*_IMAGE_HEADER.unpack_from(data, offset))

    @property
    def arch(self) -> Arch:
        suffix = next((name for flag, name in _SUFFIX_FLAGS.items() if self.flags & flag), "")
        is_cubin = self.kind == _KIND_CUBIN
        return Arch(self.arch_number, suffix, cubin=is_cubin, ptx=not is_cubin)


class Image(NamedTuple):
    """Where one cubin or PTX text lies in a file. With `nvcc --concat`, several share one."""

    archs: list[Arch]
    start: int
    header: _Header

    def unpack(self, data: Data) -> bytes:
        """Return its content. Raise ValueError if that is damaged."""
        header = self.header
        packed = data[self.start : self.start + (header.packed_size or header.payload_size)]
        if not header.flags & (_FLAG_LZ4 | _FLAG_ZSTD):
            return packed
        if header.unpacked_size > _LARGEST_IMAGE:
            raise ValueError("an image of a fat binary has an impossible size")
        import cramjam

        try:
            if header.flags & _FLAG_LZ4:
                return bytes(cramjam.lz4.decompress_block(packed, output_len=header.unpacked_size))
            buffer = bytearray(header.unpacked_size)
            cramjam.zstd.decompress_into(packed, buffer)
        except (cramjam.DecompressionError, OSError) as error:
            raise ValueError(f"an image of a fat binary can't be unpacked: {error}") from None
        return bytes(buffer)

    def cubins(self, data: Data) -> Iterator[tuple[Arch, bytes]]:
        """Yield each cubin in it, with its arch."""
        archs = [arch for arch in self.archs if arch.cubin]
        if not archs:
            return
        content = self.unpack(data)
        starts = [found.start() for found in re.finditer(rb"\x7fELF\x02\x01\x01", content)]
        if len(starts) < len(archs):
            raise ValueError("a cubin is not an ELF file")
        for arch, start in zip(archs, starts, strict=False):
            yield arch, content[start:]


class Unit(NamedTuple):
    """One compiled source. A GPU needs an image from each whose kernels it will run."""

    archs: list[Arch]
    has_code: bool = True  # nvcc also makes images of sources with no kernel, and one as it links.
    ptx_cuda: Version | None = None  # The oldest CUDA whose driver can compile its PTX.
    images: tuple[Image, ...] = ()


def parse(data: Data, start: int, end: int, *, strict: bool = True) -> Iterator[Unit]:
    """Yield each fat binary in a span. Unless `strict`, pass over what only looks like one."""
    while (start := data.find(MAGIC, start, end - 8)) >= 0:
        first_image = start + _FILE_HEADER.size
        stop = first_image + _FILE_HEADER.unpack_from(data, start)[0]
        try:
            if stop > end:
                raise ValueError("a fat binary is cut short")
            unit = _read_unit(data, first_image, stop)
        except ValueError:
            if strict:
                raise
            start = first_image
            continue
        if unit.archs:
            yield unit
        start = stop


def _read_unit(data: Data, offset: int, stop: int) -> Unit:
    images = []
    ptx_cuda = None
    while offset + _IMAGE_HEADER.size <= stop:
        header = _Header.at(data, offset)
        payload = offset + header.header_size
        if header.header_size < _IMAGE_HEADER.size or payload > stop:
            raise ValueError("a fat binary has a damaged header")
        members = [header]
        if header.kind == _KIND_CONCATENATED:  # A count and a header for each image follow.
            size = _IMAGE_HEADER.size
            members = [
                _Header.at(data, at) for at in range(offset + size + 8, payload - size + 1, size)
            ]
        members = [member for member in members if member.kind in (_KIND_PTX, _KIND_CUBIN)]
        for member in members:
            if member.kind == _KIND_PTX:
                ptx_cuda = _cuda_of_ptx(member.format_major, member.format_minor)
        if members:
            images.append(Image([member.arch for member in members], payload, header))
        offset = payload + header.payload_size
    archs = [arch for image in images for arch in image.archs]
    has_code = any(_has_code(data, image) for image in images)
    return Unit(archs, has_code, ptx_cuda, tuple(images))


def _cuda_of_ptx(major: int, minor: int) -> Version:
    """PTX 9.0 came with CUDA 13.0. CUDA 12.6 brought no new PTX, so 12.7 has 8.6."""
    if major == 8 and minor >= 6:
        minor += 1
    return Version(major + 4, minor)


def _has_code(data: Data, image: Image) -> bool:
    if max(image.header.payload_size, image.header.unpacked_size) > _LARGEST_WITHOUT_CODE:
        return True
    try:
        content = image.unpack(data)
    except ValueError:
        return True
    is_readable = content.startswith(b"\x7fELF") or b".target" in content
    return not is_readable or any(mark in content for mark in (b".text.", b".entry", b".func"))
