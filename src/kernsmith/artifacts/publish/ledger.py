"""Copy checked files to the output folder atomically, and record them for `kernsmith clean`."""

import os
import shutil
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path

from kernsmith.artifacts.verify.checks import CheckResult
from kernsmith.core.errors import CheckError, SettingError, from_os_error
from kernsmith.core.runtime import storage
from kernsmith.core.runtime.report import Artifact

FILE_NAME = "published.json"


@dataclass(frozen=True)
class Published:
    """One file that a build has put outside its work folder."""

    sha256: str
    work: str
    root: str  # The tree that it was built for. 0.1.0 didn't record that, and it is then empty.


def read(work: Path) -> dict[str, Published]:
    """Return what a work folder has published, by path, in the format of any release."""
    entries = {}
    for path, entry in storage.read_json(work / FILE_NAME).items():
        entries[path] = Published(entry["artifact"]["sha256"], entry["work"], entry.get("root", ""))
    return entries


def write(work: Path, entries: dict[str, Published]) -> None:
    """Write what `read` reads."""
    stored = {}
    for path, entry in entries.items():
        fields = {name: value for name, value in asdict(entry).items() if value}
        stored[path] = {"artifact": {"sha256": fields.pop("sha256")}, **fields}
    storage.write_json(work / FILE_NAME, stored)


class Ledger:
    """The published files of one work folder, during a build."""

    def __init__(self, work: Path, root: Path) -> None:
        self._work = work
        self._root = root
        self.entries = read(work)
        self._has_changed = False
        self._sources: dict[Path, tuple[Path, str]] = {}  # Of each place, with its hash.
        # By path, the session that has published a file in this run of nox, and the file's hash.
        self.protected: Mapping[str, tuple[str, str]] = {}

    def save(self) -> None:
        """Write the record, if the build has published anything."""
        if self._has_changed:
            write(self._work, self.entries)

    def note(self, path: Path, sha256: str) -> None:
        """Record a file that this build has written."""
        entry = Published(sha256, str(self._work), str(self._root))
        if self.entries.get(str(path)) != entry:
            self.entries[str(path)] = entry
            self._has_changed = True

    def publish(
        self, built: Path, place: Path, verdict: CheckResult, *, is_ours: bool = True
    ) -> Artifact:
        """Copy a file that has passed its checks. An identical file keeps its time stamp.

        Unless the build has made `built`, a file that was there already stays the user's own, which
        `clean` leaves alone. So does one that is published in its own place.
        """
        sha256 = storage.sha256(built)
        self._refuse_overwriting(built, place, sha256)
        is_there = place.is_file() and storage.sha256(place) == sha256
        was_published = str(place) in self.entries
        is_users = is_there and (place.samefile(built) or not (is_ours or was_published))
        if not is_there:
            try:
                with storage.replacing(place, storage.digest(self._work)) as partial:
                    shutil.copy(built, partial)
                    with partial.open("rb") as file:
                        os.fsync(file.fileno())
            except OSError as error:
                problem = f"can't write {place}: {error.strerror}. The old file is unchanged"
                raise CheckError(problem, from_os_error(error).fix) from None
        if not is_users:
            self.note(place, sha256)
        size = built.stat().st_size
        return Artifact(str(place), sha256, size, verdict.codes, verdict.checks, verdict.unchecked)

    def _refuse_overwriting(self, built: Path, place: Path, sha256: str) -> None:
        """Refuse to replace a file that this build, or another in this run of nox, has just made."""
        owner, theirs = self.protected.get(str(place), ("", sha256))
        if theirs != sha256:
            raise SettingError(
                f"{place} has just been published by the session {owner}, and this build's differs",
                'Give each its own folder, as in building(session, output_dir=f"build/{arch}"). '
                "--output-dir and a matrix's cell override that keyword: run the variants one at a "
                "time, or make their parameter an axis of the matrix.",
            )
        earlier, theirs = self._sources.get(place, (built, sha256))
        if earlier != built and theirs != sha256:
            raise SettingError(
                f"both {earlier} and {built} are published as {place}", "Give one another name."
            )
        self._sources[place] = built, sha256
