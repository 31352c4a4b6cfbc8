"""Read pylock.toml, the standard lock file, in which uv answers kernsmith's questions."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import unquote, urlsplit

from kernsmith.core.settings import config
from kernsmith.core.settings.indexes import as_url

if TYPE_CHECKING:
    from packaging.tags import Tag


@dataclass(frozen=True)
class LockedFile:
    """A wheel, an sdist or another archive."""

    url: str
    sha256s: tuple[str, ...]

    @property
    def file_name(self) -> str:
        return unquote(os.path.basename(urlsplit(self.url).path))


@dataclass(frozen=True)
class LockedPackage:
    """One package of a lock file. It has files on an index, or else a direct URL."""

    name: str
    version: str
    sdist: LockedFile | None
    wheels: tuple[LockedFile, ...]
    direct_url: str  # As pip writes it: a git+ URL, or that of a folder or an archive.

    def wheel_for(self, tags: Sequence["Tag"]) -> LockedFile | None:
        """Return the wheel that has the earliest of these tags, if any has one."""
        from packaging.utils import parse_wheel_filename

        by_tag = {
            tag: wheel for wheel in self.wheels for tag in parse_wheel_filename(wheel.file_name)[3]
        }
        return next((by_tag[tag] for tag in tags if tag in by_tag), None)


def read(path: Path) -> list[LockedPackage]:
    """Read a lock file that uv has just written."""
    return [_package(table, path.parent) for table in config.read_toml(path).get("packages", [])]


def _url(table: config.Table, base: Path) -> str:
    return as_url(table.get("url") or table["path"], base)


def _file(table: config.Table, base: Path) -> LockedFile:
    sha256 = table.get("hashes", {}).get("sha256")
    return LockedFile(_url(table, base), (sha256,) if sha256 else ())


def _package(table: config.Table, base: Path) -> LockedPackage:
    direct = table.get("vcs") or table.get("directory") or table.get("archive") or {}
    url = _url(direct, base) if direct else ""
    if "vcs" in table:
        url = f"{direct['type']}+{url}@{direct['commit-id']}"
    fragments = [f"sha256={digest}" for digest in _file(direct, base).sha256s] if direct else []
    if direct.get("subdirectory"):
        fragments.append(f"subdirectory={direct['subdirectory']}")
    return LockedPackage(
        name=table["name"],
        version=table.get("version", ""),
        sdist=_file(table["sdist"], base) if "sdist" in table else None,
        wheels=tuple(_file(wheel, base) for wheel in table.get("wheels", [])),
        direct_url=f"{url}#{'&'.join(fragments)}" if fragments else url,
    )
