"""A project in a folder of the user's."""

import bisect
import os
import re
import shutil
import stat
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

from kernsmith.core import fingerprint
from kernsmith.core.fingerprint import Inputs
from kernsmith.core.runtime import storage
from kernsmith.core.runtime.runner import Runner
from kernsmith.sources import checkout, git_data
from kernsmith.sources.base import PRODUCT_TIMES, Source, SourceContent, SourceState, WorkingCopy
from kernsmith.sources.mirror import Mirror
from kernsmith.sources.tree_listing import TreeListing, is_within
from kernsmith.toolchain.tools import compile_commands, git

# What an earlier build has left. setuptools would take it on trust, whatever archs it was made for.
_LEFTOVERS = r"build/(temp\.|lib\.|lib$|bdist\.)[^/]*|_skbuild|dist/(.*/)?([^/]*\.whl|report\.json)"
_PRODUCTS = (".o", ".a", ".so")
_LARGE_BYTES = 1 << 20
_SOURCES = (".c", ".cc", ".cpp", ".cxx", ".cu", ".hip", ".h", ".hpp", ".cuh", ".py")


@dataclass
class FolderSource(Source):
    """A folder, with the rest of its git checkout if it lies inside one."""

    folder: Path
    skip: Sequence[Path] = ()  # What kernsmith itself writes there.
    offline: bool = False
    # The tree around it, if that is known not to be a checkout: an archive's, say.
    top: Path | None = None
    url: str = ""  # Where it was fetched from, if it is kernsmith's own clone.
    # It is an archive's content, whose times and modes depend on who has unpacked it.
    is_unpacked: bool = False

    def __post_init__(self) -> None:
        self.name = self.folder.name

    @property
    def direct_url(self) -> str:
        """The URL that it was fetched from, or else the folder's own."""
        return self.url or self.folder.as_uri()

    def listing(self) -> TreeListing:
        """List the project's folder whole and, around it, what git tracks."""
        folder = os.path.realpath(self.folder)
        top = os.path.realpath(self.top or git_data.enclosing_checkout(Path(folder)) or folder)
        around = git_data.tracked_paths(Path(top)) if top != folder and not self.top else None
        own_files = {os.path.realpath(path) for path in self.skip}
        leftover = re.compile(rf"{re.escape(folder)}/({_LEFTOVERS})")

        def is_skipped(path: str) -> bool:
            if path in own_files or leftover.fullmatch(path) or compile_commands.is_ours(path):
                return True
            if os.path.dirname(path) == f"{folder}/dist" and os.path.exists(f"{path}/report.json"):
                return True  # The results of a matrix's cell.
            # It names its own folder, so CMake refuses a copy.
            if path.endswith("/CMakeCache.txt"):
                return not os.path.exists(f"{os.path.dirname(path)}/__init__.py")
            return around is not None and path not in around and not is_within(path, folder)

        listing = TreeListing.scan(top, is_skipped)
        _drop_empty(listing, [f"{folder}/dist", *own_files])
        return listing

    def current_state(self, runner: Runner, work: Path) -> SourceState:
        """Return the state of each file, and of git's data."""
        listing = self.listing()
        history = [git_data.state(Path(folder)) for folder in listing.checkouts]
        state = fingerprint.digest(listing.root, listing.state(), history)
        return SourceState(state, Inputs(listing.recent_files()))

    def content(self, runner: Runner, work: Path) -> SourceContent:
        """Read the project's folder, and what links lead to outside the tree."""
        listing = self.listing()
        folder = os.path.realpath(self.folder)
        ignored = _ignored(listing)
        large = _large(listing, ignored)
        own = listing.under({folder, *listing.outside})
        if folder == listing.root:
            own = set(listing.entries)
        if self.is_unpacked:
            paths = sorted(filter(os.path.isfile, listing.entries))
            files = {os.path.relpath(path, folder): storage.sha256(Path(path)) for path in paths}
            return SourceContent(files, listing.root, os.path.relpath(folder, listing.root))
        times = sorted(listing.entries[path].mtime_ns for path in own)
        files = {}
        newer = {}
        for path in sorted(own - {folder}):
            entry = listing.entries[path]
            name = os.path.relpath(path, folder)
            files[name] = f"{entry.size} bytes" if path in large else listing.digest_of(path)
            may_be_product = (path in ignored and path not in large) or path.endswith(_PRODUCTS)
            if stat.S_ISREG(entry.mode) and may_be_product:
                newer[name] = len(times) - bisect.bisect(times, entry.mtime_ns)
        if newer:  # make trusts what an earlier build has left, unless its sources are newer.
            files[PRODUCT_TIMES] = fingerprint.digest(newer)
        unread = [os.path.relpath(path, folder) for path in large & own]
        return SourceContent(files, listing.root, os.path.relpath(folder, listing.root), unread)

    def original_folder(self, runner: Runner, work: Path) -> Path:
        return self.folder

    def fetch(
        self, runner: Runner, work: Path, needed: Collection[str] | None = None
    ) -> WorkingCopy:
        """Copy the tree with its edits, and add the submodules that it hasn't checked out."""
        if self.folder.is_dir():
            git.warn_if_refused(runner, self.folder)
        return runner.do(self._copy, runner, work, needed) or WorkingCopy(self.folder)

    def _copy(self, runner: Runner, work: Path, needed: Collection[str] | None) -> WorkingCopy:
        listing = self.listing()
        ignored = _ignored(listing)
        large = {os.path.relpath(path, listing.root) for path in _large(listing, ignored)}
        sparse = set() if needed is None else large.difference(needed)
        name = re.sub(r"[^\w.+-]", "_", os.path.basename(listing.root)) or "root"
        mirror = Mirror(listing, work / "source" / name, keeps_times=self.keeps_times)
        mirror.update({os.path.join(listing.root, name) for name in sparse})
        for target in listing.left_out:
            runner.warn(
                f"a link leads to {target}, which is too large to copy, so the build lacks it"
            )
        for folder in listing.checkouts:
            git_data.copy(Path(folder), Path(mirror.place_of(folder)))
        copy = Path(mirror.place_of(os.path.realpath(self.folder)))
        missing = git.missing_submodules(self.folder) if listing.checkouts else {}
        for path, commit in missing.items():
            runner.say(f"{self.folder} lacks its submodule {path}, so the copy gets it.")
            clone = work / "submodules" / fingerprint.digest(path)
            url = git.submodule_url(self.folder, path)
            checkout.check_out(runner, path, url, commit, clone, offline=self.offline)
            shutil.copytree(clone, copy / path, symlinks=True, dirs_exist_ok=True)
        hidden = {path for path in listing.entries if os.path.basename(path).startswith(".")}
        private = [Path(mirror.place_of(path)) for path in ignored | hidden]
        return WorkingCopy(copy, Path(mirror.copy), sparse, private)


