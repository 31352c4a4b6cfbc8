"""Get a wheel for each package that the target lacks, without changing the target.

A source's dependencies are known only once it is built. So the request is resolved again after each
round of builds, until nothing new turns up.
"""

import re
import tempfile
from dataclasses import replace
from pathlib import Path

from kernsmith.artifacts.binaries import wheelfile
from kernsmith.artifacts.verify import packages as judging
from kernsmith.builds.context import BuildContext
from kernsmith.builds.installer.building import PackageBuilder
from kernsmith.builds.installer.packages import Package
from kernsmith.builds.installer.resolving import Resolver
from kernsmith.builds.installer.stage import Stage
from kernsmith.builds.installer.wanted import Wanted, WantedSource
from kernsmith.builds.wheels.options import ForeignOptions
from kernsmith.core import arch
from kernsmith.core.errors import KernsmithError
from kernsmith.core.runtime import machine
from kernsmith.core.settings.projects import normal_name
from kernsmith.toolchain.python.interpreter import Python
from kernsmith.toolchain.tools.pylock import LockedPackage
from kernsmith.toolchain.tools.uv import Uv

# A build that ends so may lack only a package that another build of the same command makes.
_LACKS_A_PACKAGE = re.compile(r"No module named|No solution found|Failed to (download and )?build")


