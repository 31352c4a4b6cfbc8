"""The one builder of wheels, for any PEP 517 project."""

import os
import shlex
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from kernsmith.arch import Arch
from kernsmith.binaries import contents, wheelfile
from kernsmith.compile import compiling
from kernsmith.compile.launching import Launcher
from kernsmith.environment import Environment, Needs, Plan
from kernsmith.lifecycle.build import Build
from kernsmith.publish import finishing
from kernsmith.python import virtualenv
from kernsmith.python.interpreter import Python
from kernsmith.runtime import storage
from kernsmith.runtime.process import Command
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
from kernsmith.toolchain import rocm
from kernsmith.toolchain.base import Toolchain
from kernsmith.toolchain.cuda import nvcc
from kernsmith.tools import cmake, git
from kernsmith.tools.uv import uv
from kernsmith.wheels import project as projects
from kernsmith.wheels import provenance
from kernsmith.wheels.project import Project
from kernsmith.wheels.shortcut import Shortcut


@dataclass(frozen=True)
class PackageOptions(Options):
    """Those of every build that makes wheels."""

    manylinux: bool = switch("Give the wheel the lowest manylinux tag that is true of it")
    install: bool = switch("Install the wheel into the target Python")


@dataclass(frozen=True)
class WheelOptions(PackageOptions):
    rocm: bool = switch("Build for AMD GPUs with hipcc")
    cmake_args: tuple[str, ...] = option(
        "ARGS",
        "Arguments for CMake; they win over ours",
        words,
        (),
        env=("CMAKE_ARGS",),
        repeats=True,
    )
    local_version: bool = switch("Add CUDA and torch to the version, as in +cu130torch2.16")

    def stated(self, keys: Sequence[str]) -> dict[Source, str]:
        """What the user's CMake arguments say of these variables."""
        defined, (kind, origin) = cmake.defines(self.cmake_args), self.sources["cmake_args"]
        keys = [key for key in keys if defined.get(key, "").upper() not in ("", "OFF")]
        return {Source(kind, f"-D{key} in {origin}"): defined[key] for key in keys}


@dataclass(frozen=True)
class CMakeOptions(WheelOptions):
    source: Path | None = option("DIR", "The project to build", Path)


@dataclass(frozen=True)
class Tree:
    """A project's source: a folder of the user's, or what `fetch` brings into the work folder."""

    state: Path | str  # As for Shortcut.
    fetch: Callable[[], Path] | None = None
    defines: Mapping[str, str] = field(default_factory=dict)  # For CMake.
    sets_archs: bool = False  # Whether kernsmith's archs replace those that the project hard-codes.
    is_copied: bool = False  # Even where its backend is known to write nothing into it.


def plan(
    build: Build,
    options: WheelOptions,
    default_archs: Callable[[Python | None], nvcc.ArchDefault],
    adjust: Callable[[list[Arch]], list[Arch]] = list,
    torch: bool = False,
) -> Plan:
    said = {options.sources["rocm"]: "rocm"} if options.rocm else {}
    said |= options.stated(["GPU_BACKEND"])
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

    needs = Needs(
        toolchain, options.root / "dist", 2, torch=torch, install=options.install, cache=True
    )
    return build.plan(needs)


def build_wheel(build: Build, options: WheelOptions, plan: Plan, tree: Tree) -> None:
    runner, known = build.runner, projects.known(options.config.get("projects", {}))
    local = tree.state if isinstance(tree.state, Path) and not tree.fetch else None
    project = local and projects.read(local, known)
    shortcut = Shortcut(build, plan, tree.state)
    if not runner.do(shortcut.is_taken):
        if not project:
            assert tree.fetch
            folder = tree.fetch()
            project = runner.do(projects.read, folder, known) or Project(folder)
        assert plan.python
        project.check_python(plan.python.version)
        plan = plan.with_torch() if project.needs_torch else replace(plan, torch=None)
        project = _private(build, project, tree.is_copied)
        environment = build.prepare(plan, project.needs, complete=True)
        _compile(environment, options, project, tree)
        runner.do(_publish, build, options, project, tree)
        runner.do(lambda: shortcut.remember(environment, _ninja_files(build.work)))
    elif project and project.needs_torch:
        plan = plan.with_torch()
    if options.install:
        install(build, plan)


def install(build: Build, plan: Plan) -> None:
    assert plan.python
    wheels = [Path(each.path) for each in build.report.artifacts]
    torch = plan.torch if plan.python.torch is None else None
    virtualenv.install(build.runner, plan.python, wheels, torch, build.options.offline)


