"""The one type behind which every kind of source lies."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from pathlib import Path

from kernsmith.core.fingerprint import Inputs
from kernsmith.core.runtime.runner import Runner


@dataclass(frozen=True)
class Identity:
    """What a source is at one moment."""

    state: str  # Changes whenever the source does.
    # Files that were written so lately that only their content would show another edit.
    recent: Inputs = field(default_factory=Inputs)


class Source(ABC):
    """A project's files, wherever they come from. The original is only ever read."""

    name = ""  # The project's, as far as the way it was asked for tells.
    # A copy's files have the original's time stamps, as pip would see them. A build folder that is
    # kept from run to run needs instead that a changed file is newer than what was made from it.
    keeps_times = True

    @property
    def origin(self) -> str:
        """What fetches it again on any machine: a requirement or a URL. Empty for a local one."""
        return ""

    @property
    def direct_url(self) -> str:
        """Its URL as pip would record it, local or not. Empty for one from an index."""
        return self.origin

    @abstractmethod
    def identity(self, runner: Runner, work: Path) -> Identity | None:
        """Return what it is now, as cheaply as can be. Return None if that can't be told."""

    @abstractmethod
    def content_digest(self, runner: Runner, work: Path) -> str:
        """Return a digest that is the same for the same source on any machine."""

    @abstractmethod
    def original(self, runner: Runner, work: Path) -> Path:
        """Download it if need be, and return the project's folder, which must not be written to."""

    @abstractmethod
    def fetch(self, runner: Runner, work: Path) -> Path:
        """Make a private copy in `work` equal to the source, and return the project's folder there.

        Whatever an earlier build has left in the copy is removed.
        """
