"""Build one package of many, in a work folder and with a log of its own."""

import time
from dataclasses import dataclass, replace
from pathlib import Path

from kernsmith.builds import context as contexts
from kernsmith.builds.context import BuildContext
from kernsmith.builds.installer.packages import Package
from kernsmith.builds.plan import Plan
from kernsmith.builds.reuse.last_build import LastBuild
from kernsmith.builds.wheels import editable, foreign, job
from kernsmith.builds.wheels.builder import WheelSpec
from kernsmith.builds.wheels.options import UNSAFE_FOR_BACKENDS, ForeignOptions
from kernsmith.builds.wheels.project import Project
from kernsmith.core.errors import CheckError, KernsmithError, translated
from kernsmith.core.runtime import storage
from kernsmith.core.runtime.console import Console
from kernsmith.core.runtime.report import Report
from kernsmith.core.runtime.runner import Runner
from kernsmith.core.settings.indexes import Indexes
from kernsmith.core.settings.options import DEFAULT, detected
from kernsmith.sources import naming
from kernsmith.sources.archive import ArchiveSource
from kernsmith.sources.base import Source as ProjectSource
from kernsmith.sources.requirement import RequirementSource
from kernsmith.toolchain.python import requirements
from kernsmith.toolchain.python.interpreter import Python
from kernsmith.toolchain.tools.uv import Uv


@dataclass
class PackageBuilder:
    """Builds the packages of one command."""

    parent: BuildContext
    options: ForeignOptions
    checks_only: bool = False

    def survey(self, package: Package) -> None:
        """Learn a local project's name and needs from its files, for the order of the builds."""
        wanted = package.wanted
        folder = naming.existing_path(wanted.text, wanted.base)
        if not folder or not folder.is_dir():
            return
        try:
            project = Project.read(folder)
        except KernsmithError:
            return  # Its build will say so.
        wanted.name = wanted.name or project.name
        stated = [*project.build_requires, *(project.dependencies or ())]
        package.needs = set(map(requirements.name_of, stated))

    def build(self, package: Package, python: Python, ready: list[Package]) -> None:
        """Make the package's wheel for that Python, or record why not. It may use the `ready` ones."""
        options = self._options_for(package, python, ready)
        console = Console()
        console.live &= not options.verbose
        report = Report("wheel")
        began = time.monotonic()
        name = foreign.work_folder_name(package.wanted.text, package.wanted.base)
        folder = (self.options.work_dir or storage.cached_work(options.root)) / name
        folder = contexts.usable_folder(folder, options.root, UNSAFE_FOR_BACKENDS, "wheel")
        package.error = None
        try:
            with contexts.opened(Runner(console, report), options, folder) as context:
                self._run(context, options, package, ready)
        except (KernsmithError, OSError) as error:
            failure = translated(error)
            assert isinstance(failure, KernsmithError)
            package.error = failure
            package.outcome = "failed"
            console.error(failure, report.log)
        finally:
            console.close()
        package.seconds += time.monotonic() - began
        package.log = report.log
        self._pass_on(report, package)

    def _options_for(
        self, package: Package, python: Python, ready: list[Package]
    ) -> ForeignOptions:
        options = self.options
        indexes = options.indexes or Indexes()
        if ready:
            # Whatever asks for one of our packages gets our wheel, and never an index's sdist.
            lines = "".join(f"{other.requirement}  # {other.sha256}\n" for other in ready)
            overrides = self.parent.work / "overrides" / f"{storage.digest(lines)}.txt"
            storage.write(overrides, lines)
            indexes = Indexes(variables={"UV_OVERRIDE": overrides.as_uri()}).over(indexes)
        origins = {**options.origins, "install": DEFAULT}
        if package.wanted.arch:
            options = replace(options, arch=package.wanted.arch)
            origins["arch"] = detected("its last build")
        return replace(
            options,
            python=python.executable,
            output_dir=self.parent.output_dir,
            work_dir=None,
            install=False,
            indexes=indexes,
            origins=origins,
        )

    def _run(
        self, context: BuildContext, options: ForeignOptions, package: Package, ready: list[Package]
    ) -> None:
        wanted = package.wanted
        plan = job.plan(context, options, foreign.default_archs())
        source = _source_of(context, options, plan, package)
        spec = WheelSpec(
            is_foreign=True,
            may_be_pure=True,
            checks_only=self.checks_only,
            is_editable=wanted.is_editable,
            facts=wanted.facts,
            built_with=sorted(other.sha256 for other in ready if other.name in package.needs),
        )
        if wanted.is_editable and not self.checks_only:
            editable.build_in_place(context, options, plan, source, spec)
        else:
            job.run(context, options, plan, source, spec)
            package.last_build = LastBuild.path_for(context)
        package.outcome = "checked"
        for artifact in context.report.artifacts:
            package.wheel = Path(artifact.path)
            package.sha256 = artifact.sha256
            package.outcome = "reused" if context.report.results.get("reused") else "built"
        package.url = "" if package.release else source.direct_url
        if wanted.version and package.version.partition("+")[0] != wanted.version:
            problem = f"its source is now version {package.version}, not {wanted.version}"
            package.wheel = None
            raise CheckError(problem, f"To take that, run `kernsmith install {wanted.text}`.")

    def _pass_on(self, report: Report, package: Package) -> None:
        """Add one build's report to that of the whole command."""
        whole = self.parent.report
        if package.outcome == "failed":
            report.mark_failed_steps("restarted")
        whole.steps += report.steps
        whole.artifacts += report.artifacts
        whole.toolchain = report.toolchain | whole.toolchain
        whole.warnings += [f"{package.name}: {warning}" for warning in report.warnings]
        whole.workarounds |= report.workarounds
        for kind, count in report.headers.items():
            whole.headers[kind] = whole.headers.get(kind, 0) + count
        if report.cache:
            counts = {
                key: whole.cache.get(key, 0) + report.cache[key] for key in ("hits", "misses")
            }
            whole.cache = report.cache | counts


def _source_of(
    context: BuildContext, options: ForeignOptions, plan: Plan, package: Package
) -> ProjectSource:
    wanted = package.wanted
    source = foreign.source_named(context, options, plan, wanted.text, wanted.base)
    if isinstance(source, RequirementSource):
        source.may_be_pure = True
        if package.release and package.release.sdist:
            sdist = package.release.sdist
            hashes = wanted.hashes or sdist.sha256s
            source.settle(ArchiveSource(sdist.url, Uv.of(options), hashes), package.release.version)
    elif isinstance(source, ArchiveSource) and wanted.hashes:
        source.sha256s = wanted.hashes
    return source
