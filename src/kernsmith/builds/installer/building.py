"""Describe or build one package of many, in a work folder and with a log of its own."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from kernsmith.artifacts.binaries import wheelfile
from kernsmith.artifacts.record import BuildRecord
from kernsmith.builds import context as contexts
from kernsmith.builds.context import BuildContext
from kernsmith.builds.installer.packages import ReleaseMetadata, SourcePackage
from kernsmith.builds.installer.repairing import Repair, origin_of
from kernsmith.builds.installer.request import InstallRequest
from kernsmith.builds.plan import Plan
from kernsmith.builds.reuse.last_build import LastBuild
from kernsmith.builds.wheels import editable, job, third_party
from kernsmith.builds.wheels.options import UNSAFE_FOR_BACKENDS, ThirdPartyOptions
from kernsmith.builds.wheels.reusing import WheelReuse
from kernsmith.builds.wheels.spec import WheelSpec
from kernsmith.core.errors import KernsmithError, translated
from kernsmith.core.runtime import storage
from kernsmith.core.runtime.console import Console
from kernsmith.core.runtime.report import Report
from kernsmith.core.runtime.runner import Runner
from kernsmith.core.settings.options import DEFAULT, detected
from kernsmith.core.settings.projects import ProjectConfig
from kernsmith.sources import git_data
from kernsmith.sources.base import Source
from kernsmith.sources.folder import FetchedSource, FolderSource
from kernsmith.toolchain.python.interpreter import Python
from kernsmith.toolchain.tools import indexes
from kernsmith.toolchain.tools.uv import Uv

_reporting = threading.Lock()


class _Job(NamedTuple):
    context: BuildContext
    options: ThirdPartyOptions
    plan: Plan
    source: Source
    spec: WheelSpec


@dataclass
class PackageBuilder:
    """Builds the packages of one request. An error is kept in the package.

    Several may build at once, each in a thread. A `label` then starts each line of theirs.
    """

    parent: BuildContext
    request: InstallRequest
    is_patched: Callable[[str], bool]  # Whether --patch is meant for the package of that name.
    uvs_cache: Callable[[], Path]
    slots: Path  # Where all the builds keep their one budget.
    checks_only: bool = False
    repair: Repair | None = None

    def describe(self, package: SourcePackage, python: Python, label: str) -> None:
        """Learn a package's metadata, from an earlier wheel or from its backend."""
        with self._attempt(package), self._job(package, python, label) as work:
            if metadata := job.describe(*work):
                package.description = ReleaseMetadata.of(metadata)
                return
            if not work.context.report.artifacts:
                self._build(package, work._replace(spec=replace(work.spec, checks_only=False)))
            self._note_wheel(package, work)

    def build(self, package: SourcePackage, python: Python, label: str) -> None:
        """Make the package's wheel for that Python."""
        with self._attempt(package), self._job(package, python, label) as work:
            self._build(package, work)
            self._note_wheel(package, work)

    def would_build_the_same(self, package: SourcePackage, python: Python, sha256: str) -> bool:
        """Tell whether a project's last wheel is still right, and has that hash."""
        try:
            with self._job(package, python, "", is_reported=False) as work:
                return WheelReuse(*work).is_as_last_built(sha256)
        except KernsmithError:
            return False  # Its build will say so.

    def _build(self, package: SourcePackage, work: _Job) -> None:
        if work.spec.is_editable and not work.spec.checks_only:
            editable.build_in_place(*work)
        else:
            job.run(*work)

    def _note_wheel(self, package: SourcePackage, work: _Job) -> None:
        report = work.context.report
        if not report.artifacts:
            package.outcome = "checked"
            return
        [artifact] = report.artifacts
        package.wheel = Path(artifact.path)
        wheel = wheelfile.read(package.wheel)
        package.description = ReleaseMetadata.of(wheel.metadata, BuildRecord.of(wheel))
        package.was_built |= not report.results.get("reused")
        package.outcome = "built" if package.was_built else "reused"
        record = LastBuild(LastBuild.path_for(work.context), work.plan).record
        package.origin = origin_of(package, artifact, record, self.request.indexes)

    @contextmanager
    def _attempt(self, package: SourcePackage) -> Iterator[None]:
        began = time.monotonic()
        package.error = None
        try:
            yield
        except (KernsmithError, OSError) as error:
            failure = translated(error)
            assert isinstance(failure, KernsmithError)
            package.error = failure
            package.outcome = "failed"
        else:
            if package.outcome == "failed":
                package.outcome = "waiting"
        package.seconds += time.monotonic() - began

    @contextmanager
    def _job(
        self, package: SourcePackage, python: Python, label: str, *, is_reported: bool = True
    ) -> Iterator[_Job]:
        """Open a package's work folder. Unless it `is_reported`, the whole command hears nothing."""
        options = self._options_for(package, python)
        console = self.parent.runner.console.part(label) if is_reported else Console(quiet=True)
        report = Report("wheel")
        name = third_party.work_folder_name(self._key_of(package), Path("/"))
        folder = (self.request.options.work_dir or storage.cached_work(options.root)) / name
        folder = contexts.usable_folder(folder, options.root, UNSAFE_FOR_BACKENDS, "wheel")
        try:
            with contexts.opened(
                Runner(console, report), options, folder, slots=self.slots
            ) as context:
                if self.repair:
                    self.repair.require_same_source(package)
                plan = job.plan(context, options, third_party.default_archs(), python=python)
                source = self._source_of(package, context, options, plan)
                yield _Job(context, options, plan, source, self._spec_for(package))
        finally:
            console.close()
            if is_reported:
                package.log = report.log
                with _reporting:
                    self._pass_on(report, package)

    def _is_fetched(self, package: SourcePackage) -> bool:
        return package.folder.is_relative_to(self.uvs_cache())

    def _key_of(self, package: SourcePackage) -> str:
        """Return what stays the same for one project, whatever its version."""
        return package.sent_to_uv.name if self._is_fetched(package) else str(package.folder)

    def _source_of(
        self, package: SourcePackage, context: BuildContext, options: ThirdPartyOptions, plan: Plan
    ) -> Source:
        folder = package.folder
        is_from_index = self._is_fetched(package) and package.is_sdist and not package.url
        if is_from_index and options.project_table.config_for(package.name).source:
            return third_party.source_named(context, options, plan, package.name, Path("/"))
        source = FolderSource(folder, job.own_files(context), options.offline)
        if self._is_fetched(package):
            fetched_as = f"{package.name}=={package.version}" if is_from_index else package.url
            is_local = fetched_as.removeprefix("git+").startswith("file:")
            source = FetchedSource(
                folder, offline=options.offline, fetched_as="" if is_local else fetched_as
            )
            if checkout := git_data.enclosing_checkout(folder):
                source.skip = [checkout / ".ok"]  # uv's mark of a whole checkout.
            else:
                source.is_unpacked = True
                inside = folder.relative_to(self.uvs_cache()).parts
                source.top = (
                    self.uvs_cache().joinpath(*inside[: inside.index("src") + 1])
                    if "src" in inside
                    else folder
                )
        source.name = package.name
        storage.write(context.work / third_party.NAME_FILE, source.name)
        return source

    def _options_for(self, package: SourcePackage, python: Python) -> ThirdPartyOptions:
        options = self.request.options
        origins = {**options.origins, "install": DEFAULT}
        if self.repair and self.repair.arch:
            options = replace(options, arch=self.repair.arch)
            origins["arch"] = detected("its last build")
        return replace(
            options,
            python=python.executable,
            output_dir=self.parent.output_dir,
            work_dir=None,
            install=False,
            # The wheel is the one that `kernsmith wheel` would store. Installing it drops the suffix.
            local_version=options.local_version or not options.is_given("local_version"),
            patch=options.patch if self.is_patched(package.name) else (),
            indexes=self.request.indexes,
            target_is_complete=True,
            origins=origins,
        )

    def _spec_for(self, package: SourcePackage) -> WheelSpec:
        options = self.request.options
        needs = indexes.extra_build_requirements(Uv.of(options).folder, package.name)
        return WheelSpec(
            is_third_party=True,
            may_be_pure=True,
            checks_only=self.checks_only,
            is_editable=package.is_editable,
            project_config=self.repair.project_config if self.repair else None,
            extra_config=ProjectConfig(requires=tuple(needs)).over(package.project_config),
            lends_packages=getattr(options, "no_build_isolation", False),
            discovered=package.discovered,
        )

    def _pass_on(self, report: Report, package: SourcePackage) -> None:
        """Add one build's report to that of the whole command."""
        whole = self.parent.report
        report.mark_failed_steps("restarted")
        whole.steps += report.steps
        for artifact in report.artifacts:
            whole.note_artifact(artifact)
        whole.toolchain = report.toolchain | whole.toolchain
        warnings = [f"{package.name}: {warning}" for warning in report.warnings]
        whole.warnings += [warning for warning in warnings if warning not in whole.warnings]
        whole.workarounds |= report.workarounds
        for kind, count in report.headers.items():
            whole.headers[kind] = whole.headers.get(kind, 0) + count
        if report.cache:
            counts = {
                key: whole.cache.get(key, 0) + report.cache[key] for key in ("hits", "misses")
            }
            whole.cache = report.cache | counts
