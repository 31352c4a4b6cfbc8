"""The one place that starts commands."""

from __future__ import annotations

import logging
import os
import select
import shutil
import subprocess
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple, cast

from kernsmith import payload
from kernsmith.errors import MachineError

Argv = Sequence[str | Path]
Env = Mapping[str, str]
Process = subprocess.Popen[bytes]

_MARK_NAME, _MARK = "KERNSMITH_RUN", os.urandom(8).hex()
# Inherited from a git hook, these would aim our git commands at the user's checkout.
_DROPPED = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_OBJECT_DIRECTORY", "GIT_COMMON_DIR")
_CHUNK = 1 << 16
_LONGEST_LINE = 1 << 20


class Result(NamedTuple):
    status: int
    out: str
    err: str


def own_tool(name: str) -> str:
    """uv or ninja: the one installed with kernsmith, else the one on PATH."""
    return shutil.which(name, path=Path(sys.executable).parent) or shutil.which(name) or name


def _start(
    argv: Argv, env: Env | None, cwd: Path | None, *, marked: bool = True, **popen: Any
) -> Process:
    from plumbum import local

    logging.getLogger("plumbum").setLevel(logging.INFO)  # Under nox it would log URLs unredacted.
    program = shutil.which(argv[0], path=(env or {}).get("PATH"))
    if program is None:
        raise MachineError(f"{argv[0]} is missing or can't be run", "Install it, and run again.")
    full = {name: value for name, value in os.environ.items() if name not in _DROPPED}
    full.update(env or {}, **({_MARK_NAME: _MARK} if marked else {}))
    command = local[os.path.abspath(program)][tuple(map(str, argv[1:]))]
    with local.env():  # plumbum would add its own snapshot, taken at import.
        local.env.clear()
        local.env.update(full)
        process = command.popen(cwd=cwd, **{"stdin": subprocess.DEVNULL, **popen})
    return cast(Process, process)


def capture(argv: Argv, env: Env | None = None, cwd: Path | None = None) -> Result:
    """Ask a tool a question. A missing tool answers with status 127."""
    try:
        process = _start(argv, env, cwd)
    except (MachineError, OSError) as error:
        return Result(127, "", str(error))
    out, err = process.communicate()
    return Result(process.returncode, os.fsdecode(out), os.fsdecode(err))


def start_daemon(argv: Argv) -> None:
    """Run a command whose children are meant to outlive the build, however that ends."""
    quiet = subprocess.DEVNULL
    _start(argv, None, None, marked=False, stdout=quiet, stderr=quiet).wait()


def start(argv: Argv, env: Env | None, cwd: Path | None = None, *, held: bool = False) -> Process:
    """Start a command for `follow`. One that is `held` sees its input end only then."""
    stdin = subprocess.PIPE if held else subprocess.DEVNULL
    return _start(argv, env, cwd, stdin=stdin, stderr=subprocess.STDOUT)


def follow(process: Process, sink: Callable[[str], None]) -> int:
    """Pass a command's output to `sink` in whole lines, and return its status."""
    if process.stdin:
        process.stdin.close()
    assert process.stdout is not None
    pending = b""
    with process.stdout as pipe:
        while True:
            if not select.select([pipe], [], [], 0.25)[0]:
                # A daemon that the command started may hold the pipe open for ever.
                if process.poll() is not None and not select.select([pipe], [], [], 0)[0]:
                    break
                sink("")
                continue
            if not (chunk := os.read(pipe.fileno(), _CHUNK)):
                break
            pending += chunk
            end = len(pending) if len(pending) > _LONGEST_LINE else pending.rfind(b"\n") + 1
            sink(pending[:end].decode(errors="replace"))
            pending = pending[end:]
    if pending:
        sink(pending.decode(errors="replace") + "\n")
    return process.wait()


@contextmanager
def reaping(lock: int) -> Iterator[None]:
    """Leave no process behind if the block raises or kernsmith is killed.

    The reaper inherits `lock`, so that the next build waits until the last compiler is gone.
    """
    reaper = _start(
        [sys.executable, "-I", "-S", payload.path("reaper.py"), f"{_MARK_NAME}={_MARK}"],
        env=None,
        cwd=Path("/"),
        marked=False,
        stdin=subprocess.PIPE,
        start_new_session=True,
        pass_fds=[lock],
    )
    last_word = b""
    try:
        yield
        last_word = b"done"
    finally:
        with suppress(BrokenPipeError):
            reaper.communicate(last_word)
