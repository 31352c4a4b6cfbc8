"""One build in progress: what a recipe uses to run steps, settle settings and speak."""

from __future__ import annotations

import shlex
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from kernsmith import run
from kernsmith.console import Console
from kernsmith.diagnose import MEMORY, CommandError, Findings
from kernsmith.errors import KernsmithError, MachineError
from kernsmith.options import Options
from kernsmith.report import Report, Step


@dataclass
class Build:
    options: Options
    work: Path  # Owned by kernsmith and locked for this build. A dry run doesn't create it.
    console: Console
    report: Report
    session_venv: Path | None = None  # Under nox, the session's virtualenv.
    lacking: list[KernsmithError] = field(default_factory=list)
    _in_stage: bool = False

    @property
    def dry_run(self) -> bool:
        return self.options.dry_run

    def say(self, text: str) -> None:
        self.console.say(text)

    def warn(self, text: str) -> None:
        if text not in self.report.warnings:
            self.report.warnings.append(text)
            self.console.warn(text)

    def lacks(self, message: str, fix: str) -> None:
        """This machine lacks something: an error, but only a warning in a dry run."""
        error = MachineError(message, fix)
        if not self.dry_run:
            raise error
        self.lacking.append(error)
        self.warn(f"{message}. {fix}")

    def require_tool(self, name: str) -> None:
        if not shutil.which(name):
            self.lacks(f"{name} is not on PATH", f"Install {name}.")

    def settle(self, name: str, value: object, source: str = "") -> None:
        """Record the value that a setting ended up with. `source` says how it was detected."""
        given = self.options.sources.get(name, "default")
        self.report.settings[name] = {"value": value, "source": source or given}

    def output_dir(self, default: Path) -> Path:
        folder = self.options.output_dir or default
        self.settle("output_dir", folder)
        return folder

    @contextmanager
    def stage(self, name: str) -> Iterator[None]:
        """One fold of the log. Stages inside it don't open their own."""
        if self._in_stage:
            yield
            return
        self._in_stage = True
        try:
            with self.console.fold(name):
                yield
        finally:
            self._in_stage = False

    def record(self, step: Step) -> None:
        self.report.steps.append(step)
        settings = (f"{name}={shlex.quote(value)}" for name, value in step.env.items())
        line = " ".join(["  $", *settings, shlex.join(step.argv)])
        if self.dry_run:
            self.console.say(line)
        else:
            self.console.log(line + "\n")

    def run(
        self,
        name: str,
        argv: run.Argv,
        env: run.Env | None = None,
        cwd: Path | None = None,
        started: run.Process | None = None,
    ) -> None:
        """Run one step, or finish it if `started`; a dry run only prints it.

        Raises CommandError if it fails.
        """
        step = Step(name, [str(word) for word in argv], dict(env or {}))
        findings = Findings()

        def sink(text: str) -> None:
            findings.feed(text)
            self.console.tool_output(text)

        with self.stage(name):
            self.record(step)
            if self.dry_run:
                return
            step.status, began = "failed", time.monotonic()
            try:
                status = run.follow(started or run.start(argv, env, cwd), sink)
            finally:
                step.seconds = round(time.monotonic() - began, 3)
        if status in (-9, 137):
            findings.exhausted = MEMORY
        if status != 0:
            tool = Path(argv[0]).name
            raise CommandError(f"{name} failed: {tool} exited with status {status}", findings)
        step.status = "ok"
