"""Check built files, and copy those that pass to the output folder.

The code that checks and amends is imported when it is needed: a build with no change needs none.
"""

import os
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from kernsmith import __version__
from kernsmith.artifacts.binaries import contents
from kernsmith.artifacts.publish.ledger import Ledger
from kernsmith.artifacts.verify.checks import Check, CheckResult, Expectations
from kernsmith.core.errors import CheckError, SettingError
from kernsmith.core.fingerprint import Inputs, Memo
from kernsmith.core.runtime import storage
from kernsmith.core.runtime.report import Artifact
from kernsmith.core.runtime.runner import Runner
from kernsmith.toolchain.environment import BuildEnvironment

if TYPE_CHECKING:
    from kernsmith.artifacts.publish.metadata import Amendments


@dataclass
class Publisher:
    """Publishes the files of one build."""

    environment: BuildEnvironment
    ledger: Ledger
    output_dir: Path
    warnings: list[str] = field(default_factory=list)  # Those about the published files.
    consulted: set[str] = field(default_factory=set)  # What the checks have read.
    bundled: set[str] = field(default_factory=set)  # What auditwheel has read, and may have copied.

    def warn(self, text: str) -> None:
        """Give a warning about a published file. A later build that reuses the file repeats it."""
        self.warnings.append(text)
        self.environment.runner.warn(text)

    def publish_library(
        self,
        built: Path,
        expected: Expectations,
        name: str,
        check: Check | None = None,
        kind_check: tuple[str, Check] | None = None,
    ) -> Path:
        """Check and publish a library or a program, unless that has been done on the same terms.

        The caller's `check` runs every time. `kind_check`, a name and a check that reads nothing
        but the file and the Python, is skipped along with the usual ones.
        """
        place = place_for(self.output_dir, built, name)
        python = self.environment.python
        kind, check_kind = kind_check or ("", None)
        memo = Memo(
            self.environment.work / "checks" / storage.digest(place),
            __version__,
            built,
            expected,
            kind,
            python and (python.executable, python.torch),
            os.environ.get("LD_LIBRARY_PATH"),
        )
        remembered = memo.recall()
        if remembered and str(place) in self.ledger.entries:
            artifact = Artifact(**remembered.result["artifact"])
            warnings = remembered.result["warnings"]
            checked_too = check(built) if check else None
        else:
            from kernsmith.artifacts.verify import artifacts

            verdict = artifacts.check_library(self.environment, built, place, expected, check_kind)
            checked_too = check(built) if check else None
            artifact = self.ledger.publish(built, place, verdict)
            warnings = verdict.warnings
            inputs = Inputs([built, place, *verdict.consulted])
            memo.remember(inputs, artifact=asdict(artifact), warnings=warnings)
        artifact.checks += checked_too or ()
        self._report(artifact, warnings)
        return place

    def publish_copy(self, file: Path, name: str) -> Path:
        """Publish a file that the build hasn't compiled, and so has nothing to check in."""
        place = place_for(self.output_dir, file, name)
        self._report(self.ledger.publish(file, place, CheckResult()), [])
        return place

    def publish_wheels(
        self,
        built: Sequence[Path],
        expected: Expectations,
        amendments: "Amendments",
        *,
        name: str = "",
        check: Check | None = None,
        manylinux: bool = False,
    ) -> Path:
        """Amend, check and publish wheels that are installed together. Return the first's place."""
        from kernsmith.artifacts.publish import manylinux as auditwheel
        from kernsmith.artifacts.publish import metadata
        from kernsmith.artifacts.verify import artifacts

        environment = self.environment
        if not environment.python:
            raise SettingError("a wheel needs a Python to be checked in", "Pass --python.")
        wheels = []
        for path in built:
            wheel = metadata.amend(environment, path, amendments)
            if manylinux:
                wheel, bundled = auditwheel.repair(environment, wheel)
                self.bundled |= bundled
            wheels.append(wheel)
        verdicts = artifacts.check_wheels(environment, environment.python, wheels, expected, check)
        for wheel, verdict in verdicts.items():
            place = place_for(self.output_dir, wheel, name)
            warn_if_other_archs(environment.runner, place, verdict.codes)
            self.consulted |= verdict.consulted
            self._report(self.ledger.publish(wheel, place, verdict), verdict.warnings)
        return place_for(self.output_dir, wheels[0], name)

    def _report(self, artifact: Artifact, warnings: list[str]) -> None:
        self.environment.runner.report.note_artifact(artifact)
        for warning in warnings:
            self.warn(warning)


def place_for(output_dir: Path, built: Path, name: str) -> Path:
    """Return where a file goes. `name` is another name for it or, ending in /, a subfolder."""
    if not name or name.endswith("/"):
        return output_dir / name / built.name
    return output_dir / name


def warn_if_other_archs(runner: Runner, place: Path, codes: list[str]) -> None:
    """Warn before a wheel replaces one for other GPUs: their file names are the same."""
    try:
        earlier = contents.codes(contents.inspect(place))
    except CheckError:
        return
    if not set(earlier) <= set(codes):
        runner.warn(
            f"{place} was for {' '.join(earlier)}, and is replaced by one for "
            f"{' '.join(codes)}. To keep both, give each its own --output-dir"
        )
