"""What the user sees: a live line on a terminal, plain lines elsewhere, folds in CI, a full log."""

from __future__ import annotations

import os
import re
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, TextIO

from kernsmith.core.errors import KernsmithError
from kernsmith.core.runtime.redact import redact
from kernsmith.core.runtime.screen import Screen

_BOLD = "1"
_RED = "1;31"
_GREEN = "32"
_YELLOW = "33"
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f]")
_LONGEST_ERROR_LINE = 2000


def in_ci() -> bool:
    flags = (os.environ.get(name, "").lower() for name in ("CI", "GITHUB_ACTIONS"))
    return any(flag not in ("", "0", "false") for flag in flags)


def _inert(text: str) -> str:
    """Return text that no CI runner takes for a workflow command."""
    return re.sub(r"(^|[\r\n])([^\S\r\n]*)::", r"\1\2: :", text).replace("##[", "## [")


class Console:
    """The screen and the log of one command."""

    def __init__(self, *, quiet: bool = False) -> None:
        self.quiet = quiet
        self._screen = Screen()
        self._label = ""
        self.hushed = False  # Tools' output then goes to the log alone.
        self.ci = in_ci()
        self.live = sys.stdout.isatty() and not self.ci
        self._log: BinaryIO | None = None
        self._unlogged = ""
        self._title = ""
        self._latest = ""
        self._started = 0.0

    def part(self, name: str) -> Console:
        """Return a console with a log of its own. With a `name`, that starts each of its lines."""
        part = Console(quiet=self.quiet)
        part.live = self.live
        part._screen = self._screen
        part._label = f"[{name}] " if name else ""
        return part

    def open_log(self, path: Path) -> None:
        """Start a log with all that was said so far, and keep the last one beside it."""
        with suppress(FileNotFoundError):
            path.replace(path.with_suffix(".previous.log"))
        self._log = path.open("wb", buffering=0)
        self.log(self._unlogged)

    def close(self) -> None:
        self._screen.hide(self._label)
        if self._log:
            self._log.close()
            self._log = None

    def log(self, text: str) -> None:
        """Write to the log alone."""
        if self._log is None:
            self._unlogged += text
            return
        with suppress(OSError):  # On a full disk, the error must still reach the screen.
            self._log.write(redact(text).encode(errors="replace"))

    def say(self, text: str, colour: str = "", stream: TextIO | None = None) -> None:
        """Print a line, and log it."""
        self.log(text + "\n")
        text = _inert(redact(text)) if self.ci else redact(text)
        # A name in someone's wheel mustn't steer the terminal.
        text = _CONTROL.sub(lambda found: ascii(found[0])[1:-1], text)
        if colour and self.live and not os.environ.get("NO_COLOR"):
            text = f"\033[{colour}m{text}\033[0m"
        self._write(text + "\n", stream)

    def success(self, text: str) -> None:
        self.say(text, _GREEN)

    def warn(self, text: str) -> None:
        """Print a warning on standard error."""
        self.say(f"warning: {text}", _YELLOW, sys.stderr)

    def error(self, error: KernsmithError, log: str | None = None) -> None:
        """Print an error with its evidence, its cause and its fix."""
        self.say(f"error: {error.message[:_LONGEST_ERROR_LINE]}", _RED, sys.stderr)
        lines = [f"  | {line[:_LONGEST_ERROR_LINE]}" for line in error.details.splitlines()]
        for label, text in (("cause", error.cause), ("fix", error.fix), ("log", log)):
            if text:
                lines.append(f"  {label}: {text}")
        if lines:
            self.say("\n".join(lines), stream=sys.stderr)

    def tool_output(
        self, text: str, *, hide: re.Pattern[str] | None = None, status: str = ""
    ) -> None:
        """Show whole lines from a tool, but for those that `hide` matches. The log gets them all.

        Empty text only means that time has passed. On a terminal, `status` replaces the last line.
        """
        self.log(text)
        if self.live:
            self._spin(status or text)
            return
        shown = hide.sub("", text) if hide else text
        if shown and not self.hushed:
            body = redact(shown).replace("\r", "\n").removesuffix("\n").replace("\n", "\n  | ")
            self._write(f"  | {body}\n".replace("##[", "## ["))

    @contextmanager
    def fold(self, title: str) -> Iterator[None]:
        """Put a heading over the block's output. In CI, that is a group that folds."""
        self._title = title
        self._latest = ""
        self._started = time.monotonic()
        folds = self.ci and not self._label  # Groups can't overlap.
        if folds:
            self.log(f"==> {title}\n")
            one_line = " ".join(_inert(redact(title)).splitlines())
            self._write(f"::group::{one_line.replace('%', '%25')}\n")
        else:
            self.say(f"==> {title}", _BOLD)
        try:
            yield
        finally:
            self._screen.hide(self._label)
            if folds:
                self._write("::endgroup::\n")

    @contextmanager
    def mode(self, *, spinner: bool = True, hushed: bool = False) -> Iterator[None]:
        """Turn off the spinner, which would hide a prompt, or the tools' output, for a block."""
        was_live = self.live
        was_hushed = self.hushed
        self.live = self.live and spinner
        self.hushed = hushed
        try:
            yield
        finally:
            self.live = was_live
            self.hushed = was_hushed

    def step_summary(self, title: str, text: str) -> None:
        """Add a block to the page that GitHub Actions shows for the job."""
        if path := os.environ.get("GITHUB_STEP_SUMMARY"):
            fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
            with suppress(OSError), open(path, "a", encoding="utf-8", errors="replace") as page:
                page.write(f"### {title}\n{fence}\n{redact(text)}\n{fence}\n")

    def _spin(self, text: str) -> None:
        if last := text.rstrip().rpartition("\n")[2]:
            self._latest = "".join(filter(str.isprintable, redact(last)[:300]))
        elapsed = time.monotonic() - self._started
        if elapsed < 0.3 or self.quiet:  # A quick step isn't worth importing rich for.
            return
        self._screen.show(self._label, f"{self._label}{elapsed:.0f}s {self._latest or self._title}")

    def _write(self, text: str, stream: TextIO | None = None) -> None:
        if not self.quiet:
            labelled = "".join(f"{self._label}{line}\n" for line in text.split("\n")[:-1])
            self._screen.write(labelled, stream)
