"""Spare an editable project CMake's configure step, while nothing that it read has changed.

The step is traced when it runs. probes/backend_site/_kernsmith_cmake.py stands in front of it.
"""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from kernsmith.builds.reuse import git_use, variables
from kernsmith.builds.wheels.backend import Backend
from kernsmith.compile.tracing import Trace, tracing
from kernsmith.core import fingerprint
from kernsmith.core.fingerprint import Disk, Inputs, Memo

_NO_INPUT = ("/proc/", "/sys/", "/dev/")
_MADE_BY_A_BUILD = {"__pycache__", "compile_commands.json"}


@contextmanager
def only_if_changed(backend: Backend) -> Iterator[Backend]:
    """Yield the backend to build with, and then remember what any configure step has read."""
    environment = backend.environment
    given = {name: value for name, value in os.environ.items() if variables.can_matter(name)}
    memo = Memo(
        environment.work / "configured.memo",
        environment.identity,
        sorted((given | dict(backend.variables)).items()),
        sorted(environment.venv.installed()),
    )
    with tracing(environment.work) as tracer:
        request = {
            "memo": str(memo.path),
            "unchanged": _unchanged_command(memo),
            "tracing": tracer.variables(environment, backend.variables["PATH"]),
        }
        yield replace(
            backend, variables={**backend.variables, "KERNSMITH_CMAKE": json.dumps(request)}
        )
        note = backend.notes / "configured"
        if note.exists():
            _remember(memo, note.read_text(), tracer.trace(), environment.work)


def _unchanged_command(memo: Memo) -> str:
    """Return the digest of the last configure command, if it would do the same today."""
    remembered = memo.recall()
    if not remembered:
        return ""
    listings = remembered.result["listings"]
    is_same = all(_listing(folder) == names for folder, names in listings.items())
    return str(remembered.result["command"]) if is_same else ""


def _listing(folder: str) -> list[str]:
    return sorted(Disk().listing(folder) - _MADE_BY_A_BUILD)


def _remember(memo: Memo, command: str, trace: Trace, work: Path) -> None:
    programs = trace.programs
    if not programs or trace.untraced() or any(program.connections for program in programs):
        return
    ours = [trace.temporary, *(work / name for name in ("cmake", "objects", "tracer.so"))]
    own = (*_NO_INPUT, *(f"{path}/" for path in ours))

    def outside(paths: set[str]) -> set[str]:
        return {path for path in paths if not f"{os.path.normpath(path)}/".startswith(own)}

    read: set[str] = set()
    written: set[str] = set()
    sought: set[str] = set()
    listed: set[str] = set()
    for program in programs:
        read |= program.read | program.libraries | {program.path}
        written |= program.written
        # git tells a changed file by its size and its time alone.
        (read if git_use.is_git(program) else sought).update(program.sought)
        listed |= program.listed
    read = outside(read)
    if fingerprint.changed_since(read - written, trace.started_ns):
        return
    inputs = Inputs(read | outside(written))
    disk = Disk()
    for folder, name in map(os.path.split, outside(sought)):
        inputs.watch(folder, {name}, disk.listing(folder) & {name})
    listings = {folder: _listing(folder) for folder in outside(listed)}
    memo.remember(inputs, command=command, listings=listings)
