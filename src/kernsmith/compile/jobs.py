"""Decide how many compilers run at once, from the cores, the memory and what files took before."""

import math
from dataclasses import dataclass

from kernsmith.core import limits
from kernsmith.core.runtime import machine
from kernsmith.core.settings.options import detected
from kernsmith.toolchain.environment import BuildEnvironment

# The peak memory of one compiler process, in GiB, until a file's own has been measured.
PLAIN_GIB = 1.0
TORCH_GIB = 2.0  # With lean headers, a torch project's file takes no more.
TEMPLATE_GIB = 4.0


@dataclass(frozen=True)
class Budget:
    """Jobs at once, and nvcc threads in each. Every thread is a compiler with its own memory."""

    jobs: int
    threads: int = 1

    def halved(self) -> "Budget | None":
        """Return a budget that takes half the memory, or None if this is the smallest."""
        if self.threads > 1:
            return Budget(self.jobs, self.threads // 2)
        return Budget(self.jobs // 2) if self.jobs > 1 else None


def choose_budget(
    environment: BuildEnvironment, peaks: list[int], cluster_cores: int | None
) -> Budget:
    """Size the jobs for the lightest of the `peaks`. The launcher holds back heavier files."""
    options = environment.options
    archs = len(environment.toolchain.archs)
    resources = machine.resources()
    fitting = resources.compilers(max(1, min(peaks)) / limits.GIB)
    compilers = options.jobs or fitting
    if cluster_cores and not options.jobs:
        # sccache sends out all of a file's archs at once. Preprocessing and fallbacks run here,
        # so this machine's size still sets a ceiling.
        files = math.ceil(cluster_cores / max(1, archs))
        budget = Budget(min(files, 8 * fitting), options.nvcc_threads or 1)
    elif options.nvcc_threads and options.jobs:
        budget = Budget(options.jobs, options.nvcc_threads)
    elif options.nvcc_threads:
        threads = min(options.nvcc_threads, compilers)
        budget = Budget(compilers // threads, threads)
    else:
        budget = Budget(compilers)

    runner = environment.runner
    if budget.jobs * budget.threads > fitting and not cluster_cores:
        runner.warn(
            f"{budget.jobs * budget.threads} compilers at once is more than the {fitting} "
            "that this machine's cores and memory allow"
        )
    sized = detected("sccache-dist" if cluster_cores else "cores and memory")
    for name, value in (("jobs", budget.jobs), ("nvcc_threads", budget.threads)):
        runner.note_setting(name, value, options.origins[name] if options.is_given(name) else sized)
    return budget
