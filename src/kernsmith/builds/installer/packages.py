"""The sources that uv has come across in one command, and what became of each."""

from dataclasses import dataclass, field
from pathlib import Path

from kernsmith.artifacts.record import BuildRecord
from kernsmith.builds.wheels.spec import Discovered
from kernsmith.core.errors import KernsmithError
from kernsmith.core.runtime.redact import HIDDEN
from kernsmith.core.settings.projects import ProjectConfig, normal_name
from kernsmith.toolchain.python import requirements
from kernsmith.toolchain.python.metadata import Metadata


@dataclass(frozen=True)
class ReleaseMetadata:
    """What a resolver must know of a release. probes/stub_backend has the same fields."""

    name: str
    version: str
    python: str
    requires: list[str]
    extras: list[str]

    @classmethod
    def of(cls, metadata: Metadata, record: BuildRecord | None = None) -> "ReleaseMetadata":
        """Read it. With a `record`, it is without what kernsmith has added to the wheel."""
        version = metadata.get("Version")
        requires = metadata.all("Requires-Dist")
        if record and record.stated_version and HIDDEN not in str(record.stated_requires):
            version = record.stated_version
            requires = record.stated_requires
        python = metadata.get("Requires-Python")
        return cls(metadata.get("Name"), version, python, requires, metadata.all("Provides-Extra"))

    def as_metadata(self) -> str:
        """Return the text of a METADATA file."""
        lines = ["Metadata-Version: 2.1", f"Name: {self.name}", f"Version: {self.version}"]
        lines += [f"Requires-Python: {self.python}"] if self.python else []
        lines += [f"Requires-Dist: {text}" for text in self.requires]
        lines += [f"Provides-Extra: {name}" for name in self.extras]
        return "\n".join(lines) + "\n"


@dataclass(eq=False)
class SourcePackage:
    """A source that has to be built, or taken from the store."""

    folder: Path  # The user's own, or in uv's cache.
    sent_to_uv: ReleaseMetadata  # What uv was last told of it, which may be a guess.
    description: ReleaseMetadata | None = None  # From its backend or its wheel.
    is_asked_about: bool = False  # uv has found no static metadata, and so needs that.
    is_editable: bool = False
    project_config: ProjectConfig = field(default_factory=ProjectConfig)  # From uv's settings.
    discovered: Discovered = field(default_factory=Discovered)
    url: str = ""  # As uv has recorded it. Empty for one from an index.
    reason: str = ""
    outcome: str = "waiting"  # Then reused, built, checked, unchecked or failed.
    seconds: float = 0.0
    was_built: bool = False  # In this command, though a later step may have reused that.
    # The sources that it has worked with.
    beside: list["SourcePackage"] = field(default_factory=list)
    wheel: Path | None = None
    origin: dict[str, object] = field(default_factory=dict)  # For its ORIGIN_FILE.
    error: KernsmithError | None = None
    log: str | None = None

    @property
    def name(self) -> str:
        """Its normal name, which may be a guess until it has a description."""
        return normal_name((self.description or self.sent_to_uv).name)

    @property
    def version(self) -> str:
        """Its version, or "" if not even a guess is known."""
        version = (self.description or self.sent_to_uv).version
        return version if self.description or version != "0" else ""

    @property
    def is_sdist(self) -> bool:
        """Whether it states its name and version, so that no guess at those is wrong."""
        return (self.folder / "PKG-INFO").is_file()

    @property
    def mentions_torch(self) -> bool:
        """Whether its metadata or its build files name torch, so that its import likely needs that."""
        files = filter(Path.is_file, (self.folder / "setup.py", self.folder / "pyproject.toml"))
        requires = (self.description or self.sent_to_uv).requires
        is_required = any(map(requirements.is_torch, requires))
        return is_required or any(b"torch" in file.read_bytes() for file in files)

    @property
    def cause(self) -> str:
        """Why it failed, in one line."""
        return (self.error.cause or self.error.message) if self.error else ""
