"""ccache and sccache: which one, its settings, and what it did."""

from __future__ import annotations

import json
import os
import shutil
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kernsmith import run
from kernsmith.build import Build

HOW_TO_GET = "Install ccache: `apt install ccache`, or `conda install -c conda-forge ccache`."


@dataclass(frozen=True)
class Cache:
    kind: str = "none"
    launcher: tuple[str, ...] = ()

    def env(self, base: Path, identity: str, work: Path) -> dict[str, str]:
        """Settings under which a copy of the tree `base` hits, and another toolchain misses."""
        if self.kind != "ccache":
            return {"CCACHE_DISABLE": "1"}  # Some projects pick ccache up on their own.
        sloppy = [os.environ.get("CCACHE_SLOPPINESS"), "include_file_ctime"]  # uv links files.
        return {
            "CCACHE_BASEDIR": str(base),
            "CCACHE_NOHASHDIR": "1",
            # Else ccache goes by `nvcc -E`, which shows one arch and hides edits to the others.
            "CCACHE_DEPEND": "1",
            "CCACHE_COMPILERCHECK": f"string:{identity}",
            "CCACHE_SLOPPINESS": ",".join(filter(None, sloppy)),
            "CCACHE_STATSLOG": str(work / "ccache-stats.log"),
        }

    def cmake_defines(self) -> dict[str, str]:
        languages = ("C", "CXX", "CUDA", "HIP")
        return {f"CMAKE_{each}_COMPILER_LAUNCHER": ";".join(self.launcher) for each in languages}

    def start(self, work: Path) -> None:
        (work / "ccache-stats.log").unlink(missing_ok=True)
        if self.kind == "sccache":  # The server is the user's, and outlives this build.
            run.start_daemon([*self.launcher, "--start-server"])

    def counts(self, work: Path) -> Counter[str]:
        """Running totals: hits and misses, and for sccache, remote and fallback compiles."""
        if self.kind == "ccache" and (log := work / "ccache-stats.log").exists():
            lines = Counter(log.read_text(errors="replace").splitlines())
            hits = lines["direct_cache_hit"] + lines["preprocessed_cache_hit"]
            return Counter(hits=hits, misses=lines["cache_miss"])
        if self.kind == "sccache":
            stats = self._ask("--show-stats", "--stats-format=json").get("stats", {})
            return Counter(
                hits=_count_sources(stats.get("cache_hits", {})),
                misses=_count_sources(stats.get("cache_misses", {})),
                remote=sum(stats.get("dist_compiles", {}).values()),
                fallback=stats.get("dist_errors", 0),
            )
        return Counter()

    def cluster_cores(self) -> int | None:
        """The cores of the sccache-dist cluster: 0 if it is down, None if none is configured."""
        if self.kind != "sccache":
            return None
        status = self._ask("--dist-status")
        if not status or "Disabled" in status:
            return None
        return int(status.get("SchedulerStatus", [None, {}])[1].get("num_cpus", 0))

    def _ask(self, *arguments: str) -> dict[str, Any]:
        try:
            return dict(json.loads(run.capture([*self.launcher, *arguments]).out))
        except (ValueError, TypeError):
            return {}


def _count_sources(by_language: dict[str, Any]) -> int:
    """sccache also counts each stage inside an nvcc compile; leave those out."""
    stages = ("PTX", "CUBIN", "CUDA (Device code)")
    return sum(n for name, n in by_language.get("counts", {}).items() if name not in stages)


def choose(build: Build) -> Cache:
    wanted = build.options.cache
    kind = "ccache" if wanted == "auto" else wanted
    path = None if kind == "none" else shutil.which(kind)
    if not path and wanted == kind != "none":
        build.lacks(
            f"{kind} is not on PATH, but {build.options.sources['cache']} asks for it",
            f"Install {kind}, or pass --cache none.",
        )
    cache = Cache(kind, (os.path.abspath(path),)) if path else Cache()
    build.settle("cache", cache.kind, "detected" if wanted == "auto" else "")
    return cache
