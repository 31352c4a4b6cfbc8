"""The record of one build, and its JSON form."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from kernsmith.core.errors import SettingError
from kernsmith.core.runtime import storage
from kernsmith.core.runtime.redact import redacted


@dataclass
class StepReport:
    """One command of a build."""

    name: str
    argv: list[str] = field(default_factory=list)
    env: dict[str, str] = field(default_factory=dict)
    status: str = "planned"
    seconds: float = 0.0
    peak_bytes: int | None = None


@dataclass
class Artifact:
    """A file that a build has checked and published."""

    path: str
    sha256: str
    bytes: int
    archs: list[str]
    checks: list[str] = field(default_factory=list)
    unchecked: list[str] = field(default_factory=list)


@dataclass
class Report:
    """What a build did. docs/options.md describes the fields."""

    command: str
    schema: int = 1
    status: str = "failed"
    settings: dict[str, dict[str, Any]] = field(default_factory=dict)
    toolchain: dict[str, Any] = field(default_factory=dict)
    steps: list[StepReport] = field(default_factory=list)
    artifacts: list[Artifact] = field(default_factory=list)
    cache: dict[str, Any] = field(default_factory=dict)
    headers: dict[str, int] = field(default_factory=dict)
    workarounds: dict[str, str] = field(default_factory=dict)
    results: dict[str, Any] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
    advice: list[str] = field(default_factory=list)
    log: str | None = None
    error: dict[str, str] | None = None

    def write(self, path: Path) -> None:
        """Write the report as JSON, without credentials."""
        text = json.dumps(redacted(asdict(self)), indent=2) + "\n"
        if path.is_symlink() or is_stream(path):
            path.write_text(text)  # Such as /dev/stdout, which must not be replaced.
        else:
            storage.write(path, text)

    def note_artifact(self, artifact: Artifact) -> None:
        """List a published file, once however often the build publishes it."""
        self.artifacts[:] = [other for other in self.artifacts if other.path != artifact.path]
        self.artifacts.append(artifact)

    def add(self, part: "Report") -> None:
        """Add what one part of the build has done."""
        self.steps += part.steps
        self.artifacts += part.artifacts
        self.advice += part.advice
        self.toolchain |= part.toolchain
        self.workarounds |= part.workarounds
        self.results |= part.results
        for totals, counts in ((self.headers, part.headers), (self.cache, part.cache)):
            for name, count in counts.items():
                totals[name] = count if name == "kind" else totals.get(name, 0) + count

    def mark_failed_steps(self, status: str) -> None:
        """Give the steps that have failed so far another status, since they didn't end the build."""
        for step in self.steps:
            if step.status == "failed":
                step.status = status


def check_replaceable(path: Path) -> None:
    """Refuse to overwrite a file that is not a report."""
    has_content = not is_stream(path) and path.exists() and path.stat().st_size
    if has_content and not {"schema", "command"} <= storage.read_json(path).keys():
        raise SettingError(
            f"{path} exists, and is not a report", "Name another file with --report."
        )


def is_stream(path: Path) -> bool:
    """Tell whether a path is a device or a pipe, such as /dev/stdout."""
    if str(path).startswith(("/dev/std", "/dev/fd/", "/proc/")):
        return True
    return path.exists() and not path.is_file()
