"""Make a private copy equal to a manifest, with the same modes and times.

No link in the copy leads out of it, so nothing that a build writes can reach the user's files. What
a link led to outside the tree is copied too, to a folder beside the copy.
"""

import filecmp
import os
import shutil
import stat
from collections.abc import Collection
from pathlib import Path

from kernsmith.core import fingerprint
from kernsmith.core.runtime import storage
from kernsmith.sources.tree_listing import TreeEntry, TreeListing, is_within


class Mirror:
    """The copy of one manifest, at `copy`. Its parent folder belongs to the mirror alone."""

    def __init__(self, listing: TreeListing, copy: Path, *, keeps_times: bool = True) -> None:
        """Without `keeps_times`, a file's time stamp is that of its copy's last change, as in git."""
        self.listing = listing
        self.keeps_times = keeps_times
        self.copy = str(copy)
        self.home = str(copy.parent)

    def place_of(self, path: str) -> str:
        """Return where the copy of a real path lies, whether or not that path exists."""
        if is_within(path, self.listing.root):
            return self.copy + path.removeprefix(self.listing.root)
        beside = os.path.dirname(self.listing.root)
        if is_within(path, beside):  # As ../shared does, which the build may name in that way too.
            place = self.home + path.removeprefix(beside.rstrip("/"))
            if not is_within(place, self.copy):
                return place.rstrip("/")
        return f"{self.home}/.linked{path}".rstrip("/")

    def update(self, sparse: Collection[str] = ()) -> None:
        """Remove what the manifest lacks, and copy what has changed on either side.

        The files that are to be `sparse` get their size, mode and time, and take no room.
        """
        wanted = {self.place_of(path): path for path in self.listing.entries}
        os.makedirs(self.copy, exist_ok=True)
        # The tree may hold secrets that only the mode of some folder above it protects.
        os.chmod(self.home, stat.S_IRWXU)
        self._remove_others(wanted)
        record = f"{self.home}.files"
        earlier = fingerprint.load(record)
        settled_ns = fingerprint.DiskSnapshot().settled_before_ns
        copied = {}
        for place, path in wanted.items():
            entry = self.listing.entries[path]
            if stat.S_ISDIR(entry.mode):
                os.makedirs(place, exist_ok=True)
                os.chmod(place, stat.S_IMODE(entry.mode) | stat.S_IRWXU)
            elif entry.link:
                os.makedirs(os.path.dirname(place), exist_ok=True)
                os.symlink(self._link_text(path, place, entry), place)
            elif path in sparse:
                _make_sparse(place, entry)
            elif os.access(path, os.R_OK):
                if earlier.get(place) != (tuple(entry), fingerprint.signature(place)):
                    self._copy_file(path, place, entry)
                if entry.ctime_ns < settled_ns:
                    copied[place] = (tuple(entry), fingerprint.signature(place))
        fingerprint.save(record, copied)
        # hatchling would otherwise obey the work folder's own .gitignore, which ignores everything.
        Path(self.home, ".gitignore").touch()

    def _link_text(self, path: str, place: str, entry: TreeEntry) -> str:
        """Keep a link's text if it leads to the copy of its target. Otherwise lead there directly."""
        target = self.place_of(os.path.realpath(path))
        if os.path.normpath(os.path.join(os.path.dirname(place), entry.link)) == target:
            return entry.link
        return os.path.relpath(target, os.path.dirname(place))

    def _remove_others(self, wanted: dict[str, str]) -> None:
        """Leave only real folders and regular files that are wanted as such. Links are made anew."""
        parents = {self.copy}
        for place in map(self.place_of, self.listing.outside):
            parents.update(map(str, Path(place).parents))
        folders = [self.home]
        for folder in folders:
            for child in list(os.scandir(folder)):
                entry = self.listing.entries.get(wanted.get(child.path, ""), TreeEntry(0))
                if child.is_dir(follow_symlinks=False):
                    if stat.S_ISDIR(entry.mode) or child.path in parents:
                        os.chmod(child.path, stat.S_IRWXU | 0o055)
                        folders.append(child.path)
                    else:
                        storage.remove(Path(child.path))
                elif not (child.is_file(follow_symlinks=False) and stat.S_ISREG(entry.mode)):
                    os.unlink(child.path)

    def _copy_file(self, path: str, place: str, entry: TreeEntry) -> None:
        filecmp.clear_cache()  # It goes by size and mtime.
        is_same = (
            not self.keeps_times
            and os.path.isfile(place)
            and filecmp.cmp(path, place, shallow=False)
        )
        if not is_same:
            if os.path.lexists(place):
                os.unlink(place)
            os.makedirs(os.path.dirname(place), exist_ok=True)
            shutil.copyfile(path, place)
        os.chmod(place, stat.S_IMODE(entry.mode))
        if self.keeps_times:
            # make and setuptools go by these times, to tell whether an old build product is still good.
            os.utime(place, ns=(entry.mtime_ns, entry.mtime_ns))


def _make_sparse(place: str, entry: TreeEntry) -> None:
    Path(place).unlink(missing_ok=True)
    with open(place, "xb") as file:
        file.truncate(entry.size)
    os.chmod(place, stat.S_IMODE(entry.mode))
    os.utime(place, ns=(entry.mtime_ns, entry.mtime_ns))
