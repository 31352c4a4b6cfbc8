"""Tell whether a result's inputs are as they were.

Whatever kernsmith reuses, from a compile to a check or a whole wheel, is reused on the same terms:
the same arguments, and the same files read. This module is the only place that decides it.

The launcher imports it once for each compile, so it imports little of Python and none of kernsmith.
"""

import marshal
import os
import stat
import time
from _blake2 import blake2b  # hashlib has the same, but loads OpenSSL first.
from collections.abc import Iterable
from functools import cache

TYPE_CHECKING = False  # Importing typing would add a tenth to the launcher's time.
if TYPE_CHECKING:
    from typing import Any

Signature = tuple[int, ...]
AnyPath = str | os.PathLike[str]
MISSING = "missing"  # The digest of a file that isn't there.

_FORMAT = 2  # A memo of another format is ignored, and its work is done again.
_LARGE_BYTES = 16 << 20
_COARSEST_CLOCK_NS = 2 * 10**9


def digest(*parts: object) -> str:
    """Hash values by their repr. Sets have no stable one, so sort them first."""
    return digest_of(repr(parts).encode())


def digest_of(content: bytes) -> str:
    return blake2b(content, digest_size=12).hexdigest()


def signature(path: AnyPath) -> Signature:
    """Return a file's size, times and inode, or () if it is missing.

    No edit leaves this as it was, since nobody can set a ctime.
    """
    try:
        status = os.stat(path)
    except OSError:
        return ()
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino, status.st_dev


def _last_change(status: os.stat_result) -> int:
    # Each new hard link moves the ctime, and uv makes them all the time.
    return status.st_mtime_ns if status.st_nlink > 1 else status.st_ctime_ns


def changed_since(paths: Iterable[str], start_ns: int) -> list[str]:
    """Return the files that were written between that time and now."""
    files = filter(os.path.isfile, paths)
    return [path for path in files if start_ns <= _last_change(os.stat(path)) <= time.time_ns()]


def read_and_digest(path: str) -> tuple[bytes, str]:
    """Return a file's content and its digest. A large file is not read, but known by its inode."""
    try:
        status = os.stat(path)
        if not stat.S_ISREG(status.st_mode):
            return b"", "folder"
        if status.st_size > _LARGE_BYTES:
            # A ctime shows any edit, but would have torch's libraries change with each uv install.
            changed = _last_change(status) if ".so" in path[-12:] else status.st_ctime_ns
            return b"", digest(status.st_size, status.st_ino, changed)
        with open(path, "rb") as file:
            content = file.read()
    except OSError:
        return b"", MISSING
    return content, digest_of(content)


@cache
def _settled_digest(path: str, _: Signature) -> str:
    """Read a file only once in a process, while its signature stays the same."""
    return read_and_digest(path)[1]


def _listing(folder: str) -> set[str]:
    try:
        return {*os.listdir(folder), os.curdir, os.pardir}
    except OSError:
        return set()


class DiskSnapshot:
    """The file system at one moment. Each question is put to the kernel only once."""

    def __init__(self) -> None:
        self.signature = cache(signature)
        self.listing = cache(_listing)
        self.digest = cache(lambda path: read_and_digest(path)[1])
        self.settled_before_ns = time.time_ns() - _COARSEST_CLOCK_NS

    def settled_signature(self, path: str) -> Signature | None:
        """Return None for a file so new that a second edit could leave it the same time stamps."""
        seen = self.signature(path)
        if seen and seen[2] >= self.settled_before_ns:
            return None
        return seen


