"""The binaries inside a library, a wheel or a folder."""

import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path, PurePosixPath

from kernsmith.artifacts import binary
from kernsmith.artifacts.binary import ELF_MAGIC, Binary
from kernsmith.errors import CheckError
from kernsmith.runtime.machine import GIB

MAX_UNPACKED = 32 * GIB


def inspect(path: Path) -> list[Binary]:
    """Every ELF file in a library, a wheel or a folder."""
    if path.is_dir():
        found = []
        for file in sorted(path.rglob("*")):
            if file.is_file() and not file.is_symlink():
                found += _inspect_file(file, str(file.relative_to(path)))
        return found
    if not path.is_file():
        raise CheckError(f"{path} is not a file or a folder", "Name a .so, a wheel or a folder.")
    if not (_is_elf(path) or path.suffix == ".whl"):
        raise CheckError(f"{path} is neither an ELF file nor a wheel", "Name a .so or a .whl.")
    return _inspect_file(path, "")


def _is_elf(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(4) == ELF_MAGIC


def _inspect_file(path: Path, name: str) -> list[Binary]:
    if path.suffix != ".whl":
        return [binary.read(path, name)] if _is_elf(path) else []
    import zipfile
    import zlib

    try:
        return list(_inspect_wheel(path, f"{name}/" if name else ""))
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError) as error:
        raise CheckError(
            f"{path} is not a readable wheel: {error}", "Build or download it again."
        ) from None


def _inspect_wheel(path: Path, prefix: str) -> Iterator[Binary]:
    import tempfile
    import zipfile

    with zipfile.ZipFile(path) as wheel, tempfile.TemporaryDirectory() as scratch:
        members = wheel.infolist()
        for member in members:
            name = PurePosixPath(member.filename.replace("\\", "/"))
            if name.is_absolute() or ".." in name.parts:
                raise CheckError(
                    f"{path.name} has a path that escapes it: {member.filename!r}",
                    "Don't install this wheel.",
                )
            if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
                raise zipfile.BadZipFile("it uses a compression whose output can't be bounded")
        # zipfile reads no more than a member declares, so this sum is a real bound.
        if (size := sum(member.file_size for member in members)) > MAX_UNPACKED:
            raise CheckError(
                f"{path.name} unpacks to {size // GIB} GiB; the limit is {MAX_UNPACKED // GIB} GiB",
                "If you trust it, unpack it yourself and inspect the folder.",
            )
        copy = Path(scratch, "member")
        for member in members:
            with wheel.open(member) as packed:
                if packed.read(4) == ELF_MAGIC:
                    with copy.open("wb") as file:
                        file.write(ELF_MAGIC)
                        shutil.copyfileobj(packed, file)
                    yield binary.read(copy, prefix + member.filename)


def codes(binaries: Iterable[Binary]) -> list[str]:
    return list(dict.fromkeys(code for each in binaries for code in each.codes))
