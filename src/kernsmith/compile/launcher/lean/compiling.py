"""Compile one source with lean headers. On a spare core, they are checked while it compiles."""

import fcntl
import gc
import os
import re
import threading
from collections.abc import Callable

from kernsmith.compile.launcher import logs, spawn
from kernsmith.compile.launcher.command import CompilerCommand
from kernsmith.compile.launcher.lean import shims
from kernsmith.compile.launcher.lean.selection import Roots
from kernsmith.compile.launcher.lean.shims import LeanHeaders, NeedsFullHeaders
from kernsmith.compile.launcher.slots import Slots, Ticket
from kernsmith.compile.launcher.step import Step
from kernsmith.core import fingerprint
from kernsmith.core.compilers import format_depfile, parse_depfile

# Runs a compile until it ends or is told to stop, and returns its exit status.
RunCompiler = Callable[[list[str], Callable[[], bool] | None], int]


class _Check:
    """A check that runs on a `spare` core or, without one, has run by the time that this is made."""

    def __init__(self, passes: Callable[[], bool], spare: Ticket | None) -> None:
        self._outcome: bool | BaseException | None = None
        self._thread = threading.Thread(target=self._run, args=[passes, spare], daemon=True)
        self._thread.start()
        if not spare:
            self._thread.join()

    def _run(self, passes: Callable[[], bool], spare: Ticket | None) -> None:
        try:
            self._outcome = passes()
        except BaseException as error:
            self._outcome = error
        if spare:
            spare.release()

    def has_failed(self) -> bool:
        """Tell whether it is known by now to have failed."""
        return self._outcome not in (None, True)

    def passes(self) -> bool:
        """Wait for its end, and raise any error that it has ended in."""
        self._thread.join()
        if isinstance(self._outcome, BaseException):
            raise self._outcome
        return bool(self._outcome)


class LeanCompile:
    """One try at a source with lean headers."""

    def __init__(
        self, step: Step, command: CompilerCommand, roots: Roots, slots: Slots, index_file: str
    ) -> None:
        self._step = step
        self._command = command
        self._roots = roots
        self._slots = slots
        self._index_file = index_file
        self._folder = f"{step.stem}.lean"
        self._headers: LeanHeaders | None = None

    def run(self, compile: RunCompiler, log: str) -> int | None:
        """Return the exit status, or None if the source includes no umbrella.

        Raise NeedsFullHeaders if lean ones might change what it means.
        """
        gc.disable()  # This makes objects by the hundred thousand, and soon ends.
        earlier = shims.written_in(self._folder)
        if earlier and (spare := self._slots.take_spare()):
            # Most edits leave the choice as it was, so the compile needn't wait for that.
            check = _Check(lambda: self._choose() == earlier and self._prove(), spare)
            status = compile(self._lean_argv(), check.has_failed)
            if check.passes():
                return status
        else:
            self._choose()
        if not self._headers:
            return None
        self._headers.write()
        if shared_object := self._shared_object_path(self._headers):
            return self._compile_once(compile, log, shared_object)
        return self._compile(compile)

    def _choose(self) -> str:
        self._headers = shims.choose(self._command, self._roots, self._folder, self._index_file)
        return self._headers.digest if self._headers else ""

    def _prove(self) -> bool:
        assert self._headers
        if flaw := self._headers.flaw():
            raise NeedsFullHeaders(flaw)
        return True

    def _lean_argv(self) -> list[str]:
        return shims.applied_to(self._command.argv, self._folder)

    def _compile(self, compile: RunCompiler) -> int:
        spare = self._slots.take_spare()
        proof = _Check(self._prove, spare)
        if not spare:
            proof.passes()
        status = compile(self._lean_argv(), proof.has_failed if spare else None)
        proof.passes()
        return status

    def _shared_object_path(self, headers: LeanHeaders) -> str:
        """Return the file that keeps this object for any compile in this run that would make it too.

        A project that builds a module for the CPU and one for the GPU compiles many files twice,
        with defines that those files never read.
        """
        command = self._command
        # A define can shape these objects and leave the preprocessed text as it is.
        hides_defines = command.is_cuda or headers.is_for_clang or command.has("-g3", "-ggdb3")
        if hides_defines or command.has_side_outputs:
            return ""
        flags = command.without("-D", "-U", "-I", "-o", "-MF", "-MT")
        # Extensions that compile together each have a folder of their own.
        reads_cwd = headers.embeds_files or any(re.match("-g|-fprofile|@", word) for word in flags)
        key = fingerprint.digest(headers.code_digest(), flags, reads_cwd and self._step.cwd)
        return f"{self._step.folder.shared_objects}/{key}"

    def _compile_once(self, compile: RunCompiler, log: str, shared_object: str) -> int:
        command = self._command
        depfile = self._step.depfile
        with open(f"{shared_object}.lock", "w") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                self._slots.step_aside()
                fcntl.flock(lock, fcntl.LOCK_EX)
            if made := fingerprint.load(shared_object):
                spawn.write(command.output, made["object"])
                spawn.write(log, made["log"])
                rule = format_depfile(command.value("-MT") or command.output, made["read"])
                spawn.write(depfile, os.fsencode(rule))
                return 0
            self._slots.step_back(self._step.label)
            status = self._compile(compile)
            if not status:
                assert self._headers
                read = self._headers.without_shims(parse_depfile(os.fsdecode(spawn.read(depfile))))
                made = {"object": spawn.read(command.output), "log": logs.excerpt(log)}
                fingerprint.save(shared_object, {**made, "read": read})
            return status

    def complete_depfile(self) -> bool:
        """Make the depfile name the real headers, and not the shims. Return False if in doubt."""
        assert self._headers
        text = os.fsdecode(spawn.read(self._step.depfile))
        inputs = self._headers.inputs(parse_depfile(text))
        if inputs is None:
            return False
        target = re.split(r"\s*:\s", text, maxsplit=1)[0]
        spawn.write(self._step.depfile, os.fsencode(format_depfile(target, inputs)))
        return True
