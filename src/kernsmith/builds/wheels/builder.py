"""Build the wheel of one project. job.py comes here only if no earlier wheel can be reused.

How often setup.py, or any other backend, runs:

1. `get_requires_for_build_wheel`, once for all attempts.
2. `prepare_metadata_for_build_wheel`, once for all attempts. It is skipped if pyproject.toml or an
   sdist's PKG-INFO lists the dependencies, unless the caller wants only the metadata.
3. `build_wheel`, once in each attempt. compile/run.py repeats it with fewer jobs if memory runs out.

So a build that works at once runs it two or three times. A hook that fails is asked again in the
next attempt. There is one more attempt after each failure that has a workaround, and each time that
`StartAgain` is raised here:

- The build imports torch, or the hooks show that it needs torch or another release of it.
- The metadata gives a name that has settings in the table of projects.
- The build reads a large git-ignored file that wasn't copied. This also repeats 1 and 2.

An editable project keeps the answers to 1 and 2 until its build files change. `install` passes them
on in `WheelSpec.discovered`, from the call that asks for metadata to the one that builds. It
passes on no workaround, since the environment may have changed in between: one that both calls need
costs a failed run in each.
"""

import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

from kernsmith.artifacts.verify import torch_usage
from kernsmith.builds.plan import Plan
from kernsmith.builds.wheels import (
    advice,
    backend_run,
    backend_setup,
    checking,
    project_plan,
    provenance,
)
from kernsmith.builds.wheels.backend import Backend, RunHook
from kernsmith.builds.wheels.options import WheelOptions
from kernsmith.builds.wheels.project import Project
from kernsmith.builds.wheels.spec import BuiltWheel, Discovered, WheelSpec
from kernsmith.builds.workarounds import (
    attempts,
    gpu_answers,
)
from kernsmith.builds.workarounds.attempts import AttemptFailed, StartAgain
from kernsmith.builds.workarounds.base import AttemptSetup, Failure, Workaround, announce
from kernsmith.builds.workarounds.registry import WORKAROUNDS
from kernsmith.compile import reporting
from kernsmith.compile.failures import FailedCommands
from kernsmith.compile.launcher.protocol import LauncherSettings
from kernsmith.compile.launcher_setup import Launcher
from kernsmith.compile.tracing import Tracer, tracing
from kernsmith.core.errors import KernsmithError, SettingError
from kernsmith.core.fingerprint import Inputs, Memo
from kernsmith.core.runtime import storage
from kernsmith.core.runtime.diagnose import CommandError
from kernsmith.core.settings.projects import ProjectConfig
from kernsmith.sources import patches
from kernsmith.sources.base import Source, WorkingCopy
from kernsmith.sources.folder import FolderSource
from kernsmith.toolchain.environment import BuildEnvironment
from kernsmith.toolchain.python import requirements, target_versions
from kernsmith.toolchain.python.metadata import Metadata
from kernsmith.toolchain.tools import cmake, git
from kernsmith.toolchain.tools.uv import Uv

HookResult = TypeVar("HookResult")


@contextmanager
def building(
    source: Source, plan: Plan, options: WheelOptions, spec: WheelSpec
) -> Iterator[BuiltWheel]:
    """Build a source's wheel. Its copy is whole, and its trace can be read, until the block ends."""
    with ExitStack() as held:
        is_traced = not (spec.is_editable or options.dry_run)
        tracer = held.enter_context(tracing(plan.workspace.folder)) if is_traced else None
        builder = _Builder(source, plan, options, spec, tracer)
        held.callback(builder.drop_private_files)
        yield builder.build()


