"""What the groups of benchmarks/build.py share: a scratch folder, and a way to time a command."""

import json
import os
import statistics
import subprocess
import sys
import threading
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

REPO = Path(__file__).parents[1]
sys.path.append(str(REPO / "tests"))
import support  # noqa: E402

ARCH = "9.0a"
Row = tuple[str, str, str]  # The case, kernsmith's figure, and what it is compared with.


class Turns:
    """Lets threads run one at a time, in the order in which they asked."""

    def __init__(self) -> None:
        self._queue: deque[int] = deque()
        self._changed = threading.Condition()

    def take(self) -> None:
        me = threading.get_ident()
        with self._changed:
            self._queue.append(me)
            self._changed.wait_for(lambda: self._queue[0] == me)

    def give_up(self) -> None:
        with self._changed:
            self._queue.popleft()
            self._changed.notify_all()


@dataclass
class Bench:
    scratch: Path
    env: dict[str, str]
    repo: Path  # The kernsmith under test, with its noxfile.py and tasks.py.
    turns: Turns  # Shared with the release that it is compared with.

    def checkout(self, name: str) -> Path:
        return support.our_sources(self.scratch / name)

    def seconds(self, cwd: Path, *command: object, status: int = 0, **env: str) -> float:
        # A shared machine's speed drifts within seconds, so the two alternate at each command.
        self.turns.give_up()
        self.turns.take()
        started = time.perf_counter()
        with (self.scratch / "output").open("wb") as output:
            done = subprocess.run(
                [*map(str, command)], cwd=cwd, env=self.env | env, stdout=output, stderr=output
            )
        assert done.returncode == status, self.last_output()
        return time.perf_counter() - started

    def last_output(self) -> str:
        with (self.scratch / "output").open("rb") as output:
            output.seek(max(0, output.seek(0, os.SEEK_END) - 4000))
            return output.read().decode(errors="replace")

    def build(self, cwd: Path, *arguments: object, **env: str) -> tuple[float, dict[str, Any]]:
        report = self.scratch / "report.json"
        seconds = self.seconds(cwd, "kernsmith", *arguments, "--report", report, **env)
        return seconds, json.loads(report.read_text())


def median(measure: Callable[[int], float], runs: int) -> float:
    return statistics.median(map(measure, range(runs)))


def faster(ours: float, theirs: float, than: str) -> str:
    return f"{theirs / ours:.1f}x faster than {than} ({theirs:.2f} s)"
