"""Find the first real error in a tool's output, and its likely cause."""

import re
from typing import NamedTuple

from kernsmith.errors import KernsmithError


class Cause(NamedTuple):
    pattern: str
    text: str
    fix: str


MEMORY = Cause(
    r"Killed signal terminated|died due to signal 9|(^|[\s:])Killed$|FAILED: \[code=137\]"
    r"|cc1(plus)?: out of memory|memory exhausted|LLVM ERROR: out of memory",
    "A compiler was killed, probably for lack of memory.",
    "Lower --jobs, or give the machine more memory.",
)
DISK = Cause(
    r"No space left on device|Disk quota exceeded",
    "The disk is full.",
    "Free some space, or point --work-dir and TMPDIR at another disk.",
)
# Tried in order against the first error.
_CAUSES = [
    Cause(
        r"Unsupported gpu architecture|not defined for option 'gpu-name'",
        "A flag names a GPU arch that this toolkit doesn't have.",
        "Remove it, or pick another toolkit with --cuda-version.",
    ),
    Cause(
        r"unsupported GNU version",
        "The host compiler is too new for this toolkit.",
        "Set CXX to an older g++, or pick a newer toolkit with --cuda-version.",
    ),
    Cause(
        r"(not supported on|requires) \.target",
        "The source uses instructions that one of the archs lacks.",
        'Restrict the target, as in arch = "9.0a", or narrow --arch.',
    ),
    Cause(
        r"\b(thrust|cub|cuda/std)/\S+: No such file",
        "A CCCL header is missing. From CUDA 13 they lie in include/cccl, and some are gone.",
        "Add the toolkit's include/cccl to the include path, or update the #include.",
    ),
    Cause(
        r"\b(cublas|cusparse|cusolver|curand|cufft|nvrtc)\w*\.h: No such file",
        "The toolkit lacks the headers of a CUDA library.",
        "Install that library into the toolkit, or point --cuda-home at a full one.",
    ),
    Cause(
        r"Python\.h: No such file",
        "The target Python has no development headers.",
        "Install them (python3-dev), or choose another with --python.",
    ),
    Cause(
        r"fatal error: .*(No such file or directory|file not found)",
        "A header is missing.",
        "Add its folder to the target's includes, or fetch the submodule that holds it.",
    ),
    Cause(
        r"#error .*C\+\+ ?(17|20)",
        "These headers need a newer C++ standard.",
        "Remove the -std= flag, or build against an older torch with --torch.",
    ),
    Cause(
        r"undefined symbol: _Z\w*(cxx11|Ss)",
        "The module and torch disagree on the C++11 ABI, or on torch's version.",
        "Remove any _GLIBCXX_USE_CXX11_ABI flag, and rebuild the libraries that it links.",
    ),
    Cause(
        r"undefined (reference|symbol)|cannot find -l|cannot open shared object",
        "A symbol or a library is missing.",
        "Add the source or the library that defines it to the target.",
    ),
    Cause(
        r"couldn't find remote ref|not our ref",
        "The repository has no such branch, tag or commit.",
        "Check the ref's spelling, and that it is pushed.",
    ),
    Cause(
        r"Authentication failed|could not read Username|not appear to be a git repo|unable to acc",
        "The repository can't be reached.",
        "Check its URL, the network and your credentials.",
    ),
    Cause(
        r"Failed to get checksums\.txt",
        "FlashInfer can't download the headers that it takes from NVIDIA for Blackwell.",
        "Check the network, or pass --arch without 10.0a.",
    ),
    Cause(
        r"No solution found|Failed to (fetch|download)|libmamba",
        "A package can't be had.",
        "Check the network and the package index, or install it and pass --offline.",
    ),
]
_ERROR = re.compile(
    r"\b(error|fatal)\b( #[\w-]+)? *:|undefined reference|cannot find -l|^\s*CMake Error"
    r"|^[\w.]+(Error|Exception): |No solution found|^critical "
)
_FAILED_EDGE = re.compile(r"^\s*FAILED: (?:\[code=\d+\] )?(.+?)\s*$")
# Output with none of these is skipped unread, which keeps gigabytes cheap.
_HINTS = ["rror", "fatal", "FAILED", "illed", "signal", "undefined", "cannot find", "Exception"]
_HINTS += ["No s", "quota", "memory", "critical"]
_CONTEXT_LINES = 4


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
        for cause in (MEMORY, DISK):
            if re.search(cause.pattern, line):
                self.exhausted = cause
        if self._wants_context:
            ended = re.match(r"\s*(\[\d+/\d+\]|ninja: |FAILED: )", line)
            self.first_error += [""] * _CONTEXT_LINES if ended else [line]
        if failed := _FAILED_EDGE.match(line):
            self._edge, self._command_follows = failed[1], True
            self.by_output[failed[1]] = ""
        elif _ERROR.search(line):
            self.first_error = self.first_error or [line]
            if self._edge:
                self.by_output[self._edge] = line.strip()
                self._edge = None

    def cause(self) -> Cause | None:
        evidence = "\n".join(self.first_error)
        return self.exhausted or next((c for c in _CAUSES if re.search(c.pattern, evidence)), None)


class CommandError(KernsmithError):
    """A tool failed."""

    def __init__(self, message: str, findings: Findings) -> None:
        cause = findings.cause()
        evidence = findings.first_error or findings.tail.splitlines()[-8:]
        super().__init__(
            message,
            cause.fix if cause else "Correct the error above and run again; finished work is kept.",
            cause=cause.text if cause else "",
            details="\n".join(line for line in evidence if line.strip()),
        )
        self.findings = findings
