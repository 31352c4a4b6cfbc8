"""Find, in all that a build prints, the first real error of the innermost tool that failed."""

import re
from collections import deque
from collections.abc import Iterable

_NO_PROGRAM = r"^\s*(g?make(\[\d+\])?|\S*sh): .*: (No such file or directory|(command )?not found)$"
# A line with a quote or a bar before the word is source code that a warning shows.
_ERROR = re.compile(
    r"""^[^"|]*?\b(?i:error|fatal)\b( #[\w-]+)? *: *\S|^\s*ptxas .*; (error|fatal) """
    r"|undefined reference|^\s*CMake Error|^[\w.]+(Error|Exception): |No solution found|^critical "
    r"|truncated to fit|multiple definition of|^\S+ \*\*\* .*Stop\.$"
    r"|^\s*(\S*[/-])?ld(\.\w+)?: (?!.*: in function|NOTE|skipping)"
    rf"|{_NO_PROGRAM}"
)
_LACKS_AN_OBJECT = re.compile(r"\.(o|a|so): No such file")
_CYTHON_ERROR = re.compile(r"\s*\S+\.(pyx|pxd|pxi):\d+:\d+: ")
# A setup.py that asks git for a version prints the first, and goes on.
_HARMLESS = re.compile(r"fatal: (not a git repo|No names found)|\bwarning\b ?[:#]|Warning: ")
# What only says that a tool has failed. That tool's own words tell more.
_ONLY_REPORTS = re.compile(
    r"CalledProcessError|Error (compiling|building)|(Compile|Link|Exec|FailedProcess)Error"
    r"|[Cc]ommand .* (failed|returned non-zero)|build failed|\*\*\* \[.*\] Error|ld returned \d"
)
_FAILED_EDGE = re.compile(r"^\s*FAILED: (?:\[code=\d+\] )?(.+?)\s*$")
_ENDS_AN_ERROR = re.compile(r"\s*(\[\d+/\d+\]|ninja: |FAILED: |Traceback |During |The above )")
_CHAINS = ("During handling of the above", "The above exception was the direct cause")
_LIBRARY_FRAME = re.compile(r'\s*File "(<frozen |.*/(site-packages|lib/python[\d.]+|probes)/)')
# Output with none of these is skipped unread, which keeps gigabytes cheap.
_HINTS = (
    "rror|RROR|atal|FATAL|FAILED|illed|signal|undefined|ld: |/ld.|Exception|xception|No s|quota|memory"
    "|critical|truncated|multiple def|***|Traceback|not found|.px|.pyx"
).split("|")
_CONTEXT_LINES = 5
_LONGEST_LINE = 1000
_LINES_BETWEEN_RUNS = 40  # Errors that lie further apart are taken for those of different commands.
_MOST_IN_A_RUN = 20


class _Traceback:
    """A Python traceback, read line by line after its heading."""

    def __init__(self, indent: int) -> None:
        self.frame: list[str] = []  # The innermost one of the project's own code, with its source.
        self._indent = indent
        self._is_in_own_frame = False

    def read(self, line: str) -> str:
        """Return the line of the exception once that comes, and until then ""."""
        text = line.lstrip()
        if text and len(line) - len(text) <= self._indent:
            return text
        if text.startswith('File "'):
            self._is_in_own_frame = not _LIBRARY_FRAME.match(line)
            if self._is_in_own_frame:  # setuptools runs setup.py from a string.
                self.frame = [text.replace('"<string>"', '"setup.py"')]
        elif self._is_in_own_frame and len(self.frame) == 1:
            self.frame.append(f"  {text}")
        return ""


