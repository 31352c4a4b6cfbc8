"""Fill the stage with all that a request comes to, each source built, without changing the target.

uv is first told a guess at each source's metadata. That gives the environment in which its backend
can be asked, and uv then runs again with the true answers. Only then is anything compiled.
"""

import json
import re
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any

from kernsmith.artifacts.record import BuildRecord
from kernsmith.builds.context import BuildContext
from kernsmith.builds.installer.building import PackageBuilder
from kernsmith.builds.installer.packages import ReleaseMetadata, SourcePackage
from kernsmith.builds.installer.repairing import Repair
from kernsmith.builds.installer.request import InstallRequest
from kernsmith.builds.installer.resolving import ROUND_SETTING, Additions, Resolution, Resolver
from kernsmith.builds.installer.schedule import RequirementNotBuilt, Schedule, Task
from kernsmith.builds.installer.stage import Stage
from kernsmith.builds.reuse import variables
from kernsmith.builds.wheels import editable
from kernsmith.builds.wheels.project import Project
from kernsmith.compile import jobs
from kernsmith.core.errors import KernsmithError
from kernsmith.core.runtime import machine
from kernsmith.core.settings.indexes import local_path
from kernsmith.core.settings.projects import ProjectConfig
from kernsmith.toolchain.python import direct_url, requirements
from kernsmith.toolchain.python.installed import ORIGIN_FILE, Installed, packages_in

_UVS_OWN_VARIABLES = re.compile(r"UV($|_)|PYTHON|PYX_|HF_|RUST_")
_KEPT_FROM_STUB = (direct_url.FILE_NAME, "uv_cache.json", "REQUESTED")


