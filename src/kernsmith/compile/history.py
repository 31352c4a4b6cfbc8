"""Remember what each compile took, to order and size the next build's jobs."""

from pathlib import Path
from typing import NamedTuple

from kernsmith.compile.launcher.protocol import JournalEntry
from kernsmith.core.runtime import storage

_MEMORY_MARGIN = 1.15


class Cost(NamedTuple):
    """The time and the memory of one compile."""

    seconds: float
    peak_bytes: int


def really_compiled(entry: JournalEntry) -> bool:
    """Tell whether the compiler ran to its end for this entry, and no cache stood in for it."""
    return entry.how in ("miss", "ran") and not entry.status


class History:
    """The cost of each object's last real compile."""

    def __init__(self, folder: Path) -> None:
        self._path = folder / "history.json"
        self.costs = {name: Cost(*cost) for name, cost in storage.read_json(self._path).items()}

    def seconds(self, output: str) -> float:
        """Return how long an object took, or 0 for a new one."""
        return self.costs[output].seconds if output in self.costs else 0

    @property
    def peaks(self) -> dict[str, int]:
        """The memory to set aside for each object."""
        return {name: int(cost.peak_bytes * _MEMORY_MARGIN) for name, cost in self.costs.items()}

    def learn(self, journal: list[JournalEntry]) -> None:
        """Add the compiles of a build."""
        for entry in journal:
            if entry.output.endswith(".o") and really_compiled(entry):
                self.costs[entry.output] = Cost(entry.seconds, entry.peak)
        storage.write_json(self._path, self.costs)
