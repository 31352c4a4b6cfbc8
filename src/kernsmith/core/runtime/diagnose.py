"""Find the first real error in a tool's output, and its likely cause."""

import functools
import re
from pathlib import Path
from typing import NamedTuple

from kernsmith.core.errors import KernsmithError
from kernsmith.core.settings import config


class Cause(NamedTuple):
    """An entry of causes.toml."""

    pattern: str
    seen: str
    text: str
    fix: str
    exhausted: str = ""  # What the machine ran out of.


@functools.cache
def causes() -> list[Cause]:
    """Return the known causes, in the order in which they are tried."""
    document = config.read_toml(Path(__file__).with_name("causes.toml"))
    return [Cause(**entry) for entry in document["cause"]]


def out_of_memory() -> Cause:
    """Return the cause of a compiler that the kernel has killed."""
    return next(cause for cause in causes() if cause.exhausted == "memory")


_ERROR = re.compile(
    r"\b(error|fatal)\b( #[\w-]+)? *:|undefined reference|^\s*CMake Error"
    r"|^[\w.]+(Error|Exception): |No solution found|^critical "
    r"|truncated to fit|multiple definition of|^make.*\*\*\*"
    r"|^\s*(\S*[/-])?ld(\.\w+)?: (?!.*: in function|NOTE|skipping)"
)
# A setup.py that asks git for a version prints the first, and goes on.
_HARMLESS = re.compile(r"fatal: (not a git repo|No names found)|\bwarning\b ?[:#]|Warning: ")
# An exception that only says that a tool failed. The tool's own error tells more.
_WRAPS_A_COMMAND = re.compile(
    r"CalledProcessError|Error (compiling|building)|(Compile|Link|Exec|FailedProcess)Error"
    r"|[Cc]ommand .* failed|build failed"
)
_FAILED_EDGE = re.compile(r"^\s*FAILED: (?:\[code=\d+\] )?(.+?)\s*$")
# Output with none of these is skipped unread, which keeps gigabytes cheap.
_HINTS = (
    "rror|fatal|FAILED|illed|signal|undefined|ld: |/ld.|Exception|No s|quota|memory|critical"
    "|truncated|multiple def|***|Traceback"
).split("|")
_CONTEXT_LINES = 5
_STOPPED_BY_SIGNAL = (129, 130, 137, 143)  # How a shell reports HUP, INT, KILL and TERM.


class Findings:
    """Reads a tool's output as it streams by, in bounded memory, for the error that ended it.

    A build may print errors that it recovers from, as when it probes for a feature. So the error
    that counts is the first one of the command that failed, as far as ninja, CMake or the caller
    can tell which that is. If Python raised an exception that no command explains, it is that.
    """

    def __init__(self) -> None:
        self.by_output: dict[str, str] = {}  # Each failed ninja output, and its first error.
        self.exhausted: Cause | None = None
        self.tail = ""
        self._error: list[str] = []  # With the lines that follow it.
        self._is_final = False  # ninja or CMake has said that this error failed the build.
        self._exception = ""
        self._lines_wanted = 0
        self._edge: str | None = None
        self._command_follows = False
        self._in_traceback = False

    def feed(self, text: str) -> None:
        """Read some whole lines."""
        self.tail = (self.tail + text[-2000:])[-2000:]
        is_midway = self._lines_wanted or self._command_follows or self._in_traceback
        if is_midway or any(hint in text for hint in _HINTS):
            for line in text.splitlines():
                self._read(line[:1000])

    def blame(self, output: str) -> None:
        """Take the first error in the output of the one command that is known to have failed."""
        own = Findings()
        own.feed(output)
        if own.first_error and not self._is_final:
            self._error = own.first_error

    @property
    def first_error(self) -> list[str]:
        """The error that ended the tool, with the few lines after it."""
        if self._exception and not (self._error and _WRAPS_A_COMMAND.search(self._exception)):
            return [self._exception]
        return self._error

    def _read(self, line: str) -> None:
        if self._command_follows:  # ninja repeats a failed command, which may say anything.
            self._command_follows = False
            return
        for cause in causes():
            if cause.exhausted and re.search(cause.pattern, line):
                self.exhausted = cause
        if self._lines_wanted:
            self._add_context(line)
        if line.lstrip().startswith("Traceback (most recent"):
            self._in_traceback = True
        elif self._in_traceback:
            self._read_traceback(line)
        elif failed := _FAILED_EDGE.match(line):
            self._edge = failed[1]
            self._command_follows = True
            self.by_output[failed[1]] = ""
        elif _ERROR.search(line) and not _HARMLESS.search(line):
            self._note_error(line)

    def _add_context(self, line: str) -> None:
        if re.match(r"\s*(\[\d+/\d+\]|ninja: |FAILED: |Traceback )", line):
            self._lines_wanted = 0
        else:
            self._error.append(line)
            self._lines_wanted -= 1

    def _read_traceback(self, line: str) -> None:
        if line and not line[0].isspace():
            self._exception = line
            self._in_traceback = False

    def _note_error(self, line: str) -> None:
        ends_the_build = bool(self._edge) or "CMake Error" in line
        if not self._error or (ends_the_build and not self._is_final):
            self._error = [line]
            self._is_final = ends_the_build
            self._lines_wanted = _CONTEXT_LINES
            self._exception = ""
        if self._edge:
            self.by_output[self._edge] = line.strip()
            self._edge = None

    def cause(self) -> Cause | None:
        """Return the known cause that fits the error, if any does."""
        if self.exhausted:
            return self.exhausted
        evidence = "\n".join(self.first_error) or self.tail
        return next((cause for cause in causes() if re.search(cause.pattern, evidence)), None)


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
