"""Which declared targets a build takes, and with which compilers."""

from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from kernsmith import arch
from kernsmith.errors import SettingError, suggestion
from kernsmith.python.interpreter import Python
from kernsmith.runtime.runner import Runner
from kernsmith.settings import targets as declarations
from kernsmith.settings.options import Options, names, option, switch
from kernsmith.settings.targets import C_LIBRARY, Target
from kernsmith.toolchain import base, corex, host, nvcc
from kernsmith.toolchain.base import Toolchain
from kernsmith.toolchain.corex import ROOT as COREX_ROOT


@dataclass(frozen=True)
class DeclaredOptions(Options):
    nvcc: bool = switch("Use nvcc, even where CoreX is installed")
    corex: bool = switch("Use CoreX clang++, or fail")
    corex_root: Path = option(
        "DIR", "Where CoreX is installed", Path, COREX_ROOT, env=("COREX_ROOT",)
    )
    target: tuple[str, ...] = option("NAMES", "Build only these targets", names, (), repeats=True)
    pch: bool | None = switch("Precompile torch/extension.h (default: except in CI)", None)

    @property
    def has_own_layout(self) -> bool:
        return bool(self.config.get("targets")) and not (self.root / "ex_engine").is_dir()

    @property
    def usual_output_dir(self) -> Path:
        return self.root / ("build" if self.has_own_layout else "ex_engine/build")

    @property
    def uses_corex(self) -> bool:
        if self.nvcc and self.corex:
            if self.from_flag("nvcc") == self.from_flag("corex"):
                raise SettingError("both nvcc and corex are asked for", "Choose one.")
            return self.from_flag("corex")
        return self.corex or (not self.nvcc and bool(corex.find(self.corex_root)))


def select(
    runner: Runner, options: DeclaredOptions, kinds: Collection[str], tree: str
) -> list[Target]:
    """The targets named, or else all of these `kinds`. `tree` marks the original layout."""
    root = options.root
    known = declarations.parse(options.config.get("targets", {}), root)
    if (root / tree).is_dir():
        known = declarations.built_in(root) | known
    elif not known and not options.is_given("root"):
        runner.say(f"{root} has no {tree}: building the sources bundled with kernsmith.")
        known = declarations.built_in(declarations.bundled_root())
    for name in options.target:
        if known and name not in known:
            problem = f"{options.sources['target']} names no target: {name!r}"
            raise SettingError(problem, suggestion(name, known))
    wanted = options.target or [name for name, target in known.items() if target.kind in kinds]
    if not (chosen := [known[name] for name in dict.fromkeys(wanted) if name in known]):
        raise SettingError(
            f"{root} has no {tree}, and declares no {' or '.join(kinds)}",
            "Point --root at the folder that holds ex_engine/, or declare a target "
            "under [tool.kernsmith.targets].",
        )
    declarations.check_outputs(chosen)
    return chosen


def toolchain_for(
    runner: Runner, options: DeclaredOptions, targets: list[Target], python: Python | None
) -> Toolchain:
    uses_corex = options.uses_corex
    if all(target.kind == C_LIBRARY for target in targets):
        return base.host_only(*host.choose(runner, options))
    if uses_corex:
        return corex.choose(runner, options, options.corex_root)
    tools = nvcc.choose(runner, options, python)
    for target in targets:
        own, where = target.archs_within(tools.archs), f"[tool.kernsmith.targets.{target.name}]"
        if target.min_arch:
            nvcc.require_at_least(own, tools.arch_source, target.min_arch, target.name)
        if target.only_archs:
            arch.check(own, tools.toolkit.version, tools.toolkit.available, where)
    return tools


def within_archs(
    runner: Runner, targets: list[Target], tools: Toolchain, named: bool
) -> list[Target]:
    """Without those that are for none of the build's archs."""
    kept = [target for target in targets if not tools.archs or target.archs_within(tools.archs)]
    for target in (target for target in targets if target not in kept):
        only, archs = arch.spell(target.only_archs), arch.spell(tools.archs)
        problem = f"{target.name} is only for {only}, not {archs}"
        if named or not kept:
            raise SettingError(problem, "Add one of its archs to --arch.")
        runner.warn(f"skipped: {problem}")
    return kept
