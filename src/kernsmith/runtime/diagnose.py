"""Find the first real error in a tool's output, and its likely cause."""

import functools
import re
from pathlib import Path
from typing import NamedTuple

from kernsmith.errors import KernsmithError
from kernsmith.settings import config


class Cause(NamedTuple):
    pattern: str
    seen: str
    text: str
    fix: str
    exhausted: str = ""  # What the machine ran out of.


@functools.cache
def causes() -> list[Cause]:
    document = config.read_toml(Path(__file__).with_name("causes.toml"))
    return [Cause(**each) for each in document["cause"]]


def out_of_memory() -> Cause:
    return next(each for each in causes() if each.exhausted == "memory")


_ERROR = re.compile(
    r"\b(error|fatal)\b( #[\w-]+)? *:|undefined reference|^\s*CMake Error"
    r"|^[\w.]+(Error|Exception): |No solution found|^critical "
    r"|truncated to fit|multiple definition of|^make.*\*\*\*"
    r"|^\s*(\S*[/-])?ld(\.\w+)?: (?!.*: in function|NOTE|skipping)"
)
# A setup.py that asks git for a version prints the first, and goes on.
_HARMLESS = re.compile(r"fatal: (not a git repo|No names found)|\bwarning\b ?[:#]|Warning: ")
_FAILED_EDGE = re.compile(r"^\s*FAILED: (?:\[code=\d+\] )?(.+?)\s*$")
# Output with none of these is skipped unread, which keeps gigabytes cheap.
_HINTS = (
    "rror|fatal|FAILED|illed|signal|undefined|ld: |/ld.|Exception|No s|quota|memory|critical"
    "|truncated|multiple def|***"
).split("|")
_CONTEXT_LINES = 5
_STOPPED_BY_SIGNAL = (129, 130, 137, 143)  # How a shell reports HUP, INT, KILL and TERM.


class Findings:
    """Reads output as it streams by, in bounded memory."""

    def __init__(self) -> None:
        self.first_error: list[str] = []
        self.by_output: dict[str, str] = {}  # Each failed ninja output, and its first error.
        self.exhausted: Cause | None = None
        self.tail = ""
        self._edge: str | None = None
        self._command_follows = False

    def feed(self, text: str) -> None:
        self.tail = (self.tail + text[-2000:])[-2000:]
        if self._wants_context or self._command_follows or any(hint in text for hint in _HINTS):
            for line in text.splitlines():
                self._read(line[:1000])

    @property
    def _wants_context(self) -> bool:
        return 0 < len(self.first_error) <= _CONTEXT_LINES

    def _read(self, line: str) -> None:
        if self._command_follows:  # ninja repeats a failed command, which may say anything.
            self._command_follows = False
            return
        for cause in causes():
            if cause.exhausted and re.search(cause.pattern, line):
                self.exhausted = cause
        if self._wants_context:
            ended = re.match(r"\s*(\[\d+/\d+\]|ninja: |FAILED: )", line)
            self.first_error += [""] * _CONTEXT_LINES if ended else [line]
        if failed := _FAILED_EDGE.match(line):
            self._edge, self._command_follows = failed[1], True
            self.by_output[failed[1]] = ""
        elif _ERROR.search(line) and not _HARMLESS.search(line):
            self.first_error = self.first_error or [line]
            if self._edge:
                self.by_output[self._edge] = line.strip()
                self._edge = None

    def cause(self) -> Cause | None:
        evidence = "\n".join(self.first_error) or self.tail
        return self.exhausted or next((c for c in causes() if re.search(c.pattern, evidence)), None)


class CommandError(KernsmithError):
    """A tool failed."""

    def __init__(self, message: str, findings: Findings, status: int = 1) -> None:
        cause = findings.cause()
        evidence = findings.first_error or findings.tail.splitlines()[-8:]
        super().__init__(
            message,
            cause.fix if cause else "Correct the error above and run again; finished work is kept.",
            cause=cause.text if cause else "",
            details="\n".join(line for line in evidence if line.strip()),
        )
        self.findings = findings
        self.status = status

    @property
    def is_machines_fault(self) -> bool:
        """Whether the tool ran out of disk or memory, or was stopped by a signal."""
        was_signalled = self.status < 0 or self.status in _STOPPED_BY_SIGNAL
        return bool(self.findings.exhausted) or was_signalled
