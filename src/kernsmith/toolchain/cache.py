"""ccache and sccache: which one, its settings, and what it did."""

import json
import os
import re
import shutil
import subprocess
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kernsmith.core.runtime import process, storage
from kernsmith.core.runtime.diagnose import CommandError
from kernsmith.core.runtime.runner import Runner
from kernsmith.core.settings.options import Options, detected
from kernsmith.toolchain import downloads
from kernsmith.toolchain.tools.uv import Uv

HOW_TO_GET = "Install ccache: `apt install ccache`, or `conda install -c conda-forge ccache`."


@dataclass(frozen=True)
class CompilerCache:
    """A compiler cache, or none."""

    kind: str = "none"
    path: str = ""

    def env(self, base: Path) -> dict[str, str]:
        """Return the settings under which a copy of the tree `base` hits."""
        sloppy = [os.environ.get("CCACHE_SLOPPINESS"), "include_file_ctime", "include_file_mtime"]
        # ccache stops at once for a user with no home folder, as under `docker run -u`.
        home = None if os.environ.get("HOME") else storage.fallback_cache()
        return {
            **({"HOME": str(home)} if home else {}),
            "CCACHE_DISABLE": os.environ.get("CCACHE_DISABLE", ""),
            "CCACHE_BASEDIR": str(base),
            "CCACHE_NOHASHDIR": "1",
            # Else ccache goes by `nvcc -E`, which shows one arch and hides edits to the others.
            "CCACHE_DEPEND": "1",
            # The launcher itself watches for files that change during a compile.
            "CCACHE_SLOPPINESS": ",".join(filter(None, sloppy)),
        }

    @property
    def is_too_old(self) -> bool:
        """Whether it is a ccache before 4.7, which never hits on a CUDA source."""
        if self.kind != "ccache":
            return False
        banner = process.capture(process.program(self.path)["--version"]).out
        version = re.search(r"version (\d+)\.(\d+)", banner)
        return bool(version and (int(version[1]), int(version[2])) < (4, 7))

    def start(self) -> None:
        """Start sccache's server, which is the user's, and outlives this build."""
        if self.kind == "sccache":
            server = process.program(self.path)["--start-server"]
            process.start(server, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL).wait()

    def server_counts(self) -> Counter[str]:
        """Return sccache's running totals. ccache tells the launcher of each compile instead."""
        stats = self._ask("--show-stats", "--stats-format=json").get("stats", {})
        return Counter(
            hits=_count_sources(stats.get("cache_hits", {})),
            misses=_count_sources(stats.get("cache_misses", {})),
            uncached=stats.get("requests_not_cacheable", 0),
            remote=sum(stats.get("dist_compiles", {}).values()),
            fallback=stats.get("dist_errors", 0),
        )

    def cluster_cores(self) -> int | None:
        """Return the cores of the sccache-dist cluster: 0 if it is down, None if there is none."""
        status = self._ask("--dist-status")
        if not status or "Disabled" in status:
            return None
        return int(status.get("SchedulerStatus", [None, {}])[1].get("num_cpus", 0))

    def _ask(self, *arguments: str) -> dict[str, Any]:
        if self.kind != "sccache":
            return {}
        try:
            return dict(json.loads(process.capture(process.program(self.path)[arguments]).out))
        except (ValueError, TypeError):
            return {}


def _count_sources(by_language: dict[str, Any]) -> int:
    """Add up sccache's counts, without those of the stages inside an nvcc compile."""
    stages = ("PTX", "CUBIN", "CUDA (Device code)")
    return sum(n for name, n in by_language.get("counts", {}).items() if name not in stages)


def choose(runner: Runner, options: Options) -> CompilerCache:
    """Return the installed cache that the options ask for. `auto` is ccache, if there is one."""
    wanted = options.cache
    source = options.origins["cache"]
    kind = "ccache" if wanted == "auto" else wanted
    path = None if kind == "none" else shutil.which(kind)
    if kind == "ccache" and not path and downloads.has(downloads.ccache_path()):
        path = str(downloads.ccache_path())
    if not path and wanted in ("ccache", "sccache"):
        runner.missing(
            f"{kind} is not on PATH, but {source} asks for it",
            f"Install {kind}, or pass --cache none.",
        )
    cache = CompilerCache(kind, os.path.abspath(path)) if path else CompilerCache()
    runner.note_setting("cache", cache.kind, detected() if wanted == "auto" else source)
    return cache


def provide(runner: Runner, options: Options, cache: CompilerCache) -> CompilerCache:
    """With `--cache auto` and no ccache that will do, download one from conda-forge."""
    if options.cache != "auto" or (cache.path and not cache.is_too_old):
        return cache
    if not downloads.has(downloads.ccache_path()):
        if options.offline:
            return cache
        try:
            downloads.ccache(runner, Uv.of(options))
        except CommandError:
            runner.warn(f"ccache can't be downloaded, so this build goes without. {HOW_TO_GET}")
            return cache
    runner.note_setting("cache", "ccache", detected("provisioned"))
    return CompilerCache("ccache", str(downloads.ccache_path()))
