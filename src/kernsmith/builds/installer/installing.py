"""Carry out one request: resolve, build, check the whole new environment, and only then change it."""

import os
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from kernsmith.artifacts.record import BuildRecord
from kernsmith.artifacts.verify.faults import Fault
from kernsmith.builds.context import BuildContext
from kernsmith.builds.installer import changing, summary
from kernsmith.builds.installer.checking import EnvironmentChecker, is_built_here
from kernsmith.builds.installer.packages import ReleaseMetadata, SourcePackage
from kernsmith.builds.installer.preparing import Preparation
from kernsmith.builds.installer.repairing import Repair
from kernsmith.builds.installer.request import InstallRequest
from kernsmith.builds.installer.resolving import Additions
from kernsmith.builds.installer.stage import Stage
from kernsmith.core.errors import CheckError, SettingError
from kernsmith.core.runtime import threads
from kernsmith.core.runtime.redact import redact
from kernsmith.core.settings.indexes import local_path
from kernsmith.core.settings.projects import ProjectConfig
from kernsmith.toolchain.python import direct_url
from kernsmith.toolchain.python.installed import Installed
from kernsmith.toolchain.tools.uv import Uv

if TYPE_CHECKING:
    from kernsmith.toolchain.python.fork_server import ForkServer


def install(
    context: BuildContext,
    request: InstallRequest,
    repair: Repair | None = None,
    built: Sequence[str] = (),
) -> None:
    """Give the target what is asked for, or raise an error and leave it as it was.

    The packages named in `built` come from their sources, whatever is installed or published.
    """
    with _preparing(context, request, repair=repair) as prepared:
        prepared.additions = Additions(frozenset(built), dict.fromkeys(built, ""))
        installation = _Installation(context, request, prepared)
        installation.choose()
        installation.import_torch_ahead()
        prepared.build_all()
        if prepared.has_misled_uv():
            installation.choose()
            prepared.build_all()
        if request.options.dry_run:
            return
        summary.require_all_ready(prepared, f", so {request.python} is unchanged")
        installation.finish()


def build_wheels(context: BuildContext, request: InstallRequest, names: list[str]) -> None:
    """Build what an empty environment would need built, and the packages with these `names`."""
    with _preparing(context, request, is_fresh=True) as prepared:
        prepared.additions = Additions(build=dict.fromkeys(names, ""))
        prepared.reasons = dict.fromkeys(names, "it is named")
        _Installation(context, request, prepared).choose()
        prepared.build_all()
        summary.require_all_ready(prepared, "")


@contextmanager
def _preparing(
    context: BuildContext,
    request: InstallRequest,
    *,
    is_fresh: bool = False,
    repair: Repair | None = None,
) -> Iterator[Preparation]:
    options = request.options
    request.check_archives()
    with tempfile.TemporaryDirectory() as temporary, threads.caching_calls():
        scratch = Path(temporary).resolve()
        folder = (scratch if options.dry_run else context.work) / "stage"
        uv = Uv.of(replace(options, indexes=request.indexes))
        stage = Stage(context.runner, uv, request.python, folder, is_fresh=is_fresh)
        prepared = Preparation(
            context, request, stage, scratch, checks_only=options.check, repair=repair
        )
        has_failed = True
        try:
            with prepared.held:
                yield prepared
            has_failed = False
        finally:
            summary.describe(context.report, prepared, dry_run=options.dry_run, failed=has_failed)
            stage.remove()


