"""Build a project in its own folder, by PEP 660, so that an edit to its Python needs no command."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from kernsmith.artifacts.binaries import contents
from kernsmith.artifacts.verify import checks
from kernsmith.artifacts.verify.checks import CheckResult
from kernsmith.builds.context import BuildContext
from kernsmith.builds.plan import Plan
from kernsmith.builds.wheels import provenance
from kernsmith.builds.wheels.builder import building
from kernsmith.builds.wheels.options import WheelOptions
from kernsmith.builds.wheels.spec import BuiltWheel, WheelSpec
from kernsmith.compile import database
from kernsmith.compile.launcher_setup import Launcher
from kernsmith.core.errors import SettingError
from kernsmith.core.runtime import storage
from kernsmith.sources.base import Source
from kernsmith.sources.folder import FolderSource


def build_in_place(
    context: BuildContext, options: WheelOptions, plan: Plan, source: Source, spec: WheelSpec
) -> None:
    """Build the editable wheel, and check its GPU code. The installer checks that it imports."""
    if not isinstance(source, FolderSource):
        problem = f"{source.name} is not a local folder, so it can't be editable"
        raise SettingError(problem, "Clone or unpack it, and name the folder.")
    with building(source, plan, options, spec) as built:
        _publish(context, source, built)


def _publish(context: BuildContext, source: FolderSource, built: BuiltWheel) -> None:
    assert built.path
    libraries = contents.inspect(built.path)
    packs_gpu_code = bool(contents.codes(libraries))  # CMake may have had nothing to compile.
    for path in _libraries(source.folder):
        libraries += contents.inspect(path)
    held = contents.codes(libraries)
    if built.swallowed and provenance.should_have_gpu_code(built.project, built.project_config):
        raise built.swallowed  # The libraries in the folder may be those of an earlier build.
    provenance.check_swallowed(built, libraries, context.runner.warn)
    if not libraries and provenance.compiles_at_run_time(built.project, built.project_config, ()):
        provenance.note_run_time_compiles(context.runner, built.project)
    elif provenance.should_have_gpu_code(built.project, built.project_config):
        journal = Launcher(built.environment).journal()
        if not packs_gpu_code and not provenance.compiled_gpu_code(journal):
            raise provenance.no_gpu_code(built.path.name, built.project, journal)
        checks.require_codes(built.project.name, held, built.environment.toolchain.codes)
    place = context.output_dir / built.path.name
    context.report.artifacts.append(
        context.ledger.publish(built.path, place, CheckResult(codes=held))
    )
    context.write_compile_commands(
        built.environment, source.folder, database.journalled(built.environment)
    )


@contextmanager
def keeping_libraries(folder: Path, copies: Path) -> Iterator[None]:
    """Put a project's libraries back as they were, if the block fails."""
    storage.emptied(copies)
    kept = {path: copies / str(number) for number, path in enumerate(_libraries(folder))}
    for path, copy in kept.items():
        shutil.copy2(path, copy)
    try:
        yield
    except BaseException:
        for path, copy in kept.items():
            with storage.replacing(path) as partial:
                shutil.copy2(copy, partial)
        raise


def _libraries(folder: Path) -> Iterator[Path]:
    """Yield the shared libraries in a project, but not in its build folder or its virtualenvs."""
    for parent, folders, files in os.walk(folder):
        folders[:] = [name for name in folders if not name.startswith(".") and name != "build"]
        if "pyvenv.cfg" in files:
            folders.clear()
        paths = (Path(parent, name) for name in sorted(files) if name.endswith(".so"))
        yield from (path for path in paths if not path.is_symlink())
