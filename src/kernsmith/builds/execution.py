"""Run a build from its request to its report, whether the command, nox or invoke starts it."""

import shlex
import signal
import sys
import threading
import time
import traceback
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from kernsmith.builds import context as contexts
from kernsmith.builds.build import Build
from kernsmith.builds.caller import Caller
from kernsmith.builds.plan import PreparedOnly
from kernsmith.builds.summary import summarise
from kernsmith.core.errors import KernsmithError, translated
from kernsmith.core.runtime.console import Console
from kernsmith.core.runtime.report import Report, check_replaceable, is_stream
from kernsmith.core.runtime.runner import DryRunner, Runner
from kernsmith.core.settings import resolving
from kernsmith.core.settings.options import Options
from kernsmith.core.settings.resolving import Invocation

EXIT_FAILED = 1
EXIT_INTERRUPTED = 130


@contextmanager
def running(
    name: str,
    kind: type[Options],
    request: Invocation,
    caller: Caller,
    commands: Mapping[str, type[Options]],
) -> Iterator[Build[Any]]:
    """Give the block a Build, and show and report whatever happens. A failure is raised again.

    `commands` has the options of each build that may have a table in pyproject.toml.
    """
    console = Console()
    report = Report(name)
    began = time.monotonic()
    report_path = None
    failure: BaseException | None = None
    try:
        with _signals_as_interrupts(), ExitStack() as held:
            held.callback(caller.variables.restore)
            caller.variables.apply()
            report_path = _claim_report(name, request, report)
            options = resolving.resolve(name, kind, request, commands)
            console.live &= not options.verbose
            runner = DryRunner(console, report) if options.dry_run else Runner(console, report)
            work = contexts.work_folder(name, options)
            context = held.enter_context(
                contexts.opened(
                    runner, options, work, caller.venv, only_prepares=caller.only_prepares
                )
            )
            context.ledger.protected = caller.published_by_others()
            build: Build[Any] = Build(context, caller)
            with _ending_a_dry_run(build, caller):
                yield build
                build.finish()
        report.status = runner.outcome
    except PreparedOnly:
        report.status = "planned"
    except BaseException as error:
        failure = translated(error)

    caller.note_published(report.artifacts)
    if failure and caller.is_clean_exit(failure):
        report.status = "skipped"
    summarise(console, report, time.monotonic() - began, publishes=not kind.command_name)
    if failure and report.status != "skipped":
        _show_failure(console, report, failure)
    try:
        if report_path:
            report.write(report_path)
    except OSError as error:
        unwritten = translated(error)
        _show_failure(console, report, unwritten)
        failure = failure or unwritten
    console.close()
    if failure:
        raise failure


@contextmanager
def _ending_a_dry_run(build: Build[Any], caller: Caller) -> Iterator[None]:
    """End a dry run where the session's own code needs a file that a real run would have made."""
    try:
        yield
    except Exception as error:
        lacks_a_file = isinstance(error, OSError | ImportError) or caller.is_failed_command(error)
        path = Path(getattr(error, "filename", None) or "").absolute()
        follows_a_step = bool(build.report.steps) or path.is_relative_to(build.work)
        if not (build.options.dry_run and lacks_a_file and follows_a_step) or _is_from_kernsmith(
            error
        ):
            raise
        reason = str(error).strip().partition("\n")[0] or type(error).__name__
        if argv := getattr(error, "argv", None):  # plumbum's first line has only the status.
            reason = f"`{shlex.join(map(str, argv))}` has failed"
        build.warn(
            f"the dry run ends here, as the session's own code may need what it has skipped: {reason}"
        )


def _is_from_kernsmith(error: Exception) -> bool:
    """Tell whether the last code outside the standard library, on the way to an error, is ours."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    packages = [str(frame.f_globals.get("__name__")).partition(".")[0] for frame in frames]
    return [name for name in packages if name not in sys.stdlib_module_names][-1] == "kernsmith"


def _claim_report(name: str, request: Invocation, report: Report) -> Path | None:
    """Return the report's path. It is written at once, so that a kill leaves no earlier "ok"."""
    path = resolving.report_path(name, request)
    if path:
        check_replaceable(path)
        if path.exists() and not is_stream(path):
            report.write(path)
    return path


def _show_failure(console: Console, report: Report, failure: BaseException) -> None:
    """Report a failure, and show it unless it is nox's, invoke's or Python's to show."""
    if isinstance(failure, KeyboardInterrupt):
        failure = KernsmithError("interrupted", "Run it again to resume.")
    error = failure if isinstance(failure, KernsmithError) else KernsmithError(repr(failure))
    report.error = {name: getattr(error, name) for name in ("message", "cause", "fix", "details")}
    if error is failure:
        console.error(error, report.log)


@contextmanager
def _signals_as_interrupts() -> Iterator[None]:
    """Treat TERM and HUP like Ctrl-C. One that is ignored, as under nohup, stays ignored."""
    handlers = {}
    if threading.current_thread() is threading.main_thread():  # No other gets signals.
        for number in (signal.SIGTERM, signal.SIGHUP):
            if signal.getsignal(number) != signal.SIG_IGN:
                handlers[number] = signal.signal(number, signal.default_int_handler)
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
