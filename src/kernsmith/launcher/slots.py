"""Hold a build to its jobs and its memory, however many compilers its own tools start.

Each launcher keeps a locked ticket in a folder. A dead one's lock is gone, so none is ever stale.
"""

import fcntl
import os
import time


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
    return [name for name in os.listdir(folder) if _is_held(f"{folder}/{name}")]


def take_ticket(path: str) -> None:
    """Held until this process and its forks have ended."""
    fcntl.flock(os.open(path, os.O_CREAT | os.O_RDONLY), fcntl.LOCK_EX)


def admit(folder: str, jobs: int, memory: int, need: int) -> None:
    """Wait until one more compile of `need` bytes fits. One alone always does."""
    gate = os.open(folder, os.O_RDONLY)
    while True:
        fcntl.flock(gate, fcntl.LOCK_EX)
        running = held(folder)
        for name in set(os.listdir(folder)) - set(running):
            os.unlink(f"{folder}/{name}")
        used = sum(int(name.partition("-")[0]) for name in running)
        if not running or (len(running) < jobs and used + need <= memory):
            take_ticket(f"{folder}/{need}-{os.getpid()}")
            os.close(gate)
            return
        fcntl.flock(gate, fcntl.LOCK_UN)
        time.sleep(0.1)
