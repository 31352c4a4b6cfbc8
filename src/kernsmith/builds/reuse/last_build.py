"""The key, the record and the results of the last build into one output folder."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from kernsmith import __version__
from kernsmith.builds.context import BuildContext
from kernsmith.builds.plan import Plan
from kernsmith.builds.reuse.input_reader import InputReader, KnownFiles
from kernsmith.builds.reuse.record import BuildKey, InputRecord
from kernsmith.core import fingerprint
from kernsmith.core.fingerprint import DiskSnapshot, Inputs, MemoEntry
from kernsmith.core.runtime import storage
from kernsmith.core.runtime.report import Artifact
from kernsmith.sources.base import PRODUCT_TIMES

_MOST_NAMED = 3


@dataclass(frozen=True, kw_only=True)
class BuildOutputs:
    """What a build has published, which a later one that reuses it reports again."""

    artifacts: Sequence[Artifact]
    warnings: Sequence[str]
    consulted: Iterable[str] = ()  # What the checks have read.


class LastBuild:
    """The last build into one output folder, as a file in the work folder remembers it.

    Ask `why_outdated` and then `why_unchecked`. If neither gives a reason, `restore` takes the place of
    a build. A file that another release has written counts as no build.
    """

    def __init__(self, path: Path, plan: Plan) -> None:
        self.path = path
        self._plan = plan
        remembered = MemoEntry.read(path)
        is_ours = remembered and remembered.result.get("release") == __version__
        self._remembered = remembered if is_ours else None
        self._saved: dict[str, Any] = self._remembered.result if self._remembered else {}
        self.known_files: KnownFiles = dict(self._saved.get("known_files", {}))

    @staticmethod
    def path_for(context: BuildContext) -> Path:
        """Return where it is kept. One work folder may serve several output folders."""
        return context.work / f"last-{storage.digest(context.output_dir)}.record"

    @cached_property
    def record(self) -> InputRecord | None:
        """Its record, or None if there has been no build."""
        return InputRecord.from_plain(self._saved["record"]) if self._saved else None

    @property
    def outcome(self) -> BuildOutputs:
        """The files that it has published, and their warnings."""
        artifacts = [Artifact(**fields) for fields in self._saved["artifacts"]]
        return BuildOutputs(artifacts=artifacts, warnings=self._saved["warnings"])

    def _terms_of_checks(self) -> str:
        return fingerprint.digest(self._plan.python, os.environ.get("LD_LIBRARY_PATH"))

    def why_outdated(self, key: BuildKey) -> str:
        """Say what would make a new build differ from it, or return "" if nothing would."""
        record = self.record
        if not record:
            return "there has been no build"
        changes = key.changes_from(BuildKey(self._saved["key"]))
        if record.unknown and not changes:
            return f"the last build {record.unknown[0]}"
        if not changes:
            changes = list(
                InputReader(self._plan, self._saved["tree"], record, self.known_files).changes()
            )
        return _have_changed(changes)

    def why_unchecked(self) -> str:
        """Say why its files would have to be published and checked again, or return ""."""
        assert self._remembered
        if self._remembered.key != self._terms_of_checks():
            return "the wheel was checked for another Python or $LD_LIBRARY_PATH"
        if self._remembered.inputs.are_unchanged(DiskSnapshot()):
            return ""
        return "the published wheel, or a library that it loads, is gone or has changed"

    def restore(self) -> None:
        """Put its results in this build's report, as if they had just been made."""
        assert self._remembered
        runner = self._plan.runner
        outcome = self.outcome
        runner.say("Nothing to build: nothing that the last build read has changed.")
        runner.report.artifacts += outcome.artifacts
        runner.report.results |= self._saved["results"] | {"reused": "last build"}
        runner.report.toolchain |= self._saved["toolchain"]
        runner.report.workarounds |= self._saved["workarounds"]
        if self._plan.cache.kind != "none":
            runner.report.cache = {"kind": self._plan.cache.kind, "hits": 0, "misses": 0}
        for warning in outcome.warnings:
            runner.warn(warning)
        if self.known_files != self._saved["known_files"]:
            self._saved["known_files"] = self.known_files
            self._remembered.write(self.path)

    def remember(
        self, key: BuildKey, tree: str, record: InputRecord, outcome: BuildOutputs
    ) -> None:
        """Replace it with the build that has just been published, of the source in `tree`."""
        report = self._plan.runner.report
        work = f"{self._plan.workspace.folder}/"
        published = Inputs(artifact.path for artifact in outcome.artifacts)
        published.add(path for path in outcome.consulted if not path.startswith(work))
        saved = {
            "release": __version__,
            "key": dict(key.digests),
            "tree": tree,
            "record": record.as_plain(),
            "known_files": self.known_files,
            "artifacts": [asdict(artifact) for artifact in outcome.artifacts],
            "warnings": list(outcome.warnings),
            "results": {name: each for name, each in report.results.items() if name != "rebuilt"},
            "workarounds": report.workarounds,
            "toolchain": {name: str(value) for name, value in report.toolchain.items()},
        }
        MemoEntry(self._terms_of_checks(), published, saved).write(self.path)

    def tell_why(self, reason: str) -> None:
        """Say why there is a build, unless it is the first."""
        if self.record:
            self._plan.runner.say(f"Building again: {reason}.")
            self._plan.runner.report.results["rebuilt"] = reason


def _have_changed(changes: Sequence[str]) -> str:
    names = [name for name in dict.fromkeys(changes) if name != PRODUCT_TIMES] or list(changes)
    if len(names) > _MOST_NAMED:
        names[_MOST_NAMED - 1 :] = [f"{len(names) - _MOST_NAMED + 1} more"]
    if len(names) > 1:
        return f"{', '.join(names[:-1])} and {names[-1]} have changed"
    return f"{names[0]} has changed" if names else ""
