"""Wait for kernsmith to end; unless it says "done" first, stop every process that it started.

Those are the ones whose environment holds the mark given as the argument. Process groups won't
do: ninja gives each compiler its own, and a parent-death signal reaches only one generation.
"""

import os
import sys
import time

SIGKILL = 9
SIGTERM = 15
GRACE_SECONDS = 2.0


def signal_marked(mark: bytes, signal: int) -> bool:
    """Send a signal to each process with the mark, and tell whether there was any."""
    found = False
    for pid in filter(str.isdigit, os.listdir("/proc")):
        try:
            with open(f"/proc/{pid}/environ", "rb") as environ:
                if mark in environ.read().split(b"\0"):
                    os.kill(int(pid), signal)
                    found = True
        except OSError:
            continue
    return found


def main() -> None:
    """Wait, and then stop what is left."""
    if sys.stdin.read() == "done":
        return
    mark = sys.argv[1].encode()
    deadline = time.monotonic() + GRACE_SECONDS
    quiet_scans = 0
    while quiet_scans < 2:  # A process in the middle of exec shows no environment.
        found = signal_marked(mark, SIGTERM if time.monotonic() < deadline else SIGKILL)
        quiet_scans = 0 if found else quiet_scans + 1
        time.sleep(0.03)


if __name__ == "__main__":
    main()
