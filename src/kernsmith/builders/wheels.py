"""A checked wheel of a scikit-build-core project."""

import os
import shlex
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from kernsmith.arch import Arch
from kernsmith.artifacts import contents
from kernsmith.builders import compiling
from kernsmith.builders.build import Build
from kernsmith.builders.launching import Launcher
from kernsmith.builders.pipeline import Environment, Needs, Plan
from kernsmith.errors import SettingError
from kernsmith.python import interpreter, requirements, virtualenv
from kernsmith.python.interpreter import Python
from kernsmith.runtime import storage
from kernsmith.runtime.process import Command
from kernsmith.settings import config
from kernsmith.settings.options import (
    DEFAULT,
    Options,
    Source,
    agreed,
    one_of,
    option,
    switch,
    variable,
    words,
)
from kernsmith.toolchain import nvcc, rocm
from kernsmith.toolchain.base import Toolchain
from kernsmith.tools import cmake, git
from kernsmith.tools.uv import uv


@dataclass(frozen=True)
class WheelOptions(Options):
    source: Path | None = option("DIR", "The project to build", Path)
    rocm: bool = switch("Build for AMD GPUs with hipcc")
    cmake_args: tuple[str, ...] = option(
        "ARGS",
        "Arguments for CMake; they win over ours",
        words,
        (),
        env=("CMAKE_ARGS",),
        repeats=True,
    )
    install: bool = switch("Install the wheel into the target Python")

    def stated(self, keys: Sequence[str]) -> dict[Source, str]:
        """What the user's CMake arguments say of these variables."""
        defined, (kind, origin) = cmake.defines(self.cmake_args), self.sources["cmake_args"]
        keys = [key for key in keys if defined.get(key, "").upper() not in ("", "OFF")]
        return {Source(kind, f"-D{key} in {origin}"): defined[key] for key in keys}


def plan(
    build: Build,
    options: WheelOptions,
    default_archs: Callable[[Python | None], nvcc.ArchDefault],
    adjust: Callable[[list[Arch]], list[Arch]] = list,
    torch: bool = False,
) -> Plan:
    said = ({options.sources["rocm"]: "rocm"} if options.rocm else {}) | options.stated(
        ["GPU_BACKEND"]
    )
    if not said and (text := os.environ.get("GPU_BACKEND")):
        said[variable("GPU_BACKEND")] = text
    backends = {source: one_of("cuda", "rocm")(text) for source, text in said.items()}
    backend, source = agreed(backends, str.upper) or ("cuda", DEFAULT)
    build.runner.note_setting("rocm", backend == "rocm", source)

    def toolchain(python: Python | None) -> Toolchain:
        if backend == "rocm":
            return rocm.choose(build.runner, options, options.stated(rocm.CMAKE_LISTS))
        stated = options.stated(nvcc.CMAKE_LISTS)
        return nvcc.choose(build.runner, options, python, default_archs(python), adjust, stated)

    return build.plan(
        Needs(toolchain, options.root / "dist", 2, torch=torch, install=options.install)
    )


def local_project(build: Build, folder: Path, source: Source) -> Path:
    """The folder to build: the user's own, or else a copy that is complete and has a safe path."""
    storage.require_file(folder, "pyproject.toml", "a Python project", source)
    build.runner.note_setting("source", folder, source)
    if missing := git.missing_submodules(folder):
        build.runner.say(f"Building a copy of {folder}, which lacks {', '.join(missing)}.")
    elif not cmake.can_take(folder):
        build.runner.say(f"Building a copy of {folder}, whose path CMake or nvcc can't take.")
    else:
        return folder
    copy, offline = build.work / "copy", build.options.offline
    return git.private_copy(build.runner, folder, copy, [build.output_dir], offline)


def _build_requirements(project: Path) -> list[str]:
    storage.require_file(project, "pyproject.toml", "a Python project", "the repository")
    system = config.read_toml(project / "pyproject.toml").get("build-system", {})
    if "scikit_build_core" not in system.get("build-backend", ""):
        raise SettingError(
            f"{project} is not a scikit-build-core project", "Name one with --source."
        )
    return list(system.get("requires", []))


