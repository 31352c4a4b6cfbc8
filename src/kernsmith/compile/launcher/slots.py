"""Hold a command to its jobs and its memory, however many compilers its builds start.

Each launcher keeps a locked ticket in a folder. A dead one's lock is gone, so none is ever stale.
"""

import fcntl
import os
import time

from kernsmith.compile.launcher import spawn
from kernsmith.compile.launcher.protocol import BATCH_STARTED

_OWN = "KERNSMITH_TICKET"  # It reaches the part of the launcher that runs inside ccache.
_RUNNING = "running"  # A ticket's name is this and its memory,
_WAITING = "waiting"  # or this and its likely milliseconds.
_POLL_SECONDS = 0.03
_SECONDS_TO_GATHER = 0.4


class Ticket:
    """A locked file, held until it is released or this process and its forks have ended."""

    def __init__(self, folder: str, kind: str, number: int, label: str = "") -> None:
        self.path = f"{folder}/{kind}-{number:020}-{os.urandom(6).hex()}"
        self._descriptor = os.open(self.path, os.O_CREAT | os.O_WRONLY)
        fcntl.flock(self._descriptor, fcntl.LOCK_EX)
        os.write(self._descriptor, os.fsencode(label))

    def release(self) -> None:
        """Give it up. Whoever looks next deletes its file."""
        os.close(self._descriptor)


class Slots:
    """The places for running compilers, which all launchers with this `folder` share."""

    def __init__(self, folder: str, jobs: int, memory: int) -> None:
        self._folder = folder
        self._jobs = jobs
        self._memory = memory

    def admit(self, need: int, label: str = "", seconds: float = 0) -> None:
        """Wait until one more compile of `need` bytes fits. One alone always does.

        Of those that wait, the one that is likely to take the most `seconds` goes first.
        """
        with _Gate(self._folder):
            place = Ticket(self._folder, _WAITING, int(seconds * 1000))
        # Otherwise the first to arrive would take every place, and the longest might start last.
        gathered = float(os.environ.get(BATCH_STARTED, "-inf")) + _SECONDS_TO_GATHER
        time.sleep(max(0, gathered - time.monotonic()))
        while True:
            with _Gate(self._folder):
                tickets = self._live_tickets()
                ahead = [path for path in tickets if path > place.path]
                if not ahead and self._has_room(tickets, need):
                    os.environ[_OWN] = Ticket(self._folder, _RUNNING, need, label).path
                    place.release()
                    return
            if ahead:  # Only the first in line looks again and again.
                _is_held(min(ahead), waits=True)
            else:
                time.sleep(_POLL_SECONDS)

    def take_spare(self) -> Ticket | None:
        """Take one more place for this compile, if one is free and nobody waits."""
        if _OWN not in os.environ:
            return None
        need = _number_of(os.environ[_OWN])
        with _Gate(self._folder):
            tickets = self._live_tickets()
            is_wanted = any(_kind_of(path) == _WAITING for path in tickets)
            if is_wanted or not self._has_room(tickets, need):
                return None
            return Ticket(self._folder, _RUNNING, need)

    def step_aside(self) -> None:
        """Give this compile's place to another, while it waits for something."""
        if _OWN in os.environ:
            with _Gate(self._folder):
                spawn.remove(os.environ[_OWN])

    def step_back(self, label: str) -> None:
        """Wait for a place again, after `step_aside`."""
        if _OWN in os.environ and not os.path.exists(os.environ[_OWN]):
            self.admit(_number_of(os.environ[_OWN]), label)

    def _live_tickets(self) -> list[str]:
        live = []
        for name in os.listdir(self._folder):
            path = f"{self._folder}/{name}"
            if _is_held(path):
                live.append(path)
            else:
                os.unlink(path)
        return live

    def _has_room(self, tickets: list[str], need: int) -> bool:
        running = [_number_of(path) for path in tickets if _kind_of(path) == _RUNNING]
        return not running or (len(running) < self._jobs and sum(running) + need <= self._memory)


class _Gate:
    """Lets one launcher at a time look at the tickets and change them."""

    def __init__(self, folder: str) -> None:
        self._descriptor = os.open(folder, os.O_RDONLY)

    def __enter__(self) -> None:
        fcntl.flock(self._descriptor, fcntl.LOCK_EX)

    def __exit__(self, *_: object) -> None:
        os.close(self._descriptor)


def _kind_of(path: str) -> str:
    return path.rsplit("/", 1)[1].split("-")[0]


def _number_of(path: str) -> int:
    return int(path.rsplit("-", 2)[1])


def _is_held(path: str, *, waits: bool = False) -> bool:
    try:
        with open(path) as ticket:
            fcntl.flock(ticket, fcntl.LOCK_SH if waits else fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    except FileNotFoundError:
        return False
    return False


def labels(folder: str) -> list[str]:
    """Return the label of each compile that runs now."""
    paths = (f"{folder}/{name}" for name in os.listdir(folder))
    found = (spawn.read(path) for path in paths if _is_held(path))
    return sorted(os.fsdecode(label) for label in found if label)
