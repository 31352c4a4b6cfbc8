"""Tell how far a running build has come, from the launcher's journal."""

import os
import re
from pathlib import Path

from kernsmith.compile.failures import FailedCommands, output_of
from kernsmith.compile.history import History, really_compiled
from kernsmith.compile.launcher import slots
from kernsmith.compile.launcher.protocol import CHECKED, JournalEntry, LauncherSettings
from kernsmith.compile.launcher_setup import Launcher
from kernsmith.core import fingerprint
from kernsmith.core.runtime.diagnose import Diagnosis
from kernsmith.core.runtime.runner import Watcher
from kernsmith.toolchain.tools import ninja

# Command lines, ninja's own count, and setuptools' list of each file that it moves.
_CHATTER = re.compile(
    r"^(\[\d+/\d+\] |\S*(cc|\+\+|launch) .* -o |(copying|creating|adding|writing|running) ).*\n",
    re.M,
)
_ALL_BUT_PROGRESS = re.compile(r"^(?!\[[\d/]+ files\] ).*\n", re.M)


def duration(seconds: float) -> str:
    """Write a time in seconds or in minutes, whichever reads better."""
    return f"{seconds:.0f} s" if seconds < 100 else f"{seconds / 60:.0f} min"


class Progress(Watcher):
    """One short line for each finished file, and a status line of those being compiled."""

    def __init__(
        self,
        launcher: Launcher,
        history: History,
        outputs: list[str] | None,
        settings: LauncherSettings,
        *,
        is_quiet: bool,
    ) -> None:
        """Follow a build of these `outputs`. Without them, the total comes from its ninja files."""
        if not launcher.environment.options.verbose:
            self.hide = _ALL_BUT_PROGRESS if is_quiet else _CHATTER
        self._launcher = launcher
        self._history = history
        self._objects = outputs and [name for name in outputs if name.endswith((".o", ".gch"))]
        self._jobs = settings.jobs
        self._slots = settings.compile_slots
        self._done: list[JournalEntry] = []
        self._counts_by_folder: dict[str, int] = {}
        self._entries_read = len(launcher.journal())
        self._journal_signature: fingerprint.Signature = ()

    def news(self) -> str:
        """Return a line for each file that has been compiled since the last call."""
        signature = fingerprint.signature(self._launcher.folder.journal)
        if signature == self._journal_signature:
            return ""
        self._journal_signature = signature
        entries = self._launcher.journal(self._entries_read)
        self._entries_read += len(entries)
        compiled = [entry for entry in entries if entry.verb == "compile" and not entry.status]
        return "".join(map(self._finished, compiled))

    def status(self) -> str:
        """Return the count, the time left, and the files that are being compiled now."""
        labels = map(Path, slots.labels(self._slots))
        names = [label.name for label in labels if label.parent == self._launcher.path]
        return f"{self._count()}{self._time_left()} compiling {', '.join(names)}" if names else ""

    def explain(self, diagnosis: Diagnosis) -> None:
        """Blame the project's own failed commands, and no probe."""
        failures = FailedCommands(self._launcher.journal())
        diagnosis.disregard(map(output_of, failures.recovered))
        diagnosis.blame(*map(output_of, failures.suspects))

    def _finished(self, entry: JournalEntry) -> str:
        self._done.append(entry)
        if entry.how in ("reused", CHECKED):
            return ""
        if not self._objects and entry.cwd not in self._counts_by_folder:
            self._counts_by_folder[entry.cwd] = ninja.count_objects(Path(entry.cwd, "build.ninja"))
        name = os.path.basename(entry.subject)
        if not really_compiled(entry):
            return f"{self._count()} {name} from the cache\n"
        return f"{self._count()} {name} in {duration(entry.seconds)}{self._time_left()}\n"

    def _total(self) -> int:
        if self._objects:
            return len(self._objects)
        return max(sum(self._counts_by_folder.values()), len(self._history.costs))

    def _count(self) -> str:
        done = len(self._done)
        return f"[{done}/{self._total()} files]" if self._total() >= done else f"[{done} files]"

    def _time_left(self) -> str:
        """Go by each file's last compile and, for a new one, by this build's average so far."""
        waiting = {*(self._objects or self._history.costs)} - {entry.output for entry in self._done}
        known = [seconds for seconds in map(self._history.seconds, waiting) if seconds]
        measured = [entry.seconds for entry in self._done if really_compiled(entry)]
        unknown = max(0, self._total() - len(self._done) - len(known))
        left = (sum(known) + unknown * sum(measured) / max(1, len(measured))) / self._jobs
        return f", about {duration(left)} left" if left >= 10 else ""