class _Builder:
    """The attempts at one wheel.

    Each build starts with no workaround, as a clean one does: anything may have mended its cause.
    """

    def __init__(
        self,
        source: Source,
        plan: Plan,
        options: WheelOptions,
        spec: WheelSpec,
        tracer: Tracer | None,
    ) -> None:
        self.source = source
        self.plan = plan
        self.options = options
        self.spec = spec
        self.tracer = tracer
        self.runner = plan.runner
        self.work = plan.workspace.folder
        self.table = options.project_table
        self.original = source.original_folder(self.runner, self.work)
        self.discovered = spec.discovered or Discovered()
        self.discovered.wants_torch |= project_plan.imports_torch(self.original / "setup.py")
        self.workarounds: list[Workaround] = []
        # As far as the current attempt has got.
        self._copy = WorkingCopy(self.original)
        self._project: Project | None = None
        self._plan = plan
        self._environment: BuildEnvironment | None = None
        self._built: BuiltWheel | None = None

    def drop_private_files(self) -> None:
        self._copy.drop_private_files()

    def build(self) -> BuiltWheel:
        # An editable project is built after each edit, and each question may cost an import of torch.
        memo = Memo(
            self.work / "discovered.memo",
            (
                self.original,
                self.plan.python,
                self.spec.own_config(self.options),
                self.options.pyproject,
            ),
        )
        if self.spec.is_editable and (remembered := memo.recall()):
            vars(self.discovered).update(remembered.result)
        kinds = WORKAROUNDS if self.options.workarounds else ()
        try:
            built = attempts.run(self.runner, self._attempt, kinds, self.workarounds)
        except AttemptFailed as failed:
            built = self._without_workaround(failed)
        if self.spec.is_editable:
            names = ("setup.py", "pyproject.toml", "CMakeLists.txt")
            build_files = Inputs(self.original / name for name in names)
            self.runner.do(memo.remember, build_files, **vars(self.discovered))
        return built

    def _without_workaround(self, failed: AttemptFailed) -> BuiltWheel:
        """Raise the error that no workaround mends. With none, the checks decide on what was built."""
        [failure] = failed.failures
        error = failed.__cause__
        explained = error or (self._built and self._built.swallowed)
        if isinstance(explained, CommandError) and self._project:
            advice.improve(explained, failure, self._project, self.source, self.options)
        if error:
            raise error from None
        assert self._built
        return self._built

    def _attempt(self) -> BuiltWheel:
        """Run the backend from a fresh copy. Raise StartAgain or AttemptFailed for another attempt."""
        self.runner.do(storage.emptied, self.work / "notes")
        self._environment = None
        try:
            built = self._built = self._run_backend()
        except KernsmithError as error:
            self._fill_sparse_files()
            if isinstance(error, provenance.NoGpuCode) and self._project:  # Found by --check.
                failure = replace(self._failure(None, self._project), has_wheel=True)
                raise AttemptFailed([failure]) from error
            if not isinstance(error, CommandError) or error.is_machines_fault or not self._project:
                raise
            self._notice_need_for_torch(error)
            raise AttemptFailed([self._failure(error, self._project)]) from error
        self._fill_sparse_files()
        if built.path and not self.options.dry_run:
            failure = replace(self._failure(built.swallowed, built.project), has_wheel=True)
            # A project may shrug off what a workaround would mend, and build for the CPU.
            if built.swallowed or not failure.has_compiled:
                raise AttemptFailed([failure])
        return built

    def _notice_need_for_torch(self, error: CommandError) -> None:
        is_imported = (self.work / "notes/wants-torch").exists()
        is_sought = re.search(r'provided by "Torch"|FindTorch\.cmake', error.details)
        if not self.discovered.wants_torch and (is_imported or is_sought):
            self.runner.say("The project's build needs torch, so it starts again with one.")
            self.discovered.wants_torch = True
            raise StartAgain

    def _fill_sparse_files(self) -> None:
        """Throw the attempt away, whatever its end, if it has read a file whose content wasn't copied."""
        copy = self._copy
        if not (copy.sparse and self.tracer and self._environment):
            return
        compiled = Launcher(self._environment).inputs()[0].files
        needed = copy.sparse_among(self.tracer.trace().opened_files(compiled))
        if needed:
            self.runner.say(f"The build reads {needed[0]}, so it starts again with a copy of that.")
            self.discovered.large_files += needed
            self.discovered.metadata = b""
            self.discovered.extra_requirements = None
            raise StartAgain

    def _failure(self, error: CommandError | None, project: Project) -> Failure:
        environment = self._environment
        journal = Launcher(environment).journal() if environment else []
        failures = FailedCommands(journal)
        messages = [error.details, error.diagnosis.tail] if error else [""]
        has_compiled = provenance.compiled_gpu_code(journal)
        project_config = self._config_of(project)
        if not has_compiled and not provenance.should_have_gpu_code(project, project_config):
            has_compiled = not error or any(entry.is_own for entry in journal)
        return Failure(
            error=messages[0],
            all_errors="\n".join([*messages, *failures.outputs]),
            python=self.plan.target_python,
            cuda=(environment or self._plan).toolchain.cuda,
            build_requires=project.build_requires,
            plan=self._plan,
            torch=environment.torch if environment else None,
            tree=self._copy.folder if self._copy.top else None,
            notes={path.name for path in self.work.glob("notes/*")},
            in_force=tuple(self.workarounds),
            compile_failed=bool(failures.unrecovered),
            has_compiled=has_compiled,
        )

    def _run_backend(self) -> BuiltWheel:
        stated = self._read(self.original)
        stated.check_has_sources()
        project_config = self._config_of(stated)
        self._copy = self._fetch(stated, project_config)
        project = self._project = self._read(self._copy.folder)
        setup = self._setup_for(project, project_config)
        plan = self._plan = self._plan_for(project, project_config, setup)

        environment = self._environment = backend_setup.environment_for(
            project, plan, self.spec, setup
        )
        edited = backend_setup.edit_tree(environment, project, setup)

        def reset_tree() -> None:
            self._copy = self._fetch(stated, project_config)
            backend_setup.edit_tree(environment, project, setup)

        backend, settings = backend_setup.backend_for(
            environment, project, project_config, self.spec, setup, self.tracer
        )
        with ExitStack() as held:
            held.enter_context(environment.venv.noting_additions(self.runner))
            # Only a setup.py imports torch in the backend's own process.
            uses_torch = plan.torch and project.script and not project.uses_scikit_build
            if uses_torch and not self.options.dry_run:
                backend = held.enter_context(backend.preloading_torch())
            with self.runner.console.mode(hushed=not self.options.verbose):
                backend = self._ask(backend, settings, reset_tree)
            environment = self._environment = backend.environment
            project = self._project = backend.project
            # The hooks may have told the project's name, or what it needs of torch.
            if self._config_of(project) != project_config:
                raise StartAgain
            if self._plan_for(project, project_config, setup).torch != plan.torch:
                raise StartAgain
            path = (
                None
                if self.spec.describes_only
                else self._compile(backend, settings, project_config)
            )
        trace = self.tracer.trace() if self.tracer else None
        swallowed = FailedCommands(Launcher(environment).journal()).swallowed() if path else None
        return BuiltWheel(
            path,
            project,
            project_config,
            plan,
            environment,
            setup.supplied,
            self._copy,
            trace,
            edited,
            swallowed,
        )

    def _setup_for(self, project: Project, project_config: ProjectConfig) -> AttemptSetup:
        needs = requirements.without_torch([*project.build_requires, *project_config.requires])
        if self.options.target_is_complete:
            needs = target_versions.with_installed_numpy(needs, self.plan.target_python.sites)
        setup = AttemptSetup(self.runner, Uv.of(self.options), needs, self.spec.lends_packages)
        for workaround in self.workarounds:
            workaround.apply(setup)
        return setup

    def _compile(
        self, backend: Backend, settings: LauncherSettings, project_config: ProjectConfig
    ) -> Path | None:
        project = backend.project
        environment = backend.environment
        for warning in self.table.mistakes(project.name):
            self.runner.warn(warning)
        project_plan.warn_of_torch_bounds(self.plan, project, self.discovered, environment.torch)

        self.runner.do(
            torch_usage.warn_of_removed_names, environment, project.folder, backend.preloaded
        )
        path = None
        if self.options.dry_run:
            path = backend_run.build_wheel(backend, settings)
        elif self.spec.is_editable and not self.spec.checks_only:
            path = backend_run.build_editable(backend, settings)
        elif self.spec.checks_only:
            checking.check(backend, settings, project_config, may_be_pure=self.spec.may_be_pure)
        else:
            path = backend_run.build_side_by_side(backend, settings)
        self.runner.do(_announce_silent_workarounds, backend)
        return path

    def _ask(
        self, backend: Backend, settings: LauncherSettings, reset_tree: Callable[[], None]
    ) -> Backend:
        """Ask the backend for its other requirements, and for what the standard files don't say."""
        discovered = self.discovered

        def ask(hook: Callable[[RunHook], HookResult], title: str) -> HookResult:
            answer = hook(backend_run.hook_runner(backend, settings, title))
            if Launcher(backend.environment).journal():
                self._fill_sparse_files()
                reset_tree()  # So that the build makes those files again, and is seen to.
            return answer

        if discovered.extra_requirements is None:
            title = "Ask the backend what it needs"
            discovered.extra_requirements = ask(backend.extra_requirements, title)
        environment = backend.environment.with_requirements(discovered.extra_requirements)
        is_needed = backend.project.dependencies is None or self.spec.describes_only
        if is_needed and not discovered.metadata:
            metadata = ask(backend.metadata, "Ask the backend for the project's metadata")
            discovered.metadata = metadata.text if metadata else b"\n"
        project = backend.project.described_by(Metadata(discovered.metadata))
        return replace(backend, environment=environment, project=project)

    def _read(self, folder: Path) -> Project:
        if self.options.dry_run and not folder.exists():
            self.runner.warn(
                "a dry run fetches nothing, so it can't know the project's backend and requirements"
            )
            return Project.unfetched(folder)
        project = Project.read(folder).described_by(Metadata(self.discovered.metadata))
        if self.options.dry_run and project.dependencies is None:
            self.runner.warn(
                "a dry run runs no project code, so it can't know the project's name, "
                "or whether its build needs torch"
            )
        return project

    def _config_of(self, project: Project) -> ProjectConfig:
        if self.spec.project_config:
            return self.spec.project_config
        known = self.table.config_for(project.likely_name, self.source.name)
        for_sdist = known.sdist_patches.get(project.sdist_version, ())
        known = replace(known, patches=for_sdist + known.patches)
        return self.spec.own_config(self.options).over(known)

    def _fetch(self, project: Project, project_config: ProjectConfig) -> WorkingCopy:
        """Return the tree to build in: a patched copy, unless the backend writes nothing there."""
        folder = project.folder
        if self.spec.is_editable and project_config.patches:
            raise SettingError(
                f"an editable project is never patched, but {project_config.patches[0]} is named for it",
                "Apply the patch yourself and drop it from the settings, or install without -e.",
            )
        if self.spec.is_editable:
            return WorkingCopy(folder)
        is_safe = isinstance(self.source, FolderSource) and project.uses_scikit_build
        is_safe = is_safe and not self.spec.is_third_party and not project_config.patches
        if is_safe and cmake.can_take(folder) and not git.missing_submodules(folder):
            git.warn_if_refused(self.runner, folder)
            return WorkingCopy(folder)
        copy = self.source.fetch(self.runner, self.work, self.discovered.large_files)
        self._copy = copy
        self.runner.do(
            patches.apply, self.runner, project_config.patches, copy.folder, self.work / "source"
        )
        return copy

    def _plan_for(
        self, project: Project, project_config: ProjectConfig, setup: AttemptSetup
    ) -> Plan:
        plan = self.plan.with_cuda(setup.cuda, "fits the source") if setup.cuda else self.plan
        return project_plan.fitted(plan, project, project_config, self.discovered, self.source.name)


def _announce_silent_workarounds(backend: Backend) -> None:
    """Tell of those that the backend's Python and the launcher have applied themselves."""
    environment = backend.environment
    gpu_answers.report(environment, backend.notes)
    for name, sentence in reporting.source_fixes(Launcher(environment).journal()):
        announce(environment.runner, name, sentence)
