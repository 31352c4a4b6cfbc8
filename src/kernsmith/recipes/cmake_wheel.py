"""What fastvideo_kernel and kernels_wheel share: a checked wheel of a scikit-build-core project."""

from __future__ import annotations

import os
import re
import shlex
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from kernsmith import (
    arch,
    artifact,
    cmake,
    compiling,
    config,
    environment,
    python,
    source,
    storage,
    toolchain,
)
from kernsmith import run as commands
from kernsmith.arch import Arch
from kernsmith.build import Build
from kernsmith.environment import Venv
from kernsmith.errors import SettingError
from kernsmith.options import Options, one_of, option, switch, words
from kernsmith.python import Python, Torch
from kernsmith.toolchain import Toolchain, cuda, overlay
from kernsmith.toolchain.cuda import Toolkit

_ROCM_LISTS = ("CMAKE_HIP_ARCHITECTURES", "GPU_TARGETS", "AMDGPU_TARGETS", "PYTORCH_ROCM_ARCH")
T = TypeVar("T")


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


@dataclass(frozen=True)
class Setup:
    toolchain: Toolchain
    python: Python


def _uses_rocm(build: Build, options: WheelOptions) -> bool:
    said = {options.sources["rocm"]: "rocm"} if options.rocm else {}
    if defined := cmake.defines(options.cmake_args).get("GPU_BACKEND"):
        said[f"-DGPU_BACKEND in {options.sources['cmake_args']}"] = defined
    if not said and (variable := os.environ.get("GPU_BACKEND")):
        said["$GPU_BACKEND"] = variable
    backends = {where: one_of("cuda", "rocm")(value) for where, value in said.items()}
    where, backend = _agreed(backends, lambda name: name, str.upper) or ("default", "cuda")
    build.settle("rocm", backend == "rocm", where)
    return backend == "rocm"


def _agreed(
    said: Mapping[str, T], essence: Callable[[T], object], show: Callable[[T], str]
) -> tuple[str, T] | None:
    """The first of several explicit settings of one thing, which must all agree."""
    first = next(iter(said.items()), None)
    for where, value in said.items():
        if first and essence(value) != essence(first[1]):
            raise SettingError(
                f"{first[0]} says {show(first[1])}, but {where} says {show(value)}",
                "Keep one of them, or make them agree.",
            )
    return first


def _explicit_lists(options: WheelOptions, keys: Sequence[str]) -> dict[str, str]:
    defined = cmake.defines(options.cmake_args)
    origin = options.sources["cmake_args"]
    lists = {f"-D{key} in {origin}": defined[key] for key in keys if key in defined}
    return {where: text for where, text in lists.items() if text.upper() not in ("", "OFF")}


def _cuda_archs(
    build: Build,
    options: WheelOptions,
    toolkit: Toolkit,
    default: Callable[[], tuple[list[Arch], str]],
    adjust: Callable[[list[Arch]], list[Arch]],
) -> list[Arch]:
    """One list for torch, CMake and the final check."""
    lists = _explicit_lists(options, ("CMAKE_CUDA_ARCHITECTURES", "TORCH_CUDA_ARCH_LIST"))
    in_cmake_args = bool(lists)
    if options.arch and not (lists and "[tool." in options.sources["arch"]):
        lists[options.sources["arch"]] = options.arch
    parsed = {
        where: toolchain.parse_archs(text, where, toolkit, cmake="CMAKE_CUDA" in where)
        for where, text in lists.items()
    }
    agreed = _agreed(parsed, lambda archs: [each.name for each in archs], arch.spell)
    if agreed:
        where, archs = agreed
    else:
        archs, where = default()
    return toolchain.check_archs(build, toolkit, archs if in_cmake_args else adjust(archs), where)


