"""Tell which of a build's failed commands matter. A build also fails some on purpose, to probe."""

import os
from collections.abc import Sequence
from pathlib import Path

from kernsmith.compile.launcher import logs
from kernsmith.compile.launcher.protocol import JournalEntry
from kernsmith.core.runtime.diagnose import CommandError, Diagnosis


class FailedCommands:
    """The failed commands in a journal, in order."""

    def __init__(self, journal: Sequence[JournalEntry]) -> None:
        self.unrecovered: list[JournalEntry] = []  # The project's own, which never went through.
        self.recovered: list[JournalEntry] = []  # Probes, and those that worked at another try.
        made = {_retry_key(entry) for entry in journal if not entry.status}
        own_objects = {os.path.basename(entry.output) for entry in journal if entry.is_own}
        for entry in journal:
            if not entry.status or entry.how == "stopped":
                continue
            links_own = not own_objects.isdisjoint(map(os.path.basename, entry.argv))
            is_own = entry.is_own or (entry.verb == "link" and links_own)
            is_unrecovered = is_own and _retry_key(entry) not in made
            (self.unrecovered if is_unrecovered else self.recovered).append(entry)

    @property
    def outputs(self) -> list[str]:
        """What each failed command has printed, a probe's too."""
        return [output_of(entry) for entry in (*self.unrecovered, *self.recovered)]

    @property
    def suspects(self) -> list[JournalEntry]:
        """The failed commands whose errors the user must see: the first and the last.

        When a build goes on after an error and then fails again, either may be the real fault. The
        first may come from a make whose status was ignored, or from a harmless feature test. The last
        is left out if it takes the first one's output, since it is then only a consequence.
        """
        if len(self.unrecovered) < 2:
            return self.unrecovered
        first, *_, last = self.unrecovered
        follows = os.path.basename(first.output) in map(os.path.basename, last.argv)
        return [first] if follows else [first, last]

    def swallowed(self) -> CommandError | None:
        """Return the error of the first that lasts, for a build that has ended as if none had."""
        if not self.unrecovered:
            return None
        entry = self.unrecovered[0]
        diagnosis = Diagnosis()
        diagnosis.blame(output_of(entry))
        name = Path(entry.subject).name
        return CommandError(
            f"{name} doesn't {entry.verb}, and the build went on without it", diagnosis
        )


def _retry_key(entry: JournalEntry) -> tuple[str, ...]:
    """Return what is the same for two tries at one thing, with any flags and in any build folder."""
    sources = tuple(os.path.normpath(os.path.join(entry.cwd, path)) for path in entry.sources)
    return sources or (os.path.basename(entry.output),)


def output_of(entry: JournalEntry) -> str:
    """Return as much of a command's output as a diagnosis needs."""
    return logs.for_diagnosis(f"{entry.stem}.log")
