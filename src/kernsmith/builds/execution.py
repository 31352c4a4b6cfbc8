"""Run a build from its request to its report, for every front door."""

import signal
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from kernsmith.builds.build import Build
from kernsmith.builds.plan import PreparedOnly, Workspace
from kernsmith.builds.recipe import Recipe, all_options
from kernsmith.builds.summary import summarise
from kernsmith.core.errors import KernsmithError, MachineError, from_os_error
from kernsmith.core.runtime.console import Console
from kernsmith.core.runtime.report import Report, check_replaceable, is_stream
from kernsmith.core.runtime.runner import DryRunner, Runner
from kernsmith.core.settings import resolving
from kernsmith.core.settings.options import Options, declared
from kernsmith.core.settings.resolving import Request

EXIT_FAILED = 1
EXIT_INTERRUPTED = 130


def execute(recipe: Recipe, request: Request) -> Report:
    """Run a built-in build."""
    with running(recipe, request) as build:
        recipe.run(build, build.options)
    return build.report


@contextmanager
def opened(recipe: Recipe, options: Options, runner: Runner, request: Request) -> Iterator[Build]:
    """Give the block a Build, with its work folder locked."""
    for name in declared(recipe.options):
        runner.note_setting(name, getattr(options, name), options.sources[name])
    work = recipe.work(options)
    runner.note_setting("work_dir", work, options.sources["work_dir"])
    session = request.session if request.session and recipe.can_take(request.session) else None
    build = Build(runner, options, Workspace(work, session, request.only_prepares))
    with ExitStack() as held:
        held.enter_context(runner.working_in(work))
        if session:
            held.enter_context(runner.lock(session, "another session"))
        held.callback(runner.do, build.ledger.save)
        yield build


@contextmanager
def running(recipe: Recipe, request: Request) -> Iterator[Build]:
    """Show and report whatever happens in the block. A failure is then raised again."""
    console = Console()
    report = Report(recipe.name)
    began = time.monotonic()
    report_path = None
    failure: BaseException | None = None
    try:
        with _signals_as_interrupts():
            report_path = _claim_report(recipe, request, report)
            options = resolving.resolve(recipe.name, recipe.options, request, all_options())
            console.live &= not options.verbose
            runner = DryRunner(console, report) if options.dry_run else Runner(console, report)
            with opened(recipe, options, runner, request) as build:
                yield build
        report.status = runner.outcome
    except PreparedOnly:
        report.status = "planned"
    except BaseException as error:
        failure = translated(error)

    summarise(console, report, time.monotonic() - began)
    if failure:
        _show_failure(console, report, failure)
    try:
        if report_path:
            report.write(report_path)
    except OSError as error:
        console.error(from_os_error(error))
        failure = failure or from_os_error(error)
    console.close()
    if failure:
        raise failure


def _claim_report(recipe: Recipe, request: Request, report: Report) -> Path | None:
    """Return the report's path. It is written at once, so that a kill leaves no earlier "ok"."""
    path = resolving.report_path(recipe.name, request)
    if path:
        check_replaceable(path)
        if path.exists() and not is_stream(path):
            report.write(path)
    return path


def translated(error: BaseException) -> BaseException:
    """Turn the errors that the machine can cause anywhere into ones with a fix."""
    if isinstance(error, OSError):
        return from_os_error(error)
    if isinstance(error, UnicodeEncodeError):
        problem = f"this locale's {error.encoding} can't hold {error.object[error.start]!a}"
        return MachineError(problem, "Set PYTHONUTF8=1, or choose a UTF-8 locale.")
    return error


def _show_failure(console: Console, report: Report, failure: BaseException) -> None:
    if isinstance(failure, KernsmithError):
        error = failure
    elif isinstance(failure, KeyboardInterrupt):
        error = KernsmithError("interrupted", "Run it again to resume.")
    else:
        error = KernsmithError(repr(failure))
    report.error = {name: getattr(error, name) for name in ("message", "cause", "fix", "details")}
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
