"""The variables and config settings that steer someone else's build to our tools and archs."""

import os
import re
import shlex
import shutil
from collections.abc import Mapping

from kernsmith.builds.wheels.project import Project
from kernsmith.compile.launcher_setup import Launcher
from kernsmith.core.arch import Arch
from kernsmith.core.runtime import storage
from kernsmith.core.settings.projects import ProjectConfig
from kernsmith.core.settings.values import words
from kernsmith.toolchain.environment import BuildEnvironment
from kernsmith.toolchain.tools import cmake


def of_project(
    environment: BuildEnvironment, project: Project, project_config: ProjectConfig
) -> dict[str, str]:
    """Return the variables that make this project compile for the GPU. The user's own stay."""
    # Many projects download a wheel of their own unless NAME_FORCE_BUILD is set.
    forced = dict.fromkeys(re.findall(r"\b\w+_FORCE_BUILD\b", project.script), "TRUE")
    dotted = ";".join(Arch(target.number).dotted for target in environment.toolchain.archs)
    variables = {}
    for name, value in {"FORCE_CUDA": "1", **forced, **project_config.env}.items():
        if name not in os.environ or name == "CMAKE_ARGS":
            value = value.replace("{archs}", dotted).replace("{numbers}", dotted.replace(".", ""))
            variables[name] = value
    return variables


def for_backend(
    environment: BuildEnvironment,
    project: Project,
    project_config: ProjectConfig,
    defines: Mapping[str, str],
) -> tuple[dict[str, str], list[str]]:
    """Return all the variables for a project's backend, and its config settings."""
    launcher = Launcher(environment)
    projects = of_project(environment, project, project_config)
    theirs = [*words(projects.pop("CMAKE_ARGS", "")), *project_config.cmake_args]
    arguments = _cmake_arguments(launcher, project, defines, theirs)

    ours = launcher.wrap_compilers()
    for name in projects.keys() & ours.keys():
        environment.runner.warn(
            f"{name} in the project's `env` is ignored: kernsmith sets it from its own options"
        )
    variables = projects | ours | {"CMAKE_ARGS": " ".join(map(_quoted, arguments))}
    # scikit-build-core searches only the virtualenv, and a borrowed torch lies outside it.
    inherited = projects.get("CMAKE_PREFIX_PATH") or os.environ.get("CMAKE_PREFIX_PATH")
    prefixes = filter(None, [*map(str, environment.sites), inherited])
    variables["CMAKE_PREFIX_PATH"] = os.pathsep.join(prefixes)
    if project.uses_scikit_build or not shutil.which("make"):
        variables["CMAKE_GENERATOR"] = "Ninja"  # A setup.py may run make after CMake.

    settings = []
    if project.uses_scikit_build:
        settings.append(f"build-dir={environment.work / 'cmake'}")
        if build_type := cmake.defines(arguments).get("CMAKE_BUILD_TYPE"):
            settings.append(f"cmake.build-type={build_type}")  # It ignores CMAKE_ARGS for this.
    # setup.py reads its own flags in every command. setuptools' belong after the command's name.
    if project_config.setup_args:
        are_its_own = project_config.setup_args[0].partition("=")[0] in project.script
        key = "--global-option" if are_its_own else "--build-option"
        settings.append(f"{key}={shlex.join(project_config.setup_args)}")
    overridden = {setting.partition("=")[0] for setting in project_config.config_settings}
    settings = [setting for setting in settings if setting.partition("=")[0] not in overridden]
    return variables, [*settings, *project_config.config_settings]


def _cmake_arguments(
    launcher: Launcher, project: Project, defines: Mapping[str, str], theirs: list[str]
) -> list[str]:
    of_toolchain = launcher.environment.toolchain.cmake_defines()
    ours = {**of_toolchain, **defines, **launcher.cmake_defines()}
    if not project.uses_scikit_build:
        # A setup.py may hand CMAKE_ARGS to a shell. CUDAARCHS carries the list without quoting.
        ours.pop("CMAKE_CUDA_ARCHITECTURES", None)
    arguments = cmake.combine(ours, theirs)
    if cmake.defines(arguments)["GPU_BACKEND"] != of_toolchain["GPU_BACKEND"]:
        arguments.append(f"-DGPU_BACKEND={ours['GPU_BACKEND']}")  # Projects compare it in capitals.
    return arguments


def _quoted(word: str) -> str:
    """Quote only what must be: a setup.py may split CMAKE_ARGS at spaces, and keep the quotes."""
    return shlex.quote(word) if re.search(r"""[\s'"\\]""", word) else word


def for_editable(environment: BuildEnvironment) -> dict[str, str]:
    """Return the variable that keeps the objects' paths, by which the launcher knows each compile."""
    objects = environment.work / "objects"
    environment.runner.do(storage.emptied, objects)
    return {"KERNSMITH_OBJECTS": str(objects)}


def for_replaced_archs(usual: Mapping[str, str]) -> dict[str, str]:
    """Return torch's list without the suffix f, which its builder refuses. The launcher restores it."""
    name = "TORCH_CUDA_ARCH_LIST"
    return {name: usual[name].replace("f", "")} if name in usual else {}
