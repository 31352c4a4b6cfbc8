"""Build the wheel of one project. The caller checks it and publishes it."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from kernsmith.compile import jobs
from kernsmith.compile.launcher_setup import Launcher
from kernsmith.compile.run import Compilation, run_compilation
from kernsmith.environment import BuildEnvironment
from kernsmith.lifecycle.plan import Plan
from kernsmith.python import requirements, torch_releases
from kernsmith.python.metadata import Metadata
from kernsmith.runtime import storage
from kernsmith.runtime.diagnose import CommandError
from kernsmith.runtime.process import Command
from kernsmith.settings.projects import ProjectFacts
from kernsmith.sources import patches
from kernsmith.sources.base import Source
from kernsmith.sources.folder import FolderSource
from kernsmith.toolchain.cuda import archs
from kernsmith.tools import cmake, git
from kernsmith.wheels import variables
from kernsmith.wheels.backend import Backend
from kernsmith.wheels.options import WheelOptions
from kernsmith.wheels.project import Project


@dataclass(frozen=True, kw_only=True)
class WheelSpec:
    """How a recipe wants its project built."""

    defines: Mapping[str, str] = field(default_factory=dict)  # For CMake.
    # It is anybody's project: our archs replace those that it hard-codes, and it is always copied.
    is_foreign: bool = False


@dataclass(frozen=True)
class BuiltWheel:
    """A wheel as its backend has left it, with how it was built."""

    path: Path
    project: Project
    facts: ProjectFacts
    plan: Plan
    environment: BuildEnvironment


def build_wheel(backend: Backend, *, sets_archs: bool = False) -> Path:
    """Have a backend build its wheel, with every compile going through the launcher."""
    environment = backend.environment
    work = environment.work
    root = environment.options.root
    folder = backend.project.folder
    # The backend starts afresh, so nothing stale survives. The launcher has kept the objects.
    environment.runner.do(storage.emptied, work / "cmake")
    is_in_root = work.is_relative_to(root) and not folder.is_relative_to(work)
    settings = Launcher(environment).settings(root if is_in_root else work, sets_archs=sets_archs)

    def run(command: Command) -> None:
        job = Compilation(
            name="Build the wheel",
            command=lambda _: command,
            settings=settings,
            gib_each=jobs.TEMPLATE_GIB if environment.torch else jobs.PLAIN_GIB,
            # Only the backend knows the count. A few files near the top are worth nvcc threads.
            cuda_files=len([*folder.glob("*/*.cu"), *folder.glob("*/*/*/*.cu")]),
            objects=work / "cmake" if backend.project.uses_scikit_build else folder / "build",
        )
        run_compilation(environment, job)

    return backend.build(run)


@dataclass
class Lessons:
    """What a project's backend has revealed, and its standard files didn't say."""

    wants_torch: bool = False
    torch_requirements: list[str] = field(default_factory=list)
    metadata: bytes = b""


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

    def build(self) -> BuiltWheel:
        """Build the wheel."""
        while True:
            try:
                if built := self._attempt():
                    return built
            except CommandError:
                if self.lessons.wants_torch or not (self.work / "notes/wants-torch").exists():
                    raise
                self.runner.say("The project's build imports torch, so it starts again with one.")
                self.runner.report.steps[-1].status = "restarted"
                self.lessons.wants_torch = True

    def _attempt(self) -> BuiltWheel | None:
        """Build the wheel, or return None on learning something that changes how to."""
        self.runner.do(storage.emptied, self.work / "notes")
        project = self._read(self.source.original(self.runner, self.work))
        project.check_has_sources()
        facts = self._facts(project)
        project = self._read(self._fetch(project, facts))
        plan = self._plan_for(project, facts)
        needs = [*project.build_requires, *facts.requires, *project.tool_requirements]
        environment = plan.prepare(requirements.without_torch(needs)).completed()
        backend = Backend(
            environment,
            project,
            *variables.for_backend(environment, project, facts, self.spec.defines),
        )

        self.runner.do(Launcher(environment).configure, Launcher(environment).settings(self.work))
        more = backend.extra_requirements()
        environment.install(more)
        self.lessons.torch_requirements = list(filter(requirements.is_torch, more))
        if project.dependencies is None and not self.lessons.metadata:
            metadata = backend.metadata()
            self.lessons.metadata = metadata.text if metadata else b"\n"
            project = project.described_by(Metadata(self.lessons.metadata))
        if self._facts(project) != facts or self._plan_for(project, facts).torch != plan.torch:
            return None

        for warning in self.table.mistakes(project.name):
            self.runner.warn(warning)
        self._warn_of_torch_bounds(project, environment)
        self.runner.do(storage.emptied, self.work / "dist")
        path = build_wheel(backend, sets_archs=self.spec.is_foreign)
        return BuiltWheel(path, project, facts, plan, environment)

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
        return self.options.own_facts.over(self.table.facts(project.name, self.source.name))

    def _fetch(self, project: Project, facts: ProjectFacts) -> Path:
        """Return the folder to build in: a patched copy, unless the backend writes nothing there."""
        folder = project.folder
        is_safe = isinstance(self.source, FolderSource) and project.uses_scikit_build
        is_safe = is_safe and not self.spec.is_foreign and not facts.patches
        if is_safe and cmake.can_take(folder) and not git.missing_submodules(folder):
            git.warn_if_refused(self.runner, folder)
            return folder
        copy = self.source.fetch(self.runner, self.work)
        self.runner.do(patches.apply, self.runner, facts.patches, copy, self.work / "source")
        return copy

    def _torch_bounds(self, project: Project) -> str:
        stated = [*project.build_requires, *self.lessons.torch_requirements]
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
        needs = [*project.build_requires, *facts.requires, *self.lessons.torch_requirements]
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
