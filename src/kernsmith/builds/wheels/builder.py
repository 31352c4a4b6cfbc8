"""Build the wheel of one project. The caller checks it and publishes it."""

import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import TypeVar

from kernsmith.artifacts.verify import torch_usage
from kernsmith.builds.plan import Plan
from kernsmith.builds.wheels import adjusting, advice, backend_run, checking, variables
from kernsmith.builds.wheels.backend import Backend, RunHook
from kernsmith.builds.wheels.options import WheelOptions
from kernsmith.builds.wheels.project import Project
from kernsmith.builds.workarounds import after_failure
from kernsmith.builds.workarounds.header_packages import Supplied
from kernsmith.builds.workarounds.state import Adjustments, announce
from kernsmith.compile.launcher.protocol import Settings
from kernsmith.compile.launcher_setup import Launcher
from kernsmith.core.errors import SettingError
from kernsmith.core.fingerprint import Inputs, Memo
from kernsmith.core.runtime import storage
from kernsmith.core.runtime.diagnose import CommandError
from kernsmith.core.settings.projects import ProjectFacts
from kernsmith.sources import patches
from kernsmith.sources.base import Source
from kernsmith.sources.folder import FolderSource
from kernsmith.toolchain.cuda import archs
from kernsmith.toolchain.environment import BuildEnvironment
from kernsmith.toolchain.python import requirements, torch_releases
from kernsmith.toolchain.python.metadata import Metadata
from kernsmith.toolchain.tools import cmake, git

Answer = TypeVar("Answer")


@dataclass(frozen=True, kw_only=True)
class WheelSpec:
    """How a recipe wants its project built."""

    defines: Mapping[str, str] = field(default_factory=dict)  # For CMake.
    undeclared_imports: Sequence[str] = ()  # The wheel is made to require those that it imports.
    # It is anybody's project: our archs replace those that it hard-codes, and it is always copied.
    is_foreign: bool = False
    checks_only: bool = False  # Everything but the compiles, and no wheel.
    is_editable: bool = False  # By PEP 660, in the user's own folder.
    may_be_pure: bool = False  # It is wanted even if it has nothing to compile.
    facts: ProjectFacts | None = None  # In place of the table's and the flags'.
    built_with: Sequence[str] = ()  # The hashes of our own wheels that it needs in order to build.


@dataclass(frozen=True)
class BuiltWheel:
    """A wheel as its backend has left it, with how it was built."""

    path: Path | None  # None after a check.
    project: Project
    facts: ProjectFacts
    plan: Plan
    environment: BuildEnvironment
    supplied: Sequence[Supplied]  # The packages that a workaround has given it.


@dataclass
class Lessons:
    """What a project's backend has revealed, and its standard files didn't say."""

    wants_torch: bool = False
    metadata: bytes = b""
    extra_requirements: list[str] | None = None


