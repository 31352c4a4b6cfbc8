"""Learn what a backend reads: a library in LD_PRELOAD has each of its programs log that.

The compiles whose inputs the launcher finds itself are left out, so tracing costs them nothing.
"""

import os
import re
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from kernsmith import probes
from kernsmith.compile.launcher import spawn
from kernsmith.core.runtime import process, storage
from kernsmith.toolchain.environment import BuildEnvironment

# The launcher's Python pauses the tracer. The others may be static, and what they read is known.
_SILENT_BUT_KNOWN = re.compile(r"python[\d.]*|ninja|ldconfig")


@dataclass
class Program:
    """What one program has done. Each path is absolute, and need not exist."""

    path: str
    cwd: str = ""
    arguments: list[str] = field(default_factory=list)
    read: set[str] = field(default_factory=set)
    sought: set[str] = field(default_factory=set)  # It has only asked whether they are there.
    listed: set[str] = field(default_factory=set)
    written: set[str] = field(default_factory=set)
    made_folders: set[str] = field(default_factory=set)
    started: set[str] = field(default_factory=set)  # A path, or a name to find on PATH.
    escaped: set[str] = field(default_factory=set)  # Those started with another LD_PRELOAD.
    libraries: set[str] = field(default_factory=set)  # The shared ones that it has loaded.
    called: set[str] = field(default_factory=set)  # The names of those that ctypes has opened.
    connections: set[str] = field(default_factory=set)
    variables: set[str] = field(default_factory=set)  # Those that it has asked the C library for.
    python_variables: set[str] = field(default_factory=set)
    lists_variables_in: set[str] = field(default_factory=set)  # Python files that loop over them.

    @property
    def name(self) -> str:
        return os.path.basename(self.path)


# The letters of probes/tracer.c and of probes/backend_site/_kernsmith_variables.py.
_SETS = {
    "r": "read",
    "s": "sought",
    "d": "listed",
    "w": "written",
    "m": "made_folders",
    "p": "started",
    "u": "escaped",
    "o": "libraries",
    "k": "called",
    "n": "connections",
    "v": "variables",
    "e": "python_variables",
    "l": "lists_variables_in",
}


def parse(log: bytes) -> list[Program]:
    """Return the programs in a tracer's log, in the order of their starts."""
    programs = []
    running: dict[str, Program] = {}  # By the number of its process.
    for event in os.fsdecode(log).split("\0")[:-1]:
        head, _, text = event.partition(" ")
        kind, number = head[:1], head[1:]
        if kind == "x":
            running[number] = Program(text)
            programs.append(running[number])
        elif number not in running:
            continue  # It was started while the trace was paused.
        elif kind == "c":
            running[number].cwd = os.path.dirname(text)
        elif kind == "a":
            running[number].arguments.append(text)
        elif kind in _SETS:
            getattr(running[number], _SETS[kind]).add(text)
    return programs


@dataclass(frozen=True)
class Trace:
    """What a build has done, over all its attempts."""

    programs: list[Program]
    started_ns: int
    temporary: Path  # Its own TMPDIR. What lies there is no input.
    search_path: str  # Its PATH.

    def untraced(self) -> list[str]:
        """Name the programs that it has started, and that have told nothing: static ones, say."""
        traced = {program.name for program in self.programs}
        traced.update(
            os.path.basename(word) for each in self.programs for word in each.arguments[:1]
        )
        silent = set()
        for program in self.programs:
            silent |= program.escaped
            for path in program.started:
                name = os.path.basename(path)
                if name not in traced and not _SILENT_BUT_KNOWN.fullmatch(name):
                    silent.add(path)
        found = (shutil.which(path, path=self.search_path) for path in sorted(silent))
        return [path for path in found if path and not _is_script(path)]

    def opened_files(self, more: Iterable[str]) -> set[str] | None:
        """Return the files that were read or run, with `more`, or None if the trace can't tell."""
        if not self.programs or self.untraced():
            return None
        opened = set(more)
        for program in self.programs:
            if program.name != "git":  # It may compare any file with its index.
                opened |= program.read | program.started
        return opened


def _is_script(path: str) -> bool:
    if not os.access(path, os.R_OK):
        return False
    with open(path, "rb") as file:
        return file.read(4) != b"\x7fELF"


class Tracer:
    """Traces the commands that are given its variables."""

    def __init__(self, work: Path, temporary: Path) -> None:
        self._temporary = temporary
        self._started_ns = spawn.now()
        self._search_path = ""
        self._log = temporary / "trace"
        # The loader splits LD_PRELOAD at these, and a temporary folder may allow no library.
        home = temporary if {" ", ":"} & set(str(work)) else work
        self._library = home / "tracer.so"
        self._log.touch()

    def variables(self, environment: BuildEnvironment, search_path: str) -> dict[str, str]:
        """Return the variables under which a command with that PATH is traced."""
        self._search_path = search_path
        if not self._library.exists():
            paths = {"LOG": self._log, "LIBRARY": self._library}
            defines = [f"-D{name}={_c_string(path)}" for name, path in paths.items()]
            # CC may name a C++ driver.
            flags = ["-xc", "-std=gnu11", "-shared", "-fPIC", "-fno-builtin", *defines]
            compile = process.program(environment.toolchain.cc.path)[flags, probes.path("tracer.c")]
            with environment.runner.console.mode(hushed=True):
                environment.runner.run("Build the tracer", compile["-o", self._library, "-ldl"])
        preloaded = filter(None, [os.environ.get("LD_PRELOAD"), str(self._library)])
        return {
            "LD_PRELOAD": ":".join(preloaded),
            "KERNSMITH_TRACE": str(self._log),
            "TMPDIR": str(self._temporary),
        }

    def trace(self) -> Trace:
        """Return what has run so far."""
        programs = parse(self._log.read_bytes())
        return Trace(programs, self._started_ns, self._temporary, self._search_path)


def _c_string(path: Path) -> str:
    return '"' + "".join(f"\\{byte:03o}" for byte in os.fsencode(path)) + '"'


@contextmanager
def tracing(work: Path) -> Iterator[Tracer]:
    """Yield a tracer. Its log holds each command line, so it is private and is deleted at the end."""
    storage.remove(work / "tracer.so")
    with tempfile.TemporaryDirectory(prefix="kernsmith-", ignore_cleanup_errors=True) as temporary:
        yield Tracer(work, Path(temporary).resolve())
