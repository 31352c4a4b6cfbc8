"""FastVideo's kernel package, built and installed."""

import platform
from functools import partial
from pathlib import Path

from kernsmith.builds.build import Build
from kernsmith.core.errors import SettingError
from kernsmith.recipes.options import FastVideoOptions

__all__ = ["FastVideoOptions", "fastvideo_kernel"]

SUBFOLDER = "fastvideo-kernel"
THUNDERKITTENS = "FASTVIDEO_KERNEL_BUILD_TK"
# Upstream builds its kernels for these GPUs only if the arch has the suffix `a`.
SPECIAL_ARCHS = ("9.0", "10.0", "10.3", "12.0")


def fastvideo_kernel(build: Build[FastVideoOptions]) -> None:
    """Build FastVideo's kernels for the visible GPUs, and install them."""
    options = build.options
    clones = bool(options.ref) or options.is_given("repo")
    if clones and options.source:
        raise SettingError("both a source and a repository are named", "Keep one of them.")

    # The GPUs that torch sees, unless a list is given. --rocm takes hipcc in place of nvcc.
    suffixed = partial(with_special_instructions, build)
    build.choose_tools(default_arch="native", adjust_archs=suffixed, torch=clones)
    refuse_or_warn_of_plain_archs(build)

    # The project and its own submodules. A checkout that lacks those is built in a copy.
    if clones:
        tree = build.fetch(options.repo, options.ref or "HEAD", name="clone", submodules=SUBFOLDER)
    else:
        tree = local_tree(options)
    project = tree / SUBFOLDER if (tree / SUBFOLDER).is_dir() else tree

    # ThunderKittens is for Hopper alone, and its headers don't compile on Arm.
    has_thunderkittens = "9.0a" in gpus_of(build) and platform.machine() != "aarch64"
    wheel = build.wheel(
        project,
        defines={THUNDERKITTENS: "ON" if has_thunderkittens else "OFF"},
        undeclared_imports=["einops"],
        as_is=True,
    )
    if options.install:
        build.install(wheel)


def gpus_of(build: Build[FastVideoOptions]) -> list[str]:
    """Return the build's archs without their +PTX."""
    return [arch.removesuffix("+PTX") for arch in build.archs]


def with_special_instructions(
    build: Build[FastVideoOptions], archs: list[str], _cuda: tuple[int, int]
) -> list[str]:
    """Add the suffix without which upstream leaves out its Hopper, Blackwell and FP4 kernels."""
    for arch in archs:
        if arch in SPECIAL_ARCHS:
            build.say(f"Building {arch} as {arch}a, which FastVideo's kernels for that GPU need.")
    return [f"{arch}a" if arch in SPECIAL_ARCHS else arch for arch in archs]


def refuse_or_warn_of_plain_archs(build: Build[FastVideoOptions]) -> None:
    """Tell of the archs that can't be given their suffix: those with PTX, and those in CMAKE_ARGS."""
    gpus = gpus_of(build)
    plain = [arch for arch in SPECIAL_ARCHS if arch in gpus and f"{arch}a" not in gpus]
    listed = f"{';'.join(build.archs)}, from {build.report.settings['arch']['source']},"
    is_settled = THUNDERKITTENS in " ".join(build.options.cmake_args)
    if "9.0" in plain and not is_settled and platform.machine() != "aarch64":
        raise SettingError(
            f"{listed} has a plain 9.0, for which the ThunderKittens kernels can't be built",
            f"Write 9.0a (for CMake, 90a) with no +PTX. To do without those kernels, pass "
            f"--cmake-args=-D{THUNDERKITTENS}=OFF.",
            cause="They use instructions that only Hopper has, and PTX is for later GPUs too.",
        )
    for arch in plain:
        if arch != "9.0":
            build.warn(f"{listed} lacks {arch}a, so FastVideo's kernels for that GPU are left out")


def local_tree(options: FastVideoOptions) -> Path:
    """Return the folder that --source or --root names, or else the one that the user stands in."""
    folder = options.source or (options.root if options.from_flag("root") else options.started_in)
    is_project = any((place / "CMakeLists.txt").exists() for place in (folder / SUBFOLDER, folder))
    if not options.source and not is_project:
        fix = "Pass --source DIR, or --ref to clone it."
        raise SettingError(f"{folder} is not FastVideo's kernel project", fix)
    return folder