def _rocm_archs(build: Build, options: WheelOptions) -> list[str]:
    lists = _explicit_lists(options, _ROCM_LISTS)
    if options.arch and (options.from_flag("arch") or "gfx" in options.arch.lower()):
        lists[options.sources["arch"]] = options.arch
    elif variable := os.environ.get("PYTORCH_ROCM_ARCH", "").strip():
        lists["$PYTORCH_ROCM_ARCH"] = variable
    parsed = {where: arch.parse_rocm(text) for where, text in lists.items()}
    if not (agreed := _agreed(parsed, lambda names: names, ";".join)):
        listing = commands.capture(["rocm_agent_enumerator"]).out
        visible = sorted(set(re.findall(r"^gfx(?!000)\w+", listing, re.M)))
        if not visible:
            build.lacks("no AMD GPU is visible", "Pass --arch gfx90a, or set PYTORCH_ROCM_ARCH.")
        agreed = "detected: the visible GPUs", visible
    build.settle("arch", ";".join(agreed[1]), agreed[0])
    return agreed[1]


def prepare(
    build: Build,
    options: WheelOptions,
    default_archs: Callable[[Toolkit, Python], tuple[list[Arch], str]],
    adjust: Callable[[list[Arch]], list[Arch]] = list,
) -> Setup:
    toolchain.check_path(build.work, cmake.UNSAFE, "CMake")
    toolchain.check_disk(build, 2)
    is_rocm = _uses_rocm(build, options)
    target = python.target(build)
    if options.install:
        python.check_installable(build, target)
    if is_rocm:
        return Setup(toolchain.with_hipcc(build, _rocm_archs(build, options)), target)
    toolkit = cuda.choose(build, target.torch.cuda if target.torch else None)
    archs = _cuda_archs(build, options, toolkit, lambda: default_archs(toolkit, target), adjust)
    return Setup(toolchain.with_nvcc(build, toolkit, archs), target)


def local_project(build: Build, folder: Path, origin: str) -> Path:
    """The folder to build: the user's own, or else a copy that is complete and has a safe path."""
    source.require_file(folder, "pyproject.toml", "a Python project", origin)
    build.settle("source", folder, origin)
    if missing := source.missing_submodules(folder):
        build.say(f"Building a copy of {folder}, which lacks {', '.join(missing)}.")
    elif not cmake.can_take(folder):
        build.say(f"Building a copy of {folder}, whose path CMake or nvcc can't take.")
    else:
        return folder
    return source.private_copy(build, folder)


def _requirements(build: Build, project: Path) -> tuple[list[str], bool]:
    """The project's build requirements apart from torch, and whether torch is among them."""
    needs = ["scikit-build-core", "torch"]  # A guess, for the dry run of a clone.
    if (project / "pyproject.toml").exists() or not build.dry_run:
        source.require_file(project, "pyproject.toml", "a Python project", "the repository")
        system = config.read_toml(project / "pyproject.toml").get("build-system", {})
        if "scikit_build_core" not in system.get("build-backend", ""):
            raise SettingError(
                f"{project} is not a scikit-build-core project", "Name one with --source."
            )
        needs = system.get("requires", [])
    others = [need for need in needs if not environment.is_torch(need)]
    return [*others, "cmake", "ninja"], len(others) < len(needs)


def _torch_for(build: Build, options: WheelOptions, setup: Setup) -> Torch | str | None:
    target, toolkit = setup.python, setup.toolchain.toolkit
    if toolkit is None:
        if not (target.torch and target.torch.hip):
            build.lacks(f"{target} has no torch for ROCm", "Name a Python that has, with --python.")
        return target.torch
    if options.install:
        environment.check_torch(build, target, toolkit.version)
    return environment.choose_torch(build, target, toolkit.version, bound=options.install)