def backend_command(environment: Environment, project: Path) -> Command:
    """Builds a project's wheel into the work folder's dist/, with what the virtualenv holds."""
    build = uv(environment.options.offline)["build", "--wheel", "--no-build-isolation"]
    return build[
        "--python", environment.venv.python, "--out-dir", environment.work / "dist", project
    ]


def unpack(environment: Environment, wheels: Sequence[Path]) -> Path:
    """Install wheels alone into a scratch folder, to try them from there."""
    site = storage.emptied(environment.work / "trial")
    install = environment.venv.pip("install")["--no-deps", "--no-cache", "--target", site]
    environment.runner.run("Unpack the wheels", install[wheels])
    return site


def build_wheel(
    build: Build, options: WheelOptions, plan: Plan, project: Path, defines: Mapping[str, str]
) -> None:
    runner, folder, dist = build.runner, build.work / "cmake", build.work / "dist"
    is_fetched = project.is_relative_to(build.work)
    needs = runner.do(_build_requirements, project) if is_fetched else _build_requirements(project)
    needs = ["scikit-build-core", "torch"] if needs is None else needs  # As most have.
    plan = (
        plan.with_torch() if any(map(requirements.is_torch, needs)) else replace(plan, torch=None)
    )
    environment = build.prepare(
        plan, [*requirements.without_torch(needs), "cmake", "ninja"]
    ).completed()

    launcher, ours = Launcher(environment), environment.toolchain.cmake_defines()
    arguments = cmake.combine({**ours, **defines, **launcher.cmake_defines()}, options.cmake_args)
    if cmake.defines(arguments)["GPU_BACKEND"] != ours["GPU_BACKEND"]:
        arguments.append(f"-DGPU_BACKEND={ours['GPU_BACKEND']}")  # Projects compare it in capitals.
    env = launcher.wrap_compilers() | {
        "CMAKE_ARGS": shlex.join(arguments),
        "CMAKE_GENERATOR": "Ninja",
    }
    # scikit-build-core searches only the virtualenv, and a borrowed torch lies outside it.
    prefixes = [*map(str, environment.sites), os.environ.get("CMAKE_PREFIX_PATH", "")]
    env["CMAKE_PREFIX_PATH"] = os.pathsep.join(filter(None, prefixes))
    command = backend_command(environment, project)[f"-Cbuild-dir={folder}"].with_env(**env)
    if build_type := cmake.defines(arguments).get("CMAKE_BUILD_TYPE"):
        command = command[f"-Ccmake.build-type={build_type}"]  # It ignores this one in CMAKE_ARGS.

    # CMake starts afresh, so nothing stale survives. The launcher has the objects that still hold.
    runner.do(storage.emptied, folder)
    runner.do(storage.emptied, dist)
    job = compiling.Compilation(
        "Build the wheel",
        lambda jobs: command,
        base=options.root if build.work.is_relative_to(options.root) else build.work,
        gib_each=compiling.TEMPLATE_GIB if environment.torch else compiling.PLAIN_GIB,
        # Only CMake knows the count. A project with a few files beside its top gets nvcc threads.
        cuda_files=len(list(project.glob("*/*.cu"))),
        objects=folder,
    )
    compiling.compile(environment, job)
    published = [
        build.publish(wheel, codes=environment.toolchain.codes, check=lambda: _import(environment))
        for wheel in runner.do(lambda: sorted(dist.glob("*.whl"))) or []
    ]
    if options.install and plan.python:
        virtualenv.install(runner, plan.python, published, plan.torch, options.offline)


def _import(environment: Environment) -> None:
    [wheel] = environment.work.glob("dist/*.whl")
    inside = contents.inspect(wheel)
    names = [e.name for e in inside if f"PyInit_{Path(e.name).name.partition('.')[0]}" in e.exports]
    with environment.runner.stage("Import the wheel's modules"):
        site = unpack(environment, [wheel])
        load = interpreter.script(environment.venv.python, "import_module.py")
        load = load[[site / name for name in names]].with_env(**environment.toolchain.loader_env())
        environment.runner.run("Import", load)