class ProjectBuilder:
    """Takes a source to its wheel.

    What a project needs comes to light as its backend runs: that it imports torch, or its name and
    with that its entry in the table. Each time, the attempt starts again with what was learnt.
    """

    def __init__(self, source: Source, plan: Plan, options: WheelOptions, spec: WheelSpec) -> None:
        self.source = source
        self.plan = plan
        self.options = options
        self.spec = spec
        self.runner = plan.runner
        self.work = plan.workspace.folder
        self.table = options.project_table
        self.lessons = Lessons()
        self.adjustments = Adjustments()
        self._project: Project | None = None  # Of the current attempt, as are the next.
        self._environment: BuildEnvironment | None = None

    def build(self) -> BuiltWheel:
        """Build the wheel."""
        original = self.source.original(self.runner, self.work)
        content = self.runner.do(self.source.content_digest, self.runner, self.work)
        settled = (
            self.plan.toolchain.identity,
            self.plan.python,
            self.options.torch,
            self.options.workarounds,
        )
        learnt = Memo(
            self.work / "learnt.memo",
            original,
            settled,
            self.options.own_facts,
            self.options.pyproject,
        )
        if remembered := learnt.recall():
            # Any edit may have mended what a workaround was for, and a clean build would then get none.
            if remembered.result.get("content") == content:
                self.lessons.wants_torch = remembered.result["wants_torch"]
                self.adjustments = Adjustments(**remembered.result["adjustments"])
            if self.spec.is_editable:  # Each question to the backend may cost an import of torch.
                self.lessons.wants_torch = remembered.result["wants_torch"]
                self.lessons.extra_requirements = remembered.result["extra_requirements"]
                self.lessons.metadata = os.fsencode(remembered.result["metadata"])
        for name, reason in self.adjustments.reasons.items():
            announce(self.runner, name, reason)

        built = None
        while not built:
            try:
                built = self._attempt(original)
            except CommandError as error:
                if not self._learn_from(error):
                    raise
                self.runner.report.mark_failed_steps("restarted")
        build_files = Inputs(
            original / name for name in ("setup.py", "pyproject.toml", "CMakeLists.txt")
        )
        result = asdict(self.lessons) | {
            "metadata": os.fsdecode(self.lessons.metadata),
            "content": content,
            "adjustments": asdict(self.adjustments),
        }
        self.runner.do(learnt.remember, build_files, **result)
        return built

    def _learn_from(self, error: CommandError) -> bool:
        """Tell whether another attempt may go further than the one that has ended with this error."""
        if not self.lessons.wants_torch and (self.work / "notes/wants-torch").exists():
            self.runner.say("The project's build imports torch, so it starts again with one.")
            self.lessons.wants_torch = True
            return True
        if not self.lessons.wants_torch and re.search(
            r'provided by "Torch"|FindTorch\.cmake', error.details
        ):
            self.lessons.wants_torch = True
            return True
        if not self._project or error.is_machines_fault:
            return False
        logs = [error.details, error.findings.tail]
        if self._environment:
            logs += Launcher(self._environment).failed_outputs()
        failure = after_failure.Failure(
            error=error.details,
            all_errors="\n".join(logs),
            python=self.plan.target_python,
            cuda=(self._environment or self.plan).toolchain.cuda,
            build_requires=self._project.build_requires,
        )
        if self.options.workarounds and after_failure.apply(self.runner, failure, self.adjustments):
            return True
        advice.improve(
            error, self._project, self.plan, self.adjustments, self._torch_bounds(self._project)
        )
        return False

    def _attempt(self, original: Path) -> BuiltWheel | None:
        """Build the wheel, or return None on learning something that changes how to."""
        self.runner.do(storage.emptied, self.work / "notes")
        self._environment = None
        project = self._read(original)
        project.check_has_sources()
        facts = self._facts(project)
        reset_tree = partial(self._fetch, project, facts)
        project = self._project = self._read(reset_tree())
        plan = self._plan_for(project, facts)
        backend, settings = self._prepare(project, facts, plan)
        environment = backend.environment

        with self.runner.console.mode(hushed=not self.options.verbose):
            project = self._project = self._ask(backend, settings, reset_tree)
        if self._facts(project) != facts or self._plan_for(project, facts).torch != plan.torch:
            return None
        for warning in self.table.mistakes(project.name):
            self.runner.warn(warning)
        self._warn_of_torch_bounds(project, environment)

        backend = replace(backend, project=project)
        self.runner.do(torch_usage.warn_of_removed_names, environment, project.folder)
        path = None
        if self.spec.checks_only:
            checking.check(backend, settings, facts, may_be_pure=self.spec.may_be_pure)
        elif self.spec.is_editable:  # Its build folder is kept, and knows what is up to date.
            path = backend_run.build_wheel(backend, settings)
        else:
            path = backend_run.build_side_by_side(backend, settings)
        self.runner.do(adjusting.report_silent_ones, environment, backend.notes)
        supplied = adjusting.supplied(self.adjustments, environment)
        return BuiltWheel(path, project, facts, plan, environment, supplied)

    def _prepare(
        self, project: Project, facts: ProjectFacts, plan: Plan
    ) -> tuple[Backend, Settings]:
        """Set up the virtualenv, the toolkit and the launcher for the project's backend."""
        state = self.adjustments
        needs = adjusting.build_requirements(state, [*project.build_requires, *facts.requires])
        environment = plan.prepare(
            needs, project.undeclared_requirements, lends_packages=state.lends_target_packages
        )
        environment = self._environment = adjusting.with_libraries(state, environment)
        usual, config_settings = variables.for_backend(
            environment, project, facts, self.spec.defines
        )
        if self.spec.is_foreign:
            usual |= variables.for_replaced_archs(usual)
        kind = "wheel"
        if self.spec.is_editable:
            kind = "editable"
            usual |= variables.for_editable(environment)
        backend = Backend(
            environment,
            project,
            adjusting.variables(state, environment, usual),
            config_settings,
            kind,
        )
        settings = backend_run.launcher_settings(backend, sets_archs=self.spec.is_foreign)
        adjusting.configure_launcher(state, environment, settings)
        # The backend starts afresh, so nothing stale survives. The launcher has kept the objects.
        if not self.spec.is_editable:
            self.runner.do(storage.emptied, self.work / "cmake")
        return backend, settings

    def _ask(self, backend: Backend, settings: Settings, reset_tree: Callable[[], Path]) -> Project:
        """Ask the backend for its other requirements, and for what the standard files don't say."""
        lessons = self.lessons
        project = backend.project

        def ask(hook: Callable[[RunHook], Answer], title: str) -> Answer:
            answer = hook(backend_run.hook_runner(backend, settings, title))
            if Launcher(backend.environment).journal():
                reset_tree()  # So that the build makes those files again, and is seen to.
            return answer

        if lessons.extra_requirements is None:
            title = "Ask the backend what it needs"
            lessons.extra_requirements = ask(backend.extra_requirements, title)
        backend.environment.install(lessons.extra_requirements)
        if project.dependencies is None and not lessons.metadata:
            metadata = ask(backend.metadata, "Ask the backend for the project's metadata")
            lessons.metadata = metadata.text if metadata else b"\n"
        return project.described_by(Metadata(lessons.metadata))

    def _read(self, folder: Path) -> Project:
        if self.options.dry_run and not folder.exists():
            self.runner.warn(
                "a dry run fetches nothing, so it can't know the project's backend and requirements"
            )
            return Project.unfetched(folder)
        project = Project.read(folder).described_by(Metadata(self.lessons.metadata))
        if self.options.dry_run and project.dependencies is None:
            self.runner.warn(
                "a dry run runs no project code, so it can't know the project's name, "
                "or whether its build needs torch"
            )
        return project

    def _facts(self, project: Project) -> ProjectFacts:
        if self.spec.facts:
            return self.spec.facts
        known = self.table.facts(project.name, self.source.name)
        for_sdist = known.sdist_patches.get(project.sdist_version, ())
        return self.options.own_facts.over(replace(known, patches=for_sdist + known.patches))

    def _fetch(self, project: Project, facts: ProjectFacts) -> Path:
        """Return the folder to build in: a patched copy, unless the backend writes nothing there."""
        folder = project.folder
        if self.spec.is_editable and facts.patches:
            raise SettingError(
                f"an editable project is never patched, but {facts.patches[0]} is named for it",
                "Apply the patch yourself and drop it from the settings, or install without -e.",
            )
        if self.spec.is_editable:
            return folder
        is_safe = isinstance(self.source, FolderSource) and project.uses_scikit_build
        is_safe = is_safe and not self.spec.is_foreign and not facts.patches
        if is_safe and cmake.can_take(folder) and not git.missing_submodules(folder):
            git.warn_if_refused(self.runner, folder)
            return folder
        copy = self.source.fetch(self.runner, self.work)
        self.runner.do(patches.apply, self.runner, facts.patches, copy, self.work / "source")
        return copy

    def _torch_bounds(self, project: Project) -> str:
        stated = [*project.build_requires, *(self.lessons.extra_requirements or ())]
        stated += project.dependencies or ()
        return requirements.torch_bounds(stated, self.plan.target_python.full_version)

    def _plan_for(self, project: Project, facts: ProjectFacts) -> Plan:
        """Check the project against the plan, and choose a torch if its build needs one."""
        plan = self.plan
        project.check_python(plan.target_python.full_version)
        tools = plan.toolchain
        if facts.min_arch:
            name = project.name or self.source.name
            archs.require_at_least(tools.archs, tools.arch_source, facts.min_arch, name)
        needs = [*project.build_requires, *facts.requires, *(self.lessons.extra_requirements or ())]
        if self.lessons.wants_torch or any(map(requirements.is_torch, needs)):
            return plan.with_torch(bounds=self._torch_bounds(project))
        return replace(plan, torch=None)

    def _warn_of_torch_bounds(self, project: Project, environment: BuildEnvironment) -> None:
        torch = environment.torch
        bounds = self._torch_bounds(project)
        if torch and not torch_releases.allows(bounds, torch.version):
            self.runner.warn(
                f"{project.name} asks for torch{bounds}, but is built against {torch}. "
                "The wheel will require that torch"
            )
