"""Have a backend build its wheel, with every compile going through the launcher."""

import os
from dataclasses import replace
from pathlib import Path

from kernsmith.builds.wheels.backend import Backend, RunHook
from kernsmith.compile import jobs, previews, reporting
from kernsmith.compile.launcher.protocol import LauncherSettings
from kernsmith.compile.launcher_setup import Launcher
from kernsmith.compile.run import Compilation, run_compilation
from kernsmith.core.runtime import storage
from kernsmith.core.runtime.process import Command


def launcher_settings(backend: Backend, *, sets_archs: bool = False) -> LauncherSettings:
    """Return the launcher's usual settings for a backend."""
    environment = backend.environment
    work = environment.work
    root = environment.options.root
    is_in_root = work.is_relative_to(root) and not backend.project.folder.is_relative_to(work)
    settings = Launcher(environment).settings(root if is_in_root else work, sets_archs=sets_archs)
    previews.tell_probes_apart(environment, settings, backend.project.folder)
    return settings


def hook_runner(
    backend: Backend,
    settings: LauncherSettings,
    title: str,
    objects: Path | None = None,
    *,
    is_quiet: bool = False,
) -> RunHook:
    """Return what runs one of the backend's hooks. A setup.py may compile in any of them."""
    environment = backend.environment

    def run(command: Command) -> None:
        job = Compilation(
            name=title,
            command=lambda _: command,
            settings=settings,
            gib_each=_gib_each(backend),
            objects=objects,
            is_quiet=is_quiet,
        )
        run_compilation(environment, job)

    return run


def build_wheel(
    backend: Backend, settings: LauncherSettings | None = None, *, is_quiet: bool = False
) -> Path:
    """Run the backend once, and return its wheel. A quiet run shows only the files it compiles."""
    settings = settings or launcher_settings(backend)
    objects = backend.environment.work / "cmake" if backend.project.uses_scikit_build else None
    return backend.build(
        hook_runner(backend, settings, "Build the wheel", objects, is_quiet=is_quiet)
    )


def build_editable(backend: Backend, settings: LauncherSettings) -> Path:
    """Run the backend once, in the user's folder. CMake's own folder stays from build to build."""
    if not backend.project.uses_scikit_build:
        return build_wheel(backend, settings)
    from kernsmith.builds.wheels import configuring

    Launcher(backend.environment).drop_stale_outputs()
    with configuring.only_if_changed(backend) as sparing:
        return build_wheel(sparing, settings)


def _gib_each(backend: Backend) -> float:
    environment = backend.environment
    if not environment.torch:
        return jobs.PLAIN_GIB
    return jobs.TORCH_GIB if environment.options.headers == "lean" else jobs.TEMPLATE_GIB


def _with_previews(backend: Backend, settings: LauncherSettings, *, checks_only: bool) -> Backend:
    """Return the backend with kernsmith in front of its ninja and of setuptools' extensions."""
    environment = backend.environment
    storage.emptied(environment.work / "dist")
    previews.set_up(environment, settings, backend.project.folder, checks_only=checks_only)
    variables = dict(backend.variables)
    variables |= Launcher(environment).wrap_ninja(variables["PATH"])
    variables["KERNSMITH_EXTENSIONS"] = "check" if checks_only else "build"
    if checks_only:
        variables["MAKEFLAGS"] = f"{os.environ.get('MAKEFLAGS', '')} -k".strip()
    return replace(backend, variables=variables)


def build_side_by_side(backend: Backend, settings: LauncherSettings) -> Path:
    """Run the backend once. Its compiles are previewed first, and its extensions compile together."""
    environment = backend.environment
    # Nobody reads the warnings in someone else's published code.
    is_sdist = bool(backend.project.sdist_version)
    backend = _with_previews(backend, settings, checks_only=False)
    wheel = build_wheel(backend, settings, is_quiet=is_sdist)
    reporting.announce_rewrites(environment.runner, Launcher(environment).journal())
    return wheel


def check(backend: Backend, settings: LauncherSettings) -> Path | None:
    """Run the backend, and compile nothing. Return its wheel if it had nothing to compile."""
    environment = backend.environment
    wheel = None
    with previews.checking(environment):
        backend = _with_previews(backend, settings, checks_only=True)
        wheel = build_wheel(backend, settings, is_quiet=True)
    reporting.announce_rewrites(environment.runner, Launcher(environment).journal())
    # A project that shrugs off a failed compile has packed something that a build never would.
    return None if previews.checked(environment) else wheel