def _ignored(listing: TreeListing) -> set[str]:
    tops = [git_data.ignored_paths(Path(folder)) for folder in listing.checkouts]
    return listing.under(set().union(*tops))


def _large(listing: TreeListing, ignored: set[str]) -> set[str]:
    """Return the ignored files that are too large to copy or hash unless a build reads them."""
    return {
        path
        for path in ignored
        if listing.entries[path].size > _LARGE_BYTES
        and is_within(path, listing.root)
        and not path.endswith(_SOURCES)
    }


def _drop_empty(listing: TreeListing, outputs: list[str]) -> None:
    """Leave out the folders that exist only to hold what kernsmith writes."""
    candidates = [
        path
        for path, entry in listing.entries.items()
        if stat.S_ISDIR(entry.mode)
        and (is_within(path, outputs[0]) or any(is_within(output, path) for output in outputs))
    ]
    for folder in reversed(candidates):
        prefix = f"{folder}/"
        if not any(path.startswith(prefix) for path in listing.entries):
            del listing.entries[folder]


@dataclass
class FetchedSource(FolderSource):
    """A folder in uv's cache."""

    fetched_as: str = ""  # A requirement or a URL. Empty for a local archive or repository.

    @property
    def portable_origin(self) -> str:
        return self.fetched_as
