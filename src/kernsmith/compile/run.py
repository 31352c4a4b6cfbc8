"""Run the long step of any build: size it, cache it, report on it and retry it."""

import os
from collections import Counter
from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path

from kernsmith.compile import reporting
from kernsmith.compile.history import History
from kernsmith.compile.jobs import Budget, choose_budget
from kernsmith.compile.launcher.protocol import LauncherSettings
from kernsmith.compile.launcher_setup import Launcher
from kernsmith.compile.progress import Progress
from kernsmith.core import limits
from kernsmith.core.runtime import machine
from kernsmith.core.runtime.diagnose import CommandError, out_of_memory
from kernsmith.core.runtime.process import Command
from kernsmith.toolchain.environment import BuildEnvironment

_UNLIMITED = 1 << 62


@dataclass(frozen=True, kw_only=True)
class Compilation:
    """A command that compiles many files through the launcher."""

    name: str
    command: Callable[[int], Command]  # For a number of jobs.
    settings: LauncherSettings
    gib_each: float
    objects: Path | None = None  # Where someone else's build puts them, if that starts empty.
    outputs: list[str] | None = None  # If kernsmith knows them.
    is_quiet: bool = False  # What the compilers print goes only to the log.
    # It is a command of the user's own, which may compile nothing. All its output is shown, and
    # the variables that it sets itself stay as they are.
    is_users: bool = False
    kept_variables: Collection[str] = ()


def run_compilation(environment: BuildEnvironment, job: Compilation) -> None:
    """Run the command. If memory runs out, go on with half the compilers."""
    runner = environment.runner
    cache = environment.cache
    launcher = Launcher(environment)
    runner.do(launcher.clear_journal)
    cluster_cores = start_cache(environment)
    counts_before = runner.do(cache.server_counts) or Counter()

    history = History(launcher.path)
    job.settings.peaks = history.peaks
    job.settings.seconds = {name: cost.seconds for name, cost in history.costs.items()}
    job.settings.usual_peak = int(job.gib_each * limits.GIB)
    objects = [name for name in job.outputs or history.peaks if name.endswith(".o")]
    peaks = [job.settings.peaks.get(name) or job.settings.usual_peak for name in objects]
    budget = choose_budget(environment, peaks or [job.settings.usual_peak], cluster_cores)
    limits_memory = not (cluster_cores or environment.options.jobs)
    try:
        while smaller := _attempt(launcher, job, budget, history, limits_memory=limits_memory):
            budget = smaller
            retry = f"Retrying with {budget.jobs} job(s), {budget.threads} thread(s)"
            runner.warn(f"{out_of_memory().text} {retry}")
        runner.do(launcher.drop_superseded, launcher.journal())
    finally:
        journal = runner.do(launcher.journal)
        if journal is not None:
            reporting.record_steps(runner, journal)
            if cache.kind != "sccache":  # Its server does the work, unseen.
                history.learn(journal)
            if cache.kind != "none" and (journal or not job.is_users):
                counts = cache.server_counts() - counts_before
                is_cluster = cluster_cores is not None
                reporting.record_cache(runner, cache.kind, journal, counts, is_cluster=is_cluster)
                reporting.warn_of_bypass(runner, journal, counts["uncached"], job.objects)


def start_cache(environment: BuildEnvironment) -> int | None:
    """Get the compiler cache ready, and return the cores of its cluster if it has one."""
    runner = environment.runner
    cache = environment.cache
    runner.do(cache.start)
    if runner.do(lambda: cache.is_too_old):
        runner.warn("ccache before 4.7 never hits on a CUDA source. Update it")
    return runner.do(cache.cluster_cores)


def apply_budget(
    launcher: Launcher, settings: LauncherSettings, budget: Budget, *, limits_memory: bool
) -> dict[str, str]:
    """Give the launcher its settings with this budget, and return the variables that tell the build."""
    settings.jobs = budget.jobs
    settings.threads = budget.threads
    settings.memory = machine.resources().memory // budget.threads if limits_memory else _UNLIMITED
    launcher.environment.runner.do(launcher.configure, settings)
    variables = {
        "MAX_JOBS": str(budget.jobs),
        "CMAKE_BUILD_PARALLEL_LEVEL": str(budget.jobs),
        # A cache that a project puts in front of the launcher would not see what that rewrites.
        "CCACHE_DISABLE": "1",
        "TORCH_NO_COMPILER_WRAPPER": "1",
    }
    if budget.threads > 1:  # Kept off the command line, where a new count would rebuild everything.
        appended = os.environ.get("NVCC_APPEND_FLAGS", "")
        variables["NVCC_APPEND_FLAGS"] = f"{appended} --threads={budget.threads}".strip()
    return variables


def _attempt(
    launcher: Launcher, job: Compilation, budget: Budget, history: History, *, limits_memory: bool
) -> Budget | None:
    """Run the command once. Return a smaller budget if memory ran out."""
    environment = launcher.environment
    variables = apply_budget(launcher, job.settings, budget, limits_memory=limits_memory)
    variables = {name: text for name, text in variables.items() if name not in job.kept_variables}
    progress = Progress(launcher, history, job.outputs, job.settings, is_quiet=job.is_quiet)
    if job.is_users:
        progress.hide = None
    try:
        environment.runner.run(job.name, job.command(budget.jobs).with_env(**variables), progress)
    except CommandError as error:
        # Only a compiler's death is mended by fewer jobs, and a user's command may not bear repeating.
        may_retry = not job.is_users or any(entry.status for entry in launcher.journal())
        if error.diagnosis.exhausted is out_of_memory() and may_retry and budget.halved():
            return budget.halved()
        raise
    return None
