"""Call a project's build backend through PEP 517's hooks, with pyproject-hooks."""

import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from kernsmith import probes
from kernsmith.artifacts.publish.metadata import steady_time
from kernsmith.builds.wheels.project import Project
from kernsmith.builds.workarounds.build_tools import missing_module
from kernsmith.core.errors import CheckError, SettingError
from kernsmith.core.runtime import process, storage, threads
from kernsmith.core.runtime.diagnose import CommandError, Diagnosis
from kernsmith.core.runtime.process import Command
from kernsmith.toolchain.environment import BuildEnvironment
from kernsmith.toolchain.python.metadata import Metadata

if TYPE_CHECKING:
    from pyproject_hooks import BuildBackendHookCaller

RunHook = Callable[[Command], None]


@dataclass(frozen=True)
class Backend:
    """The backend of one project, in the build's virtualenv."""

    environment: BuildEnvironment
    project: Project
    variables: Mapping[str, str]
    config_settings: Sequence[str] = ()  # Each is KEY=VALUE.
    kind: str = "wheel"  # Or editable.
    preloaded: Command | None = None  # The virtualenv's Python, with torch imported already.

    @property
    def python(self) -> Command:
        """What runs a script in the virtualenv."""
        return self.preloaded or process.program(self.environment.venv.python)

    @contextmanager
    def preloading_torch(self) -> Iterator["Backend"]:
        """Yield it with one import of torch for all its hooks."""
        from kernsmith.toolchain.python import fork_server

        environment = self.environment
        with fork_server.serving(
            environment.runner, environment.venv.python, (), self._env(), self.project.folder
        ) as server:
            yield replace(self, preloaded=server.python)

    @property
    def notes(self) -> Path:
        """The folder in which probes/backend_site tells what the build has asked for."""
        return self.environment.work / "notes"

    def extra_requirements(self, run: RunHook) -> list[str]:
        """Ask what else it needs in order to build. `run` runs the hook's process."""
        return list(self._call(f"get_requires_for_build_{self.kind}", run) or [])

    def metadata(self, run: RunHook) -> Metadata | None:
        """Ask for the project's metadata. Return None if the backend would have to build for it."""
        from pyproject_hooks import HookMissing

        folder = self.environment.work / "metadata"
        self.environment.runner.do(storage.emptied, folder)
        try:
            name = self._call(
                "prepare_metadata_for_build_wheel", run, folder, _allow_fallback=False
            )
        except HookMissing:
            return None
        return Metadata((folder / name / "METADATA").read_bytes()) if name else None

    def build(self, run: RunHook) -> Path:
        """Build the wheel into the work folder's dist/. `run` runs the hook's process."""
        folder = self.environment.work / "dist"
        self.environment.runner.do(folder.mkdir, exist_ok=True)
        name = self._call(f"build_{self.kind}", run, folder)
        if name and not (folder / name).is_file():
            problem = (
                f"{self.project.backend} says that it has built {name}, but there is no such file"
            )
            raise CheckError(problem, "Report that to the project.")
        return folder / (name or "planned.whl")

    def _env(self) -> dict[str, str]:
        environment = self.environment
        inherited = self.variables.get("PYTHONPATH", os.environ.get("PYTHONPATH"))
        return {
            **steady_time(),
            **self.variables,
            "PYTHONPATH": os.pathsep.join(
                filter(None, [str(probes.path("backend_site")), inherited])
            ),
            "KERNSMITH_NOTES": str(self.notes),
            "KERNSMITH_HAS_TORCH": "1" if environment.torch else "",
            # A copy with no git data must not be taken for part of a checkout around the work folder.
            "GIT_CEILING_DIRECTORIES": str(environment.work),
        }

    def _settings(self) -> dict[str, str | list[str]]:
        """Return the config settings as pip passes them: a key that is repeated gets a list."""
        values: dict[str, list[str]] = {}
        for setting in self.config_settings:
            key, _, value = setting.partition("=")
            values.setdefault(key, []).append(value)
        return {key: items if len(items) > 1 else items[0] for key, items in values.items()}

    def _call(self, hook: str, run: RunHook, *folders: Path, **keywords: Any) -> Any:
        """Call a hook. A dry run only shows it, and returns None."""
        from pyproject_hooks import BackendUnavailable, HookMissing

        if self.environment.options.dry_run:
            shown = [f"{self.project.backend}:{hook}", self.project.folder, *self.config_settings]
            run(self.python[shown].with_env(**self._env()))
            return None
        self.notes.mkdir(exist_ok=True)
        try:
            with ExitStack() as held:

                def run_then_catch(command: Command) -> None:
                    run(command)
                    held.enter_context(self._warnings_logged())

                call = getattr(self._caller(run_then_catch), hook)
                settings = self._settings() or None
                return call(*map(str, folders), config_settings=settings, **keywords)
        except BackendUnavailable as error:
            # A backend in the project's own tree may import what a workaround can supply.
            missing = missing_module(error.traceback)
            if missing and missing != re.split(r"\W", self.project.backend)[0]:
                diagnosis = Diagnosis(error.traceback)
                raise CommandError(
                    f"the build backend {self.project.backend} can't be imported", diagnosis
                ) from None
            raise SettingError(
                f"the build backend {self.project.backend} can't be imported",
                "Correct build-backend or requires under [build-system] in its pyproject.toml.",
                details="\n".join(error.traceback.strip().splitlines()[-3:]),
            ) from None
        except HookMissing:
            if not hook.startswith("build_"):
                raise
            problem = f"the build backend {self.project.backend} has no {hook}"
            raise SettingError(problem, "Use a newer version of it, or a plain install.") from None

    @contextmanager
    def _warnings_logged(self) -> Iterator[None]:
        """Log the backend's warnings, which pyproject-hooks repeats in this process.

        They are meant for the project's authors, and would bury our own.
        """
        with threads.catching_warnings() as caught:
            yield
        for warning in caught:
            self.environment.runner.console.log(f"The backend warns: {warning.message}\n")

    def _caller(self, run: RunHook) -> "BuildBackendHookCaller":
        from pyproject_hooks import BuildBackendHookCaller

        def run_process(
            cmd: Sequence[str],
            cwd: str | None = None,
            extra_environ: Mapping[str, str] | None = None,
        ) -> None:
            command = self.python[cmd[1:]].with_cwd(cwd or self.project.folder)
            run(command.with_env(**self._env(), **(extra_environ or {})))

        try:
            return BuildBackendHookCaller(
                str(self.project.folder),
                self.project.backend,
                self.project.backend_path,
                run_process,
                str(self.environment.venv.python),
            )
        except ValueError as error:
            fix = "Correct backend-path under [build-system] in its pyproject.toml."
            raise SettingError(f"{self.project.folder}: {error}", fix) from None
