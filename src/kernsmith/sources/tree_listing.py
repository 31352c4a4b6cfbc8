"""List a tree's files, folders and links, with their modes and times.

One manifest serves both to copy a tree and to tell that nothing in it has changed, so the two can't
disagree about what counts.
"""

import os
import stat
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from kernsmith.core import fingerprint
from kernsmith.core.runtime import storage

_NEVER_LISTED = {".nox", ".kernsmith", "__pycache__"}
_FOREIGN_FOLDER_MARKS = {storage.MARKER, "pyvenv.cfg"}
# A link may lead to a data set, which no build reads.
_MOST_LINKED_BYTES = 2 << 30


class TreeEntry(NamedTuple):
    """One file, folder or link. A folder has only its mode: what is left out changes its times."""

    mode: int
    size: int = 0
    mtime_ns: int = 0
    ctime_ns: int = 0
    link: str = ""


class _TooLargeError(Exception):
    pass


@dataclass
class TreeListing:
    """A tree, and whatever its links lead to outside it."""

    root: str  # A real path: no part of it is a link.
    entries: dict[str, TreeEntry] = field(default_factory=dict)  # By real path, parents first.
    outside: list[str] = field(default_factory=list)  # The targets of links that leave the root.
    left_out: list[str] = field(default_factory=list)  # Those of them that are too large to copy.
    checkouts: list[str] = field(default_factory=list)  # The folders that have a .git.

    @classmethod
    def scan(
        cls, root: str, is_skipped: Callable[[str], bool] = lambda _: False, *, follow: bool = True
    ) -> "TreeListing":
        """List `root`, without the paths that are skipped. `follow` adds what links lead to."""
        listing = cls(root)
        listing.entries.update(listing._walk(root, is_skipped))
        pending = listing._links(listing.entries) if follow else []
        for link in pending:
            target = os.path.realpath(link)
            is_listed = target in listing.entries or target in listing.left_out
            if is_listed or is_within(root, target) or not os.path.exists(target):
                continue
            try:
                added = listing._linked_entries(target)
            except _TooLargeError:
                listing.left_out.append(target)
                continue
            if not is_within(target, root):
                listing.outside.append(target)
            listing.entries.update(added)
            pending += listing._links(added)
        return listing

    @staticmethod
    def _links(entries: dict[str, TreeEntry]) -> list[str]:
        return [path for path, entry in entries.items() if entry.link]

    def _linked_entries(self, target: str) -> dict[str, TreeEntry]:
        entries = {target: _entry(target, os.stat(target))}
        size = entries[target].size
        if os.path.isdir(target):
            for path, entry in self._walk(target, lambda _: False):
                entries[path] = entry
                size += entry.size + 4096
                if size > _MOST_LINKED_BYTES:
                    break
        if size > _MOST_LINKED_BYTES:
            raise _TooLargeError
        return entries

    def _walk(self, top: str, is_skipped: Callable[[str], bool]) -> Iterator[tuple[str, TreeEntry]]:
        folders = [top]
        for folder in folders:
            try:
                children = sorted(os.scandir(folder), key=lambda child: child.name)
            except PermissionError:
                continue
            if folder != top and any(child.name in _FOREIGN_FOLDER_MARKS for child in children):
                continue
            if folder != top:
                yield folder, _entry(folder, os.lstat(folder))
            for child in children:
                if child.name == ".git":
                    self.checkouts.append(folder)
                elif child.name in _NEVER_LISTED or is_skipped(child.path):
                    continue
                elif child.is_dir(follow_symlinks=False):
                    folders.append(child.path)
                elif child.is_symlink() or child.is_file():
                    yield child.path, _entry(child.path, child.stat(follow_symlinks=False))

    def files(self) -> list[str]:
        """Return the paths of its regular files."""
        return [path for path, entry in self.entries.items() if stat.S_ISREG(entry.mode)]

    def state(self) -> str:
        """Return a digest that any change to the tree changes."""
        return fingerprint.digest(list(self.entries), [*map(tuple, self.entries.values())])

    def recent_files(self) -> list[str]:
        """Return the files that a second edit could leave with the same time stamps."""
        settled = fingerprint.DiskSnapshot().settled_before_ns
        return [path for path, entry in self.entries.items() if entry.ctime_ns >= settled]

    def under(self, tops: Collection[str]) -> set[str]:
        """Return its paths that are among `tops`, or lie in a folder that is."""
        found: set[str] = set()
        for path in self.entries:
            if path in tops or os.path.dirname(path) in found:
                found.add(path)
        return found

    def digest_of(self, path: str) -> str:
        """Return a digest of an entry's content and mode, which is the same in any place."""
        entry = self.entries[path]
        content = entry.link.removeprefix(self.root)
        if stat.S_ISREG(entry.mode) and os.access(path, os.R_OK):
            content = storage.sha256(Path(path))
        # People's umasks differ in that bit, and git doesn't keep it.
        return fingerprint.digest(content, entry.mode & ~(stat.S_IWGRP | stat.S_ISGID))


def _entry(path: str, status: os.stat_result) -> TreeEntry:
    if stat.S_ISDIR(status.st_mode):
        return TreeEntry(status.st_mode)
    if stat.S_ISLNK(status.st_mode):
        return TreeEntry(status.st_mode, link=os.readlink(path))
    return TreeEntry(status.st_mode, status.st_size, status.st_mtime_ns, status.st_ctime_ns)


def is_within(path: str, folder: str) -> bool:
    """Tell whether a path is a folder, or lies under it."""
    return f"{path}/".startswith(f"{folder.rstrip('/')}/")
