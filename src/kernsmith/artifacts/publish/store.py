"""The store: a folder of checked wheels, which people and machines can share.

An entry is a folder, v1/NAME/KEY, that holds a wheel and its description. It appears by one rename,
so writers need no lock, and a reader never sees half of one.
"""

import os
import shutil
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path

from kernsmith.core.runtime import storage

_LAYOUT = "v1"
_DESCRIPTION = "entry.json"
_PARTIAL = ".partial-"


@dataclass(frozen=True)
class Entry:
    """The description of one stored wheel. It names no path of the machine that built it."""

    file_name: str
    sha256: str
    variables: list[str]  # Those that the project's build files mention.
    # The target's own files that it was compiled with, but torch's, by their path in site-packages.
    borrowed: list[str] = field(default_factory=list)
    torch: str = ""  # The version that it was built against.
    codes: list[str] = field(default_factory=list)
    checks: list[str] = field(default_factory=list)
    unchecked: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    workarounds: dict[str, str] = field(default_factory=dict)

    @classmethod
    def read(cls, folder: Path) -> "Entry | None":
        """Return the description in an entry's folder, or None if it is damaged."""
        try:
            entry = cls(**storage.read_json(folder / _DESCRIPTION))
            return entry if os.path.basename(entry.file_name) == entry.file_name else None
        except TypeError:
            return None

    def is_whole(self, folder: Path) -> bool:
        """Tell whether the wheel in its folder is still the one that was stored."""
        try:
            return storage.sha256(folder / self.file_name) == self.sha256
        except OSError:
            return False


@dataclass(frozen=True)
class Store:
    """One store."""

    folder: Path

    @classmethod
    def local(cls) -> "Store":
        """Return the user's own."""
        return cls(storage.user_cache() / "store")

    def entries(self, key_prefix: str = "") -> Iterator[Path]:
        """Yield the folder of each entry whose key starts so."""
        for folder in sorted(self.folder.glob(f"{_LAYOUT}/*/{key_prefix}*")):
            if not key_prefix or not folder.name.startswith(_PARTIAL):
                yield folder

    def add(self, name: str, key: str, wheel: Path, entry: Entry) -> None:
        """Store a wheel. If another writer has been quicker, its entry stays."""
        place = self.folder / _LAYOUT / name / key
        partial = place.with_name(_PARTIAL + os.urandom(8).hex())
        try:
            partial.mkdir(parents=True)
            shutil.copyfile(wheel, partial / entry.file_name)
            storage.write_json(partial / _DESCRIPTION, asdict(entry))
            try:
                partial.rename(place)
            except OSError:
                if not place.is_dir():
                    raise
        finally:
            shutil.rmtree(partial, ignore_errors=True)

    def discard(self, folder: Path) -> None:
        """Take an entry out, if the store can be written to."""
        with suppress(OSError):
            doomed = folder.rename(folder.with_name(_PARTIAL + os.urandom(8).hex()))
            storage.remove(doomed)

    def note_use(self, folder: Path) -> None:
        """Keep an entry from being cleaned as unused."""
        with suppress(OSError):
            os.utime(folder)
