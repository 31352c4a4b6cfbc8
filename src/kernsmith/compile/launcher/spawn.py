"""Start the compiler, and read what it wrote. subprocess and pathlib would take too long to import."""

import _signal  # type: ignore[import-not-found]  # So would `signal`.
import os
import re
import time

# ninja holds a command's whole output in memory, so it is shown only this much, and the end.
SHOWN_BYTES = 1 << 20
_CLOCK_REALTIME_COARSE = 5
_RESERVED_BYTES = 4096  # So that a compiler which fills the disk has room to say so.


def spawn(
    argv: list[str], env: dict[str, str], log: str = "", stop_file: str = ""
) -> tuple[int, int]:
    """Run a program, and return its exit status and the peak memory of its largest process.

    An empty value in `env` unsets that variable. The program is killed once `stop_file` exists.
    """
    variables = {name: value for name, value in (os.environ | env).items() if env.get(name) != ""}
    redirects: list[tuple[object, ...]] = []
    if log:
        with open(log, "wb") as file:
            file.write(bytes(_RESERVED_BYTES if log != os.devnull else 0))
        redirects = [(os.POSIX_SPAWN_OPEN, 1, log, os.O_WRONLY, 0), (os.POSIX_SPAWN_DUP2, 1, 2)]
    own_group = {"setpgroup": 0} if stop_file else {}
    child = os.posix_spawnp(
        argv[0],
        argv,
        variables,
        file_actions=redirects,
        # Python ignores these two signals, and the compiler would inherit that.
        setsigdef=(_signal.SIGPIPE, _signal.SIGXFSZ),
        **own_group,  # type: ignore[arg-type]
    )

    def kill_if_stopped(*_: object) -> None:
        # The alarm may be handled just after the child has gone.
        if os.path.exists(stop_file) and os.path.exists(f"/proc/{child}"):
            os.killpg(child, _signal.SIGTERM)

    if stop_file:
        _signal.signal(_signal.SIGALRM, kill_if_stopped)
        _signal.setitimer(_signal.ITIMER_REAL, 1, 0.5)
    _, wait_status, usage = os.wait4(child, 0)
    _signal.setitimer(_signal.ITIMER_REAL, 0)
    if log and os.path.getsize(log) == _RESERVED_BYTES:
        os.truncate(log, len(read(log).rstrip(b"\0")))
    status = os.waitstatus_to_exitcode(wait_status)
    if status < 0:
        status = 128 - status  # As a shell reports a signal.
    return status, usage.ru_maxrss * 1024


def excerpt(log: str) -> bytes:
    """Return the start and the end of a log, or all of a short one."""
    if not os.path.exists(log):
        return b""
    with open(log, "rb") as file:
        start = file.read(SHOWN_BYTES)
        file.seek(max(len(start), os.path.getsize(log) - 8192))
        return start + file.read()


def blames_the_source(output: bytes) -> bool:
    """Tell whether a compiler's output explains its failure."""
    return bool(re.search(rb"[:(]\d+[:)].*\berror\b|ptxas.*(error|fatal)|Killed|signal 9", output))


def now() -> int:
    """Return the time by the coarse clock that stamps files, in nanoseconds."""
    return time.clock_gettime_ns(_CLOCK_REALTIME_COARSE)


def read(path: str) -> bytes:
    """Return a file's content, or nothing if it is missing."""
    try:
        with open(path, "rb") as file:
            return file.read()
    except FileNotFoundError:
        return b""


def write(path: str, content: bytes) -> None:
    """Write a new file in place of any old one, which ccache may have made a hard link."""
    remove(path)
    with open(path, "wb") as file:
        file.write(content)


def remove(*paths: str) -> None:
    """Remove those of these files that exist."""
    for path in filter(os.path.lexists, paths):
        os.unlink(path)
