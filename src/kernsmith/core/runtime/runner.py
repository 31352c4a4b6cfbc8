"""Whatever a build does to the machine goes through its runner. A dry run has another one."""

import os
import re
import shlex
import shutil
import subprocess
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from pathlib import Path
from typing import ParamSpec, TypeVar

from kernsmith.core.arch import NamedVersion
from kernsmith.core.errors import KernsmithError, MachineError, SettingError
from kernsmith.core.runtime import process, storage
from kernsmith.core.runtime.console import Console
from kernsmith.core.runtime.diagnose import CommandError, Diagnosis, out_of_memory
from kernsmith.core.runtime.process import Command
from kernsmith.core.runtime.report import Report, StepReport

P = ParamSpec("P")
T = TypeVar("T")


class _PerThread(threading.local):
    def __init__(self) -> None:
        self.work_folders: set[Path] = set()


_THREAD = _PerThread()


class Watcher:
    """Follows a running step, and adds to what it prints. By itself, it adds nothing."""

    hide: re.Pattern[str] | None = None  # Lines of the tool's that only the log needs.

    def news(self) -> str:
        """Return whole lines on what has finished since the last call."""
        return ""

    def status(self) -> str:
        """Return one line on what is going on now, for a terminal."""
        return ""

    def explain(self, diagnosis: Diagnosis) -> None:
        """Add what it knows of which command inside the step made that fail."""