class Preparation:
    """The sources of one request, as they are found, described and built.

    Call `resolve`, then `build_all`, then `put_on_stage`. `resolve` may be called again after a change
    to `additions`.
    """

    def __init__(
        self,
        context: BuildContext,
        request: InstallRequest,
        stage: Stage,
        scratch: Path,
        *,
        checks_only: bool = False,
        repair: Repair | None = None,
    ) -> None:
        self.stage = stage
        self.round = Resolution()
        self.additions = Additions()
        self.reasons: dict[str, str] = {}  # Why each package of `additions` is there.
        self.held = ExitStack()  # Puts an editable project's libraries back if it ends in an error.
        self._context = context
        self._runner = context.runner
        self._request = request
        self._resolver = Resolver(context.runner, request, stage, scratch)
        self.builder = PackageBuilder(
            context,
            request,
            self.is_patched,
            self._resolver.cache,
            scratch / "slots",
            checks_only,
            repair,
        )
        self._known: dict[Path, SourcePackage] = {}  # By the key that the stub backend gives each.
        self._as_installed = _descriptions_by_folder(stage.before.values())
        self._asked: list[SourcePackage] = []  # In the last round.
        self._stubs: dict[
            SourcePackage, dict[str, bytes | None]
        ] = {}  # With what uv has put in each.
        self._schedule = self._new_schedule()
        self._guarded: set[SourcePackage] = set()
        self._installed: dict[str, str] | None = None

    def is_patched(self, name: str) -> bool:
        """Tell whether --patch is meant for a package, as it isn't for a dependency."""
        return name in self.round.named

    @property
    def packages(self) -> list[SourcePackage]:
        """The sources that the request comes to, and those that have failed on the way."""
        if self._request.options.dry_run:
            return [each for each in self._asked if each.name in self.round.planned]
        return [each for each in self._asked if each in self._stubs or each.error]

    @property
    def published(self) -> dict[str, str]:
        """The version of each new package that is taken as its makers built it."""
        if self._installed is not None:
            return self._installed
        new = {name: package.version for name, package in self.stage.new.items()}
        built = {package.name for package in self.packages}
        planned = self.round.planned if self._request.options.dry_run else new
        return {name: version for name, version in planned.items() if name not in built}

    def freeze(self) -> None:
        """Note what changes, since the stage is about to be moved into the target."""
        self.round.removed = self.stage.removed.keys() - self.stage.new.keys()
        self._installed = self.published

    def _answers(self) -> dict[Path, ReleaseMetadata]:
        known = {key: each.description for key, each in self._known.items() if each.description}
        return self._as_installed | known

    def allows(self, additions: Additions) -> bool:
        """Tell whether the request can be met with these demands. `resolve` must follow."""
        return self._resolver.allows(self._answers(), additions)

    def resolve(self) -> None:
        """Run uv until it has been told no guess, but for those that have failed to tell more."""
        self._run_round()
        if self._request.wants_binaries:
            self._prefer_binaries()
        while not self._request.options.dry_run and (pending := self._undescribed()):
            # A wrong guess at a name may have sent uv to an index, whose package then mustn't run.
            self._schedule.run(
                [each for each in pending if not each.is_sdist] or pending, builds=False
            )
            if any(each.description not in (None, each.sent_to_uv) for each in self._asked):
                self._runner.report.mark_failed_steps("restarted")
                self._run_round()
        if self.round.error and not any(package.error for package in self._asked):
            raise self.round.error

    def _undescribed(self) -> list[SourcePackage]:
        waiting = [each for each in self._asked if not each.description and not each.error]
        if not self.round.error:  # What uv has left installed is as it was described then.
            # An editable project is built next anyway, and `has_misled_uv` then checks.
            changing = {package.folder for package in self._stubs if not package.is_editable}
            kept = self._as_installed.keys() - changing
            waiting = [each for each in waiting if each.folder not in kept]
        return [each for each in waiting if each.is_asked_about or self._may_be_blamed(each)]

    def _may_be_blamed(self, package: SourcePackage) -> bool:
        """Tell whether uv may have refused a stub for its guessed name or version."""
        error = self.round.error
        return bool(error and not package.is_sdist and "does not match" in error.details)

    def _prefer_binaries(self) -> None:
        tried: set[str] = set()
        while (
            names := {each.name for each in self._asked if each.is_sdist and not each.url} - tried
        ):
            tried |= names
            for name in sorted(names - self.additions.build.keys()):
                wanted = replace(self.additions, download=self.additions.download | {name})
                if self.allows(wanted):
                    self.additions = wanted
            self._run_round()

    def _run_round(self) -> None:
        self.round = self._resolver.resolve(self._answers(), self.additions)
        self._asked = list(dict.fromkeys(map(self._note_call, self.round.calls)))
        self._stubs = {}
        for stub in self.stage.new.values():
            if stub.stub_key:
                package = self._known[Path(stub.stub_key)]
                package.url, package.is_editable = direct_url.read(stub.info)
                self._stubs[package] = {
                    name: (stub.info / name).read_bytes() if (stub.info / name).is_file() else None
                    for name in _KEPT_FROM_STUB
                }
        self._schedule = self._new_schedule()

    def _new_schedule(self) -> Schedule:
        @cache
        def needs_of(package: SourcePackage, *, builds: bool) -> list[SourcePackage]:
            names = set(map(requirements.name_of, _stated_needs(package, with_dependencies=builds)))
            return [
                other for other in self._stubs if other.name in names or other in package.beside
            ]

        return Schedule(
            sources=list(self._stubs),
            needs_of=lambda task: needs_of(task.package, builds=task.builds),
            prepare=self._prepare,
            show_failure=self._show_failure,
            most_at_once=self._request.options.jobs
            or machine.resources().compilers(jobs.TORCH_GIB),
        )

    def _note_call(self, call: Mapping[str, Any]) -> SourcePackage:
        sent_to_uv = ReleaseMetadata(**call["answer"])
        package = self._known.setdefault(
            Path(call["key"]), SourcePackage(Path(call["folder"]), sent_to_uv)
        )
        package.sent_to_uv = sent_to_uv
        package.is_asked_about |= call["hook"].startswith("prepare_metadata")
        package.is_editable = call["hook"].endswith("editable")
        package.project_config = _config_in(call, self._resolver.variables)
        return package

    def build_all(self) -> None:
        """Build each source, or take it from the store."""
        waiting = [package for package in self.packages if not package.error]
        for package in waiting:
            usual = "named by its source" if package.url else "it has no wheel that may be used"
            package.reason = self.reasons.get(package.name, usual)
        if waiting:
            self._runner.say("To take from the store, or else to build:")
        for package in waiting:
            self._runner.say(f"  {package.name} {package.version}".rstrip() + f": {package.reason}")
        if not self._request.options.dry_run:
            self._schedule.run(waiting, builds=True)

    def has_misled_uv(self) -> bool:
        """Tell whether a wheel has turned out to differ from what uv was told of it."""
        asked = (each for each in self.packages if each.is_asked_about and not each.error)
        return any(each.description not in (None, each.sent_to_uv) for each in asked)

    def _prepare(self, task: Task) -> Callable[[], None]:
        package = task.package
        if task.builds:
            self._runner.say(f"== {package.name} {package.version}".rstrip(), "1")
        required = set(map(requirements.name_of, _stated_needs(package, with_dependencies=False)))
        for other in self._stubs:
            has_no_wheel = other.error or (other in self._schedule.built and not other.wheel)
            if other is not package and other.name in required and has_no_wheel:
                return partial(self._skip_for_want_of, package, other)
        self._keep_libraries(package)
        python = self.stage.python
        if beside := [other for other in task.beside if other.wheel]:
            venv = self.stage.extension(package.name)
            self._install_wheels(beside, [f"--python={venv.python}"], venv.packages)
            python = self.stage.describe(venv)
        run = self.builder.build if task.builds else self.builder.describe
        return partial(run, package, python, label=package.name if len(self._asked) > 1 else "")

    def _skip_for_want_of(self, package: SourcePackage, required: SourcePackage) -> None:
        """Run no build whose requirement has no wheel: it would get an index's package of that name."""
        problem = f"the build of {package.name} requires {required.name}"
        if required.error:
            details = f"{required.name} has not been built"
            package.error = RequirementNotBuilt(
                problem, f"Correct {required.name}.", details=details
            )
            package.outcome = "failed"
        else:
            self._runner.say(f"not checked: {problem}, which a check doesn't build")
            package.description = package.description or package.sent_to_uv
            package.error = None
            package.outcome = "unchecked"

    def _show_failure(self, package: SourcePackage) -> None:
        assert package.error
        if len(self._asked) > 1:
            self._runner.say(f"== {package.name} has failed", "1")
        self._runner.console.error(package.error, package.log)

    def _keep_libraries(self, package: SourcePackage) -> None:
        if package.is_editable and package not in self._guarded:
            copies = self._context.work / "kept" / str(len(self._guarded))
            self._guarded.add(package)
            self.held.enter_context(editable.keeping_libraries(package.folder, copies))

    def put_on_stage(self) -> None:
        """Install each wheel in place of its stub."""
        if built := [package for package in self._schedule.built if package.wheel]:
            self._install_wheels(built, self.stage.for_uv(), self.stage.site)

    def _install_wheels(self, packages: list[SourcePackage], place: list[str], site: Path) -> None:
        """Install their wheels in `site`. `place` are the arguments that lead uv there."""
        self._resolver.install_wheels(
            [package.wheel for package in packages if package.wheel], place
        )
        installed = packages_in([site])
        for package in packages:
            self._mark_origin(package, installed[package.name])

    def _mark_origin(self, package: SourcePackage, staged: Installed) -> None:
        """Give an installed wheel the origin that uv has recorded for its stub."""
        files = dict(self._stubs[package])
        stated = json.loads(files[direct_url.FILE_NAME] or "{}")
        if stated.get("archive_info") == {} and (sha256 := self._request.sha256_of(stated["url"])):
            stated["archive_info"] = {"hashes": {"sha256": sha256}}
            files[direct_url.FILE_NAME] = json.dumps(stated).encode()
        files[ORIGIN_FILE] = json.dumps(package.origin, indent=1).encode()
        # With the project's own version, pip freeze and lock files can name what is installed.
        version = ""
        if staged.version != package.version and not self._request.options.is_given(
            "local_version"
        ):
            version = package.version
            line = b"Version: " + version.encode()
            files["METADATA"] = re.sub(rb"(?m)^Version: .*", line, staged.metadata.text, count=1)
        staged.rewrite(files, version)

    def add_what_wheels_need(self) -> None:
        """Install what kernsmith has made a wheel require, such as one of NVIDIA's libraries."""
        everything = self.stage.kept | self.stage.new
        version = self.stage.target.full_version
        lacking = []
        for name in self.round.needed & everything.keys():
            record = BuildRecord.of_installed(everything[name])
            added = record.added_to(everything[name].metadata.requires) if record else []
            for text in added:
                need = requirements.parse(text)
                present = everything.get(requirements.name_of(text))
                is_met = present and (
                    present.name == "torch" or requirements.allows(need, present.version)
                )
                if not is_met and requirements.applies(need, version):
                    lacking.append(text)
        if lacking:
            self._resolver.install_more(sorted(set(lacking)))


