"""Carry the workarounds' adjustments out, for one attempt at a wheel."""

import os
from dataclasses import replace
from pathlib import Path

from kernsmith.builds.workarounds import cuda_libraries, gpu_answers, header_packages
from kernsmith.builds.workarounds.after_failure import is_capped_tool
from kernsmith.builds.workarounds.header_packages import Supplied
from kernsmith.builds.workarounds.state import Adjustments, announce
from kernsmith.compile.launcher.protocol import OWN_LERP, STANDARD_HEADERS, TYPE_DISPATCH, Settings
from kernsmith.compile.launcher_setup import Launcher
from kernsmith.toolchain.environment import BuildEnvironment
from kernsmith.toolchain.python import requirements
from kernsmith.toolchain.tools.uv import Uv

_SOURCE_FIXES = {
    OWN_LERP: "The source has a lerp of its own, so C++20's is kept out of the global namespace.",
    TYPE_DISPATCH: "The source passes x.type() to a dispatch macro, so it gets an overload for that.",
    STANDARD_HEADERS: "The source uses <{}> without including it, so that is included first.",
}


def build_requirements(state: Adjustments, stated: list[str]) -> list[str]:
    """Return the project's build requirements, but for torch, as the workarounds want them."""
    needs = requirements.without_torch(stated)
    if state.drops_tool_caps:
        needs = [requirements.name_of(text) if is_capped_tool(text) else text for text in needs]
    return needs + state.requires


def with_libraries(state: Adjustments, environment: BuildEnvironment) -> BuildEnvironment:
    """Return the environment with a complete private toolkit, the supplied libraries included."""
    cuda = environment.toolchain.cuda
    uv = Uv.of(environment.options)
    extras = state.cuda_libraries if cuda else []
    sites = [
        cuda_libraries.provide(environment.runner, uv, cuda, extra) for extra in extras if cuda
    ]
    return replace(environment, library_sites=sites).completed()


def variables(
    state: Adjustments, environment: BuildEnvironment, usual: dict[str, str]
) -> dict[str, str]:
    """Return the backend's variables with those of the workarounds."""
    adjusted = dict(usual)
    private = environment.toolchain.private
    if environment.options.workarounds:
        adjusted |= gpu_answers.variables(environment, usual)
    folders = [str(package.lib) for package in supplied(state, environment) if package.libraries]
    if private and (state.links_driver_stub or state.cuda_libraries):
        folders += [f"{private}/lib64", f"{private}/lib64/stubs"]
    if folders:
        inherited = os.environ.get("LIBRARY_PATH")
        adjusted["LIBRARY_PATH"] = os.pathsep.join(filter(None, [inherited, *folders]))
    return adjusted


def supplied(state: Adjustments, environment: BuildEnvironment) -> list[Supplied]:
    """Return the packages whose headers the build has missed, downloaded if need be."""
    uv = Uv.of(environment.options)
    return [header_packages.provide(environment.runner, uv, name) for name in state.header_packages]


def configure_launcher(
    state: Adjustments, environment: BuildEnvironment, settings: Settings
) -> None:
    """Add the workarounds' flags to the launcher's settings."""
    runner = environment.runner
    uv = Uv.of(environment.options)
    cuda = environment.toolchain.cuda
    settings.fixes_sources = environment.options.workarounds
    settings.nvcc_flags = [*settings.nvcc_flags, *state.nvcc_flags]
    includes = [package.include for package in supplied(state, environment)]
    settings.flags_last = [word for folder in includes for word in ("-isystem", str(folder))]
    if state.uses_older_cccl and cuda:
        settings.flags_first = [f"-I{cuda_libraries.provide_older_cccl(runner, uv, cuda)}"]


def report_silent_ones(environment: BuildEnvironment, notes: Path) -> None:
    """Tell of the workarounds that the backend's Python and the launcher have applied themselves."""
    gpu_answers.report(environment, notes)
    for tag in sorted({tag for entry in Launcher(environment).journal() for tag in entry.tags}):
        name, _, detail = tag.partition(":")
        if name in _SOURCE_FIXES:
            announce(environment.runner, name, _SOURCE_FIXES[name].format(detail))