class Inputs:
    """The files that some work read, and the names that it looked for in each folder."""

    def __init__(self, paths: Iterable[AnyPath] = ()) -> None:
        # For each file: its signature, if that can be trusted, and the digest of its content.
        self.files: dict[str, tuple[Signature | None, str]] = {}
        # For each folder: the names that were sought there, and those that were found.
        self.folders: dict[str, tuple[set[str], set[str]]] = {}
        if paths:
            self.add(paths)

    def add(self, paths: Iterable[AnyPath]) -> None:
        """Note these files as they are now. A missing one counts too: it must stay missing."""
        disk = DiskSnapshot()
        for path in map(str, paths):
            if path not in self.files:
                settled = disk.settled_signature(path)
                content = _settled_digest(path, settled) if settled else disk.digest(path)
                self.files[path] = settled, content

    def watch(self, folder: str, sought: set[str], found: set[str]) -> None:
        """Note which of the names that were sought in a folder were there."""
        sought_before, found_before = self.folders.get(folder, (set(), set()))
        self.folders[folder] = sought_before | sought, found_before | found

    def update(self, other: "Inputs") -> None:
        self.files.update(other.files)
        for folder, (sought, found) in other.folders.items():
            self.watch(folder, sought, found)

    def are_unchanged(self, disk: DiskSnapshot) -> bool:
        """Compare with the disk. A file that was only touched gets its new signature noted."""
        for path, (known, content) in self.files.items():
            if disk.signature(path) != known:
                if disk.digest(path) != content:
                    return False
                self.files[path] = disk.settled_signature(path), content
        folders = self.folders.items()
        return all(disk.listing(folder) & sought == found for folder, (sought, found) in folders)


def load(path: AnyPath) -> "dict[str, Any]":
    """Read what `save` wrote. A missing or damaged file only means doing the work again."""
    try:
        with open(path, "rb") as file:
            return dict(marshal.loads(file.read()))
    except (OSError, EOFError, ValueError, TypeError):
        return {}


def save(path: AnyPath, values: "dict[str, Any]") -> None:
    """Write plain values atomically, in the format that Python reads fastest."""
    partial = f"{path}.{os.urandom(4).hex()}"
    with open(partial, "wb") as file:
        file.write(marshal.dumps(values))
    os.replace(partial, path)


class MemoEntry:
    """What a memo holds: a result, and the fingerprint of what it was made from."""

    def __init__(self, key: str, inputs: Inputs, result: "dict[str, Any]") -> None:
        self.key = key
        self.inputs = inputs
        self.result = result

    @classmethod
    def read(cls, path: AnyPath) -> "MemoEntry | None":
        """Read a memo's file, whatever its arguments were."""
        stored = load(path)
        if stored.get("format") != _FORMAT:
            return None
        inputs = Inputs()
        inputs.files = stored["files"]
        inputs.folders = stored["folders"]
        return cls(stored["key"], inputs, stored["result"])

    def write(self, path: AnyPath) -> None:
        os.makedirs(os.path.dirname(path), exist_ok=True)
        stored = {"format": _FORMAT, "key": self.key, "result": self.result}
        save(path, {**stored, "files": self.inputs.files, "folders": self.inputs.folders})


class Memo:
    """A file that keeps one result for as long as its arguments and its inputs stay the same.

    Call `recall` before the work, and skip that if it gives an entry. Otherwise do the work, and pass
    the files that it has read to `remember`. The arguments are compared by their repr.
    """

    def __init__(self, path: AnyPath, *arguments: object) -> None:
        self.path = path
        self.key = digest(*arguments)

    def recall(self, disk: DiskSnapshot | None = None) -> MemoEntry | None:
        """Return what was remembered, or None if the arguments or the inputs have changed."""
        remembered = MemoEntry.read(self.path)
        if not remembered or remembered.key != self.key:
            return None
        signatures = dict(remembered.inputs.files)
        if not remembered.inputs.are_unchanged(disk or DiskSnapshot()):
            return None
        if remembered.inputs.files != signatures:
            remembered.write(self.path)  # So that the touched files aren't read again next time.
        return remembered

    def remember(self, inputs: Inputs | None = None, /, **result: object) -> None:
        """Keep a result that is made of plain values: text, numbers, lists and dicts."""
        MemoEntry(self.key, inputs or Inputs(), result).write(self.path)

    def forget(self) -> None:
        """Drop the result, as before work that may be cut short."""
        if os.path.exists(self.path):
            os.unlink(self.path)
