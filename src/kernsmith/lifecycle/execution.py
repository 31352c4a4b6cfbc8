"""A build from its request to its report, for every front door."""

import re
import signal
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kernsmith.errors import KernsmithError, MachineError, from_os_error
from kernsmith.lifecycle.build import Build, Prepared
from kernsmith.runtime import storage
from kernsmith.runtime.console import Console
from kernsmith.runtime.report import Report, check_replaceable, is_stream
from kernsmith.runtime.runner import DryRunner, Runner
from kernsmith.settings import options as settings
from kernsmith.settings.options import Options, Request

FAILED, INTERRUPTED = 1, 130


@dataclass(frozen=True)
class Recipe:
    name: str
    options: type[Options] = Options
    run: Callable[[Build, Any], None] = lambda build, options: None
    work_folder: Callable[[Any], Path] | None = None  # If not under the root.
    unsafe: str = ""  # Its tools can't take these in a path.

    @property
    def summary(self) -> str:
        return self.run.__doc__ or ""

    def takes(self, path: Path) -> bool:
        return not any(letter in str(path) for letter in self.unsafe)

    def work(self, options: Options) -> Path:
        if self.work_folder and not options.work_dir:
            folder = self.work_folder(options)
        else:
            name = re.sub(r"[^\w.-]+", "-", self.name).strip("-.")
            folder = (options.work_dir or options.root / ".kernsmith") / name
        if not self.takes(folder):
            folder = storage.cached_work(options.root) / f"{self.name}-{storage.digest(folder)}"
            storage.check_path(folder, self.unsafe, self.name)
        return folder


RECIPES: dict[str, Recipe] = {}


def recipe(options: type[Options], **more: Any) -> Callable[[Callable[[Build, Any], None]], Recipe]:
    """Register a function as a built-in build of the same name."""
    return lambda run: RECIPES.setdefault(run.__name__, Recipe(run.__name__, options, run, **more))


def all_options() -> Mapping[str, type[Options]]:
    return {name: each.options for name, each in RECIPES.items()}


def new_build(recipe: Recipe, options: Options, runner: Runner, request: Request) -> Build:
    for name in settings.declared(recipe.options):
        runner.note_setting(name, getattr(options, name), options.sources[name])
    work = recipe.work(options)
    runner.note_setting("work_dir", work, options.sources["work_dir"])
    session = request.session if request.session and recipe.takes(request.session) else None
    return Build(runner, options, work, session, request.only_prepares)


@contextmanager
def running(recipe: Recipe, request: Request) -> Iterator[Build]:
    """Whatever happens in the block is shown and reported. A failure is then raised again."""
    console, report, began = Console(), Report(recipe.name), time.monotonic()
    report_path: Path | None = None
    failure: BaseException | None = None
    try:
        with _signals_as_interrupts(), ExitStack() as held:
            if wanted := settings.report_path(recipe.name, request):
                check_replaceable(wanted)
                report_path = wanted
                if wanted.exists() and not is_stream(wanted):
                    report.write(wanted)  # Even a build that is killed leaves no earlier "ok".
            options = settings.resolve(recipe.name, recipe.options, request, all_options())
            console.live &= not options.verbose
            runner = (DryRunner if options.dry_run else Runner)(console, report)
            build = new_build(recipe, options, runner, request)
            held.enter_context(runner.working_in(build.work))
            if build.session:
                held.enter_context(runner.lock(build.session, "another session"))
            build.ledger.load()
            held.callback(runner.do, build.ledger.save)
            yield build
        report.status = runner.outcome
    except Prepared:
        report.status = "planned"
    except OSError as error:
        failure = from_os_error(error)
    except UnicodeEncodeError as error:
        problem = f"this locale's {error.encoding} can't hold {error.object[error.start]!a}"
        failure = MachineError(problem, "Set PYTHONUTF8=1, or choose a UTF-8 locale.")
    except BaseException as error:
        failure = error

    _summarise(console, report, time.monotonic() - began)
    if failure:
        shown = _as_error(failure)
        report.error = {
            name: getattr(shown, name) for name in ("message", "cause", "fix", "details")
        }
        console.error(shown, report.log)
    try:
        if report_path:
            report.write(report_path)
    except OSError as error:
        console.error(from_os_error(error))
        failure = failure or from_os_error(error)
    console.close()
    if failure:
        raise failure


def _as_error(failure: BaseException) -> KernsmithError:
    if isinstance(failure, KeyboardInterrupt):
        return KernsmithError("interrupted", "Run it again to resume.")
    return failure if isinstance(failure, KernsmithError) else KernsmithError(repr(failure))


def execute(recipe: Recipe, request: Request) -> Report:
    with running(recipe, request) as build:
        recipe.run(build, build.options)
    return build.report


@contextmanager
def _signals_as_interrupts() -> Iterator[None]:
    # A signal that is ignored, as under nohup, stays ignored. Only the main thread gets signals.
    stopping = [s for s in (signal.SIGTERM, signal.SIGHUP) if signal.getsignal(s) != signal.SIG_IGN]
    stopping *= threading.current_thread() is threading.main_thread()
    before = {number: signal.signal(number, signal.default_int_handler) for number in stopping}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def _summarise(console: Console, report: Report, seconds: float) -> None:
    if report.status == "planned" and not report.settings["dry_run"]["value"]:
        console.success(f"{report.command}: prepared, and nothing built.")
        return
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
    unchecked = dict.fromkeys(what for each in report.artifacts for what in each.unchecked)
    lines += [f"not checked: {what}" for what in unchecked]
    if cache := report.cache:
        remote = f", {cache['remote']} compiled remotely" if "remote" in cache else ""
        lines.append(f"{cache['kind']}: {cache['hits']} hits, {cache['misses']} misses{remote}")
    compiles = [step for step in report.steps if step.name.startswith(("compile ", "link "))]
    if slowest := sorted(compiles or report.steps, key=lambda step: -step.seconds)[:3]:
        times = (f"{step.name.rpartition('/')[2]} {step.seconds:.1f} s" for step in slowest)
        lines.append(f"slowest: {', '.join(times)}")
    if lines := lines + report.advice:
        console.say("\n".join(lines))
        console.step_summary(f"{report.command}: {report.status}", "\n".join(lines))
    if report.status == "ok":
        console.success(f"{report.command}: done and checked in {seconds:.1f} s.")
