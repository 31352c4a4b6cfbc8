"""Which declared targets a build takes, and with which compilers."""

import re
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from kernsmith import arch
from kernsmith.environment import Environment
from kernsmith.errors import SettingError, suggestion
from kernsmith.python.interpreter import Python
from kernsmith.runtime.runner import Runner
from kernsmith.settings import targets as declarations
from kernsmith.settings.options import Options, names, option, switch
from kernsmith.settings.targets import Target
from kernsmith.toolchain import base, corex, host
from kernsmith.toolchain.base import Toolchain
from kernsmith.toolchain.corex import ROOT as COREX_ROOT
from kernsmith.toolchain.cuda import nvcc


@dataclass(frozen=True)
class DeclaredOptions(Options):
    nvcc: bool = switch("Use nvcc, even where CoreX is installed")
    corex: bool = switch("Use CoreX clang++, or fail")
    corex_root: Path = option(
        "DIR", "Where CoreX is installed", Path, COREX_ROOT, env=("COREX_ROOT",)
    )
    target: tuple[str, ...] = option("NAMES", "Build only these targets", names, (), repeats=True)
    pch: bool | None = switch(
        "Precompile torch/extension.h (default: after the build, not in CI)", None
    )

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


def declared_in(options: DeclaredOptions, tree: str = "ex_engine") -> dict[str, Target]:
    """With the original layout's own targets, if the root has the folder `tree`."""
    built_in = declarations.built_in() if (options.root / tree).is_dir() else {}
    return declarations.parse(options.config.get("targets", {}), options.root, built_in)


def select(
    runner: Runner,
    options: DeclaredOptions,
    kinds: Collection[str],
    tree: str,
    or_bundled: bool = True,
) -> list[Target]:
    """The targets named, or else all of these `kinds`, after those that they depend on."""
    root, known = options.root, declared_in(options, tree)
    if (root / tree).is_dir():
        _warn_of_unused_sources(runner, root, known, tree)
    elif or_bundled and not known and not options.is_given("root"):
        runner.say(f"{root} has no {tree}: building the sources bundled with kernsmith.")
        known = declarations.parse(declarations.built_in(), declarations.bundled_root())
    for name in options.target:
        if known and name not in known:
            problem = f"{options.sources['target']} names no target: {name!r}"
            raise SettingError(problem, suggestion(name, known))
    wanted = options.target or [name for name, target in known.items() if target.kind in kinds]
    if not (known and wanted):
        raise SettingError(
            f"{root} declares no {' or '.join(kinds) if or_bundled else 'target'}, "
            f"and has no {tree}",
            "Declare one under [tool.kernsmith.targets] in pyproject.toml, or point --root at "
            "the folder that does, or that holds ex_engine/.",
        )
    chosen = declarations.with_dependencies(wanted, known)
    declarations.check_outputs(known.values())
    for target in chosen:  # An unset variable is found before any download.
        target.located(lambda name: root if name in ("cuda", "corex") or ":" in name else None)
    return chosen


def _warn_of_unused_sources(
    runner: Runner, root: Path, known: dict[str, Target], tree: str
) -> None:
    used = {source for target in known.values() for source in target.sources}
    candidates = [
        *(root / tree).glob("**/bindings/*_bind.cpp"),
        *(root / tree).glob("**/factor_*.cu"),
    ]
    if unused := sorted(path.relative_to(root) for path in candidates if path not in used):
        kind = (
            declarations.CUDA_LIBRARY if unused[0].suffix == ".cu" else declarations.TORCH_EXTENSION
        )
        runner.warn(
            f"no target builds {', '.join(map(str, unused))}. "
            "Declare each in pyproject.toml, as in:\n"
            f"    [tool.kernsmith.targets.{unused[0].stem.removesuffix('_bind')}]\n"
            f'    kind = "{kind}"\n    sources = ["{unused[0]}"]'
        )


def folder_of(environment: Environment, options: DeclaredOptions, name: str) -> Path | None:
    """What ${cuda}, ${corex} and ${package:NAME} stand for."""
    if not name.startswith("package:"):
        return {"cuda": environment.toolchain.home, "corex": options.corex_root}.get(name)
    sites = [*environment.sites, *map(Path, environment.python.sites if environment.python else ())]
    parts = name.removeprefix("package:").replace("-", "_").split(".")
    folders = [site.joinpath(*parts) for site in sites]
    folder = next(filter(Path.is_dir, folders), None)
    if not folder and environment.venv.python.exists():
        environment.runner.missing(
            f"${{{name}}} is not installed",
            "Name it as Python imports it, and add it to `requires`.",
        )
    return folder or folders[0]


def toolchain_for(
    runner: Runner, options: DeclaredOptions, targets: list[Target], python: Python | None
) -> Toolchain:
    uses_corex = options.uses_corex
    if not any(target.uses_gpu_toolchain or target.mentions("cuda") for target in targets):
        return base.host_only(*host.choose(runner, options))
    if uses_corex and (relocatable := [target.name for target in targets if target.rdc]):
        raise SettingError(f"{relocatable[0]} has rdc = true, which takes nvcc", "Pass --nvcc.")
    if uses_corex:
        return corex.choose(runner, options, options.corex_root)
    tools = nvcc.choose(runner, options, python)
    for target in targets:
        own, where = target.archs_within(tools.archs), f"[tool.kernsmith.targets.{target.name}]"
        if target.min_arch:
            nvcc.require_at_least(own, tools.arch_source, target.min_arch, target.name)
        named = re.findall(r"(?:sm|compute)_(\d\d+[af]?)\b", " ".join(target.flags["nvcc"]))
        for archs in (own * bool(target.only_archs), *map(arch.parse, named)):
            arch.check(archs, tools.toolkit.version, tools.toolkit.available, where)
    return tools


def within_archs(
    runner: Runner, targets: list[Target], tools: Toolchain, named: Collection[str]
) -> list[Target]:
    """Without those that are for none of the build's archs, and those that need them."""
    skipped: dict[str, str] = {}
    for target in targets:
        if tools.archs and not target.archs_within(tools.archs):
            only, archs = arch.spell(target.only_archs), arch.spell(tools.archs)
            skipped[target.name] = f"{target.name} is only for {only}, not {archs}"
        for name in skipped.keys() & target.depends:
            skipped[target.name] = f"{target.name} depends on {name}, and {skipped[name]}"
    for name, problem in skipped.items():
        if name in named or len(skipped) == len(targets):
            raise SettingError(problem, "Add one of its archs to --arch.")
        runner.warn(f"skipped: {problem}")
    return [target for target in targets if target.name not in skipped]