def _descriptions_by_folder(installed: Iterable[Installed]) -> dict[Path, ReleaseMetadata]:
    """Return the best guess for each source that has been installed: what it was then."""
    found = {}
    for package in installed:
        url, _ = direct_url.read(package.info)
        folder = package.origin.get("folder") or (url.startswith("file:") and local_path(url))
        if folder and Path(folder).is_dir():
            record = BuildRecord.of_installed(package)
            found[Path(folder).resolve()] = ReleaseMetadata.of(package.metadata, record)
    return found


def _config_in(call: Mapping[str, Any], given: Mapping[str, str]) -> ProjectConfig:
    """Return what uv's own settings have added to a hook's call."""
    env = {
        name: value
        for name, value in call["variables"].items()
        if given.get(name) != value and variables.can_matter(name)
        if not _UVS_OWN_VARIABLES.match(name)
    }
    settings = [
        f"{key}={value}"
        for key, values in call["settings"].items()
        for value in (values if isinstance(values, list) else [values])
        if key != ROUND_SETTING
    ]
    return ProjectConfig(env=env, config_settings=tuple(settings))


def _stated_needs(package: SourcePackage, *, with_dependencies: bool) -> list[str]:
    try:
        project = Project.read(package.folder)
    except KernsmithError:
        return []  # Its build will say so.
    dependencies = package.description.requires if package.description else project.dependencies
    return [*project.build_requires, *(dependencies or () if with_dependencies else ())]
