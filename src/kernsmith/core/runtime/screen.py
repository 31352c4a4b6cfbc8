"""Standard output, which builds that run side by side share. On a terminal, each has a live line."""

from __future__ import annotations

import os
import sys
import threading
from contextlib import suppress
from typing import TYPE_CHECKING, TextIO

if TYPE_CHECKING:
    from rich.live import Live


class Screen:
    """Whole lines, with the live ones kept below them."""

    def __init__(self) -> None:
        self._turn = threading.Lock()
        self._lines: dict[str, str] = {}  # By their owners.
        self._live: Live | None = None

    def write(self, text: str, stream: TextIO | None = None) -> None:
        """Print whole lines. The live ones come back with the next `show`."""
        stream = stream or sys.stdout
        encoding = stream.encoding or "utf-8"
        # A closed pipe, as with `| head`, doesn't fail the build.
        with self._turn, suppress(OSError):
            self._erase()
            stream.write(text.encode(encoding, "replace").decode(encoding))
            stream.flush()

    def show(self, owner: str, line: str) -> None:
        """Replace an owner's live line."""
        from rich.console import Group
        from rich.live import Live
        from rich.spinner import Spinner
        from rich.text import Text

        with self._turn:
            self._lines[owner] = line
            if self._live is None:
                self._live = Live(transient=True, redirect_stdout=False, redirect_stderr=False)
                self._live.start()
            spinners = []
            for plain in self._lines.values():
                text = Text(plain, no_wrap=True)
                text.truncate(os.get_terminal_size().columns - 4, overflow="ellipsis")
                spinner = Spinner("dots", text, style="status.spinner")
                spinner.start_time = 0  # So that a new one turns on from where the last was.
                spinners.append(spinner)
            self._live.update(Group(*spinners), refresh=True)

    def hide(self, owner: str) -> None:
        """Take an owner's live line away."""
        with self._turn:
            if self._lines.pop(owner, None) is not None:
                self._erase()

    def _erase(self) -> None:
        if self._live:
            self._live.stop()
            self._live = None
