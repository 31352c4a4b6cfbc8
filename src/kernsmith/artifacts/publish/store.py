"""The store: checked wheels, which people and machines can share.

Under v2/KEY/ lie the entries 0/entry.json, 1/entry.json and so on, each of which names a wheel in
another folder there. So a reader needs no listing, and a writer overwrites nothing and needs no lock.
"""

import json
import os
import re
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from kernsmith.artifacts.publish.store_files import (
    BUCKET_SCHEMES,
    Files,
    FolderFiles,
    Refused,
    StoreError,
    StoreUrl,
)
from kernsmith.core.runtime import storage

_LAYOUT = "v2"
_MOST_ENTRIES_READ = 32  # Of one key, the newest.
_MOST_ENTRIES = 1 << 20


@dataclass(frozen=True, kw_only=True)
class StoreEntry:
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


Warn = Callable[[str], None]


class Store:
    """One store, as one command sees it.

    No failure is raised. The first goes to the caller's `warn`, and a store that is down isn't asked again.
    """

    def __init__(self, place: Path | StoreUrl) -> None:
        self.place = place
        self.is_down = False
        self._files = _files_at(place)
        self._first_failure = threading.Lock()
        self._read_before: dict[str, bytes] = {}  # An entry never changes.

    @contextmanager
    def _surviving(self, warn: Warn, consequence: str) -> Iterator[None]:
        try:
            yield
        except StoreError as error:
            self.is_down |= not isinstance(error, Refused)
            if self._first_failure.acquire(blocking=False):
                warn(f"{consequence} {self.place}: {error}")

    def _read(self, key: str, number: int) -> bytes | None:
        name = _entry_name(key, number)
        if name not in self._read_before:
            try:
                content = self._files.read(name)
            except Refused:
                if not number:
                    raise
                # To a reader who may not list the bucket, S3 reports a missing file as a refusal.
                content = None
            if content is None:
                return None
            self._read_before[name] = content
        return self._read_before[name]

    def _count(self, key: str) -> int:
        """Return a key's first free number, by doubling and halving."""
        taken, free = -1, 0
        while self._read(key, free) is not None:
            taken, free = free, 2 * free + 1
            if free > _MOST_ENTRIES:
                raise StoreError("it answers for any name, as a login page does")
        while free - taken > 1:
            middle = (taken + free) // 2
            if self._read(key, middle) is None:
                free = middle
            else:
                taken = middle
        return free

    def entries(self, key: str, warn: Warn) -> Iterator[StoreEntry | None]:
        """Yield a key's entries, the newest first. None stands for a damaged one."""
        with self._surviving(warn, "no wheel is taken from"):
            count = 0 if self.is_down else self._count(key)
            for number in reversed(range(count)[-_MOST_ENTRIES_READ:]):
                if not self.is_down:
                    yield _parse_entry(self._read(key, number) or b"")

    def wheel_of(self, key: str, entry: StoreEntry, downloads: Path, warn: Warn) -> Path | None:
        """Return an entry's wheel, or None if it is no longer the one that was stored."""
        with self._surviving(warn, "no wheel is taken from"):
            wheel = self._files.fetch(_wheel_name(key, entry), downloads / entry.file_name)
            with suppress(OSError):  # A file that can't be read is as good as damaged.
                if wheel and storage.sha256(wheel) == entry.sha256:
                    return wheel
        return None

    def add(self, key: str, entry: StoreEntry, wheel: Path, warn: Warn) -> None:
        """Store a wheel. Its entry appears last and whole, so nobody sees half of it."""
        if self.is_down or not self._files.is_writable:
            return
        with self._surviving(warn, "the wheel isn't stored in"):
            self._files.upload(_wheel_name(key, entry), wheel)
            try:
                self._append_entry(key, entry)
            except StoreError:
                self._files.discard(_wheel_name(key, entry))
                raise

    def _append_entry(self, key: str, entry: StoreEntry) -> None:
        try:
            first_free = self._count(key)
        except Refused:
            first_free = 0
        content = json.dumps(asdict(entry)).encode()
        for number in range(first_free, first_free + _MOST_ENTRIES_READ):
            if self._files.create(_entry_name(key, number), content):
                return
        raise Refused("it takes no new entry")


def local_folder() -> Path:
    """Return the place of the user's own store."""
    return storage.user_cache() / "store"


def local_entries() -> Iterator[tuple[Path, str]]:
    """Yield each folder there that can be deleted by itself, with its project's name, in any layout."""
    for folder in sorted(local_folder().glob("v1/*/*")):
        yield folder, folder.parent.name
    for folder in sorted(local_folder().glob(f"{_LAYOUT}/*")):
        wheels = (wheel.name.partition("-")[0] for wheel in folder.glob("*/*.whl"))
        yield folder, next(wheels, "unfinished")


def _files_at(place: Path | StoreUrl) -> Files:
    if isinstance(place, Path):
        return FolderFiles(place)
    if str(place).partition(":")[0] in BUCKET_SCHEMES:
        from kernsmith.artifacts.publish.store_bucket import BucketFiles

        return BucketFiles(place)
    from kernsmith.artifacts.publish.store_web import WebFiles

    return WebFiles(place)


def _entry_name(key: str, number: int) -> str:
    return f"{_LAYOUT}/{key}/{number}/entry.json"


def _wheel_name(key: str, entry: StoreEntry) -> str:
    return f"{_LAYOUT}/{key}/{entry.folder}/{entry.file_name}"


def _parse_entry(content: bytes) -> StoreEntry | None:
    try:
        entry = StoreEntry(**json.loads(content))
        texts = [*entry.codes, *entry.checks, *entry.unchecked, *entry.warnings]
        texts += [entry.sha256, entry.torch, *entry.workarounds.values()]
        is_inside = re.fullmatch(
            r"[\w-]+/[\w.+!-]+\.whl", "/".join([entry.folder, entry.file_name])
        )
    except (TypeError, ValueError, AttributeError, RecursionError):
        return None
    return entry if is_inside and all(isinstance(text, str) for text in texts) else None
