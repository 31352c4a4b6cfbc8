"""`--check` of one project: find the faults that show without compiling it."""

import re
from pathlib import Path

from kernsmith.artifacts.binaries import contents, wheelfile
from kernsmith.builds.wheels import backend_run, provenance
from kernsmith.builds.wheels.backend import Backend
from kernsmith.compile.launcher.protocol import LauncherSettings
from kernsmith.compile.launcher_setup import Launcher
from kernsmith.core.settings.projects import ProjectConfig

# In CMake's ninja file: a GPU source, or an external project, which has a graph of its own.
_MAY_COMPILE_FOR_GPU = re.compile(rb"\.(cu|hip)\b|-x cu\b|-stamp/")


def check(
    backend: Backend,
    settings: LauncherSettings,
    project_config: ProjectConfig,
    *,
    may_be_pure: bool,
) -> None:
    """Raise an error for any fault in sight, and put what wasn't reached in the report."""
    environment = backend.environment
    wheel = backend_run.check(backend, settings)
    project = backend.project
    journal = Launcher(environment).journal()
    needs_gpu_code = provenance.should_have_gpu_code(project, project_config)
    has_gpu_code = provenance.compiled_gpu_code(journal)
    is_pure = wheel is not None and not contents.inspect(wheel)
    if (
        wheel
        and is_pure
        and may_be_pure
        and provenance.compiles_at_run_time(project, project_config, wheelfile.read(wheel).files)
    ):
        return
    started_all = wheel is not None or (backend.notes / "started-every-compile").exists()
    reached_every_gpu_file = started_all or _cmake_lists_no_gpu_file(environment.work / "cmake")
    if needs_gpu_code and (is_pure or (reached_every_gpu_file and not has_gpu_code)):
        raise provenance.no_gpu_code(f"the wheel of {project.name}", project, journal)
    if is_pure and not may_be_pure:
        raise provenance.pure_python(project)

    unchecked = environment.runner.report.results["unchecked"]
    if not started_all:
        unchecked.append("any file that the build comes to only after those")
    if needs_gpu_code and not has_gpu_code:
        unchecked.append("whether it compiles for the GPU at all")


def _cmake_lists_no_gpu_file(folder: Path) -> bool:
    graph = folder / "build.ninja"
    return graph.is_file() and not _MAY_COMPILE_FOR_GPU.search(graph.read_bytes())
