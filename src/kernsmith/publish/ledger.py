"""Copy checked files to their place atomically, and remember which are still as they were."""

import os
import shutil
from dataclasses import asdict
from pathlib import Path
from typing import Any

from kernsmith.errors import CheckError, from_os_error
from kernsmith.launcher.inputs import signature
from kernsmith.runtime import storage
from kernsmith.runtime.report import Artifact
from kernsmith.verify.checks import Verdict

PUBLISHED = "published.json"


class Ledger:
    def __init__(self, work: Path, root: Path) -> None:
        self._work, self._root = work, root
        self.entries: dict[str, Any] = {}

    def load(self) -> None:
        self.entries = storage.read_json(self._work / PUBLISHED)

    def save(self) -> None:
        storage.write_json(self._work / PUBLISHED, self.entries)

    def standing(
        self, built: Path, published: Path, checks: str
    ) -> tuple[Artifact, list[str]] | None:
        """It and its warnings, if this very file has passed these `checks` and is still there."""
        entry = self.entries.get(str(published))
        if entry and entry["evidence"] == _evidence(built, published, checks):
            return Artifact(**entry["artifact"]), entry["warnings"]
        return None

    def publish(
        self, built: Path, published: Path, archs: list[str], verdict: Verdict, checks: str
    ) -> tuple[Artifact, list[str]]:
        sha256, size = storage.sha256(built), built.stat().st_size
        made = Artifact(str(published), sha256, size, archs, verdict.checks, verdict.unchecked)
        if not (published.is_file() and storage.sha256(published) == made.sha256):
            try:
                with storage.replacing(published, storage.digest(self._work)) as partial:
                    shutil.copy(built, partial)
                    with partial.open("rb") as file:
                        os.fsync(file.fileno())
            except OSError as error:
                problem = f"can't write {published}: {error.strerror}. The old file is unchanged"
                raise CheckError(problem, from_os_error(error).fix) from None
        self.entries[str(published)] = {
            "artifact": asdict(made),
            "evidence": _evidence(built, published, checks),
            "work": str(self._work),
            "root": str(self._root),
            "warnings": verdict.warnings,
        }
        return made, verdict.warnings


def _evidence(built: Path, published: Path, checks: str) -> list[object]:
    return [*signature(str(built)), *signature(str(published)), checks]