class Runner:
    """Runs a build's commands, and records them in the console, the log and the report.

    Under --dry-run it is a `DryRunner`. So whatever changes the machine must go through `run` or `do`.
    """

    outcome = "ok"

    def __init__(self, console: Console, report: Report) -> None:
        self.console = console
        self.report = report
        self.say = console.say
        self._mark = os.urandom(8).hex()
        self._in_section = False
        self._said: set[str] = set()

    def say_once(self, text: str) -> None:
        """Tell of a choice that each part of a build makes for itself, and usually alike."""
        if text not in self._said:
            self._said.add(text)
            self.say(text)

    def warn(self, text: str) -> None:
        """Show and report a warning, once."""
        if text not in self.report.warnings:
            self.report.warnings.append(text)
            self.console.warn(text)

    def note_setting(self, name: str, value: object, source: object) -> None:
        """Record the value that a setting ended up with."""
        if isinstance(value, NamedVersion):  # A copy of the report would lose its patch number.
            value = str(value)
        self.report.settings[name] = {"value": value, "source": str(source)}

    def missing(self, message: str, fix: str) -> None:
        """Fail because this machine lacks something that the build needs.

        In a dry run this only warns, and returns. The caller must then go on with a likely value.
        """
        raise MachineError(message, fix)

    def fetching(self, message: str) -> None:
        """Tell of something that this machine lacks, and that the build will download."""
        self.say(message)

    def require_program(self, name: str) -> None:
        if not shutil.which(name):
            self.missing(f"{name} is not on PATH", f"Install {name}.")

    def do(self, action: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T | None:
        """Call a function that changes files, or that reads what an earlier step has made.

        A dry run doesn't call it, and returns None.
        """
        return action(*args, **kwargs)

    def show_planned(self, name: str, command: Command) -> None:
        """In a dry run, print a command that another tool would run, as ninja does a compile."""

    def run(self, name: str, command: Command, watcher: Watcher | None = None) -> None:
        """Run one step, and raise a CommandError if it fails."""
        diagnosis = Diagnosis()
        watcher = watcher or Watcher()

        def sink(text: str) -> None:
            diagnosis.feed(text)
            status = watcher.status() if self.console.live else ""
            self.console.tool_output(text + watcher.news(), hide=watcher.hide, status=status)

        with self.section(name):
            step = self._add_step(name, command, lambda line: self.console.log(line + "\n"))
            step.status = "failed"
            began = time.monotonic()
            try:
                status = process.follow(command, self._mark, sink)
            finally:
                step.seconds = round(time.monotonic() - began, 3)
            sink("")
        if status in (-9, 137):
            diagnosis.exhausted = out_of_memory()
        if status != 0:
            watcher.explain(diagnosis)
            tool = Path(step.argv[0]).name
            raise CommandError(
                f"{name} failed: {tool} exited with status {status}", diagnosis, status
            )
        step.status = "ok"

    def start(self, command: Command, descriptors: Sequence[int]) -> "subprocess.Popen[bytes]":
        """Start a silent helper, which inherits these descriptors. The caller ends it."""
        silent = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        helper: subprocess.Popen[bytes] = process.start(
            command, self._mark, pass_fds=descriptors, **silent
        )
        return helper

    def _add_step(self, name: str, command: Command, show: Callable[[str], None]) -> StepReport:
        step = StepReport(name, *process.describe(command))
        self.report.steps.append(step)
        variables = (f"{name}={shlex.quote(str(value))}" for name, value in step.env.items())
        show(" ".join(["  $", *variables, shlex.join(step.argv)]))
        return step

    @contextmanager
    def section(self, name: str) -> Iterator[None]:
        """Open one fold of the log. Sections inside it don't open their own."""
        was_inside = self._in_section
        self._in_section = True
        try:
            with nullcontext() if was_inside else self.console.fold(name):
                yield
        finally:
            self._in_section = was_inside

    @contextmanager
    def reporting_apart(self) -> Iterator[None]:
        """Give the block a report with only its own steps and files, and then add it to the whole."""
        whole = self.report
        self.report = Report(
            whole.command, settings=whole.settings, warnings=whole.warnings, log=whole.log
        )
        try:
            yield
        finally:
            whole.add(self.report)
            self.report = whole

    def lock(self, folder: Path, holder: str) -> AbstractContextManager[int]:
        """Wait for a folder that others use too."""
        return storage.locked(folder, lambda: self.say(f"Waiting for {holder} to finish..."))

    @contextmanager
    def working_in(self, work: Path) -> Iterator[None]:
        """Lock the work folder, keep a log there, and leave no process behind."""
        storage.claim(work)
        if work in _THREAD.work_folders:  # It would wait for its own lock for ever.
            raise SettingError(
                f"a build in {work} is started inside another that works there",
                "Give one of the two building() blocks another name=, or don't nest them.",
            )
        with ExitStack() as held:
            lock = held.enter_context(self.lock(work, f"another {self.report.command} build"))
            _THREAD.work_folders.add(work)
            held.callback(_THREAD.work_folders.discard, work)
            storage.claim(work)  # `kernsmith clean` may have been the one that we waited for.
            self.console.open_log(work / "build.log")
            self.report.log = str(work / "build.log")
            with process.reaping(self._mark, lock):
                yield


def quiet_runner() -> Runner:
    """Return a runner for questions that belong to no build."""
    return Runner(Console(quiet=True), Report(""))


class DryRunner(Runner):
    """Prints the commands and changes nothing. What the machine lacks is only a warning."""

    outcome = "planned"

    def __init__(self, console: Console, report: Report) -> None:
        super().__init__(console, report)
        self.problems: list[KernsmithError] = []

    def missing(self, message: str, fix: str) -> None:
        if all(message != problem.message for problem in self.problems):
            self.problems.append(MachineError(message, fix))
        self.warn(f"{message}. {fix}")

    def fetching(self, message: str) -> None:
        self.warn(message)

    def do(self, action: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> None:
        return None

    def show_planned(self, name: str, command: Command) -> None:
        self._add_step(name, command, self.say)

    def run(self, name: str, command: Command, watcher: Watcher | None = None) -> None:
        with self.section(name):
            self.show_planned(name, command)

    def lock(self, folder: Path, holder: str) -> AbstractContextManager[int]:
        """Wait for nothing."""
        return nullcontext(-1)

    @contextmanager
    def working_in(self, work: Path) -> Iterator[None]:
        """Check that the work folder could be used, without making it."""
        storage.check_claimable(work)
        yield