def _private(build: Build, project: Project, always: bool) -> Project:
    """A copy, unless the tree is ours already, or is whole and its backend writes nothing there."""
    runner, folder = build.runner, project.folder
    if folder.is_relative_to(build.work) or not folder.exists():
        return project
    git.warn_if_refused(runner, folder)
    if missing := git.missing_submodules(folder):
        runner.say(f"Building a copy of {folder}, which lacks {', '.join(missing)}.")
    elif project.uses_cmake_backend and cmake.can_take(folder) and not always:
        return project
    skip = [build.output_dir, build.options.report, *projects.leftovers(folder)]
    copy = git.private_copy(runner, folder, build.work / "copy", skip, build.options.offline)
    return replace(project, folder=copy)


def backend_command(environment: Environment, project: Path) -> Command:
    """Builds a project's wheel into the work folder's dist/, with what the virtualenv holds."""
    places = ["--python", environment.venv.python, "--out-dir", environment.work / "dist", project]
    build = uv(environment.options.offline)["--no-config", "build", "--wheel"]
    build = build["--no-build-isolation", places]
    return build.with_env(**wheelfile.steady_time())


def _compile(environment: Environment, options: WheelOptions, project: Project, tree: Tree) -> None:
    runner, work, tools = environment.runner, environment.work, environment.toolchain
    launcher, ours = Launcher(environment), tools.cmake_defines()
    theirs: Sequence[str] = options.cmake_args
    if not options.from_flag("cmake_args"):
        theirs = cmake.without_condas(theirs)
    arguments = cmake.combine({**ours, **tree.defines, **launcher.cmake_defines()}, theirs)
    if cmake.defines(arguments)["GPU_BACKEND"] != ours["GPU_BACKEND"]:
        arguments.append(f"-DGPU_BACKEND={ours['GPU_BACKEND']}")  # Projects compare it in capitals.
    env = project.variables(tools.archs) | launcher.wrap_compilers()
    env |= {"CMAKE_ARGS": shlex.join(arguments), "CMAKE_GENERATOR": "Ninja"}
    # scikit-build-core searches only the virtualenv, and a borrowed torch lies outside it.
    prefixes = [*map(str, environment.sites), os.environ.get("CMAKE_PREFIX_PATH", "")]
    env["CMAKE_PREFIX_PATH"] = os.pathsep.join(filter(None, prefixes))
    command = backend_command(environment, project.folder).with_env(**env)
    if project.uses_cmake_backend:
        command = command[f"-Cbuild-dir={work / 'cmake'}"]
        if build_type := cmake.defines(arguments).get("CMAKE_BUILD_TYPE"):
            command = command[f"-Ccmake.build-type={build_type}"]  # It ignores CMAKE_ARGS for this.

    # The backend starts afresh, so nothing stale survives. The launcher has the objects that hold.
    for folder in ("cmake", "dist", "finished"):
        runner.do(storage.emptied, work / folder)
    is_in_root = work.is_relative_to(options.root) and not project.folder.is_relative_to(work)
    job = compiling.Compilation(
        "Build the wheel",
        lambda jobs: command,
        base=options.root if is_in_root else work,
        gib_each=compiling.TEMPLATE_GIB if environment.torch else compiling.PLAIN_GIB,
        # Only the backend knows the count. A few files near the top are worth nvcc threads.
        cuda_files=len([*project.folder.glob("*/*.cu"), *project.folder.glob("*/*/*/*.cu")]),
        objects=work / "cmake" if project.uses_cmake_backend else project.folder / "build",
        sets_archs=tree.sets_archs,
    )
    compiling.compile(environment, job)


def _publish(build: Build, options: WheelOptions, project: Project, tree: Tree) -> None:
    environment = build.environment
    [wheel] = build.work.glob("dist/*.whl")
    inside, journal = contents.inspect(wheel), Launcher(environment).journal()
    held, wanted = contents.codes(inside), environment.toolchain.codes
    if tree.sets_archs or not held:
        provenance.require_gpu_code(wheel, inside, project)
    if tree.sets_archs:
        provenance.require_compiled_here(inside, journal, project, options.provided)
        # A project's own suffix is kept.
        wanted = [next((c + s for s in ("", "a", "f") if c + s in held), c) for c in wanted]
    build.notices += provenance.native_code(wheel, journal)
    local = finishing.local_version(environment) if options.local_version else ""
    build.publish(wheel, codes=wanted, local_version=local, manylinux=options.manylinux)


def _ninja_files(work: Path) -> list[Path]:
    return [*work.glob("cmake/build.ninja"), *work.glob("*/build/**/build.ninja")]
