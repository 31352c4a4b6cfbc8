"""Start plumbum commands, read their output, and leave none of them running."""

import functools
import logging
import os
import select
import shutil
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from kernsmith import probes
from kernsmith.core import fingerprint
from kernsmith.core.errors import MachineError
from kernsmith.core.runtime import storage, threads

if TYPE_CHECKING:
    from plumbum.commands.base import BaseCommand as Command
else:
    Command = object  # plumbum is imported with the first command, so that --help stays quick.

__all__ = ["Command"]

# Inherited from a git hook, these would aim our git commands at the user's checkout.
_DROPPED = ["GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_OBJECT_DIRECTORY", "GIT_COMMON_DIR"]
_DROPPED += ["UV_TORCH_BACKEND"]  # kernsmith chooses torch itself.
_MARK_NAME = "KERNSMITH_BUILD_ID"  # By this variable, the reaper finds a build's processes.
_LONGEST_LINE = 1 << 20
_starting = threading.Lock()


class CommandResult(NamedTuple):
    status: int
    out: str
    err: str


def program(name: str | Path) -> Command:
    """Return a command for a program that need not exist yet. A bare name is looked up when it runs."""
    from plumbum.machines.local import LocalCommand

    environment_at_first_use()
    return LocalCommand(str(name))


def own_program(name: str) -> Command:
    """Return uv or ninja: the one installed with kernsmith, else the one on PATH."""
    beside = shutil.which(name, path=Path(sys.executable).parent)
    return program(beside or shutil.which(name) or name)


def describe(command: Any) -> tuple[list[str], dict[str, str]]:
    """Return a command's arguments and variables. formulate() would quote those of `.with_env()`."""
    from plumbum.commands.base import BoundCommand, BoundEnvCommand

    env: dict[str, str] = {}
    arguments: list[Any] = []
    while isinstance(command, BoundCommand | BoundEnvCommand):
        if isinstance(command, BoundCommand):
            arguments = [*command.args, *arguments]
        else:
            env = {**command.env, **env}
        command = command.cmd
    return [str(word) for word in command.formulate(0, arguments)], env


def variables_set_by(command: Any) -> set[str]:
    """Name what `.with_env()` sets anywhere in a command or a pipeline, and `local.env()` around it."""
    from plumbum import local

    earlier = environment_at_first_use()
    names = {name for name, value in local.env.items() if earlier.get(name, "") != value}
    for part in _parts_of(command):
        names.update(getattr(part, "env", None) or ())
    return names


def folder_of(command: Command) -> Path:
    own = (getattr(part, "cwd", None) for part in _parts_of(command))
    return Path(next(filter(None, own), ".")).absolute()


def _parts_of(command: Any) -> list[Any]:
    parts = [command]
    for part in parts:
        parts += [
            getattr(part, link) for link in ("cmd", "srccmd", "dstcmd") if hasattr(part, link)
        ]
    return parts


@functools.cache
def environment_at_first_use() -> dict[str, str]:
    """Return the environment that plumbum has taken its snapshot of. Call it before changing that."""
    import plumbum  # noqa: F401

    logging.getLogger("plumbum").setLevel(logging.INFO)  # Under nox it would log URLs unredacted.
    return dict(os.environ)


def start(command: Command, mark: str = "", **popen: Any) -> Any:
    """Start a command. The reaper of the build with this `mark` can stop it and its children."""
    from plumbum import local

    earlier = environment_at_first_use()
    now = dict(os.environ)
    with _starting, local.env():  # plumbum's environment is a snapshot, shared by all threads.
        local.env.update({name: value for name, value in now.items() if earlier.get(name) != value})
        local.env.update({_MARK_NAME: mark} if mark else {})
        if cache := storage.fallback_cache():  # uv and ccache need one too.
            local.env.update(XDG_CACHE_HOME=str(cache))
        for name in (*_DROPPED, *(earlier.keys() - now.keys())):
            local.env.pop(name, "")
        try:
            return command.popen(**{"stdin": subprocess.DEVNULL, **popen})
        except (FileNotFoundError, PermissionError) as error:
            problem = f"{error.filename} is missing or can't be run"
            raise MachineError(problem, "Install it, and run again.") from None


def capture(command: Command) -> CommandResult:
    """Run a command that changes nothing, in a dry run too, and return its output.

    Nothing is raised: a missing program has the status 127.
    """
    try:
        process = start(command)
    except (MachineError, OSError) as error:
        return CommandResult(127, "", str(error))
    out, err = process.communicate()
    return CommandResult(process.returncode, os.fsdecode(out), os.fsdecode(err))


def capture_once(command: Command) -> CommandResult:
    """Do as `capture`, but run the same command only once under `threads.caching_calls`."""
    argv, env = describe(command)
    key = repr((argv, env, fingerprint.signature(argv[0])))  # It may just have been downloaded.
    return threads.once(key, lambda: capture(command))


def argv_of(command: Command) -> list[str]:
    return describe(command)[0]


def _streams(command: Command, writer: int) -> dict[str, int]:
    """Send a command's output to `writer`, but for the streams that its author has redirected."""
    from plumbum.commands.base import BaseRedirection

    streams = {"stdin": subprocess.DEVNULL, "stdout": writer, "stderr": writer}
    inner: Any = command
    while inner is not None:
        if isinstance(inner, BaseRedirection) or hasattr(inner, "data"):
            streams[getattr(inner, "KWARG", "stdin")] = subprocess.PIPE
        inner = getattr(inner, "cmd", getattr(inner, "dstcmd", None))
    return streams


def follow(command: Command, mark: str, sink: Callable[[str], None]) -> int:
    """Run a command, pass its output to `sink` in whole lines, and return its status."""
    reader, writer = os.pipe()
    with open(reader, "rb", buffering=0) as pipe:
        try:
            process = start(command, mark, **_streams(command, writer))
        finally:
            os.close(writer)
        pending = b""
        while True:
            threads.check_stopped()
            if not select.select([pipe], [], [], 0.25)[0]:
                # A daemon that the command started may hold the pipe open for ever.
                if process.poll() is not None and not select.select([pipe], [], [], 0)[0]:
                    break
                sink("")
                continue
            chunk = pipe.read(1 << 16)
            if not chunk:
                break
            pending += chunk
            end = len(pending) if len(pending) > _LONGEST_LINE else pending.rfind(b"\n") + 1
            sink(pending[:end].decode(errors="replace"))
            pending = pending[end:]
    if pending:
        sink(pending.decode(errors="replace") + "\n")
    return int(process.wait())


@contextmanager
def reaping(mark: str, lock: int) -> Iterator[None]:
    """Leave no process with this `mark` behind if the block raises or kernsmith is killed.

    The reaper inherits `lock`, so that the next build waits until the last compiler is gone.
    """
    command = program(sys.executable)["-IS", probes.path("reaper.py"), f"{_MARK_NAME}={mark}"]
    reaper = start(command, stdin=subprocess.PIPE, cwd="/", start_new_session=True, pass_fds=[lock])
    last_word = b""
    try:
        yield
        last_word = b"done"
    finally:
        with suppress(BrokenPipeError):
            reaper.communicate(last_word)
