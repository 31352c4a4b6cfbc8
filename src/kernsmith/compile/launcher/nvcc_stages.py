"""Run the stages of one nvcc compile side by side, on cores that would be idle.

nvcc parses a source once for the host and once for each arch, in turn. `nvcc --dryrun` prints those
commands, and they run here as printed. The parses share only the module's id: the first writes it,
and the others read it. One that starts early works the id out itself, and runs again if that differs.
"""

import os
import re
import shlex
import time
from collections.abc import Callable

from kernsmith.compile.launcher import logs, spawn
from kernsmith.compile.launcher.command import OBJECT, CompilerCommand
from kernsmith.compile.launcher.slots import Slots, Ticket
from kernsmith.core.compilers import format_depfile, parse_depfile

_PREPROCESS = "preprocess"
_HOST = "host"
_DEVICE_TOOLS = ("cudafe++", "cicc", "ptxas", "fatbinary")
_LAST = ("fatbinary", _HOST)  # These read files that their commands don't name.
_MAKES_ID = "--gen_module_id_file"
_ID_FILE = "--module_id_file_name"
# With these, nvcc itself does something that no printed command shows.
_NEEDS_NVCC = ("-MMD", "-MP", "-v", "--verbose", "-optf", "-odir", "-dlto")
_SECONDS_BETWEEN_ASKS = 0.1


class NvccStage:
    """One of the shell commands that nvcc would run."""

    def __init__(self, line: str, words: list[str], kind: str, stem: str) -> None:
        self.line = line
        self.kind = kind
        self.words = words
        self.output = self.value("-o")
        self.log = f"{stem}.log"
        self.depfile = f"{stem}.d"
        self.own_id_file = f"{stem}.module_id"
        self.child: spawn.Child | None = None
        self.is_early = False  # It has started before the module's id was known.

    def value(self, option: str) -> str:
        """Return the word after an option, or ""."""
        return self.words[self.words.index(option) + 1] if option in self.words[:-1] else ""

    @property
    def is_running(self) -> bool:
        """Whether it was running when last looked at."""
        return bool(self.child and self.child.status is None)

    @property
    def is_done(self) -> bool:
        """Whether later stages may use what it has made."""
        return bool(self.child and self.child.status == 0 and not self.is_early)


class Script:
    """What `nvcc --dryrun` has printed."""

    def __init__(self) -> None:
        self.variables: dict[str, str] = {}
        self.stages: list[NvccStage] = []
        self.warnings = ""  # nvcc's own.


def parse(text: str, folder: str) -> Script | None:
    """Read a dry run whose files lie in `folder`. Return None if anything in it is unknown."""
    script = Script()
    for line in text.splitlines():
        if line.startswith("nvcc warning"):
            script.warnings += f"{line}\n"
        elif not line.startswith("#$ "):
            return None
        elif assignment := re.match(r"#\$ (\w+)=(.*)", line):
            script.variables[assignment[1]] = assignment[2]
        elif line.startswith((f"#$ rm {folder}/", "#$ -- Filter Dependencies --")):
            continue
        elif stage := _stage(line[3:], f"{folder}/stage-{len(script.stages)}"):
            script.stages.append(stage)
        else:
            return None
    kinds = [stage.kind for stage in script.stages]
    makers = [stage for stage in script.stages if _MAKES_ID in stage.words]
    is_usual = len(makers) == 1 and kinds.count(_HOST) == 1 and kinds[-1] == _HOST
    return script if is_usual else None


def _stage(line: str, stem: str) -> NvccStage | None:
    try:
        words = shlex.split(line)
    except ValueError:
        return None
    program = os.path.basename(words[0]) if words else ""
    if program in _DEVICE_TOOLS:
        return NvccStage(line, words, program, stem)
    if not re.search(r"cc|\+\+|clang", program) or program.startswith("nv") or "-o" not in words:
        return None
    if "-E" in words:
        return NvccStage(line, words, _PREPROCESS, stem)
    return NvccStage(line, words, _HOST, stem) if "-c" in words else None


def compile(
    argv: list[str], log: str, slots: Slots, threads: int, must_stop: Callable[[], bool]
) -> tuple[int, int] | None:
    """Do what nvcc would, with `threads` stages at once and one more for each spare slot.

    Return the exit status and the peak memory, or None if nvcc has to do it.
    """
    added = [os.environ.get(f"NVCC_{end}_FLAGS", "").split() for end in ("PREPEND", "APPEND")]
    command = CompilerCommand([argv[0], *added[0], *argv[1:], *added[1]])
    if command.mode != OBJECT or command.has_side_outputs or command.has(*_NEEDS_NVCC):
        return None
    folder = f"{os.path.abspath(os.environ.get('TMPDIR') or '/tmp')}/nvcc-{os.urandom(6).hex()}"
    os.mkdir(folder, 0o700)
    try:
        status, _ = spawn.spawn([*argv, "--dryrun"], {"TMPDIR": folder}, log, must_stop)
        script = None if status else parse(os.fsdecode(spawn.read(log)), folder)
        if not script:
            return None
        script.variables["TMPDIR"] = folder  # cicc leaves files there when it is stopped.
        run = _Run(script, slots, threads)
        run.until_done(must_stop)
        return run.conclude(command, log)
    finally:
        spawn.remove(*(f"{folder}/{name}" for name in os.listdir(folder)))
        os.rmdir(folder)


