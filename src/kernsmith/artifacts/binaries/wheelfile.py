"""Read a wheel's name and metadata."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from kernsmith.core import limits
from kernsmith.core.errors import CheckError
from kernsmith.core.runtime import archives
from kernsmith.toolchain.python.metadata import Metadata

if TYPE_CHECKING:
    from packaging.tags import Tag


@dataclass(frozen=True)
class Wheel:
    """A wheel's file, with what its name and its METADATA say."""

    path: Path
    name: str
    version: str
    tags: "frozenset[Tag]"
    metadata: Metadata
    files: list[str]

    @property
    def oldest_abi3(self) -> tuple[int, int] | None:
        """The oldest Python whose stable ABI its tags claim."""
        minors = [int(tag.interpreter[3:]) for tag in self.tags if tag.abi == "abi3"]
        return (3, min(minors)) if minors else None

    def dist_info_file(self, name: str) -> bytes | None:
        """Return a file of its .dist-info folder, if it has that file."""
        member = _in_dist_info(self.files, name)
        with archives.open_zip(self.path) as archive:
            return archive.read(member) if member else None

    def python_sources(self) -> dict[str, bytes]:
        """Return each .py file, by its path in the wheel. One too large to be read whole is empty."""
        with archives.open_zip(self.path) as archive:
            return {
                member.filename: archive.read(member)
                if member.file_size <= limits.METADATA_BYTES
                else b""
                for member in archive.infolist()
                if member.filename.endswith(".py")
            }

    def check_whole(self) -> None:
        """Refuse it if any member fails its checksum."""
        with archives.open_zip(self.path) as archive:
            damaged = archive.testzip()
        if damaged:
            raise CheckError(f"{self.path} is damaged in {damaged}", "Build or download it again.")


def _in_dist_info(files: list[str], name: str) -> str | None:
    return next((path for path in files if re.fullmatch(rf"[^/]+\.dist-info/{name}", path)), None)


def read(path: Path) -> Wheel:
    """Read a wheel, or say why it isn't one."""
    from packaging.utils import InvalidWheelFilename, parse_wheel_filename

    try:
        name, version, _, tags = parse_wheel_filename(path.name)
    except InvalidWheelFilename as error:
        problem = f"{path} is not named like a wheel: {error}"
        raise CheckError(problem, "Restore its name.") from None
    with archives.open_zip(path) as archive:
        files = archive.namelist()
        member = _in_dist_info(files, "METADATA")
        if not member:
            raise CheckError(f"{path} has no METADATA", "Build or download it again.")
        return Wheel(path, name, str(version), tags, Metadata(archive.read(member)), files)
