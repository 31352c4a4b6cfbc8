"""Let a caller's own variables, such as nox's `session.env`, count as the environment's."""

import os
from collections.abc import Callable, Mapping

from kernsmith.core.runtime import process

Overrides = Mapping[str, str | None]  # None unsets a variable.


class CallerVariables:
    """Keeps os.environ in step with a mapping that the caller may change at any time.

    Options, compilers and backends all read os.environ, so this reaches each of them.
    """

    def __init__(self, overrides: Callable[[], Overrides]) -> None:
        self._overrides = overrides
        self._applied: dict[str, str | None] = {}
        self._originals: dict[str, str | None] = {}

    def apply(self) -> None:
        """Carry over what the caller has set or dropped since the last call."""
        self._change_to(dict(self._overrides()))

    def restore(self) -> None:
        """Put the environment back as it was."""
        self._change_to({})

    def _change_to(self, wanted: dict[str, str | None]) -> None:
        if wanted == self._applied:
            return
        process.environment_at_first_use()
        for name in self._applied.keys() - wanted.keys():
            _set(name, self._originals.pop(name))
        for name, value in wanted.items():
            self._originals.setdefault(name, os.environ.get(name))
            _set(name, value)
        self._applied = wanted


def _set(name: str, value: str | None) -> None:
    if value is None:
        os.environ.pop(name, None)
    else:
        os.environ[name] = str(value)
