"""Look into a wheel or an sdist before anything unpacks it, and refuse one that is past the limits."""

import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING

from kernsmith.core import limits
from kernsmith.core.errors import CheckError

if TYPE_CHECKING:
    from zipfile import ZipFile

SDIST_SUFFIXES = (".tar.gz", ".tgz", ".tar.bz2", ".tbz", ".tar.xz", ".txz", ".tar", ".zip")
_READ_WHOLE = re.compile(r"\.dist-info/[^/]+$|(^|/)(PKG-INFO|pyproject\.toml|setup\.(py|cfg))$")


class DamagedArchive(CheckError):
    def __init__(self, path: Path, details: object) -> None:
        problem = "is not a readable wheel" if path.suffix == ".whl" else "is damaged"
        super().__init__(f"{path} {problem}", "Build or download it again.", details=str(details))


def unpacked_size(path: Path) -> int:
    """Return the bytes that an archive unpacks to. Raise an error if it is past a limit."""
    if path.suffix in (".whl", ".zip"):
        with open_zip(path) as archive:
            return sum(member.file_size for member in archive.infolist())
    import lzma
    import tarfile
    import zlib

    try:
        with tarfile.open(path) as tar:
            return _checked_total(path, ((member.name, member.size) for member in tar))
    except (tarfile.TarError, zlib.error, lzma.LZMAError, EOFError, OSError) as error:
        if getattr(error, "errno", None):  # gzip and bz2 report damage as an OSError with none.
            raise
        raise DamagedArchive(path, error) from None


@contextmanager
def open_zip(path: Path) -> Iterator["ZipFile"]:
    """Open a wheel or another zip that is safe to unpack. Damage met in the block is an error too."""
    import zipfile
    import zlib

    try:
        with zipfile.ZipFile(path) as archive:
            members = archive.infolist()
            # zipfile reads no more than a member declares, so these sizes are a real bound.
            _checked_total(path, ((member.filename, member.file_size) for member in members))
            for member in members:
                name = PurePosixPath(member.filename.replace("\\", "/"))
                if name.is_absolute() or ".." in name.parts:
                    problem = f"{path.name} has a path that escapes it: {member.filename!r}"
                    raise CheckError(problem, "Don't install it.")
                if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
                    raise CheckError(
                        f"{path.name} uses a compression whose output can't be bounded",
                        "If you trust it, unpack it and zip it again with the usual deflate.",
                    )
            yield archive
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, UnicodeDecodeError) as error:
        raise DamagedArchive(path, error) from None


def _checked_total(path: Path, members: Iterable[tuple[str, int]]) -> int:
    """Add up the members' sizes, and stop at the first that is too much."""
    by_ratio = max(limits.ANY_RATIO_BYTES, limits.UNPACKED_RATIO * os.path.getsize(path))
    most = min(limits.UNPACKED_BYTES, by_ratio)
    fix = "If you trust it, unpack it yourself and name the folder."
    total = 0
    for count, (name, size) in enumerate(members, 1):
        if size > limits.METADATA_BYTES and _READ_WHOLE.search(name):
            limits.check_metadata_size(f"{name} in {path.name}", size)
        if name.count("/") > limits.NESTING:
            raise limits.too_deep(f"a folder in {path.name}")
        total += size
        if total > most:
            raise CheckError(
                f"{path.name} unpacks to {limits.size_in_words(total)} or more; "
                f"the limit for an archive of its size is {limits.size_in_words(most)}",
                fix,
            )
        if count > limits.UNPACKED_FILES:
            problem = f"{path.name} holds more files than the limit of {limits.UNPACKED_FILES:,}"
            raise CheckError(problem, fix)
    return total
