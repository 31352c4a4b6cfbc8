"""Run the long step of any build: size it, cache it, retry it, and account for it."""

from __future__ import annotations

import math
import os
import tempfile
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from kernsmith import machine, run
from kernsmith.build import Build
from kernsmith.diagnose import MEMORY, CommandError
from kernsmith.errors import MachineError
from kernsmith.machine import Budget
from kernsmith.report import Step
from kernsmith.toolchain import Toolchain

# Peak memory of one compiler process, in GiB.
PLAIN_GIB, TORCH_GIB, TEMPLATE_GIB = 1.0, 2.0, 4.0
MANY_FILES = 1 << 30


@dataclass(frozen=True)
class Work:
    """A command that compiles through ninja, directly or not."""

    name: str
    argv: Callable[[int], run.Argv]  # For a number of jobs.
    ninja_dir: Path  # Where its .ninja_log lies.
    base: Path  # Another copy of this tree should hit the cache.
    gib_each: float
    cuda_files: int = MANY_FILES
    env: run.Env = field(default_factory=dict)
    cwd: Path | None = None
    torch: str = ""  # Its identity.
    commands: Mapping[str, list[str]] = field(default_factory=dict)  # By output, where known.


def plan(build: Build, toolchain: Toolchain, work: Work, cluster_cores: int | None) -> Budget:
    options = build.options
    fitting = machine.resources().compilers(work.gib_each)
    compilers = options.jobs or fitting
    if cluster_cores and not options.jobs:
        # sccache sends out all of a file's archs at once. Preprocessing and fallbacks run here,
        # so this machine's size still sets a ceiling.
        files = math.ceil(cluster_cores / max(1, len(toolchain.archs)))
        budget = Budget(min(files, 8 * fitting), options.nvcc_threads or 1)
    elif options.nvcc_threads and options.jobs:
        budget = Budget(options.jobs, options.nvcc_threads)
    elif options.nvcc_threads:
        threads = min(options.nvcc_threads, compilers)
        budget = Budget(compilers // threads, threads)
    else:
        budget = Budget.split(compilers, work.cuda_files, len(toolchain.archs))
    if budget.jobs * budget.threads > fitting and not cluster_cores:
        build.warn(
            f"{budget.jobs * budget.threads} compilers at once is more than the {fitting} "
            "that this machine's cores and memory allow"
        )
    detected = "detected: sccache-dist" if cluster_cores else "detected: cores and memory"
    build.settle("jobs", budget.jobs, "" if options.jobs else detected)
    build.settle("nvcc_threads", budget.threads, "" if options.nvcc_threads else detected)
    return budget


def compile(build: Build, toolchain: Toolchain, work: Work) -> None:
    cache = toolchain.cache
    env = {**work.env, **cache.env(work.base, toolchain.identity + work.torch, build.work)}
    if build.dry_run:
        _attempt(build, work, env, plan(build, toolchain, work, None))
        return
    cache.start(build.work)
    cluster_cores = cache.cluster_cores()
    budget = plan(build, toolchain, work, cluster_cores)
    counts_before, log_before = cache.counts(build.work), _ninja_log(work.ninja_dir)
    try:
        while True:
            try:
                _attempt(build, work, env, budget)
                return
            except CommandError as error:
                if error.findings.exhausted is not MEMORY:
                    _blame_launcher(toolchain, env, error)
                    raise
                if not (smaller := budget.halved()):
                    raise
                budget = smaller
                build.warn(
                    f"{MEMORY.text} Retrying with {budget.jobs} job(s), {budget.threads} thread(s)"
                )
    finally:
        _record_edges(build, work, log_before)
        _record_cache(build, cache.kind, cache.counts(build.work) - counts_before, cluster_cores)


def _attempt(build: Build, work: Work, env: dict[str, str], budget: Budget) -> None:
    sizes = dict.fromkeys(("MAX_JOBS", "CMAKE_BUILD_PARALLEL_LEVEL"), str(budget.jobs))
    if budget.threads > 1:  # Kept off the command line, where a new count would rebuild everything.
        appended = os.environ.get("NVCC_APPEND_FLAGS", "")
        sizes["NVCC_APPEND_FLAGS"] = f"{appended} --threads={budget.threads}".strip()
    build.run(work.name, work.argv(budget.jobs), {**env, **sizes}, work.cwd)


def _blame_launcher(toolchain: Toolchain, env: run.Env, error: CommandError) -> None:
    """Raise a better error if the launcher fails on an empty file that nvcc alone compiles."""
    launcher = toolchain.cache.launcher
    if not launcher or toolchain.kind != "nvcc":
        return
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "empty.cu").touch()
        nvcc = [str(toolchain.compiler), "-ccbin", str(toolchain.cxx.path)]
        nvcc += ["-MD", "-MF", "empty.d", "-c", "empty.cu", "-o", "empty.o"]
        quiet = {**env, "CCACHE_STATSLOG": os.devnull}
        broken = run.capture([*launcher, *nvcc], quiet, Path(folder)).status != 0
        if broken and run.capture(nvcc, env, Path(folder)).status == 0:
            raise MachineError(
                f"{launcher[0]} doesn't work with nvcc {toolchain.version}",
                f"Pass --cache none, or update {toolchain.cache.kind}.",
                details=error.details,
            )


def _ninja_log(folder: Path) -> dict[str, list[str]]:
    """For each output: its start, end and time stamp."""
    log = folder / ".ninja_log"
    lines = os.fsdecode(log.read_bytes()).splitlines() if log.exists() else []
    return {row[3]: row[:3] for row in (line.split("\t") for line in lines) if len(row) == 5}


def _record_edges(build: Build, work: Work, before: dict[str, list[str]]) -> None:
    for output, row in _ninja_log(work.ninja_dir).items():
        if row != before.get(output) and output.endswith((".o", ".so", ".gch")):
            verb = "link" if output.endswith(".so") else "compile"
            seconds = (int(row[1]) - int(row[0])) / 1000
            argv = work.commands.get(output, [])
            build.report.steps.append(Step(f"{verb} {output}", argv, {}, "ok", seconds))


def _record_cache(build: Build, kind: str, counts: Counter[str], cluster_cores: int | None) -> None:
    if kind == "none":
        return
    totals = build.report.cache
    for name in ("hits", "misses", *(() if cluster_cores is None else ("remote", "fallback"))):
        totals[name] = totals.get(name, 0) + counts[name]
    totals["kind"] = kind
    if cluster_cores is not None and (
        counts["fallback"] or (counts["misses"] and not counts["remote"])
    ):
        build.warn(
            f"sccache-dist fell back to local compiles, and ran {counts['remote']} remotely. "
            "Check the cluster with `sccache --dist-status`"
        )
