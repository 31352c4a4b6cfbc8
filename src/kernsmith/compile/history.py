"""What each compile took last time, and so how far a build has come."""

import re
from pathlib import Path

from kernsmith.compile.launching import Entry, Launcher
from kernsmith.runtime import storage


def _really_compiled(entry: Entry) -> bool:
    return entry["how"] in ("miss", "ran") and not entry["status"]


class History:
    """For each object, the seconds and the peak bytes of its last real compile."""

    def __init__(self, launcher: Launcher) -> None:
        self._path = launcher.folder / "history.json"
        self.costs: dict[str, list[float]] = storage.read_json(self._path)

    def seconds(self, output: str) -> float:
        return self.costs.get(output, [0])[0]

    @property
    def peaks(self) -> dict[str, int]:
        """With a margin."""
        return {output: int(peak * 1.15) for output, (_, peak) in self.costs.items()}

    def learn(self, journal: list[Entry]) -> None:
        for entry in journal:
            if entry["output"].endswith(".o") and _really_compiled(entry):
                self.costs[entry["output"]] = [entry["seconds"], entry["peak"]]
        storage.write_json(self._path, self.costs)


class Progress:
    """Lines on a running build, from the launcher's journal."""

    def __init__(
        self, launcher: Launcher, history: History, due: list[str] | None, jobs: int
    ) -> None:
        """Without `due`, the build is someone else's, which may show nothing of its own."""
        self._launcher, self._history, self._due, self._jobs = launcher, history, due, jobs
        self._done: set[str] = set()
        self._totals: dict[str, int] = {}
        self._read, self._size = len(launcher.journal()), list[int]()

    def __call__(self) -> str:
        if (size := storage.signature(self._launcher.folder / "journal")) == self._size:
            return ""
        entries = self._launcher.journal(self._read)
        self._read, self._size = self._read + len(entries), size
        return "".join(
            self._line(each) for each in entries if each["verb"] == "compile" and not each["status"]
        )

    def _line(self, entry: Entry) -> str:
        self._done.add(entry["output"])
        coming = self._history.costs if self._due is None else self._due
        left = sum(map(self._history.seconds, {*coming} - self._done)) / self._jobs
        is_real = _really_compiled(entry)
        outlook = f"about {duration(left)} left" if is_real and left >= 10 else ""
        if self._due is not None:
            return f"{outlook}\n" * bool(outlook)
        if (folder := entry["cwd"]) not in self._totals:
            self._totals[folder] = _objects_in(Path(folder, "build.ninja"))
        total = max(sum(self._totals.values()), len(coming))
        count = f"{len(self._done)}/{total}" if total >= len(self._done) else len(self._done)
        took = f"in {duration(entry['seconds'])}" if is_real else "from the cache"
        name = Path([*entry["sources"], entry["output"]][0]).name
        return f"[{count} files] {name} {took}{', ' * bool(outlook)}{outlook}\n"


def _objects_in(ninja_file: Path) -> int:
    text = ninja_file.read_bytes() if ninja_file.exists() else b""
    return len(re.findall(rb"^build [^\n]*\.o(?: \|[^\n]*)?: ", text, re.M))


def duration(seconds: float) -> str:
    return f"{seconds:.0f} s" if seconds < 100 else f"{seconds / 60:.0f} min"
