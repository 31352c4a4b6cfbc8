"""Find the binaries inside a file, a wheel or a folder."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING

from kernsmith.artifacts.binaries import binary
from kernsmith.artifacts.binaries.binary import Binary
from kernsmith.core.errors import CheckError
from kernsmith.core.runtime.machine import GIB

if TYPE_CHECKING:
    from zipfile import ZipFile

MAX_UNPACKED = 32 * GIB


def inspect(path: Path) -> list[Binary]:
    """Read every binary in a file, a wheel or a folder."""
    if path.is_dir():
        binaries = []
        for file in sorted(path.rglob("*")):
            if file.is_file() and not file.is_symlink():
                binaries += _inspect_file(file, str(file.relative_to(path)))
        return binaries
    if not path.is_file():
        raise CheckError(f"{path} is not a file or a folder", "Name a .so, a wheel or a folder.")
    binaries = _inspect_file(path, "")
    if not binaries and path.suffix != ".whl":
        raise CheckError(f"{path} is neither a binary nor a wheel", "Name a .so, .a, .o or .whl.")
    return binaries


def _inspect_file(path: Path, name: str) -> list[Binary]:
    if path.suffix != ".whl":
        with path.open("rb") as file:
            return [binary.read(path, name)] if binary.is_binary(file.read(8)) else []
    import tempfile

    inside = []
    with tempfile.TemporaryDirectory() as scratch:
        for member in unpack_binaries(path, Path(scratch)):
            inside.append(binary.read(Path(scratch, member), f"{name}/{member}".lstrip("/")))
            Path(scratch, member).unlink()
    return inside


@contextmanager
def open_wheel(path: Path) -> Iterator["ZipFile"]:
    """Open a wheel, unless it isn't safe to unpack. Damage met in the block becomes a CheckError."""
    import zipfile
    import zlib

    try:
        with zipfile.ZipFile(path) as wheel:
            for member in wheel.infolist():
                name = PurePosixPath(member.filename.replace("\\", "/"))
                if name.is_absolute() or ".." in name.parts:
                    problem = f"{path.name} has a path that escapes it: {member.filename!r}"
                    raise CheckError(problem, "Don't install this wheel.")
                if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
                    raise zipfile.BadZipFile("it uses a compression whose output can't be bounded")
            # zipfile reads no more than a member declares, so this sum is a real bound.
            gib = sum(member.file_size for member in wheel.infolist()) // GIB
            if gib >= MAX_UNPACKED / GIB:
                raise CheckError(
                    f"{path.name} unpacks to {gib} GiB; the limit is {MAX_UNPACKED // GIB} GiB",
                    "If you trust it, unpack it yourself and inspect the folder.",
                )
            yield wheel
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, UnicodeDecodeError) as error:
        problem = f"{path} is not a readable wheel: {error}"
        raise CheckError(problem, "Build or download it again.") from None


def unpack_binaries(path: Path, folder: Path) -> Iterator[str]:
    """Put a wheel's binaries in `folder`, one by one, and yield the name of each."""
    with open_wheel(path) as wheel:
        for member in wheel.infolist():
            with wheel.open(member) as packed:
                is_binary = binary.is_binary(packed.read(8))
            if is_binary:
                wheel.extract(member, folder)
                yield member.filename


def codes(binaries: Sequence[Binary]) -> list[str]:
    """Return the codes of all their kernels or, with no kernel, what they were compiled for."""
    held = [code for library in binaries for code in library.codes]
    held = held or [code for library in binaries for code in library.compiled_for]
    return list(dict.fromkeys(held))
