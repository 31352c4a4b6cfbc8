"""The packages that one command deals with, and what became of each."""

from dataclasses import dataclass, field
from pathlib import Path

from kernsmith.builds.installer.wanted import WantedSource
from kernsmith.core.errors import KernsmithError
from kernsmith.core.settings.projects import normal_name
from kernsmith.toolchain.tools.pylock import LockedPackage


@dataclass
class Package:
    """A package that has to be built, or taken from the store."""

    wanted: WantedSource
    release: LockedPackage | None = None  # If it comes from an index.
    needs: set[str] = field(default_factory=set)  # As far as its files tell before it is built.
    outcome: str = "waiting"  # Then reused, built, checked or failed.
    seconds: float = 0.0
    wheel: Path | None = None
    sha256: str = ""
    url: str = ""  # What to record as its origin.
    error: KernsmithError | None = None
    log: str | None = None
    last_build: Path | None = None  # The file with its record.

    @property
    def name(self) -> str:
        """Its name or, until that is known, how it was asked for."""
        if self.wheel:
            return normal_name(self.wheel.name.partition("-")[0])
        return self.wanted.name or self.wanted.text

    @property
    def version(self) -> str:
        """Its version, once that is known."""
        if self.wheel:
            return self.wheel.name.split("-")[1]
        return self.release.version if self.release else ""

    @property
    def requirement(self) -> str:
        """What installs its wheel."""
        assert self.wheel
        return f"{self.name}{self.wanted.extras} @ {self.wheel.as_uri()}"

    @property
    def cause(self) -> str:
        """Why it failed, in one line."""
        return (self.error.cause or self.error.message) if self.error else ""
