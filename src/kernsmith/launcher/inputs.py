"""What a compile or a link read, where else it looked, and whether all that is still so."""

import hashlib
import os
import re
import stat
import time
from collections.abc import Iterable
from functools import cache

Signature = tuple[int, ...]
# For each file, its signature and its digest. For each folder, the names sought and those found.
Files = dict[str, tuple[Signature | None, str]]
Folders = dict[str, tuple[set[str], set[str]]]

_CPU = os.uname().machine
_LIBRARY_FOLDERS = ["/usr/local/lib", f"/usr/lib/{_CPU}-linux-gnu", "/usr/lib64", "/usr/lib"]
_INCLUDE = rb'inc(?:lude(?:_next)?\s*\(?|(bin))\s*\\?([<"])([^>"\\\n]{1,200})\\?[>"]'
_LARGE = 16 << 20
_COARSEST_CLOCK_NS = 2 * 10**9


def digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:24]


def signature(path: str) -> Signature:
    """No edit leaves this as it was, since nobody can set a ctime."""
    try:
        status = os.stat(path)
    except OSError:
        return ()
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino, status.st_dev


def _last_change(status: os.stat_result) -> int:
    # Each new hard link moves the ctime, and uv makes them all the time.
    return status.st_mtime_ns if status.st_nlink > 1 else status.st_ctime_ns


def changed_since(paths: Iterable[str], start: int) -> list[str]:
    files = (path for path in paths if os.path.isfile(path))
    return [path for path in files if start <= _last_change(os.stat(path)) <= time.time_ns()]


def _read(path: str) -> tuple[bytes, str]:
    """A small file's content, and a digest of anything."""
    try:
        status = os.stat(path)
        if not stat.S_ISREG(status.st_mode):
            return b"", "folder"
        if status.st_size > _LARGE:
            return b"", digest(status.st_size, status.st_ino, _last_change(status))
        with open(path, "rb") as file:
            data = file.read()
    except OSError:
        return b"", "missing"
    return data, hashlib.sha256(data).hexdigest()[:24]


def _listing(folder: str) -> set[str]:
    try:
        return {*os.listdir(folder), os.curdir, os.pardir}
    except OSError:
        return set()


class Disk:
    """The file system at one moment. Each question is asked once."""

    def __init__(self) -> None:
        self.signature, self.listing = cache(signature), cache(_listing)
        self.digest = cache(lambda path: _read(path)[1])
        self._settled = time.time_ns() - _COARSEST_CLOCK_NS

    def trusted(self, path: str) -> Signature | None:
        """None for a file so new that a second edit could leave it the same time stamps."""
        seen = self.signature(path)
        return seen if not seen or seen[2] < self._settled else None

    def still_has(self, files: Files, folders: Folders) -> bool:
        """A file that was only touched gets its new signature in `files`."""
        for path, (known, content) in files.items():
            if self.signature(path) != known:
                if self.digest(path) != content:
                    return False
                files[path] = self.trusted(path), content
        return all(self.listing(path) & names == found for path, (names, found) in folders.items())


class Survey:
    """The inputs of a command that has just run.

    It `read` some files, by its own account, and its arguments `named` paths. A file that appears
    under a name that it looks up would change its result too, so those names are watched.
    """

    def __init__(self, read: list[str], named: list[str], libraries: set[str] | None) -> None:
        self.read = read
        self.files: Files = {}
        self.folders: Folders = {}
        self._disk, self._names = Disk(), set(libraries or ())
        self._beside: dict[str, set[str]] = {}
        self._unlisted = [path for path in named if not os.path.isdir(path)]
        roots = [*dict.fromkeys(os.path.abspath(path) for path in named if os.path.isdir(path))]
        for path in read:
            self._add(path, scan=libraries is None)
        # These also cover `#include MACRO`, and the libraries that the driver adds.
        whole = {os.path.abspath(path) for path in read}
        for root in roots:
            self._names |= {path[len(root) + 1 :] for path in whole if path.startswith(root + "/")}
        roots += [] if libraries is None else _LIBRARY_FOLDERS
        places = [(index, root, self._names) for index, root in enumerate(roots)]
        places += [(-1, folder, names) for folder, names in self._beside.items()]
        found = [
            (f"{folder}/{name}", (index, name))
            for index, folder, names in places
            for name in self._look(folder, names)
        ]
        by_inode = {self._disk.signature(path)[3:]: self.files[path] for path in read}
        # The files with a sought name that it didn't read, and their places in the search.
        self.rivals, self._places = list[str](), set[tuple[int, str]]()
        for path, place in found:
            if not (entry := by_inode.get(self._disk.signature(path)[3:])):
                self.rivals.append(path)
                self._places.add(place)
            elif os.path.abspath(path) not in whole:
                self.files[path] = entry  # gcc lists where a link leads, and that may change.
        # An old linker gives no account, so any library that it may have taken counts.
        self._unlisted += [] if read else self.rivals
        for path in self._unlisted:
            self._add(path, scan=False)

    @property
    def fingerprint(self) -> str:
        """What shapes the result unseen by ccache. It is the same in any checkout."""
        unlisted = {self.files[path][1] for path in self._unlisted} - {"missing"}
        return digest(sorted(self._places), sorted(unlisted))

    def _add(self, path: str, scan: bool) -> None:
        if path in self.files:
            return
        seen, (data, content) = self._disk.trusted(path), _read(path)
        self.files[path] = seen, content
        for is_data, quote, spelled in re.findall(_INCLUDE, data) if scan else ():
            self._names.add(name := os.fsdecode(spelled))
            if is_data:
                self._unlisted.append(os.path.abspath(name))
            elif quote == b'"':
                self._beside.setdefault(os.path.dirname(path), set()).add(name)

    def _look(self, folder: str, names: set[str]) -> list[str]:
        """Those of `names` that exist in `folder`, and watch each folder on the way."""
        inner: dict[str, set[str]] = {}
        for first, _, rest in (name.partition("/") for name in names):
            inner.setdefault(first, set()).add(rest)
        sought = self.folders.get(folder, (set(), set()))[0] | inner.keys()
        present = self._disk.listing(folder) & sought
        self.folders[folder] = sought, present
        found = []
        for first in present & inner.keys():
            found += [first] * ("" in inner[first])
            if deeper := inner[first] - {""}:
                found += [f"{first}/{rest}" for rest in self._look(f"{folder}/{first}", deeper)]
        return found
