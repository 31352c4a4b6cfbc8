"""Install requirements into a Python, and build those that have to be built."""

import re
from contextlib import ExitStack
from pathlib import Path

from kernsmith import __version__
from kernsmith.builds.build import Build
from kernsmith.builds.context import BuildContext
from kernsmith.builds.installer import finishing, repairing, summary
from kernsmith.builds.installer.preparing import Preparation
from kernsmith.builds.installer.wanted import Wanted
from kernsmith.builds.reuse.commands import all_settings
from kernsmith.builds.reuse.last_build import LastBuild
from kernsmith.builds.wheels import editable, foreign, job
from kernsmith.core.errors import CheckError, KernsmithError, SettingError
from kernsmith.core.fingerprint import Inputs, Memo
from kernsmith.core.runtime import machine
from kernsmith.core.settings.indexes import local_path
from kernsmith.recipes.options import InstallOptions
from kernsmith.sources import naming
from kernsmith.toolchain.python import installing, interpreter
from kernsmith.toolchain.python.interpreter import Python
from kernsmith.toolchain.tools.uv import Uv


def install(build: Build[InstallOptions]) -> None:
    """Install packages, and build those that need it. This runs their code."""
    options = build.options
    context = build.context
    runner = context.runner
    python = interpreter.find(runner, options)
    installing.check_installable(runner, python)
    wanted = _wanted(options, python)
    repairs = repairing.find(context, python) if options.repair else repairing.Repairs()
    wanted.sources += repairs.sources

    state = None if options.repair else runner.do(_state_of_sources, context, python, wanted)
    remembered = _memo(context, python, wanted, state).recall() if state is not None else None
    if remembered and _are_current(context, options, remembered.result["last_builds"]):
        runner.say(f"Nothing to do: {python} has all that is asked for.")
        return

    prepared = Preparation(context, options, python, wanted, installs=True)
    with ExitStack() as held:
        for number, folder in enumerate([] if options.dry_run else _editable_folders(wanted)):
            held.enter_context(editable.keeping_libraries(folder, context.work / f"kept/{number}"))
        held.callback(summary.describe, context.report, prepared)
        prepared.run()
        if options.dry_run:
            return
        summary.require_all_ready(prepared, f", so {python} is unchanged")
        finishing.install(context, python, prepared)
        finishing.check_loads(context, python, prepared)
    if repairs.hopeless:
        details = "\n".join(f"{name}: {why}" for name, why in repairs.hopeless.items())
        fix = "Install a release of each that is made for this torch, or name its source."
        raise CheckError(f"{', '.join(repairs.hopeless)} can't be repaired", fix, details=details)
    if state is not None:
        patches = list(options.patch)
        for facts in options.project_table.users.values():
            patches += facts.all_patches
        named = [package for package in prepared.ready if not package.release]
        last_builds = [str(package.last_build) for package in named]
        _memo(context, python, wanted, state).remember(Inputs(patches), last_builds=last_builds)


def _are_current(context: BuildContext, options: InstallOptions, last_builds: list[str]) -> bool:
    """Tell whether each of these builds would still read what it did."""
    if not last_builds:
        return True
    plan = job.plan(context, options, foreign.default_archs())
    return not any(LastBuild(Path(path), plan).why_outdated() for path in last_builds)


def _wanted(options: InstallOptions, python: Python) -> Wanted:
    wanted = Wanted(python.full_version)
    wanted.read_all(options.requirement, options.constraint)
    for text in options.source:
        wanted.add(text, options.base_of("source"))
    for text in options.editable:
        wanted.add(text, options.base_of("editable"), is_editable=True)
    if options.torch and "torch" not in wanted.names:
        wanted.add(f"torch=={options.torch}.*", options.root)
    if not (options.source or options.editable or options.requirement or options.repair):
        fix = "Name a package, or pass -r FILE, -e FOLDER or --repair."
        raise SettingError("nothing to install is named", fix)
    return wanted


def _editable_folders(wanted: Wanted) -> list[Path]:
    editables = [source for source in wanted.sources if source.is_editable]
    folders = [naming.existing_path(source.text, source.base) for source in editables]
    return [folder for folder in folders if folder]


def _state_of_sources(context: BuildContext, python: Python, wanted: Wanted) -> list[str] | None:
    """Return what the named sources are now, or None if that can't be told without building."""
    states = []
    for named in wanted.sources:
        try:
            source = naming.parse(
                named.text, named.base, Uv.of(context.options), python.full_version
            )
            identity = None if named.is_editable else source.identity(context.runner, context.work)
        except KernsmithError:
            return None  # Its build will say so, and the others will go on.
        if not identity:
            return None
        states.append(identity.state)
    return states


def _memo(context: BuildContext, python: Python, wanted: Wanted, sources: list[str]) -> Memo:
    """Return the memo of this request having been met, by the packages that are installed now."""
    installed = {
        info.name: info.stat().st_mtime_ns
        for site in python.sites
        for info in Path(site).glob("*.dist-info")
    }
    local_wheels = [
        local_path(url) for url in re.findall(r"file:\S+", " ".join(wanted.requirements))
    ]
    return Memo(
        context.work / "request.memo",
        __version__,
        all_settings(context.options),
        (
            wanted.summary(),
            sources,
            [path.exists() and path.stat().st_mtime_ns for path in local_wheels],
        ),
        (python.executable, sorted(installed.items()), machine.gpus()),
    )
