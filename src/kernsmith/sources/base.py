"""The one type behind which every kind of source lies."""

import os
from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from kernsmith.core.fingerprint import Inputs
from kernsmith.core.runtime import storage
from kernsmith.core.runtime.runner import Runner

# Among `SourceContent.files`, this stands for which files are newer than those of an earlier build.
PRODUCT_TIMES = "a time stamp beside ignored or built files"


@dataclass(frozen=True)
class SourceState:
    """Tells cheaply whether a source has changed on this machine. `SourceContent` is for any machine."""

    state: str  # Changes whenever the source does.
    # Files that were written so lately that only their content would show another edit.
    recent: Inputs = field(default_factory=Inputs)


@dataclass(frozen=True)
class SourceContent:
    """A project's own files, without the rest of any repository around them."""

    files: dict[str, str]  # A digest for each name. Both are the same on any machine.
    top: str  # The real path of the tree that holds the project.
    folder: str = "."  # The project's, from there.
    unread: Collection[str] = ()  # Large files that git ignores. Their digest is only their size.


@dataclass(frozen=True)
class WorkingCopy:
    """A private copy of a source."""

    folder: Path  # The project's.
    top: Path | None = None  # The copy of `SourceContent.top`.
    # Large files that git ignores, by their path from the top. Each has its size, and no content.
    sparse: Collection[str] = ()
    private: Sequence[Path] = ()  # What is hidden, or ignored by git, and so may hold a secret.

    def sparse_among(self, paths: Collection[str] | None) -> list[str]:
        """Return the names in `sparse` that these absolute paths lead to. None stands for any path."""
        if paths is None or not self.top:
            return sorted(self.sparse)
        top = self.top.resolve()
        names = {os.path.relpath(os.path.realpath(path), top) for path in paths}
        return sorted(names.intersection(self.sparse))

    def drop_private_files(self) -> None:
        """Delete the hidden and the git-ignored files. Call it once the build is over."""
        for path in self.private:
            storage.remove(path)


class Source(ABC):
    """A project's files, wherever they come from. The original is only ever read."""

    name = ""  # The project's, as far as the way it was asked for tells.
    # A copy's files have the original's time stamps, as pip would see them. A build folder that is
    # kept from run to run needs instead that a changed file is newer than what was made from it.
    keeps_times = True

    @property
    def portable_origin(self) -> str:
        """What fetches it again on any machine: a requirement or a URL. Empty for a local one."""
        return ""

    @property
    def direct_url(self) -> str:
        """Its URL as pip would record it, local or not. Empty for one from an index."""
        return self.portable_origin

    @abstractmethod
    def current_state(self, runner: Runner, work: Path) -> SourceState | None:
        """Return what it is now, as cheaply as can be. Return None if that can't be told."""

    @abstractmethod
    def content(self, runner: Runner, work: Path) -> SourceContent:
        """Download it if need be, and read its files."""

    @abstractmethod
    def original_folder(self, runner: Runner, work: Path) -> Path:
        """Download it if need be, and return the project's folder, which must not be written to."""

    @abstractmethod
    def fetch(
        self, runner: Runner, work: Path, needed: Collection[str] | None = None
    ) -> WorkingCopy:
        """Make a private copy in `work` equal to the source, whatever an earlier build has left.

        A caller that can tell which files are read names the large, ignored ones that are `needed`.
        The others of that kind are left sparse.
        """