class _Installation:
    """The policy of one request: what must be built or installed again, and what is good enough."""

    def __init__(
        self, context: BuildContext, request: InstallRequest, prepared: Preparation
    ) -> None:
        self._runner = context.runner
        self._options = request.options
        self._target = request.python
        self._prepared = prepared
        self._stage = prepared.stage
        self._checker = EnvironmentChecker(context, request.options)
        self._sound = (
            set() if request.options.dry_run else self._checker.known_sound(request.python)
        )
        # Each name and version, and whether it is new.
        self._seen: set[tuple[str, str, bool]] = set()
        self._unedited: set[str] = set()  # Installed local projects whose source is unchanged.
        self._importer: ForkServer | None = None
        self._faults: dict[str, Fault] = {}  # Of the published wheels that have no other source.

    def choose(self) -> None:
        """Resolve, and again with each demand that the outcome gives rise to."""
        prepared = self._prepared
        while True:
            prepared.resolve()
            if prepared.round.error:
                return
            again = self._not_good_enough()
            unusable = self._unusable_wheels()
            is_changing = again or self._stage.new or self._stage.removed
            if is_changing and not self._options.dry_run:
                # A project may be built from what is about to change. Its own build will tell.
                again |= dict.fromkeys(self._unedited & self._kept().keys(), "named by its source")
                self._unedited.clear()
            if not again and not unusable:
                break
            prepared.reasons |= again
            # uv would take a package that the request has only by name from an index.
            origins = (direct_url.as_requirement(self._stage.kept[name]) for name in again)
            prepared.additions = replace(
                prepared.additions,
                reinstall=prepared.additions.reinstall | {*again},
                origins=(*prepared.additions.origins, *filter(None, origins)),
            )
            for name, (version, reason) in unusable.items():
                wanted = replace(
                    prepared.additions, build={**prepared.additions.build, name: version}
                )
                if prepared.allows(wanted):
                    prepared.additions = wanted
                    prepared.reasons[name] = reason
                    self._faults.pop(name, None)
        if not self._options.dry_run:  # It has downloaded no wheel to judge.
            self._require_usable()

    def _unseen(self, packages: dict[str, Installed], *, are_new: bool) -> dict[str, Installed]:
        unseen = {
            name: package
            for name, package in packages.items()
            if (name, package.version, are_new) not in self._seen
        }
        self._seen.update((name, package.version, are_new) for name, package in unseen.items())
        return unseen

    def _kept(self) -> dict[str, Installed]:
        """Return the target's own packages that the request comes to, and that uv leaves alone."""
        names = self._prepared.round.needed & self._stage.kept.keys() & self._stage.before.keys()
        if self._options.dry_run:  # Its stage shows no change.
            names -= self._prepared.round.planned.keys()
        return {name: self._stage.kept[name] for name in sorted(names)}

    def _not_good_enough(self) -> dict[str, str]:
        """Return why each package that uv takes for installed must be installed again."""
        kept = self._unseen(self._kept(), are_new=False)
        answers = threads.run_all([partial(self._why_outdated, each) for each in kept.values()])
        reasons = {name: reason for name, reason in zip(kept, answers, strict=True) if reason}
        is_changing = bool(self._stage.removed)
        doubtful = [
            name
            for name in kept
            if name not in reasons and (is_changing or name not in self._sound)
        ]
        python = self._stage.python if is_changing and doubtful else self._target
        for name, fault in self._checker.faults(python, doubtful).items():
            reasons[name] = f"what is installed won't do: {fault.problem}"
        ours = [
            kept[name]
            for name in doubtful
            if name not in {*reasons, *self._sound} and is_built_here(kept[name])
        ]
        # Where a dependency is about to arrive, the last check will tell. A dry run runs no package.
        if self._stage.new or self._options.dry_run:
            return reasons
        for name, error in self._checker.import_errors(self._target, ours).items():
            reasons[name] = f"what is installed won't do: {error.message}"
        return reasons

    def _why_outdated(self, package: Installed) -> str:
        url, is_editable = direct_url.read(package.info)
        is_named = package.name in self._prepared.round.named
        if is_editable:
            return "it is editable" if is_named else ""
        if setting := self._lacking_setting(package):
            return f"what is installed lacks {setting}"
        if self._lacks_local_version(package):
            return "what is installed lacks a local version"
        folder = local_path(url) if url.startswith("file:") else None
        if not is_named or not folder or not folder.is_dir():
            return ""
        source = SourcePackage(folder.resolve(), ReleaseMetadata.of(package.metadata))
        sha256 = package.origin.get("sha256", "")
        is_same = sha256 and self._prepared.builder.would_build_the_same(
            source, self._target, sha256
        )
        if is_same:
            self._unedited.add(package.name)
        return "" if is_same else "named by its source"

    def _lacks_local_version(self, package: Installed) -> bool:
        """Tell whether --local-version would change a package that an earlier `install` has built."""
        if not (self._options.local_version and package.origin) or _is_pure(package):
            return False
        record = BuildRecord.of_installed(package)
        if not record or record.stated_version != package.version:
            return False
        project_config = self._options.project_table.config_for(package.name)
        return project_config.local_version is not False

    def _wanted_config(self, name: str) -> ProjectConfig:
        project_config = self._options.project_table.users.get(name, ProjectConfig())
        return (
            self._options.own_config.over(project_config)
            if self._prepared.is_patched(name)
            else project_config
        )

    def _lacking_setting(self, package: Installed) -> str:
        """Name a patch or a setting that is asked for, and that a package wasn't built with."""
        wanted = self._wanted_config(package.name)
        record = BuildRecord.of_installed(package)
        # Among several named packages, --patch is for those that have to be built anyway.
        if not record and len(self._prepared.round.named) > 1:
            wanted = self._options.project_table.users.get(package.name, ProjectConfig())
        for patch in filter(Path.is_file, wanted.patches):
            if not record or os.fsdecode(patch.read_bytes()) not in record.patches.values():
                return patch.name
        if not record:
            return ""
        had = [*record.cmake_args, *record.config_settings, *record.setup_args]
        had += [f"{name}={value}" for name, value in record.env.items()]
        asked = [*wanted.cmake_args, *wanted.config_settings, *wanted.setup_args]
        asked += [f"{name}={value}" for name, value in wanted.env.items()]
        return next((setting for setting in map(redact, asked) if setting not in had), "")

    def _published(self) -> dict[str, Installed]:
        return {
            name: package
            for name, package in self._stage.new.items()
            if name in self._prepared.published
        }

    def _unusable_wheels(self) -> dict[str, tuple[str, str]]:
        """Return the version of each published wheel to build instead, and why."""
        published = self._unseen(self._published(), are_new=True)
        reasons = {}
        for name, package in published.items():
            if patch := self._lacking_setting(package):
                self._faults[name] = Fault("patch", f"it has no source to apply {patch} to")
                reasons[name] = f"its wheel lacks {patch}"
        native = [name for name, package in published.items() if not _is_pure(package)]
        for name, fault in (
            self._checker.faults(self._stage.python, native).items() if native else ()
        ):
            self._faults[name] = fault
            reasons[name] = f"its wheel won't load: {fault.problem}"
        return {
            name: (published[name].version.partition("+")[0], reason)
            for name, reason in reasons.items()
        }

    def _require_usable(self) -> None:
        """Refuse what is sure to fail, before anything is compiled."""
        prepared = self._prepared
        faults = {name: fault for name, fault in self._faults.items() if name in prepared.published}
        for name, fault in list(faults.items()):
            if fault.kind == "gpu":
                # It may well have a path for the CPU, or be meant for another GPU.
                self._runner.warn(f"{name} has no source to build, and {fault.problem}")
                del faults[name]
            elif fault.kind != "patch" and prepared.packages:
                del faults[name]  # It may need one of the sources. The last check will tell.
        self._refuse(faults)
        is_patched = any(prepared.is_patched(package.name) for package in prepared.packages)
        has_patch = any(map(BuildRecord.of_installed, self._kept().values()))
        if self._options.patch and not is_patched and not has_patch:
            raise SettingError(
                f"{self._options.patch[0].name} is for none of the named packages, since none is built",
                "Name only the package to patch, or list the patch under [tool.kernsmith.projects.NAME].",
            )

    def _refuse(self, faults: dict[str, Fault]) -> None:
        if faults:
            raise CheckError(
                f"{', '.join(faults)} won't work, so {self._target} is unchanged",
                "Install what it lacks, or ask for another version.",
                details="\n".join(f"{name}: {fault.problem}" for name, fault in faults.items()),
            )

    def import_torch_ahead(self) -> None:
        """Start the Python for the last check now, so that its import overlaps with the builds."""
        from kernsmith.toolchain.python import fork_server

        if self._options.dry_run or not any(
            each.mentions_torch for each in self._prepared.packages
        ):
            return
        python = self._stage.python
        if python.torch:
            serving = fork_server.serving(self._runner, python.executable, ["-I"], {}, Path("/"))
            self._importer = self._prepared.held.enter_context(serving)

    def finish(self) -> None:
        """Complete the stage, check it, and move it into the target."""
        stage = self._stage
        if self._importer:
            self._importer.wait_until_ready()  # uv is about to have the stage to itself.
        self._prepared.put_on_stage()
        if not getattr(self._options, "no_deps", False):
            self._prepared.add_what_wheels_need()
        needed = self._prepared.round.needed
        if stage.new or stage.removed:
            with self._runner.section("Check the new environment"):
                self._check()
        self._prepared.freeze()
        if not changing.apply(self._runner, stage):
            self._runner.say(f"Nothing to do: {self._target} has all that is asked for.")
            if needed <= self._sound:
                return
        self._checker.remember_sound(self._target, needed)

    def _check(self) -> None:
        stage = self._stage
        new = stage.new
        self._checker.require_own_files(new, stage.kept)
        ours = [package for package in (self._kept() | new).values() if is_built_here(package)]
        preloaded = self._importer.python if self._importer else None
        errors = self._checker.import_errors(stage.python, ours, preloaded) if ours else {}
        if errors and preloaded:  # A package may have to be imported before torch.
            failed = [package for package in ours if package.name in errors]
            errors = self._checker.import_errors(stage.python, failed)
        for error in errors.values():
            error.message += f" in the new environment, so {self._target} is unchanged"
            raise error
        # Published wheels have been judged already, but without the sources that they may need.
        names = {package.name for package in ours} | self._faults.keys()
        others = (
            stage.kept.keys() - self._prepared.round.needed if "torch" in stage.removed else set()
        )
        faults = self._checker.faults(stage.python, names | others) if names | others else {}
        for name in sorted(others & faults.keys()):
            problem = faults.pop(name).problem
            self._runner.warn(
                f"{name} won't load with the new torch: {problem}. Run `kernsmith install --repair`"
            )
        is_excused = {
            package.name
            for package in ours
            if package.origin.get("unchecked") or self._options.provided
        }
        self._refuse(
            {
                name: fault
                for name, fault in faults.items()
                if fault.kind != "gpu" and name not in is_excused
            }
        )


def _is_pure(package: Installed) -> bool:
    return not any(".so" in path for path in package.hashes())
