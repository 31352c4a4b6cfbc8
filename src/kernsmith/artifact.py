"""Look inside a library, a wheel or a folder; check it; publish it atomically."""

from __future__ import annotations

import os
import shutil
import tempfile
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict
from pathlib import Path, PurePosixPath

from kernsmith import binary, storage
from kernsmith.binary import ELF_MAGIC, Binary
from kernsmith.build import Build
from kernsmith.errors import CheckError, from_os_error
from kernsmith.machine import GIB
from kernsmith.report import Artifact

MAX_UNPACKED = 32 * GIB
PUBLISHED = "published.json"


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
    try:
        return list(_inspect_wheel(path, f"{name}/" if name else ""))
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError) as error:
        raise CheckError(
            f"{path} is not a readable wheel: {error}", "Build or download it again."
        ) from None


def _inspect_wheel(path: Path, prefix: str) -> Iterator[Binary]:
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


def require_codes(name: str, binaries: Sequence[Binary], wanted: Iterable[str]) -> None:
    """Fail unless the device code asked for is really there."""
    held = codes(binaries)
    if missing := [code for code in wanted if code not in held]:
        raise CheckError(
            f"{name} lacks code for {', '.join(missing)}; it holds {', '.join(held) or 'none'}",
            "Look for a flag or a build file that overrides the arch list.",
        )


def require_exports(library: Binary, symbols: Iterable[str]) -> None:
    if missing := [symbol for symbol in symbols if symbol not in library.exports]:
        raise CheckError(
            f"{library.name} doesn't export {', '.join(missing)}",
            'Define it with default visibility, and as extern "C" in C++ or CUDA.',
        )


class Publisher:
    """Copies checked files to the output folder, and remembers which are still in place."""

    def __init__(self, build: Build, folder: Path) -> None:
        self._build = build
        self.folder = folder
        self._record = storage.read_json(build.work / PUBLISHED)

    def __enter__(self) -> Publisher:
        return self

    def __exit__(self, *error: object) -> None:
        storage.write_json(self._build.work / PUBLISHED, self._record)

    def keep(self, built: Path, checks: str) -> bool:
        """Whether this very file has passed these `checks` and is still published, untouched."""
        published = self.folder / built.name
        entry = self._record.get(str(published))
        if not entry or entry["evidence"] != self._evidence(built, published, checks):
            return False
        self._build.report.artifacts.append(Artifact(**entry["artifact"]))
        return True

    def publish(self, built: Path, archs: list[str], checks: str = "") -> Path:
        published = self.folder / built.name
        made = Artifact(str(published), storage.sha256(built), built.stat().st_size, archs)
        if not (published.is_file() and storage.sha256(published) == made.sha256):
            try:
                with storage.replacing(published, storage.digest(self._build.work)) as partial:
                    shutil.copy(built, partial)
                    with partial.open("rb") as file:
                        os.fsync(file.fileno())
            except OSError as error:
                fix = from_os_error(error).fix
                problem = f"can't write {published}: {error.strerror}. The old file is unchanged"
                raise CheckError(problem, fix) from None
        evidence = self._evidence(built, published, checks)
        entry = {"artifact": asdict(made), "evidence": evidence, "work": str(self._build.work)}
        self._record[str(published)] = entry
        self._build.report.artifacts.append(made)
        return published

    @staticmethod
    def _evidence(built: Path, published: Path, checks: str) -> list[object]:
        return [*storage.signature(built), *storage.signature(published), checks]
