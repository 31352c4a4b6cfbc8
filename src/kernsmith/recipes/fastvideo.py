"""FastVideo's kernel package, built and installed."""

import platform
from dataclasses import replace
from functools import partial
from pathlib import Path

from kernsmith.builds.build import Build
from kernsmith.builds.wheels import job
from kernsmith.builds.wheels.builder import WheelSpec
from kernsmith.core import arch
from kernsmith.core.arch import Arch
from kernsmith.core.errors import SettingError
from kernsmith.core.runtime import machine
from kernsmith.core.runtime.runner import Runner
from kernsmith.core.settings.options import Source, detected
from kernsmith.recipes.options import FastVideoOptions
from kernsmith.sources.base import Source as ProjectSource
from kernsmith.sources.folder import FolderSource
from kernsmith.sources.repository import GitSource
from kernsmith.toolchain.cuda import archs as arch_choice
from kernsmith.toolchain.cuda.archs import ArchPolicy
from kernsmith.toolchain.python import interpreter
from kernsmith.toolchain.python.interpreter import Python

_SUBFOLDER = "fastvideo-kernel"


def run(build: Build, options: FastVideoOptions) -> None:
    """Build and install FastVideo's kernels."""
    clones = bool(options.ref) or options.is_given("repo")
    if clones and options.source:
        raise SettingError("both a source and a repository are named", "Keep one of them.")

    def arch_policy(python: Python | None) -> ArchPolicy:
        return ArchPolicy(
            partial(_visible, python), partial(_with_special_instructions, build.runner)
        )

    plan = job.plan(build, options, arch_policy, with_torch=clones)
    has_hopper = any(target.name == "90a" for target in plan.toolchain.archs)
    thunderkittens = "ON" if has_hopper and platform.machine() != "aarch64" else "OFF"
    source: ProjectSource
    if clones:
        ref = options.ref or "HEAD"
        source = GitSource(options.repo, ref, _SUBFOLDER, options.offline, is_whole=False)
    else:
        source = FolderSource(_local(build, options), job.own_files(build), options.offline)
    spec = WheelSpec(
        defines={"FASTVIDEO_KERNEL_BUILD_TK": thunderkittens}, undeclared_imports=["einops"]
    )
    job.run(build, options, plan, source, spec)


def _visible(python: Python | None, runner: Runner, _: object) -> tuple[list[Arch], Source]:
    """Ask the target's torch. Without one, the driver knows as well."""
    if python and python.torch and machine.has_nvidia_driver():  # Importing torch takes seconds.
        capabilities = interpreter.ask(python.executable, "--gpus")["capabilities"]
        archs = arch.merge(Arch(major * 10 + minor) for major, minor in capabilities)
    else:
        archs = arch_choice.visible()
    if not archs:
        fix = "Pass --arch (9.0a for Hopper), or set TORCH_CUDA_ARCH_LIST."
        runner.missing("no GPU is visible", fix)
    return archs or [Arch(90)], detected("the visible GPUs")


def _with_special_instructions(runner: Runner, archs: list[Arch]) -> list[Arch]:
    """Add the suffix without which upstream leaves out its Hopper, Blackwell and FP4 kernels."""
    adjusted = []
    for target in archs:
        if target in (Arch(90), Arch(100), Arch(120)):
            runner.say(
                f"Building {target} as {target}a, which FastVideo's kernels for that GPU need."
            )
            adjusted.append(replace(target, suffix="a"))
        else:
            adjusted.append(target)
    return arch.merge(adjusted)


def _local(build: Build, options: FastVideoOptions) -> Path:
    folder = options.source or (options.root if options.from_flag("root") else options.started_in)
    if (folder / _SUBFOLDER).is_dir():
        folder /= _SUBFOLDER
    if not options.source and not (folder / "CMakeLists.txt").exists():
        fix = "Pass --source DIR, or --ref to clone it."
        raise SettingError(f"{folder} is not FastVideo's kernel project", fix)
    build.runner.note_setting("source", folder, options.sources["source"])
    return folder
