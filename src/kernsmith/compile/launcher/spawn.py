"""Start the compiler, and read what it wrote. subprocess and pathlib would take too long to import."""

import _signal  # type: ignore[import-not-found]  # So would `signal`.
import os
import time
from collections.abc import Callable

_CLOCK_REALTIME_COARSE = 5
_RESERVED_BYTES = 4096  # So that a compiler which fills the disk has room to say so.
_LONGEST_PAUSE_SECONDS = 0.02


class Child:
    """A program that has been started."""

    def __init__(
        self, argv: list[str], env: dict[str, str], log: str = "", *, may_be_stopped: bool = False
    ) -> None:
        """An empty value in `env` unsets that variable.

        One that `may_be_stopped` gets a process group of its own, so that its children stop with it.
        Signals to this process's group then miss it: the caller must stop it on its own way out.
        """
        variables = {name: text for name, text in (os.environ | env).items() if env.get(name) != ""}
        redirects: list[tuple[object, ...]] = []
        if log:
            with open(log, "wb") as file:
                file.write(bytes(_RESERVED_BYTES if log != os.devnull else 0))
            redirects = [(os.POSIX_SPAWN_OPEN, 1, log, os.O_WRONLY, 0), (os.POSIX_SPAWN_DUP2, 1, 2)]
        own_group = {}
        if may_be_stopped:
            own_group = {"setpgroup": 0}
            for number in (_signal.SIGTERM, _signal.SIGINT, _signal.SIGHUP):
                if _signal.getsignal(number) != _signal.SIG_IGN:
                    _signal.signal(number, _exit_in_order)
        self._log = log
        self._process = os.posix_spawnp(
            argv[0],
            argv,
            variables,
            file_actions=redirects,
            # Python ignores these two signals, and the compiler would inherit that.
            setsigdef=(_signal.SIGPIPE, _signal.SIGXFSZ),
            **own_group,  # type: ignore[arg-type]
        )
        self.status: int | None = None  # A signal's is as a shell reports it.
        self.peak = 0  # The memory of its largest process, in bytes.

    def has_ended(self, *, waits: bool = False) -> bool:
        """Tell whether it has a `status` by now."""
        if self.status is not None:
            return True
        process, wait_status, usage = os.wait4(self._process, 0 if waits else os.WNOHANG)
        if not process:
            return False
        status = os.waitstatus_to_exitcode(wait_status)
        self.status = 128 - status if status < 0 else status
        self.peak = usage.ru_maxrss * 1024
        if self._log and os.path.getsize(self._log) == _RESERVED_BYTES:
            os.truncate(self._log, len(read(self._log).rstrip(b"\0")))
        return True

    def stop(self) -> None:
        """End it, unless it has ended."""
        if self.status is None:
            os.killpg(self._process, _signal.SIGTERM)
            self.has_ended(waits=True)


def end_quietly_on_interrupt() -> None:
    """Have Ctrl-C end this process as it does a compiler, with no traceback."""
    if _signal.getsignal(_signal.SIGINT) != _signal.SIG_IGN:
        _signal.signal(_signal.SIGINT, _signal.SIG_DFL)


def _exit_in_order(number: int, _: object) -> None:
    raise SystemExit(128 + number)


def pause(began: float) -> None:
    """Sleep between two looks at what has run since `began`: briefly at first, for a quick one."""
    time.sleep(min(_LONGEST_PAUSE_SECONDS, 0.001 + (time.monotonic() - began) / 50))


def spawn(
    argv: list[str], env: dict[str, str], log: str = "", must_stop: Callable[[], bool] | None = None
) -> tuple[int, int]:
    """Run a program until it ends or `must_stop`. Return its exit status and its peak memory."""
    child = Child(argv, env, log, may_be_stopped=bool(must_stop))
    if must_stop:
        began = time.monotonic()
        try:
            while not child.has_ended() and not must_stop():
                pause(began)
        finally:
            child.stop()
    child.has_ended(waits=True)
    return child.status or 0, child.peak


def once_there(stop_file: str) -> Callable[[], bool] | None:
    """Return what has `spawn` stop its program once a file exists. With no file, nothing does."""
    return (lambda: os.path.exists(stop_file)) if stop_file else None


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
