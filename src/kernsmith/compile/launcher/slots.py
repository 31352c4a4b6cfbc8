"""Hold a build to its jobs and its memory, however many compilers its own tools start.

Each launcher keeps a locked ticket in a folder. A dead one's lock is gone, so none is ever stale.
"""

import fcntl
import os
import time

from kernsmith.compile.launcher import spawn
from kernsmith.compile.launcher.protocol import Folder

_TICKET = "KERNSMITH_TICKET"  # It reaches the part of the launcher that runs inside ccache.


def _is_held(path: str) -> bool:
    try:
        with open(path) as ticket:
            fcntl.flock(ticket, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    except FileNotFoundError:
        return False
    return False


def held(folder: str) -> list[str]:
    """Return the names of the tickets whose launchers are alive."""
    return [name for name in os.listdir(folder) if _is_held(f"{folder}/{name}")]


def take_ticket(path: str, label: str = "") -> None:
    """Hold a ticket until this process and its forks have ended."""
    ticket = os.open(path, os.O_CREAT | os.O_WRONLY)
    fcntl.flock(ticket, fcntl.LOCK_EX)
    os.write(ticket, os.fsencode(label))


def admit(folder: str, jobs: int, memory: int, need: int, source: str = "") -> None:
    """Wait until one more compile of `need` bytes fits. One alone always does."""
    gate = os.open(folder, os.O_RDONLY)
    while True:
        fcntl.flock(gate, fcntl.LOCK_EX)
        running = held(folder)
        for name in set(os.listdir(folder)) - set(running):
            os.unlink(f"{folder}/{name}")
        used = sum(int(name.partition("-")[0]) for name in running)
        if not running or (len(running) < jobs and used + need <= memory):
            os.environ[_TICKET] = f"{folder}/{need}-{os.getpid()}"
            take_ticket(os.environ[_TICKET], source)
            os.close(gate)
            return
        fcntl.flock(gate, fcntl.LOCK_UN)
        time.sleep(0.1)


def wait_for_lock(path: str) -> int:
    """Lock a file, and return its descriptor. A compile that must wait gives its place to another."""
    lock = os.open(path, os.O_CREAT | os.O_WRONLY)
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        _give_up_ticket()
        fcntl.flock(lock, fcntl.LOCK_EX)
    return lock


def _give_up_ticket() -> None:
    if ticket := os.environ.get(_TICKET):
        gate = os.open(os.path.dirname(ticket), os.O_RDONLY)
        fcntl.flock(gate, fcntl.LOCK_EX)
        spawn.remove(ticket)
        os.close(gate)


def running_sources(folder: Folder) -> list[str]:
    """Return the source of each compile that holds a ticket now."""
    labels = (spawn.read(f"{folder.slots}/{name}") for name in held(folder.slots))
    return sorted(os.fsdecode(label) for label in labels if label)
