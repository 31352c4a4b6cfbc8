"""Run the long step of any build: size it, cache it and retry it."""

import math
import os
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from kernsmith.compile import accounts
from kernsmith.compile.history import History, Progress
from kernsmith.compile.launching import Launcher
from kernsmith.environment import Environment
from kernsmith.runtime import machine
from kernsmith.runtime.diagnose import CommandError, out_of_memory
from kernsmith.runtime.process import Command
from kernsmith.settings.options import detected

# Peak memory of one compiler process, in GiB.
PLAIN_GIB, TORCH_GIB, TEMPLATE_GIB = 1.0, 2.0, 4.0


@dataclass(frozen=True)
class Compilation:
    """A command that compiles many files through the launcher."""

    name: str
    command: Callable[[int], Command]  # For a number of jobs.
    base: Path  # Another copy of this tree should hit the cache.
    gib_each: float
    cuda_files: int = 0  # If known.
    objects: Path | None = None  # Where someone else's build puts them, if that starts empty.
    due: list[str] | None = None  # Its outputs, if kernsmith knows them.
    sets_archs: bool = False  # In place of those that the build's own files name.

    @property
    def usual_peak(self) -> int:
        return int(self.gib_each * machine.GIB)


@dataclass(frozen=True)
class Budget:
    """Jobs at once, and nvcc threads in each. Every thread is a compiler with its own memory."""

    jobs: int
    threads: int = 1

    @classmethod
    def split(cls, compilers: int, files: int, archs: int) -> "Budget":
        """Spare cores go to threads only when there are too few files to fill them."""
        threads = max(1, min(archs, compilers // files)) if files else 1
        return cls(max(1, compilers // threads), threads)

    def halved(self) -> "Budget | None":
        if self.threads > 1:
            return Budget(self.jobs, self.threads // 2)
        return Budget(self.jobs // 2) if self.jobs > 1 else None


def _budget(
    environment: Environment, job: Compilation, peaks: list[int], cluster_cores: int | None
) -> Budget:
    """Jobs are sized for the lightest of the `peaks`; the launcher holds back heavier files."""
    runner, options, archs = environment.runner, environment.options, environment.toolchain.archs
    resources, gibs = machine.resources(), [peak / machine.GIB for peak in peaks] or [job.gib_each]
    fitting, heavy = resources.compilers(min(gibs)), resources.compilers(max(gibs))
    compilers = options.jobs or fitting
    if cluster_cores and not options.jobs:
        # sccache sends out all of a file's archs at once. Preprocessing and fallbacks run here,
        # so this machine's size still sets a ceiling.
        files = math.ceil(cluster_cores / max(1, len(archs)))
        budget = Budget(min(files, 8 * fitting), options.nvcc_threads or 1)
    elif options.nvcc_threads and options.jobs:
        budget = Budget(options.jobs, options.nvcc_threads)
    elif options.nvcc_threads:
        threads = min(options.nvcc_threads, compilers)
        budget = Budget(compilers // threads, threads)
    else:
        budget = Budget.split(compilers, job.cuda_files, min(len(archs), options.jobs or heavy))
    if budget.jobs * budget.threads > fitting and not cluster_cores:
        runner.warn(
            f"{budget.jobs * budget.threads} compilers at once is more than the {fitting} "
            "that this machine's cores and memory allow"
        )
    sized = detected("sccache-dist" if cluster_cores else "cores and memory")
    for name, value in (("jobs", budget.jobs), ("nvcc_threads", budget.threads)):
        runner.note_setting(name, value, options.sources[name] if options.is_given(name) else sized)
    return budget


def compile(environment: Environment, job: Compilation) -> None:
    runner, cache, launcher = environment.runner, environment.cache, Launcher(environment)
    runner.do(launcher.clear_journal)
    runner.do(cache.start)
    if runner.do(lambda: cache.is_too_old):
        runner.warn("ccache before 4.7 never hits on a CUDA source. Update it")
    cluster_cores, before = runner.do(cache.cluster_cores), runner.do(cache.server_counts)
    history = History(launcher)
    objects = (each for each in job.due or () if each.endswith(".o"))
    peaks = [history.peaks.get(each) or job.usual_peak for each in objects]
    budget = _budget(environment, job, peaks or [*history.peaks.values()], cluster_cores)
    is_unbounded = bool(cluster_cores or environment.options.jobs)
    try:
        while smaller := _attempt(launcher, job, budget, history, is_unbounded):
            budget = smaller
            retry = f"Retrying with {budget.jobs} job(s), {budget.threads} thread(s)"
            runner.warn(f"{out_of_memory().text} {retry}")
    finally:
        if (journal := runner.do(launcher.journal)) is not None:
            accounts.record_steps(runner, journal)
            if cache.kind != "sccache":  # Its server does the work, unseen.
                history.learn(journal)
            counts = cache.server_counts() - (before or Counter())
            if cache.kind != "none":
                accounts.record_cache(
                    runner, cache.kind, journal, counts, cluster_cores is not None
                )
                accounts.warn_of_bypass(runner, journal, counts["uncached"], job.objects)
            accounts.advise(runner, journal)


def _attempt(
    launcher: Launcher, job: Compilation, budget: Budget, history: History, is_unbounded: bool
) -> Budget | None:
    """Returns a smaller budget if memory ran out."""
    runner, memory = launcher.environment.runner, machine.resources().memory
    memory = 1 << 62 if is_unbounded else memory // budget.threads
    limits: dict[str, object] = {"jobs": budget.jobs, "memory": memory}
    limits |= {"peaks": history.peaks, "usual_peak": job.usual_peak}
    runner.do(launcher.configure, job.base, job.sets_archs, **limits)
    sizes = dict.fromkeys(("MAX_JOBS", "CMAKE_BUILD_PARALLEL_LEVEL"), str(budget.jobs))
    if budget.threads > 1:  # Kept off the command line, where a new count would rebuild everything.
        appended = os.environ.get("NVCC_APPEND_FLAGS", "")
        sizes["NVCC_APPEND_FLAGS"] = f"{appended} --threads={budget.threads}".strip()
    # A cache that a project puts in front of the launcher would not see what that rewrites.
    command = job.command(budget.jobs).with_env(
        **sizes, CCACHE_DISABLE="1", TORCH_NO_COMPILER_WRAPPER="1"
    )
    try:
        runner.run(job.name, command, Progress(launcher, history, job.due, budget.jobs))
    except CommandError as error:
        if error.findings.exhausted is out_of_memory() and (smaller := budget.halved()):
            return smaller
        raise
    return None
