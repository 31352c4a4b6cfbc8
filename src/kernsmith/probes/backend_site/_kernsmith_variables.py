"""Tell the tracer what only Python can: which variables it reads, and which modules it lacks."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Iterator
from typing import Any

_UNTRACED = "KERNSMITH_UNTRACED"
_LOG = os.environ.get("KERNSMITH_TRACE", "")
_PROCESS = os.getpid()
_PLUMBING = ("os", "collections.abc", "_collections_abc", "copy", __name__)

_noted: set[tuple[str, str]] = set()
_listed: dict[Any, Any] = {}  # The very objects that the last loop over the names was given.
_pauses: list[None] = []


def _note(kind: str, text: str) -> None:
    """Write an event as probes/tracer.c does."""
    is_paused = _pauses or os.fsencode(_UNTRACED) in os.environ._data  # type: ignore[attr-defined]
    if is_paused or (kind, text) in _noted:
        return
    _noted.add((kind, text))
    with contextlib.suppress(OSError), open(_LOG, "ab", buffering=0) as log:
        log.write(os.fsencode(f"{kind}{_PROCESS} {text}\0"))


def _caller() -> str:
    frame: Any = sys._getframe(1)
    while frame.f_back and frame.f_globals.get("__name__") in _PLUMBING:
        frame = frame.f_back
    return os.path.abspath(str(frame.f_globals.get("__file__") or frame.f_code.co_filename))


class _Watched(os._Environ):  # type: ignore[type-arg]
    def __getitem__(self, name: Any) -> Any:
        # A copy of the whole environment reads each name, and depends on none of them.
        if isinstance(name, (str, bytes)) and _listed.get(name) is not name:
            _note("e", os.fsdecode(name))
        return super().__getitem__(name)

    def __iter__(self) -> Iterator[Any]:
        _note("l", _caller())
        names = list(super().__iter__())
        _listed.update({name: name for name in names})
        return iter(names)


class _MissingModules:
    """Asks the disk for a module that nothing has found, so that the tracer sees it being sought."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> None:
        for folder in sys.path if path is None else ():
            for spelling in (name, f"{name}.py"):
                os.path.exists(os.path.join(folder, spelling))


def _audit(event: str, arguments: tuple[Any, ...]) -> None:
    if event == "ctypes.dlopen" and arguments[0]:
        _note("k", os.path.basename(os.fsdecode(arguments[0])))


def watch() -> None:
    """From now on, log each variable, library and missing module that this Python asks for."""
    _note("e", "PYTHONPATH")
    os.environ.__class__ = _Watched
    os.environb.__class__ = _Watched
    sys.addaudithook(_audit)
    sys.meta_path.append(_MissingModules())


@contextlib.contextmanager
def untraced() -> Iterator[None]:
    """Keep what the block reads out of the trace."""
    was_untraced = _UNTRACED in os.environ
    _pauses.append(None)
    os.putenv(_UNTRACED, "1")
    try:
        yield
    finally:
        _pauses.pop()
        if not was_untraced and not _pauses:
            os.unsetenv(_UNTRACED)
