"""Spare an editable project CMake's configure step, while nothing that it read has changed.

The step is traced when it runs. probes/backend_site/_kernsmith_cmake.py stands in front of it.
"""

import json
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from kernsmith.builds.reuse import variables
from kernsmith.builds.wheels.backend import Backend
from kernsmith.compile.launcher.protocol import CMAKES_OWN_FILE
from kernsmith.compile.tracing import Trace, tracing
from kernsmith.core import fingerprint
from kernsmith.core.fingerprint import DiskSnapshot, Inputs, Memo

_NO_INPUT = ("/proc/", "/sys/", "/dev/")
_MADE_BY_A_BUILD = {"__pycache__", "compile_commands.json"}
_SIZE_OR_TIME = re.compile(rb"(?i:file)\s*\(\s*(SIZE|TIMESTAMP)|IS_NEWER_THAN")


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
    answers = remembered.result["answers"]
    is_same = all(_answer(*question) == answer for question, answer in answers.items())
    return str(remembered.result["command"]) if is_same else ""


def _answer(path: str, asked: str) -> object:
    """Return a folder's `names`, a path's `kind`, or that with a file's `size and time`."""
    if asked == "names":
        return sorted(DiskSnapshot().listing(path) - _MADE_BY_A_BUILD)
    if not os.path.lexists(path):
        return None
    is_file = os.path.isfile(path)
    kind = (os.path.realpath(path), is_file, os.access(path, os.X_OK))
    return (kind, fingerprint.signature(path)[:2]) if is_file and asked != "kind" else kind


def _remember(memo: Memo, command: str, trace: Trace, work: Path) -> None:
    programs = trace.programs
    if not programs or trace.untraced() or any(program.connections for program in programs):
        return
    written = {path for program in programs for path in program.written}
    if any(path.startswith(f"{work}/objects/") for path in written):
        return  # It has put a file in the wheel, whose folder is new in each build.
    ours = [trace.temporary, *(work / name for name in ("cmake", "objects", "tracer.so"))]
    own = (*_NO_INPUT, *(f"{path}/" for path in ours))

    def outside(paths: Iterable[str]) -> set[str]:
        return {path for path in paths if not f"{os.path.normpath(path)}/".startswith(own)}

    read = outside(path for each in programs for path in (each.path, *each.read, *each.libraries))
    if fingerprint.changed_since(read - written, trace.started_ns):
        return
    # CMake looks for each source, so an edit would count if its size and its time always did.
    asks_for_more = any(map(_asks_for_size_or_time, read))
    questions = set()
    for program in programs:
        asked = "kind" if program.name == "cmake" and not asks_for_more else "size and time"
        questions |= {(path, asked) for path in outside(program.sought)}
        questions |= {(folder, "names") for folder in outside(program.listed)}
    answers = {question: _answer(*question) for question in questions}
    memo.remember(Inputs(read | outside(written)), command=command, answers=answers)


def _asks_for_size_or_time(path: str) -> bool:
    is_script = path.endswith(("CMakeLists.txt", ".cmake")) and os.path.isfile(path)
    if not is_script or re.search(CMAKES_OWN_FILE, path):
        return False
    return bool(_SIZE_OR_TIME.search(Path(path).read_bytes()))
