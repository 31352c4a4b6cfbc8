"""Run one recipe from start to end, for every front door."""

from __future__ import annotations

import signal
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from kernsmith import cmake, run, storage
from kernsmith import options as settings
from kernsmith.build import Build
from kernsmith.console import Console
from kernsmith.errors import KernsmithError, from_os_error
from kernsmith.recipes import OPTIONS
from kernsmith.recipes.recipe import Recipe
from kernsmith.report import Report

OK, FAILED, INTERRUPTED = 0, 1, 130


def new_build(
    recipe: Recipe[Any, Any], flags: Mapping[str, Any], cwd: Path, console: Console, report: Report
) -> Build:
    options = settings.resolve(recipe.name, recipe.options, flags, cwd, OPTIONS)
    build = Build(options, recipe.work_folder(options), console, report)
    for name in settings.declared(recipe.options):
        build.settle(name, getattr(options, name))
    build.settle("work_dir", build.work)
    return build


def execute(
    recipe: Recipe[Any, Any], flags: Mapping[str, Any], cwd: Path, session_venv: Path | None = None
) -> int:
    """Build, write the report whatever happens, and return the exit status."""
    console, report, started = Console(), Report(recipe.name), time.monotonic()
    report_path = settings.absolute(Path(flags["report"]), cwd) if flags.get("report") else None
    status = FAILED
    try:
        with _signals_as_interrupts(), ExitStack() as held:
            build = new_build(recipe, flags, cwd, console, report)
            report_path = build.options.report
            if session_venv and (not recipe.runs_cmake or cmake.can_take(session_venv)):
                build.session_venv = session_venv
            console.live &= not build.options.verbose
            if not build.dry_run:
                held.enter_context(_workspace(build))
            recipe.run(build, build.options, recipe.prepare(build, build.options))
        report.status, status = "planned" if build.dry_run else "ok", OK
    except KernsmithError as error:
        failure = error
    except OSError as error:
        failure = from_os_error(error)
    except KeyboardInterrupt:
        failure, status = KernsmithError("interrupted", "Run it again to resume."), INTERRUPTED

    _summarise(console, report, time.monotonic() - started)
    if status != OK:
        fields = ("message", "cause", "fix", "details")
        report.error = {name: getattr(failure, name) for name in fields}
        console.error(failure, report.log)
    if report_path:
        try:
            report.write(report_path)
        except OSError as error:
            console.error(from_os_error(error))
            status = status or FAILED
    console.close()
    return status


@contextmanager
def _signals_as_interrupts() -> Iterator[None]:
    # A signal that is ignored, as under nohup, stays ignored.
    stopping = [s for s in (signal.SIGTERM, signal.SIGHUP) if signal.getsignal(s) != signal.SIG_IGN]
    before = {number: signal.signal(number, signal.default_int_handler) for number in stopping}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


@contextmanager
def _workspace(build: Build) -> Iterator[None]:
    """Lock the work folder and the virtualenv, keep a log, and leave no process behind."""

    def wait() -> None:
        build.say(f"Waiting for another {build.report.command} build to finish...")

    storage.claim(build.work)
    with ExitStack() as held:
        lock = held.enter_context(storage.locked(build.work, wait))
        storage.claim(build.work)  # `kernsmith clean` may have been the one that we waited for.
        if build.session_venv:
            held.enter_context(storage.locked(build.session_venv, wait))
        log = build.work / "build.log"
        build.console.open_log(log)
        build.report.log = str(log)
        held.enter_context(run.reaping(lock))
        yield


def _summarise(console: Console, report: Report, seconds: float) -> None:
    if report.status == "planned":
        console.say("Settings:")
        for name, setting in report.settings.items():
            if (value := setting["value"]) not in (None, (), ""):
                shown = " ".join(value) if type(value) is tuple else value
                console.say(f"  {name} = {shown}  ({setting['source']})")
        console.success("Dry run: nothing was changed.")
        return
    lines = [
        f"{each.path}  {each.bytes:,} bytes  {' '.join(each.archs)}".rstrip()
        for each in report.artifacts
    ]
    if cache := report.cache:
        remote = f", {cache['remote']} compiled remotely" if "remote" in cache else ""
        lines.append(f"{cache['kind']}: {cache['hits']} hits, {cache['misses']} misses{remote}")
    compiles = [step for step in report.steps if step.name.startswith(("compile ", "link "))]
    if slowest := sorted(compiles or report.steps, key=lambda step: -step.seconds)[:3]:
        times = (f"{step.name.rpartition('/')[2]} {step.seconds:.1f} s" for step in slowest)
        lines.append(f"slowest: {', '.join(times)}")
    if lines:
        console.say("\n".join(lines))
        console.step_summary(f"{report.command}: {report.status}", "\n".join(lines))
    if report.status == "ok":
        console.success(f"{report.command}: done and checked in {seconds:.1f} s.")
