"""Skip a wheel's whole build when nothing that it could read has changed.

A backend may read any file of its tree and any variable, so all of those count. So does each file
that its compilers, its linkers and CMake did read.
"""

import os
import re
from collections.abc import Collection
from dataclasses import asdict
from pathlib import Path

from kernsmith import __version__
from kernsmith.compile.launching import Launcher
from kernsmith.environment import Environment, Plan
from kernsmith.launcher import step
from kernsmith.launcher.inputs import Disk, Files, Folders
from kernsmith.lifecycle.build import Build
from kernsmith.runtime import mirror, storage
from kernsmith.runtime.report import Artifact
from kernsmith.settings.options import declared
from kernsmith.toolchain.base import Toolchain
from kernsmith.tools import git

# A shell or a terminal changes these by itself.
_VOLATILE = re.compile(r"_$|(OLD)?PWD$|SHLVL$|LINES$|COLUMNS$|TERM|SSH_|TMUX|WINDOWID$")
_SHAPE_NOTHING = ("report", "verbose", "jobs", "nvcc_threads", "cache")


class Shortcut:
    def __init__(self, build: Build, plan: Plan, source: Path | str) -> None:
        """`source` is a tree, or text that changes with a remote one: empty if unknown."""
        self._build, self._plan, self._source = build, plan, source
        self._record = str(build.work / f"last-{storage.digest(build.output_dir)}.record")
        self._files: Files = {}
        self._state: object = source

    def _key(self, toolchain: Toolchain) -> str:
        options, plan = self._build.options, self._plan
        names = declared(type(options)).keys() - _SHAPE_NOTHING
        settings = [{name: getattr(options, name) for name in names}, options.config]
        variables = {name: value for name, value in os.environ.items() if not _VOLATILE.match(name)}
        tools = [toolchain.identity, toolchain.home, toolchain.cxx.path, toolchain.arch_names]
        pythons = [plan.python, self._build.session]
        return storage.digest(__version__, settings, variables, tools, pythons, self._state)

    @property
    def content(self) -> str:
        """The same for the same source in any place; empty if that can't be told."""
        if not isinstance(self._source, Path):
            return self._source
        start = len(str(self._source))
        return storage.digest({path[start:]: digest for path, (_, digest) in self._files.items()})

    def is_taken(self) -> bool:
        """If so, the report has the last build's results. If not, note the tree as it is now."""
        build, disk, tree = self._build, Disk(), list[str]()
        if isinstance(self._source, Path):
            own = [build.output_dir, build.options.report, *map(Path, build.ledger.entries)]
            tree = sorted(mirror.files(self._source, own).values())
            links = [os.readlink(path) for path in tree if os.path.islink(path)]
            version = git.ask(self._source, "describe", "--always", "--tags", "--long")
            programs = [path for path in tree if os.access(path, os.X_OK)]
            self._state = [tree, links, programs, version]
        last = step.holds(self._record, disk) if self._source else {}
        is_same = last.get("key") == self._key(self._plan.toolchain)
        if not is_same or last["packages"] != _packages(last["packages"]):
            self._files = {path: (disk.trusted(path), disk.digest(path)) for path in tree}
            return False
        build.runner.say("Nothing to build: nothing that the last build could read has changed.")
        build.report.artifacts += [Artifact(**each) for each in last["artifacts"]]
        build.report.results |= last["results"]
        build.report.toolchain |= last["toolchain"]
        if self._plan.cache.kind != "none":
            build.report.cache = {"kind": self._plan.cache.kind, "hits": 0, "misses": 0}
        for warning in last["warnings"]:
            build.runner.warn(warning)
        return True

    def remember(self, environment: Environment, ninja_files: Collection[Path] = ()) -> None:
        report, work, disk = self._build.report, str(environment.work), Disk()
        journal = Launcher(environment).journal()
        steps = [step.load(entry["record"]) for entry in journal if not entry["status"]]
        if not all(steps):
            return  # What one of them read is unknown.
        files, folders = _outside_inputs(steps, work, disk)
        files |= self._files
        named = [p for file in ninja_files for p in _named_inputs(file) if not p.startswith(work)]
        for path in (*named, *(each.path for each in report.artifacts)):
            files.setdefault(path, (disk.trusted(path), disk.digest(path)))
        sites = [*environment.sites, *(environment.python.sites if environment.python else ())]
        published = self._build.ledger.entries.values()
        of_artifacts = {warning for entry in published for warning in entry.get("warnings", [])}
        record = {
            "key": self._key(environment.toolchain),
            "files": files,
            "folders": folders,
            "packages": _packages([*map(str, sites)]),
            "results": report.results,
            "artifacts": [*map(asdict, report.artifacts)],
            "warnings": [each for each in report.warnings if each in of_artifacts],
            "toolchain": {name: str(value) for name, value in report.toolchain.items()},
        }
        step.save(self._record, record)


def _outside_inputs(steps: list[step.Record], work: str, disk: Disk) -> tuple[Files, Folders]:
    """What the build made or removed itself follows from these. Installed packages are outside."""

    def is_outside(path: str) -> bool:
        is_installed = re.search("/links/|/site-packages/", path)
        is_ours = os.path.normpath(path).startswith(work + "/") and not is_installed
        was_temporary = path.startswith("/tmp/") and not disk.signature(path)
        return not is_ours and not was_temporary

    files, folders = Files(), Folders()
    for record in steps:
        files |= {p: s for p, s in record["files"].items() if p not in files and is_outside(p)}
        for folder, (names, found) in record["folders"].items():
            if is_outside(folder):
                earlier = folders.get(folder, (set(), set()))
                folders[folder] = earlier[0] | names, earlier[1] | found
    return files, folders


def _packages(sites: Collection[str]) -> dict[str, list[str]]:
    return {site: sorted(path.name for path in Path(site).glob("*.dist-info")) for site in sites}


def _named_inputs(ninja_file: Path) -> list[str]:
    """Those of CMake itself and of its custom commands, among others."""
    lines = re.findall(rb"^build .*", ninja_file.read_bytes(), re.M)
    words = {word for line in lines for word in re.findall(rb"(?<= )/(?:\$.|[^ $\n])+", line)}
    return [os.fsdecode(re.sub(rb"\$(.)", rb"\1", word)) for word in words]