class ErrorScanner:
    """Reads a tool's output as it streams by, in bounded memory, for the error that ended it.

    A build may print errors that it recovers from, as when it probes for a feature. So an error
    counts first if ninja, CMake, Cython or the caller says that its command failed the build.
    Otherwise it is the first of the last run of errors, or else what came just before the end.
    """

    def __init__(self) -> None:
        self.by_output: dict[str, str] = {}  # Each failed ninja output, and its first error.
        self.tail = ""
        # The candidates for the result. An error is its own line, with those that follow it.
        self._certain: list[str] = []  # The first whose command is known to have failed the build.
        self._run: list[list[str]] = []  # The last errors that came close together.
        self._exception: list[str] = []  # The last one, after any that it was raised from.
        self._last_words: list[str] = []  # Before the first report that a command has failed.
        self._absent_program: list[str] = []  # The last that a shell or make couldn't start.
        # Where the reading is.
        self._open: list[str] = []  # The error that takes the next lines.
        self._lines_wanted = 0
        self._lines_since_error = 0
        self._recent: deque[str] = deque(maxlen=_CONTEXT_LINES)
        self._edge: str | None = None  # The output that ninja has just called FAILED.
        self._command_follows = False
        self._traceback: _Traceback | None = None  # The one that is being read.
        self._is_chained = False

    def feed(self, text: str) -> None:
        """Read some whole lines."""
        self.tail = (self.tail + text[-2000:])[-2000:]
        is_midway = self._lines_wanted or self._command_follows or self._traceback
        if is_midway or any(hint in text for hint in _HINTS):
            for line in text.splitlines():
                self._read(line[:_LONGEST_LINE])
        else:
            self._lines_since_error += text.count("\n")
            self._recent += filter(str.strip, text[-_LONGEST_LINE:].splitlines())

    def blame(self, *outputs: str) -> None:
        """Take the first error in the output of each command that may have failed the build."""
        if not self._certain:
            errors = dict.fromkeys(tuple(_first_error_in(output)) for output in outputs)
            self._certain = [line for error in errors for line in error]

    def disregard(self, outputs: Iterable[str]) -> None:
        """Forget the errors of the commands that seem to be probes, unless the build ended on one."""
        ending = self._last_words[:-1] or self.tail.splitlines()
        printed = (output.splitlines() for output in outputs)
        lines = {
            line[:_LONGEST_LINE]
            for output in printed
            if self._exception or not (ending and ending[-1] in output)
            for line in output
        }
        self._run = [error for error in self._run if error[0] not in lines]
        self.tail = "".join(f"{line}\n" for line in self.tail.splitlines() if line not in lines)
        self._last_words = [line for line in self._last_words if line not in lines]

    @property
    def first_error(self) -> list[str]:
        """The error that ended the tool, with the few lines after it and any exception that it led to."""
        if self._certain:
            # A script that ignores its compiler's absence shows that only at the link.
            lacks_object = _LACKS_AN_OBJECT.search(self._certain[0])
            return [
                *(self._absent_program if lacks_object else ()),
                *self._certain,
                *self._exception,
            ]
        is_near = self._lines_since_error < _LINES_BETWEEN_RUNS
        if self._exception and not self._last_words:
            return self._exception
        if self._run and (is_near or not self._last_words):
            return self._run[0] + self._exception
        return [*(self._run[0] if self._run else ()), *self._last_words, *self._exception]

    def _read(self, line: str) -> None:
        if self._command_follows:  # ninja repeats a failed command, which may say anything.
            self._command_follows = False
            return
        if self._lines_wanted:
            self._add_context(line)
        text = line.lstrip()
        if self._traceback:
            if exception := self._traceback.read(line):
                self._note_exception(exception, self._traceback.frame)
                self._traceback = None
            return
        if text.startswith("Traceback (most recent"):
            self._traceback = _Traceback(indent=len(line) - len(text))
            return
        self._classify(line)
        if not self._last_words:
            self._lines_since_error += 1
        if text:
            self._recent.append(line)

    def _classify(self, line: str) -> None:
        if line.lstrip().startswith(_CHAINS):
            self._is_chained = True
        elif failed := _FAILED_EDGE.match(line):
            self._edge = failed[1]
            self._command_follows = True
            self.by_output[failed[1]] = ""
        elif _CYTHON_ERROR.match(line):
            self._note_cythons(line)
        elif _HARMLESS.search(line):
            return
        elif _ONLY_REPORTS.search(line) and not self._edge and "Cython file" not in line:
            self._note_report(line)
        elif _ERROR.search(line):
            self._note_error(line)

    def _add_context(self, line: str) -> None:
        if _ENDS_AN_ERROR.match(line):
            self._lines_wanted = 0
        else:
            self._open.append(line)
            self._lines_wanted -= 1

    def _take_context(self, error: list[str]) -> None:
        self._open = error
        self._lines_wanted = _CONTEXT_LINES

    def _note_exception(self, line: str, frame: list[str]) -> None:
        earlier = self._exception if self._is_chained else []
        self._is_chained = False
        if not _ONLY_REPORTS.search(line):
            self._exception = [*earlier[-2 * _CONTEXT_LINES :], *frame, line]
            self._take_context(self._exception)
        elif not self._exception:  # Otherwise that one is of the Python that this has run.
            self._note_report(line)

    def _note_report(self, line: str) -> None:
        if not self._last_words:
            self._last_words = [*self._recent, line]

    def _note_cythons(self, line: str) -> None:
        if not self._certain:  # Cython quotes the source before its message.
            self._certain = [line, *(each for each in self._recent if each.strip("-"))]
            self._exception = []

    def _note_error(self, line: str) -> None:
        if self._exception and self._open is self._exception and self._lines_wanted:
            return  # It is part of the exception's message.
        self._exception = []
        if re.search(_NO_PROGRAM, line):
            self._absent_program = [line]
        if self._edge or "CMake Error" in line:
            if not self._certain:
                self._certain = [line]
                self._take_context(self._certain)
        elif not self._certain:
            self._add_to_run(line)
        if self._edge:
            self.by_output[self._edge] = line.strip()
            self._edge = None

    def _add_to_run(self, line: str) -> None:
        if self._lines_since_error >= _LINES_BETWEEN_RUNS:
            self._run = []
        self._lines_since_error = 0
        if len(self._run) < _MOST_IN_A_RUN:
            # Those within an earlier error's context are shown with that, or alone if it is disregarded.
            self._run.append([line])
            if not self._lines_wanted:
                self._take_context(self._run[-1])


def _first_error_in(output: str) -> list[str]:
    """Return the first error of one command, or else the end of what it has printed."""
    lines = [line[:_LONGEST_LINE] for line in output.splitlines()]
    for number, line in enumerate(lines):
        if _ERROR.search(line) and not _HARMLESS.search(line):
            return lines[number : number + 1 + _CONTEXT_LINES]
    return lines[-_CONTEXT_LINES:]