class Preparation:
    """The wheels of one command, as they are found and built."""

    def __init__(
        self,
        context: BuildContext,
        options: ForeignOptions,
        python: Python,
        wanted: Wanted,
        *,
        installs: bool,
        checks_only: bool = False,
    ) -> None:
        options = replace(options, indexes=wanted.indexes)
        again = [] if installs else sorted(wanted.names - {"torch"})
        self.uv = Uv.of(options)
        self.wanted = wanted
        self.packages = [Package(source) for source in wanted.sources]
        self.published: list[LockedPackage] = []  # To be installed as their makers built them.
        self._runner = context.runner
        self._options = options
        self._python = python
        # A dry run resolves too, and has no work folder.
        self._scratch = tempfile.TemporaryDirectory()
        self._resolver = Resolver(self.uv, python, wanted, Path(self._scratch.name), again)
        self._stage = Stage(context.runner, self.uv, python, context.work)
        self._builder = PackageBuilder(context, options, checks_only)
        self._judged: set[str] = set()

    @property
    def ready(self) -> list[Package]:
        """The packages that have a wheel."""
        return [package for package in self.packages if package.wheel]

    @property
    def failed(self) -> list[Package]:
        """The packages that couldn't be built."""
        return [package for package in self.packages if package.outcome == "failed"]

    @property
    def names(self) -> set[str]:
        """The packages that are asked for, or that come with those."""
        names = {release.name for release in self.published}
        return names | {package.name for package in self.ready} | self.wanted.names

    def run(self) -> None:
        """Resolve and build until each package is ready or has failed. A dry run only resolves."""
        with self._scratch:
            self._run()

    def _run(self) -> None:
        for package in self.packages:
            self._builder.survey(package)
        while waiting := self._resolve():
            self._runner.say("To take from the store, or else to build:")
            for package in waiting:
                self._runner.say(
                    f"  {package.name} {package.version}".rstrip() + f": {package.wanted.reason}"
                )
            if self._options.dry_run:
                return
            self._build_all(waiting)

    def lines(self) -> list[str]:
        """Return a requirements file that installs exactly the wheels that are ready."""
        built = [package.requirement for package in self.ready]
        return [*map(self._line_of, self.published), *built]

    def _line_of(self, package: LockedPackage) -> str:
        hashes = self.wanted.hashes.get(package.name, ())
        line = f"{package.name}=={package.version}"
        if package.direct_url:
            line = f"{package.name} @ {package.direct_url}"
        elif package in self.wanted.locked and (wheel := package.wheel_for(self._python.tags())):
            line = f"{package.name} @ {wheel.url}"
            hashes = wheel.sha256s
        return " ".join([line, *(f"--hash=sha256:{digest}" for digest in hashes)])

    def _resolve(self) -> list[Package]:
        """Find out what is lacking now, and return the packages that have yet to be built."""
        direct = [package for package in self.ready if not package.release]
        lacking = self._resolver.lacking([package.requirement for package in direct])
        by_source = {package.name for package in self.packages if not package.release}
        lacking = [release for release in lacking if release.name not in by_source]
        self.packages = [each for each in self.packages if each.release in (None, *lacking)]
        started = [package.release for package in self.packages]
        self.published = []
        for release in lacking:
            if release in started:
                continue
            if reason := self._why_built(release):
                self._queue(release, reason)
            else:
                self.published.append(release)
        if not self._options.dry_run:
            self._judge_published()
        return [package for package in self.packages if package.outcome == "waiting"]

    def _why_built(self, release: LockedPackage) -> str:
        if not release.sdist:
            return ""
        if {":all:", release.name} & self.wanted.no_binary:
            return "--no-binary asks for that"
        if not release.wheel_for(self._python.tags()):
            return "it has no wheel for this Python"
        return ""

    def _queue(self, release: LockedPackage, reason: str) -> None:
        text = f"{release.name}=={release.version}"
        hashes = self.wanted.hashes.get(release.name, ())
        wanted = WantedSource(text, self._options.root, release.name, hashes=hashes, reason=reason)
        self.packages.append(Package(wanted, release))

    def _update_stage(self) -> None:
        built = [package for package in self.ready if not package.wanted.is_editable]
        lines = [*map(self._line_of, self.published), *(each.requirement for each in built)]
        names = [release.name for release in self.published] + [package.name for package in built]
        self._stage.hold(lines, names)

    def _judge_published(self) -> None:
        """Build instead each published wheel that won't load here, or has no code for the GPU."""
        self._update_stage()
        doubtful = {each.name: each for each in self.published if each.sdist and each.is_native}
        names = sorted(doubtful.keys() - self._judged - self.wanted.only_binary)
        if not names:
            return
        self._judged.update(names)
        target = judging.Target(self._stage.python, self._gpus())
        for verdict in target.judge_installed(names):
            release = doubtful[normal_name(verdict.name)]
            if verdict.faults and verdict.version == release.version:
                self.published.remove(release)
                self._queue(release, f"its wheel won't load: {verdict.faults[0][1].problem}")

    def _gpus(self) -> list[machine.Gpu]:
        """Return the GPUs to run on: those of --arch, with the newest driver, or else those here."""
        asked = self._options.arch or ""
        if self._options.rocm or not re.search(r"\d", asked):
            return list(machine.gpus())
        driver = str(max(machine.DRIVER_FOR_CUDA.values()))
        return [machine.Gpu("GPU", target.number, driver) for target in arch.parse(asked)]

    def _build_all(self, waiting: list[Package]) -> None:
        """Build each after those that it needs. One that lacks a package gets another turn later."""
        queue = list(waiting)
        tried_with: dict[int, int] = {}  # How many were ready at each package's last attempt.
        while queue:
            names = {package.name for package in queue}
            free = (package for package in queue if not package.needs & (names - {package.name}))
            package = next(free, queue[0])
            queue.remove(package)
            tried_with[id(package)] = len(self.ready)
            self._build(package)
            if not queue:
                queue = [
                    failed
                    for failed in self.failed
                    if tried_with.get(id(failed), 0) < len(self.ready)
                    and _lacks_a_package(failed.error)
                ]

    def _build(self, package: Package) -> None:
        self._update_stage()
        self._runner.say(f"== {package.name} {package.version}".rstrip(), "1")
        others = [other for other in self.ready if not other.wanted.is_editable]
        self._builder.build(package, self._stage.python, others)
        if package.wheel and package.release:
            release = package.release
            self._resolver.learn(release.name, release.version, wheelfile.read(package.wheel))


def _lacks_a_package(error: KernsmithError | None) -> bool:
    return bool(error and _LACKS_A_PACKAGE.search(error.details))
