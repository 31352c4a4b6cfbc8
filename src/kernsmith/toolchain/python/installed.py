"""A package as it lies in site-packages."""

import base64
import csv
import hashlib
import io
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from kernsmith.core.runtime import storage
from kernsmith.core.settings.projects import normal_name
from kernsmith.toolchain.python.metadata import Metadata

# In the .dist-info folder of what `install` has built. Unlike kernsmith.json, it is no part of the wheel.
ORIGIN_FILE = "kernsmith-origin.json"
STUB_FILE = "kernsmith-stub.json"  # Marks a wheel from probes/stub_backend.


@dataclass(frozen=True)
class Installed:
    """One package, by its .dist-info or .egg-info."""

    info: Path

    @property
    def name(self) -> str:
        """Its normal name."""
        return normal_name(self.info.stem.partition("-")[0])

    @cached_property
    def metadata(self) -> Metadata:
        files = (self.info / "METADATA", self.info / "PKG-INFO", self.info)
        return Metadata(next((file.read_bytes() for file in files if file.is_file()), b""))

    @property
    def version(self) -> str:
        """Its version, with any local part."""
        if self.info.suffix == ".dist-info":
            return self.info.stem.partition("-")[2]
        return self.metadata.get("Version")

    @property
    def origin(self) -> dict[str, Any]:
        """What ORIGIN_FILE holds, or nothing."""
        return storage.read_json(self.info / ORIGIN_FILE)

    @property
    def stub_key(self) -> str:
        """What names its source if it is only a stub, and otherwise ""."""
        return str(storage.read_json(self.info / STUB_FILE).get("key", ""))

    def hashes(self) -> dict[str, str]:
        """Return its files, by their path from site-packages, each with its hash or ""."""
        record = self.info / "RECORD"
        if record.is_file():
            rows = csv.reader(record.read_text(errors="surrogateescape").splitlines())
            return {os.path.normpath(row[0]): "".join(row[1:2]) for row in rows if row}
        tops = self.info / "top_level.txt"
        names = tops.read_text().split() if tops.is_file() else []
        paths = [self.info.name, *names, *(f"{name}.py" for name in names)]
        return {path: "" for path in paths if (self.info.parent / path).exists()}

    def is_intact(self) -> bool:
        """Tell whether each file is as its RECORD says."""
        site = self.info.parent
        for path, recorded in self.hashes().items():
            if not (site / path).is_file() or recorded not in (
                "",
                record_hash((site / path).read_bytes()),
            ):
                return False
        return True

    def rewrite(self, files: Mapping[str, bytes | None], version: str = "") -> "Installed":
        """Write or, for None, delete files in its folder, keep RECORD true, and return it.

        With a `version`, the folder is renamed for that.
        """
        rows = list(csv.reader((self.info / "RECORD").read_text().splitlines()))
        changed = {f"{self.info.name}/{name}": content for name, content in files.items()}
        rows = [row for row in rows if row and row[0] not in changed]
        for path, content in changed.items():
            storage.remove(self.info.parent / path)  # It may be a link into uv's cache.
            if content is not None:
                (self.info.parent / path).write_bytes(content)
                rows.append([path, record_hash(content), str(len(content))])
        info = self.info
        if version:
            info = info.rename(info.with_name(f"{info.stem.partition('-')[0]}-{version}.dist-info"))
        text = io.StringIO()
        for path, *rest in rows:
            top, slash, inner = path.partition("/")
            top = info.name if top == self.info.name else top
            csv.writer(text, lineterminator="\n").writerow([top + slash + inner, *rest])
        storage.write(info / "RECORD", text.getvalue())
        return Installed(info)


def record_hash(content: bytes) -> str:
    """Return a hash as RECORD spells it."""
    digest = base64.urlsafe_b64encode(hashlib.sha256(content).digest())
    return f"sha256={digest.rstrip(b'=').decode()}"


def packages_in(sites: Iterable[str | Path]) -> dict[str, Installed]:
    """Return the packages in these folders by name. The first of each name counts."""
    packages: dict[str, Installed] = {}
    for site in filter(Path.is_dir, map(Path, sites)):
        for info in sorted(site.iterdir()):
            if info.suffix in (".dist-info", ".egg-info"):
                packages.setdefault(Installed(info).name, Installed(info))
    return packages
