"""The store: checked wheels, which people and machines can share.

Under v2/KEY/ lie the entries 0/entry.json, 1/entry.json and so on, each of which names a wheel in
another folder there. So a reader needs no listing, and a writer overwrites nothing and needs no lock.
"""

import json
import os
import shutil
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from kernsmith.core.runtime import storage

_LAYOUT = "v2"
_MOST_ENTRIES_READ = 32  # Of one key, the newest.


@dataclass(frozen=True, kw_only=True)
class Entry:
    """The description of one stored wheel."""

    file_name: str
    sha256: str
    record: dict[str, Any]  # Of its build's inputs.
    folder: str = field(default_factory=lambda: f"wheel-{os.urandom(8).hex()}")
    torch: str = ""  # The version that it was built against.
    codes: list[str] = field(default_factory=list)
    checks: list[str] = field(default_factory=list)
    unchecked: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    workarounds: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Store:
    """One store."""

    folder: Path

    @classmethod
    def local(cls) -> "Store":
        """Return the user's own."""
        return cls(storage.user_cache() / "store")

    def _place(self, key: str, number: int) -> Path:
        return self.folder / _LAYOUT / key / str(number) / "entry.json"

    def _count(self, key: str) -> int:
        """Return a key's first free number, by doubling and halving."""
        taken, free = -1, 0
        while os.path.exists(self._place(key, free)):
            taken, free = free, 2 * free + 1
        while free - taken > 1:
            middle = (taken + free) // 2
            if os.path.exists(self._place(key, middle)):
                taken = middle
            else:
                free = middle
        return free

    def entries(self, key: str) -> Iterator[Entry | None]:
        """Yield a key's entries, the newest first. None stands for a damaged one."""
        for number in reversed(range(self._count(key))[-_MOST_ENTRIES_READ:]):
            try:
                entry = Entry(**storage.read_json(self._place(key, number)))
                is_inside = {"/", "."}.isdisjoint(entry.folder) and "/" not in entry.file_name
            except TypeError:
                is_inside = False
            yield entry if is_inside else None

    def wheel_of(self, key: str, entry: Entry) -> Path | None:
        """Return an entry's wheel, or None if it is no longer the one that was stored."""
        wheel = self.folder / _LAYOUT / key / entry.folder / entry.file_name
        try:
            is_whole = storage.sha256(wheel) == entry.sha256
        except OSError:
            return None
        with suppress(OSError):
            os.utime(wheel.parents[1])  # So that it isn't cleaned as unused.
        return wheel if is_whole else None

    def add(self, key: str, entry: Entry, wheel: Path) -> None:
        """Store a wheel. Its entry appears last and by one rename, so nobody sees half of it."""
        home = self.folder / _LAYOUT / key / entry.folder
        partial = home / "partial"
        try:
            partial.mkdir(parents=True)
            shutil.copyfile(wheel, home / entry.file_name)
            (partial / "entry.json").write_text(json.dumps(asdict(entry)))
            number = self._count(key)
            while not _moved(partial, self._place(key, number).parent):
                number += 1
        except OSError:
            shutil.rmtree(home, ignore_errors=True)
            raise

    def folders(self) -> Iterator[tuple[Path, str]]:
        """Yield each folder that can be deleted by itself, with its project's name, in any layout."""
        for folder in sorted(self.folder.glob("v1/*/*")):
            yield folder, folder.parent.name
        for folder in sorted(self.folder.glob(f"{_LAYOUT}/*")):
            wheels = (wheel.name.partition("-")[0] for wheel in folder.glob("*/*.whl"))
            yield folder, next(wheels, "unfinished")


def _moved(folder: Path, place: Path) -> bool:
    """Rename a folder, unless another writer has taken that name."""
    try:
        folder.rename(place)
    except OSError:
        if place.exists():
            return False
        raise
    return True
