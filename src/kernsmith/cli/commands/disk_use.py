"""What kernsmith keeps on disk, by project: for `kernsmith clean` to list and to choose from."""

import os
import re
import time
from dataclasses import dataclass
from pathlib import Path

from kernsmith.artifacts.publish import ledger
from kernsmith.builds.wheels.third_party import NAME_FILE
from kernsmith.core.settings.projects import normal_name

_SECONDS_A_DAY = 86400


@dataclass(frozen=True)
class StoredFolder:
    """A work folder, or an entry of the local store."""

    path: Path
    names: tuple[str, ...]  # What its project may be called, the best first.

    @classmethod
    def work_folder(cls, path: Path) -> "StoredFolder":
        """Describe a work folder of any release."""
        wheels = [Path(name).name for name in ledger.read(path) if name.endswith(".whl")]
        names = [path.name]
        if re.fullmatch(r"wheel(-\w{16})?", path.name):
            label = path / NAME_FILE
            names[:0] = [label.read_text()] if label.is_file() else []
            names[:0] = [wheel.partition("-")[0] for wheel in wheels]
        elif re.fullmatch(r"install-\w{16}", path.name):
            names.insert(0, "install")
        return cls(path, tuple(map(normal_name, filter(None, names))))

    def is_chosen(self, project: str | None, unused_days: float | None) -> bool:
        """Tell whether it is of that project, and has been unused for so long."""
        if project and normal_name(project) not in self.names:
            return False
        log = self.path / "build.log"  # Every build writes it, even one with nothing to do.
        used = (log if log.exists() else self.path).stat().st_mtime
        return unused_days is None or time.time() - used >= unused_days * _SECONDS_A_DAY

    def __str__(self) -> str:
        return f"{self.path}  ({self.names[0]}, {freed_bytes(self.path) / 1e6:,.1f} MB)"


def freed_bytes(folder: Path) -> int:
    """Return what removing a folder frees. A file that is also linked from uv's cache frees nothing."""
    links_seen: dict[int, int] = {}
    total = 0
    for parent, _, files in os.walk(folder):
        for name in files:
            try:
                status = os.lstat(os.path.join(parent, name))
            except FileNotFoundError:  # A build is running there.
                continue
            links_seen[status.st_ino] = links_seen.get(status.st_ino, 0) + 1
            if links_seen[status.st_ino] == status.st_nlink:
                total += status.st_blocks * 512
    return total
