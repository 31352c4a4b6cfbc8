"""Whoever starts a build, as far as the build must know of them."""

import subprocess
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

from kernsmith.core.runtime.report import Artifact
from kernsmith.core.runtime.variables import CallerVariables, Overrides


class Caller:
    """The command line, or plain Python. cli/callers.py has nox's sessions and invoke's tasks."""

    venv: Path | None = None  # The session's virtualenv.
    only_prepares = False  # As under nox's --install-only.

    def __init__(self) -> None:
        self.started_in = Path.cwd()  # Where paths in flags and variables start.
        self.variables = CallerVariables(self.overrides)

    def overrides(self) -> Overrides:
        """Return the variables that the caller gives its own commands, as they are now."""
        return {}

    def folder(self) -> Path | None:
        """Return where the caller runs its own commands, if not in the current folder."""
        return None

    def ignored_setting_warning(self) -> str:
        """Return a warning if the caller has a setting in force that no step of a build can obey."""
        return ""

    def is_failed_command(self, error: BaseException) -> bool:
        """Tell whether an exception is for a command that the caller has run by itself."""
        return isinstance(error, subprocess.CalledProcessError)

    def is_clean_exit(self, error: BaseException) -> bool:
        """Tell whether an exception is the caller's way to stop early without failing."""
        return isinstance(error, SystemExit) and not error.code

    def published_by_others(self) -> Mapping[str, tuple[str, str]]:
        """Return, by path, the session's name and the hash of each file that must not be replaced."""
        return {}

    def note_published(self, artifacts: Sequence[Artifact]) -> None:
        """Take note of this build's files, for `published_by_others`."""

    @contextmanager
    def ending(self, name: str) -> Iterator[None]:
        """Turn a KernsmithError of the block into the caller's own way of failing."""
        yield
