"""Set up the virtualenv, the toolkit, the variables and the launcher for one attempt at a wheel."""

import shlex
import shutil
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from kernsmith.builds.plan import Plan
from kernsmith.builds.wheels import backend_run, variables
from kernsmith.builds.wheels.backend import Backend
from kernsmith.builds.wheels.project import Project
from kernsmith.builds.wheels.spec import WheelSpec
from kernsmith.builds.workarounds import gpu_answers, toolkit_folder
from kernsmith.builds.workarounds.base import AttemptSetup
from kernsmith.compile.launcher.protocol import LauncherSettings
from kernsmith.compile.tracing import Tracer
from kernsmith.core.runtime import process, storage
from kernsmith.core.settings.projects import ProjectConfig
from kernsmith.toolchain.environment import BuildEnvironment


def _toolkit_folder(plan: Plan, spec: WheelSpec) -> Path:
    """Return the private toolkit's. An editable project goes on loading libraries from there."""
    work = plan.workspace.folder
    if not spec.is_editable:
        return work / "cuda"
    holder = storage.user_cache() / "editable-toolkits"
    plan.runner.do(storage.claim, holder)
    return holder / storage.digest(work)


def environment_for(
    project: Project, plan: Plan, spec: WheelSpec, setup: AttemptSetup
) -> BuildEnvironment:
    """Fill the virtualenv, and lay out the toolkit."""
    environment = plan.prepare(
        setup.requirements,
        project.undeclared_requirements,
        lends_packages=setup.lends_target_packages,
    )
    environment = replace(environment, library_sites=setup.library_sites)
    return environment.completed(_toolkit_folder(plan, spec))


def edit_tree(
    environment: BuildEnvironment, project: Project, setup: AttemptSetup
) -> dict[bytes, bytes]:
    """Make the workarounds' changes to a fresh copy. Return what `toolkit_folder.restore_in` takes."""
    for generated in (project.folder / name for name in setup.regenerated):
        language = ["--cplus"] if generated.suffix != ".c" else []
        cython = process.program(environment.venv.python)["-m", "cython", "-2", language]
        generated.unlink(missing_ok=True)
        command = cython[generated.with_suffix(".pyx"), "-o", generated].with_cwd(project.folder)
        environment.runner.run(f"Generate {generated.name} again", command)
    ours = environment.toolchain.private
    if not (setup.moved_toolkits and ours):
        return {}
    return toolkit_folder.replace_in(project.folder, setup.moved_toolkits, ours)


def backend_for(
    environment: BuildEnvironment,
    project: Project,
    project_config: ProjectConfig,
    spec: WheelSpec,
    setup: AttemptSetup,
    tracer: Tracer | None,
) -> tuple[Backend, LauncherSettings]:
    """Return the project's backend with all its variables, and the launcher's settings."""
    uses_workarounds = environment.options.workarounds
    env, config_settings = variables.for_backend(environment, project, project_config, spec.defines)
    env |= setup.variables(environment)
    if spec.is_third_party:
        env |= variables.for_replaced_archs(env)
    if uses_workarounds and setup.answers_for_gpus:
        env |= gpu_answers.variables(environment, env)
    cmake_args = () if project.uses_scikit_build else project_config.cmake_args
    env |= _with_own_programs(environment, cmake_args, env["PATH"])
    if tracer:
        env |= tracer.variables(environment, env["PATH"])
    if spec.is_editable:
        env |= variables.for_editable(environment)
    else:
        # The backend starts afresh, so nothing stale survives. The launcher has kept the objects.
        environment.runner.do(storage.emptied, environment.work / "cmake")
    kind = "editable" if spec.is_editable else "wheel"
    backend = Backend(environment, project, env, config_settings, kind)
    settings = backend_run.launcher_settings(backend, sets_archs=spec.is_third_party)
    settings.fixes_sources = uses_workarounds
    if spec.is_third_party and environment.toolchain.cuda:
        settings.toolkit = str(environment.toolchain.private)
    setup.configure(settings)
    return backend, settings


def _with_own_programs(
    environment: BuildEnvironment, cmake_args: Sequence[str], search_path: str
) -> dict[str, str]:
    """Return the variables under which a setup.py gets our pip and, with the user's arguments, CMake.

    The pip on PATH would change the user's own Python. And few scripts pass CMAKE_ARGS on.
    """
    pip = f'exec {shlex.quote(str(environment.venv.python))} -m pip "$@"'
    scripts = dict.fromkeys(("pip", "pip3", f"pip{environment.venv.version}"), pip)
    more = {"PIP_NO_INDEX": "1"} if environment.options.offline else {}
    if cmake_args and (cmake := shutil.which("cmake", path=search_path)):
        run = f'exec {shlex.quote(cmake)} "$@"'
        other_modes = "--build|--install|--version|--help*|--find-package|-E|-P|-N"
        scripts["cmake"] = (
            f"for word; do case $word in {other_modes}) {run};; esac; done\n"
            f'eval \'set -- "$@"\' "$KERNSMITH_CMAKE_ARGS"\n{run}'
        )
        more["KERNSMITH_CMAKE_ARGS"] = shlex.join(cmake_args)  # In no file: they may hold a secret.
    folder = environment.work / "programs"
    environment.runner.do(storage.remove, folder / "cmake")
    for name, body in scripts.items():
        environment.runner.do(storage.write, folder / name, f"#!/bin/sh\n{body}\n", 0o755)
    return {"PATH": f"{folder}:{search_path}", **more}