def run(
    build: Build, options: WheelOptions, setup: Setup, project: Path, extra: Mapping[str, str]
) -> None:
    found, dist = setup.toolchain, build.work / "dist"
    output_dir = build.output_dir(options.root / "dist")
    toolchain.check_writable(build, output_dir)
    requirements, needs_torch = _requirements(build, project)
    torch = _torch_for(build, options, setup) if needs_torch else None
    venv = environment.prepare(build, setup.python, requirements, torch)
    torch_identity, sites = environment.torch_in(build, venv)

    if found.toolkit:
        home = overlay.complete(build, found.toolkit, found.cc.path, sites)
        env = {**venv.env(home / "bin"), **found.env(home)}
        env["TORCH_CUDA_ARCH_LIST"] = arch.spell(found.archs)
        ours = {"GPU_BACKEND": "CUDA", "CMAKE_CUDA_ARCHITECTURES": arch.spell(found.archs, "cmake")}
        ours["CUDAToolkit_ROOT"] = str(home)
    else:
        home, names = found.home, ";".join(found.vendor_archs)
        env = {**venv.env(home / "bin"), **found.env(home)}
        env |= {"PYTORCH_ROCM_ARCH": names, "HIP_PLATFORM": "amd"}
        ours = {"GPU_BACKEND": "ROCM", **dict.fromkeys(_ROCM_LISTS, names)}
    arguments = cmake.combine({**ours, **extra, **found.cache.cmake_defines()}, options.cmake_args)
    if cmake.defines(arguments)["GPU_BACKEND"] != ours["GPU_BACKEND"]:
        arguments.append(f"-DGPU_BACKEND={ours['GPU_BACKEND']}")  # Projects compare it in capitals.
    env |= {"CMAKE_ARGS": shlex.join(arguments), "CMAKE_GENERATOR": "Ninja"}
    # scikit-build-core searches only the virtualenv, and a borrowed torch lies outside it.
    prefixes = [*map(str, sites), os.environ.get("CMAKE_PREFIX_PATH", "")]
    env["CMAKE_PREFIX_PATH"] = os.pathsep.join(filter(None, prefixes))

    folder = build.work / "cmake"
    command = [*environment.build_wheel(build, venv, project, dist), f"-Cbuild-dir={folder}"]
    if build_type := cmake.defines(arguments).get("CMAKE_BUILD_TYPE"):
        command.append(f"-Ccmake.build-type={build_type}")  # It ignores this one in CMAKE_ARGS.
    if not build.dry_run:
        tools = storage.digest(
            found.identity, torch_identity, project, venv.path, setup.python.version
        )
        flags = [os.environ.get(f"{name}FLAGS") for name in ("C", "CXX", "CUDA", "LD")]
        cmake.keep_folder(folder, tools, [arguments, flags])
        storage.emptied(dist)
    work = compiling.Work(
        "Build the wheel",
        lambda jobs: command,
        ninja_dir=folder,
        base=options.root if build.work.is_relative_to(options.root) else build.work,
        gib_each=compiling.TEMPLATE_GIB if needs_torch else compiling.PLAIN_GIB,
        # Only CMake knows the count. A project with a few files beside its top gets nvcc threads.
        cuda_files=len(list(project.glob("*/*.cu"))) or compiling.MANY_FILES,
        env=env,
        torch=torch_identity,
    )
    compiling.compile(build, found, work)
    wheel = output_dir / "WHEEL.whl"
    if not build.dry_run:
        wheel = _check_and_publish(build, found, venv, next(dist.glob("*.whl")), output_dir)
    if options.install:
        environment.install(build, setup.python, [wheel], torch)


def _check_and_publish(
    build: Build, found: Toolchain, venv: Venv, wheel: Path, folder: Path
) -> Path:
    inside = artifact.inspect(wheel)
    if any(each.has_unread_device_code for each in inside):
        build.warn("the wheel's HIP code is compressed, so its archs are unchecked")
    else:
        artifact.require_codes(wheel.name, inside, found.codes)
    modules = [
        each.name
        for each in inside
        if f"PyInit_{Path(each.name).name.partition('.')[0]}" in each.exports
    ]
    if modules:
        with build.stage("Import the wheel's modules"):
            site = environment.unpack(build, venv, [wheel])
            command = python.import_command(venv.python, *(site / name for name in modules))
            env = overlay.import_env(build.work / "cuda" if found.toolkit else None)
            build.run("Import", command, env)
            storage.remove(site)
    with artifact.Publisher(build, folder) as publisher:
        return publisher.publish(wheel, artifact.codes(inside))
