"""Have a backend build its wheel, with every compile going through the launcher."""

import copy
from collections.abc import Callable
from pathlib import Path

from kernsmith.builds.wheels.backend import Backend, RunHook
from kernsmith.compile import jobs, reporting
from kernsmith.compile.launcher.protocol import Settings
from kernsmith.compile.launcher_setup import Launcher
from kernsmith.compile.rehearsal import Rehearsal
from kernsmith.compile.run import Compilation, run_compilation
from kernsmith.core.runtime import storage
from kernsmith.core.runtime.diagnose import CommandError
from kernsmith.core.runtime.process import Command

# Given the wheel of a rehearsal, if that has made one, it raises an error for any fault in sight.
Preview = Callable[[Path | None], None]


def launcher_settings(backend: Backend, *, sets_archs: bool = False) -> Settings:
    """Return the launcher's usual settings for a backend."""
    environment = backend.environment
    work = environment.work
    root = environment.options.root
    is_in_root = work.is_relative_to(root) and not backend.project.folder.is_relative_to(work)
    return Launcher(environment).settings(root if is_in_root else work, sets_archs=sets_archs)


def hook_runner(
    backend: Backend,
    settings: Settings,
    title: str,
    objects: Path | None = None,
    *,
    is_quiet: bool = False,
) -> RunHook:
    """Return what runs one of the backend's hooks. A setup.py may compile in any of them."""
    environment = backend.environment
    folder = backend.project.folder

    def run(command: Command) -> None:
        job = Compilation(
            name=title,
            command=lambda _: command,
            settings=settings,
            gib_each=_gib_each(backend),
            # Only the backend knows the count. A few files near the top are worth nvcc threads.
            cuda_files=len([*folder.glob("*/*.cu"), *folder.glob("*/*/*/*.cu")]),
            objects=objects,
            is_quiet=is_quiet,
        )
        run_compilation(environment, job)

    return run


def build_wheel(
    backend: Backend, settings: Settings | None = None, *, is_quiet: bool = False
) -> Path:
    """Run the backend once, and return its wheel. A quiet run shows only the files it compiles."""
    settings = settings or launcher_settings(backend)
    objects = backend.environment.work / "cmake" if backend.project.uses_scikit_build else None
    return backend.build(
        hook_runner(backend, settings, "Build the wheel", objects, is_quiet=is_quiet)
    )


def _gib_each(backend: Backend) -> float:
    environment = backend.environment
    if not environment.torch:
        return jobs.PLAIN_GIB
    return jobs.TORCH_GIB if environment.options.headers == "lean" else jobs.TEMPLATE_GIB


def rehearse_and_build(
    backend: Backend,
    settings: Settings,
    preview: Preview,
    reset_tree: Callable[[], object],
    *,
    checks_only: bool = False,
) -> Path | None:
    """Build a wheel, after a rehearsal that finds its faults and lets its compiles run together.

    If the rehearsal has nothing to put off, it was the real build. `checks_only` returns None.
    """
    environment = backend.environment
    runner = environment.runner
    if environment.options.dry_run:
        return build_wheel(backend, settings)

    storage.emptied(environment.work / "dist")
    rehearsal = Rehearsal(environment)
    rehearsing = copy.copy(settings)
    rehearsal.set_up(rehearsing, backend.project.folder, checks_only=checks_only)
    try:
        wheel = build_wheel(backend, rehearsing)
    except CommandError as error:
        if error.is_machines_fault or rehearsal.found_a_fault():
            raise
        runner.say("The build needs its real objects to go further.")
        runner.report.mark_restarted()
        wheel = None
    rehearsed = rehearsal.launcher.journal()
    reporting.tell_of_rewrites(runner, rehearsed)
    if rehearsal.postponed() or checks_only:
        preview(wheel)
        if checks_only:
            runner.report.results["checked"] = [entry.sources[0] for entry in rehearsal.postponed()]
            return None
        # Nobody reads the warnings in someone else's published code.
        is_sdist = bool(backend.project.sdist_version)
        rehearsal.compile_postponed(settings, _gib_each(backend), is_quiet=is_sdist)
        reset_tree()
        storage.emptied(environment.work / "dist")
        wheel = build_wheel(backend, settings, is_quiet=True)
        rehearsal.add_to_journal(rehearsed)
    rehearsal.succeeded()
    return wheel
