"""Start the compiler, and read what it wrote."""

import os
import re
import time

# ninja holds a command's whole output in memory, so it is shown only this much, and the end.
SHOWN_BYTES = 1 << 20
_SIGALRM, _SIGTERM, _SIGPIPE, _SIGXFSZ = 14, 15, 13, 25


def spawn(argv: list[str], env: dict[str, str], log: str = "", stop: str = "") -> tuple[int, int]:
    """Its exit status, and the peak memory of its largest process, in bytes.

    An empty value in `env` unsets that variable. It is killed once the file `stop` exists.
    """
    import _signal  # type: ignore[import-not-found]  # `signal` takes milliseconds to import.

    whole = {name: value for name, value in (os.environ | env).items() if env.get(name) != ""}
    flags = os.O_WRONLY | os.O_CREAT | os.O_TRUNC
    actions = [(os.POSIX_SPAWN_OPEN, 1, log, flags, 0o666), (os.POSIX_SPAWN_DUP2, 1, 2)]
    group = {"setpgroup": 0} if stop else {}
    # Python ignores these two signals, and the compiler would inherit that.
    child = os.posix_spawnp(
        argv[0],
        argv,
        whole,
        file_actions=actions * bool(log),
        setsigdef=(_SIGPIPE, _SIGXFSZ),
        **group,  # type: ignore[arg-type]
    )

    def kill_if_stopped(*_: object) -> None:
        # The alarm may be handled just after the child has gone.
        if os.path.exists(stop) and os.path.exists(f"/proc/{child}"):
            os.killpg(child, _SIGTERM)

    if stop:
        _signal.signal(_SIGALRM, kill_if_stopped)
        _signal.setitimer(_signal.ITIMER_REAL, 1, 0.5)
    _, status, usage = os.wait4(child, 0)
    _signal.setitimer(_signal.ITIMER_REAL, 0)
    code = os.waitstatus_to_exitcode(status)
    return code if code >= 0 else 128 - code, usage.ru_maxrss * 1024


def excerpt(log: str) -> bytes:
    with open(log, "rb") as file:
        start = file.read(SHOWN_BYTES)
        file.seek(max(len(start), os.path.getsize(log) - 8192))
        return start + file.read()


def blames_the_source(output: bytes) -> bool:
    return bool(re.search(rb"[:(]\d+[:)].*\berror\b|ptxas.*(error|fatal)|Killed|signal 9", output))


def now() -> int:
    """By the coarse clock that stamps files."""
    return time.clock_gettime_ns(5)


def read(path: str) -> bytes:
    if not os.path.exists(path):
        return b""
    with open(path, "rb") as file:
        return file.read()


def write(path: str, content: bytes) -> None:
    remove(path)  # ccache may have made it a hard link.
    with open(path, "wb") as file:
        file.write(content)


def remove(*paths: str) -> None:
    for path in filter(os.path.lexists, paths):
        os.unlink(path)