class _Run:
    """The stages of one compile. It ends as nvcc would: with the first, in their order, that fails."""

    def __init__(self, script: Script, slots: Slots, threads: int) -> None:
        self._script = script
        self._stages = list(script.stages)  # Up to the first that has failed.
        self._id_maker = next(stage for stage in script.stages if _MAKES_ID in stage.words)
        self._slots = slots
        self._threads = threads
        self._spares: list[Ticket] = []
        self._next_ask = 0.0

    def until_done(self, must_stop: Callable[[], bool]) -> None:
        began = time.monotonic()
        try:
            while not must_stop():
                self._look()
                self._start_more()
                if not self._count_running():
                    break
                spawn.pause(began)
        finally:
            for stage in self._script.stages:
                if stage.child:
                    stage.child.stop()
            for spare in self._spares:
                spare.release()

    def _count_running(self) -> int:
        return sum(stage.is_running for stage in self._stages)

    def _look(self) -> None:
        for number, stage in enumerate(self._stages):
            if not stage.child:
                continue
            stage.child.has_ended()
            if stage.is_early and self._id_maker.is_done:
                self._confirm(stage, stage.child)
            if stage.child and stage.child.status and not stage.is_early:
                for later in self._stages[number + 1 :]:
                    if later.child:
                        later.child.stop()
                del self._stages[number + 1 :]

    def _confirm(self, stage: NvccStage, child: spawn.Child) -> None:
        """Let an early stage count if it has found the true id, and otherwise have it run again."""
        own = spawn.read(stage.own_id_file)
        if own == spawn.read(self._id_maker.value(_ID_FILE)):
            stage.is_early = False
        elif own or not stage.is_running:
            child.stop()
            stage.child = None

    def _start_more(self) -> None:
        for stage in self._stages:
            if not stage.child and self._is_ready(stage) and self._has_place():
                self._start(stage)
        while self._spares and self._count_running() < self._threads + len(self._spares):
            self._spares.pop().release()

    def _is_ready(self, stage: NvccStage) -> bool:
        earlier = self._stages[: self._stages.index(stage)]
        if stage.kind not in _LAST:
            earlier = [other for other in earlier if other.output and other.output in stage.words]
        return all(other.is_done for other in earlier)

    def _has_place(self) -> bool:
        if self._count_running() < self._threads + len(self._spares):
            return True
        if time.monotonic() < self._next_ask:
            return False
        if spare := self._slots.take_spare():
            self._spares.append(spare)
            return True
        self._next_ask = time.monotonic() + _SECONDS_BETWEEN_ASKS
        return False

    def _start(self, stage: NvccStage) -> None:
        line = stage.line
        reads_id = _ID_FILE in stage.words and stage is not self._id_maker
        stage.is_early = reads_id and not self._id_maker.is_done
        if stage.is_early:
            shared = f'{_ID_FILE} "{stage.value(_ID_FILE)}"'
            line = line.replace(shared, f"{_MAKES_ID} {_ID_FILE} {shlex.quote(stage.own_id_file)}")
        if stage.kind == _PREPROCESS:
            line += f" -MD -MT x -MF {shlex.quote(stage.depfile)}"
        argv = ["/bin/sh", "-c", line]
        stage.child = spawn.Child(argv, self._script.variables, stage.log, may_be_stopped=True)

    def conclude(self, command: CompilerCommand, log: str) -> tuple[int, int]:
        """Write the log and the depfile, and return the exit status and the peak memory."""
        children = [stage.child for stage in self._stages if stage.child]
        last = self._stages[-1]
        # As if nvcc had been stopped.
        status = (last.child.status or 0) if last.child else 128 + 15
        with open(log, "wb") as whole:
            whole.write(os.fsencode(self._script.warnings))
            for stage in filter(lambda stage: stage.child, self._stages):
                with open(stage.log, "rb") as part:
                    while block := part.read(logs.SHOWN_BYTES):
                        whole.write(block)
            if status - 128 in range(1, 65):
                whole.write(
                    f"nvcc error : '{last.kind}' died due to signal {status - 128}\n".encode()
                )
        if not status and command.has("-MD"):
            texts = [os.fsdecode(spawn.read(stage.depfile)) for stage in self._stages]
            read = dict.fromkeys(path for text in texts for path in parse_depfile(text))
            rule = format_depfile(command.value("-MT") or command.output, list(read))
            spawn.write(command.depfile, os.fsencode(rule))
        return status, max((child.peak for child in children), default=0)
