"""Run the long step of any build: size it, cache it, retry it, and account for it."""

import math
import os
import tempfile
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from kernsmith.builders.launching import Entry, Launcher
from kernsmith.builders.pipeline import Environment
from kernsmith.errors import MachineError
from kernsmith.launcher.launch import SHOWN_BYTES
from kernsmith.runtime import machine, process
from kernsmith.runtime.diagnose import MEMORY, CommandError
from kernsmith.runtime.process import Command
from kernsmith.runtime.report import Step
from kernsmith.runtime.runner import Runner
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


def _budget(environment: Environment, job: Compilation, cluster_cores: int | None) -> Budget:
    runner, options, archs = environment.runner, environment.options, environment.toolchain.archs
    fitting = machine.resources().compilers(job.gib_each)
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
        budget = Budget.split(compilers, job.cuda_files, len(archs))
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
    runner.do(launcher.configure, job.base)
    runner.do(cache.start)
    cluster_cores, before = runner.do(cache.cluster_cores), runner.do(cache.server_counts)
    budget = _budget(environment, job, cluster_cores)
    try:
        while smaller := _attempt(environment, job, budget):
            budget = smaller
            runner.warn(
                f"{MEMORY.text} Retrying with {budget.jobs} job(s), {budget.threads} thread(s)"
            )
    finally:
        if (journal := runner.do(launcher.journal)) is not None:
            _record_steps(runner, journal)
            counts = cache.server_counts() - (before or Counter())
            if cache.kind != "none":
                _record_cache(runner, cache.kind, journal, counts, cluster_cores is not None)
                _warn_of_bypass(runner, journal, counts["uncached"], job.objects)


def _attempt(environment: Environment, job: Compilation, budget: Budget) -> Budget | None:
    """Returns a smaller budget if memory ran out."""
    sizes = dict.fromkeys(("MAX_JOBS", "CMAKE_BUILD_PARALLEL_LEVEL"), str(budget.jobs))
    if budget.threads > 1:  # Kept off the command line, where a new count would rebuild everything.
        appended = os.environ.get("NVCC_APPEND_FLAGS", "")
        sizes["NVCC_APPEND_FLAGS"] = f"{appended} --threads={budget.threads}".strip()
    # A ccache that a project puts in front of the launcher would not see what that rewrites.
    command = job.command(budget.jobs).with_env(**sizes, CCACHE_DISABLE="1")
    try:
        environment.runner.run(job.name, command)
    except CommandError as error:
        if error.findings.exhausted is not MEMORY:
            _blame_cache(environment, error)
        elif smaller := budget.halved():
            return smaller
        raise
    return None


def _blame_cache(environment: Environment, error: CommandError) -> None:
    """Raise a better error if the cache fails on an empty file that the compiler alone takes."""
    cache, tools = environment.cache, environment.toolchain
    if not cache.path or not tools.archs:
        return
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "empty.cu").touch()
        alone = tools.device_compiler()["-MD", "-MF", "empty.d", "-c", "empty.cu", "-o", "empty.o"]
        cached = process.program(cache.path)[process.describe(alone)[0]]
        if (
            process.ask(cached.with_cwd(folder)).status
            and not process.ask(alone.with_cwd(folder)).status
        ):
            raise MachineError(
                f"{cache.path} doesn't work with {tools.kind} {tools.version}",
                f"Pass --cache none, or update {cache.kind}.",
                details=error.details,
            )


def _record_steps(runner: Runner, journal: list[Entry]) -> None:
    for entry in journal:
        if entry["how"] != "reused" and not entry["status"]:
            name = f"{entry['verb']} {entry['output']}"
            runner.report.steps.append(Step(name, entry["argv"], {}, "ok", entry["seconds"]))
        for path in entry.get("edited", []):
            runner.warn(f"{path} changed while {entry['output']} was made from it: build again")
        log = Path(entry["record"]).with_suffix(".log")
        if log.exists() and log.stat().st_size > SHOWN_BYTES:
            runner.say(f"The rest of the output for {Path(entry['output']).name} is in the log.")
            with log.open("rb") as file:
                file.seek(SHOWN_BYTES)
                while block := file.read(SHOWN_BYTES) + file.readline(SHOWN_BYTES):
                    runner.console.log(block.decode(errors="replace"))
            log.unlink()


def _record_cache(
    runner: Runner, kind: str, journal: list[Entry], server: Counter[str], is_cluster: bool
) -> None:
    hows, totals = Counter(entry["how"] for entry in journal), runner.report.cache
    counts = server + Counter(hits=hows["hit"], misses=hows["miss"])
    for name in ("hits", "misses", *(("remote", "fallback") * is_cluster)):
        totals[name] = totals.get(name, 0) + counts[name]
    totals["kind"] = kind
    if is_cluster and (counts["fallback"] or (counts["misses"] and not counts["remote"])):
        runner.warn(
            f"sccache-dist fell back to local compiles, and ran {counts['remote']} remotely. "
            "Check the cluster with `sccache --dist-status`"
        )


def _warn_of_bypass(runner: Runner, journal: list[Entry], more: int, objects: Path | None) -> None:
    worked = [entry for entry in journal if not entry["status"]]
    reasons = {e["output"]: e["uncached"][0] for e in worked if e.get("uncached")}
    reasons |= {e["output"]: "it links too" for e in worked if e["verb"] == "link" and e["sources"]}
    seen = {Path(entry["output"]).name for entry in journal}
    for path in objects.rglob("*.o") if objects else ():
        if path.name not in seen and "CompilerId" not in str(path):
            reasons[str(path)] = "the project ran a compiler of its own"
    if reasons or more:
        example = "".join(f", such as {Path(k).name} ({v})" for k, v in [*reasons.items()][:1])
        runner.warn(f"{len(reasons) + more} compile(s) bypassed the cache{example}")
