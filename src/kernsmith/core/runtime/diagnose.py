"""Give a tool's failure its likely cause, from causes.toml."""

import functools
import re
from pathlib import Path
from typing import NamedTuple

from kernsmith.core.errors import KernsmithError
from kernsmith.core.runtime.error_scanner import ErrorScanner
from kernsmith.core.settings import config


class Cause(NamedTuple):
    """An entry of causes.toml."""

    pattern: str
    seen: str
    text: str
    fix: str
    name: str = ""
    exhausted: str = ""  # What the machine ran out of.


@functools.cache
def causes() -> list[Cause]:
    """Return the known causes, in the order in which they are tried."""
    document = config.read_toml(Path(__file__).with_name("causes.toml"))
    return [Cause(**entry) for entry in document["cause"]]


def out_of_memory() -> Cause:
    """Return the cause of a compiler that the kernel has killed."""
    return next(cause for cause in causes() if cause.exhausted == "memory")


_STOPPED_BY_SIGNAL = (129, 130, 137, 143)  # How a shell reports HUP, INT, KILL and TERM.
_EXHAUSTION_HINTS = ("illed", "signal 9", "137", "memory", "No space", "quota")


class Diagnosis(ErrorScanner):
    """A tool's error, and what is known of its cause."""

    def __init__(self, output: str = "") -> None:
        super().__init__()
        self.exhausted: Cause | None = None
        self.feed(output)

    def feed(self, text: str) -> None:
        """Read some whole lines."""
        super().feed(text)
        if any(hint in text for hint in _EXHAUSTION_HINTS):
            for cause in causes():
                if cause.exhausted and re.search(cause.pattern, text, re.M):
                    self.exhausted = cause

    def cause(self) -> Cause | None:
        """Return the known cause that fits the error, if any does."""
        if self.exhausted:
            return self.exhausted
        evidence = "\n".join(self.first_error) or self.tail
        return next((cause for cause in causes() if re.search(cause.pattern, evidence)), None)


class CommandError(KernsmithError):
    """A tool failed."""

    def __init__(self, message: str, diagnosis: Diagnosis, status: int = 1) -> None:
        cause = diagnosis.cause()
        evidence = diagnosis.first_error or diagnosis.tail.splitlines()[-8:]
        super().__init__(
            message,
            cause.fix if cause else "Correct the error above and run again; finished work is kept.",
            cause=cause.text if cause else "",
            details="\n".join(line for line in evidence if line.strip()),
        )
        self.diagnosis = diagnosis
        self.status = status
        self.cause_name = cause.name if cause else ""  # As in causes.toml.

    @property
    def is_machines_fault(self) -> bool:
        """Whether the tool ran out of disk or memory, or was stopped by a signal."""
        was_signalled = self.status < 0 or self.status in _STOPPED_BY_SIGNAL
        return bool(self.diagnosis.exhausted) or was_signalled
