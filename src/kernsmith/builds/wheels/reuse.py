"""Skip a wheel's whole build when nothing that it could read has changed.

A backend may read any file of its source and any variable, so all of those count. So does each file
that its compilers, its linkers, CMake and the checks did read.
"""

import os
import re
from collections.abc import Iterable
from dataclasses import asdict, replace
from pathlib import Path

from kernsmith import __version__
from kernsmith.artifacts.publish.publisher import Publisher
from kernsmith.builds.context import BuildContext
from kernsmith.builds.plan import Plan
from kernsmith.compile.launcher_setup import Launcher
from kernsmith.core.fingerprint import Inputs, Memo, Remembered
from kernsmith.core.runtime import storage
from kernsmith.core.runtime.report import Artifact
from kernsmith.core.settings.fields import declared
from kernsmith.core.settings.options import Options
from kernsmith.sources.base import Source
from kernsmith.toolchain.tools import ninja

# A shell or a terminal changes these by itself.
_VOLATILE = re.compile(r"_$|(OLD)?PWD$|SHLVL$|LINES$|COLUMNS$|TERM|SSH_|TMUX|WINDOWID$")
_SHAPE_NOTHING = ("report", "verbose", "jobs", "nvcc_threads", "cache", "store")


def stable_variables() -> list[tuple[str, str]]:
    """Return the environment, without what differs from one command of a shell to the next."""
    return sorted(item for item in os.environ.items() if not _VOLATILE.match(item[0]))


def shaping_options(options: Options) -> list[object]:
    """Return the values of the options that can change what a build makes."""
    names = [name for name in declared(type(options)) if name not in _SHAPE_NOTHING]
    return [*(getattr(options, name) for name in names), options.pyproject]


class LastBuild:
    """The memo of the last build of a source into one output folder. A dry run or a check has none."""

    def __init__(
        self, context: BuildContext, plan: Plan, source: Source, spec: object = None
    ) -> None:
        self._spec = spec
        self._context = context
        self._plan = plan
        # Taken before the build, so that an edit in the middle of it shows next time.
        builds = not (context.options.dry_run or getattr(context.options, "check", False))
        self._identity = source.identity(context.runner, context.work) if builds else None
        self._earlier_artifacts = len(context.report.artifacts)

    @property
    def artifacts(self) -> list[Artifact]:
        """The files of this build, restored or new. A session may have published others before."""
        return self._context.report.artifacts[self._earlier_artifacts :]

    def _memo(self) -> Memo:
        options = self._context.options
        tools = self._plan.toolchain
        return Memo(
            self._context.work / f"last-{storage.digest(self._context.output_dir)}.memo",
            __version__,
            self._identity and self._identity.state,
            shaping_options(options),
            self._spec,
            stable_variables(),
            (tools.identity, tools.cxx.path, tools.arch_names),
            self._plan.python,
            self._context.workspace.session,
        )

    def restore(self) -> bool:
        """Put the last build's results in the report, and return True, if they are still right."""
        remembered = self._memo().recall() if self._identity else None
        if not remembered:
            return False
        last = remembered.result
        if last["packages"] != _packages(last["packages"]):
            return False
        runner = self._context.runner
        runner.say("Nothing to build: nothing that the last build could read has changed.")
        runner.report.artifacts += [Artifact(**fields) for fields in last["artifacts"]]
        runner.report.results |= last["results"] | {"reused": "last build"}
        runner.report.toolchain |= last["toolchain"]
        runner.report.workarounds |= last["workarounds"]
        if self._plan.cache.kind != "none":
            runner.report.cache = {"kind": self._plan.cache.kind, "hits": 0, "misses": 0}
        for warning in last["warnings"]:
            runner.warn(warning)
        return True

    def remember(self, publisher: Publisher, more_inputs: Iterable[Path] = ()) -> None:
        """Record the build that has just been published, unless some of its inputs are unknown."""
        environment = publisher.environment
        inputs = inputs_of_steps(Launcher(environment)) if self._identity else None
        if not inputs or not self._identity:
            return
        if environment.toolchain.home == self._plan.toolchain.home:
            self._plan = replace(self._plan, toolchain=environment.toolchain)  # Now downloaded.
        report = self._context.report
        work = environment.work
        ninja_files = [*work.glob("cmake/build.ninja"), *work.glob("source/*/build/**/build.ninja")]
        named = [path for file in ninja_files for path in ninja.named_inputs(file)]
        inputs.update(self._identity.recent)
        inputs.add(
            path for path in (*named, *publisher.consulted) if not path.startswith(f"{work}/")
        )
        inputs.add([*more_inputs, *(artifact.path for artifact in self.artifacts)])
        sites = [*environment.sites, *(self._plan.python.sites if self._plan.python else ())]
        self._memo().remember(
            inputs,
            packages=_packages(map(str, sites)),
            results=report.results,
            workarounds=report.workarounds,
            artifacts=[asdict(artifact) for artifact in self.artifacts],
            warnings=publisher.warnings,
            toolchain={name: str(value) for name, value in report.toolchain.items()},
        )


def inputs_of_steps(launcher: Launcher) -> Inputs | None:
    """Return what the compiles and links read, but for what the build itself made from that."""
    work = f"{launcher.environment.work}/"
    temporary = os.environ.get("TMPDIR") or "/tmp"

    def is_outside(path: str) -> bool:
        is_installed = "/site-packages/" in path or "/borrowed/" in path
        is_made_here = os.path.normpath(path).startswith(work) and not is_installed
        was_temporary = path.startswith(temporary) and not os.path.exists(path)
        return not is_made_here and not was_temporary

    read = Inputs()
    for entry in launcher.journal():
        remembered = Remembered.read(f"{entry.stem}.memo")
        if remembered:
            read.update(remembered.inputs)
        elif not entry.status:
            return None
    outside = Inputs()
    for path, state in read.files.items():
        if is_outside(launcher.unaliased(path)):
            outside.files[launcher.unaliased(path)] = state
    for folder, (sought, found) in read.folders.items():
        if is_outside(launcher.unaliased(folder)):
            outside.watch(launcher.unaliased(folder), sought, found)
    return outside


def _packages(sites: Iterable[str]) -> dict[str, list[str]]:
    return {site: sorted(path.name for path in Path(site).glob("*.dist-info")) for site in sites}
