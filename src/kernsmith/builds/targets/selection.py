"""Decide which declared targets a build takes, and with which compilers."""

import re
from collections.abc import Collection
from pathlib import Path

from kernsmith.builds.targets.declarations import located
from kernsmith.builds.targets.options import TargetOptions
from kernsmith.builds.targets.relations import check_outputs, with_dependencies
from kernsmith.builds.targets.target import KINDS, Target
from kernsmith.core import arch
from kernsmith.core.errors import SettingError, suggestion
from kernsmith.core.runtime.runner import Runner
from kernsmith.core.settings.options import SettingSource
from kernsmith.toolchain import base, corex, host
from kernsmith.toolchain.base import Toolchain
from kernsmith.toolchain.cuda import archs, nvcc
from kernsmith.toolchain.cuda.archs import ArchPolicy
from kernsmith.toolchain.environment import BuildEnvironment
from kernsmith.toolchain.python.interpreter import Python


def select(
    options: TargetOptions, known: dict[str, Target], candidates: Collection[str]
) -> list[Target]:
    """Return the targets that --target names, or else the `candidates` that are built by default.

    Each comes after those that it depends on.
    """
    for name in options.target:
        if name not in known:
            problem = f"{options.origins['target']} names no target: {name!r}"
            raise SettingError(problem, suggestion(name, known))
    usual = [target for name, target in known.items() if name in candidates]
    wanted = options.target or [
        target.name for target in usual if target.kind in target.declaration.default_kinds
    ]
    if not wanted:
        kinds = [
            kind for kind in KINDS if any(kind in each.declaration.default_kinds for each in usual)
        ]
        what = " or ".join(kinds) if 0 < len(kinds) < len(KINDS) else "target"
        raise SettingError(
            f"{options.root} declares no {what}",
            "Declare one under [tool.kernsmith.targets] in pyproject.toml, or point --root at the "
            "folder that does. In a session, record one with build.library().",
        )
    chosen = with_dependencies(wanted, known)
    check_outputs(known.values())

    def any_folder(name: str) -> Path | None:
        return options.root if name in ("cuda", "corex") or ":" in name else None

    for target in chosen:
        located(target, any_folder)  # This finds an unset variable before any download.
    return chosen


def folder_of(environment: BuildEnvironment, options: TargetOptions, name: str) -> Path | None:
    """Return what ${cuda}, ${corex} or ${package:NAME} stands for, and None for any other name."""
    if not name.startswith("package:"):
        return {"cuda": environment.toolchain.home, "corex": options.corex_root}.get(name)
    sites = list(environment.sites)
    if environment.python:
        sites += map(Path, environment.python.sites)
    parts = name.removeprefix("package:").replace("-", "_").split(".")
    candidates = [site.joinpath(*parts) for site in sites]
    folder = next(filter(Path.is_dir, candidates), None)
    if not folder and environment.venv.python.exists():
        environment.runner.missing(
            f"${{{name}}} is not installed",
            "Name it as Python imports it, and add it to `requires`.",
        )
    return folder or candidates[0]


def arch_policy(targets: list[Target]) -> ArchPolicy:
    """Return the usual policy, unless each CUDA target's command names archs to default to."""
    stated = [target.declaration.default_archs for target in targets if "cuda" in target.languages]
    if not stated or not all(stated):
        return ArchPolicy()
    together = arch.merge(each for archs in stated for each in archs)
    return ArchPolicy(lambda *_: (together, SettingSource("default", "the session's flags")))


def toolchain_for(
    runner: Runner,
    options: TargetOptions,
    targets: list[Target],
    policy: ArchPolicy,
    python: Python | None,
) -> Toolchain:
    """Return the compilers for these targets: the host's alone, CoreX's or nvcc."""
    uses_corex = _uses_corex(options, targets)
    if not any(target.uses_gpu_toolchain or target.mentions("cuda") for target in targets):
        return base.host_only(*host.choose(runner, options))
    if uses_corex:
        for target in targets:
            if target.rdc:
                raise SettingError(
                    f"{target.name} has rdc = true, which takes nvcc", "Pass --nvcc."
                )
        return corex.choose(runner, options, options.corex_root)
    tools = nvcc.choose(runner, options, python, policy)
    for target in targets:
        _check_own_archs(target, tools)
    return tools


def _uses_corex(options: TargetOptions, targets: list[Target]) -> bool:
    """Go by the compiler that the targets name, or else by the options and the machine."""
    named = {target.declaration.compiler: target.name for target in targets}
    named.pop("", None)
    if len(named) > 1:
        raise SettingError(
            f"{named['nvcc']} is compiled with nvcc, and {named['corex']} with CoreX",
            "Use one of them in a build.",
        )
    for compiler, name in named.items():
        other = "corex" if compiler == "nvcc" else "nvcc"
        if options.from_flag(other) and getattr(options, other):
            raise SettingError(
                f"--{other} is given, but {name} is compiled with build.{compiler}",
                "Drop the flag, or choose in the session by build.options.uses_corex.",
            )
    return "corex" in named if named else options.uses_corex


def _check_own_archs(target: Target, tools: nvcc.Nvcc) -> None:
    own = target.archs_within(tools)
    if target.min_arch:
        archs.require_at_least(own, tools.arch_source, target.min_arch, target.name)
    in_flags = re.findall(r"(?:sm|compute)_(\d\d+[af]?)\b", " ".join(target.flags["nvcc"]))
    lists = [arch.parse(name) for name in in_flags]
    if target.only_archs or target.declaration.default_archs:
        lists.append(own)
    for listed in lists:
        arch.check(listed, tools.toolkit.version, tools.toolkit.available, target.declaration.where)


def within_archs(
    runner: Runner,
    targets: list[Target],
    tools: Toolchain,
    named: Collection[str],
    output_dir: Path,
) -> list[Target]:
    """Leave out the targets that are for none of the build's archs, and those that need them."""
    skipped: dict[str, str] = {}
    for target in targets:
        if tools.archs and not target.archs_within(tools):
            only = arch.spell(target.only_archs)
            skipped[target.name] = (
                f"{target.name} is only for {only}, not {arch.spell(tools.archs)}"
            )
        for name in skipped.keys() & target.depends:
            skipped[target.name] = f"{target.name} depends on {name}, and {skipped[name]}"
    outputs = {target.name: output_dir / target.output for target in targets}
    for name, problem in skipped.items():
        if name in named or len(skipped) == len(targets):
            raise SettingError(problem, "Add one of its archs to --arch.")
        leftover = f". {outputs[name]} is from an earlier build, and may be stale"
        runner.warn(f"skipped: {problem}{leftover if outputs[name].exists() else ''}")
    return [target for target in targets if target.name not in skipped]
