"""What build_ex and xllm_kernels share: choose declared targets, and build them."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from kernsmith import arch, environment, python, storage, toolchain
from kernsmith import targets as declarations
from kernsmith.arch import Arch
from kernsmith.build import Build
from kernsmith.console import in_ci
from kernsmith.errors import SettingError, suggestion
from kernsmith.native import NativeBuild
from kernsmith.native.flags import Flags, TorchFlags, torch_includes
from kernsmith.native.importing import Importer
from kernsmith.options import Options, names, option, switch
from kernsmith.python import Python, Torch
from kernsmith.targets import TORCH_EXTENSION, Target
from kernsmith.toolchain import Toolchain, cuda, overlay
from kernsmith.toolchain.cuda import Toolkit

EX_OUTPUT = "ex_engine/build"


@dataclass(frozen=True)
class DeclaredOptions(Options):
    nvcc: bool = switch("Use nvcc, even where CoreX is installed")
    corex: bool = switch("Use CoreX clang++, or fail")
    corex_root: Path = option(
        "DIR", "Where CoreX is installed", Path, toolchain.COREX_ROOT, env=("COREX_ROOT",)
    )
    target: tuple[str, ...] = option("NAMES", "Build only these targets", names, (), repeats=True)
    pch: bool | None = switch("Precompile torch/extension.h (default: except in CI)", None)


@dataclass(frozen=True)
class Setup:
    toolchain: Toolchain
    python: Python | None  # These two only for torch extensions.
    torch: Torch | str | None
    targets: list[Target]


def select(
    build: Build, options: DeclaredOptions, kinds: Collection[str], tree: str
) -> list[Target]:
    """The targets named, or else all of these `kinds`. `tree` marks the original layout."""
    root = options.root
    own = declarations.parse(options.config.get("targets", {}), root)
    known = dict(own)
    if (root / tree).is_dir():
        known = declarations.built_in(root) | own
    elif not own and options.sources["root"] == "default":
        build.say(f"{root} has no {tree}: building the sources bundled with kernsmith.")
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


def default_output(options: DeclaredOptions) -> Path:
    has_own_layout = options.config.get("targets") and not (options.root / "ex_engine").is_dir()
    return options.root / ("build" if has_own_layout else EX_OUTPUT)


def _uses_corex(options: DeclaredOptions) -> bool:
    if options.nvcc and options.corex:
        if options.from_flag("nvcc") == options.from_flag("corex"):
            raise SettingError("both nvcc and corex are asked for", "Choose one.")
        return options.from_flag("corex")
    return options.corex or (not options.nvcc and bool(toolchain.find_corex(options.corex_root)))


def _default_archs(build: Build, toolkit: Toolkit) -> tuple[list[Arch], str]:
    if visible := toolchain.visible_archs():
        return visible, "detected: the visible GPUs"
    numbers = [int(name) for name in toolkit.available if name.isdigit()]
    oldest = Arch(min((number for number in numbers if number >= 70), default=70), ptx=True)
    build.say(f"No GPU is visible: building for {oldest}, which newer GPUs run too. See --arch.")
    return [oldest], "default"


def _within_archs(
    build: Build, targets: list[Target], archs: list[Arch], named: bool
) -> list[Target]:
    kept = []
    for target in targets:
        if own := target.archs_within(archs):
            kept.append(target)
            if target.min_arch:
                toolchain.require_at_least(build, own, target.min_arch, target.name)
            continue
        problem = (
            f"{target.name} is only for {arch.spell(target.only_archs)}, not {arch.spell(archs)}"
        )
        if named or (target is targets[-1] and not kept):
            raise SettingError(problem, "Add one of its archs to --arch.")
        build.warn(f"skipped: {problem}")
    return kept


def prepare(build: Build, options: DeclaredOptions, targets: list[Target]) -> Setup:
    needs_torch = any(target.kind == TORCH_EXTENSION for target in targets)
    toolchain.check_disk(build, 2 if needs_torch else 0.05)
    target_python = python.target(build) if needs_torch else None
    torch: Torch | str | None = target_python.torch if target_python else None
    if target_python and not (target_python.include / "Python.h").exists():
        build.lacks(f"{target_python} has no Python.h", "Install its headers (python3-dev).")

    if _uses_corex(options):
        if target_python and not torch:
            build.lacks(f"{target_python} has no torch", "Name CoreX's Python with --python.")
        return Setup(toolchain.with_corex(build, options.corex_root), target_python, torch, targets)

    toolkit = cuda.choose(build, torch.cuda if isinstance(torch, Torch) else None)
    archs = toolchain.choose_archs(build, toolkit, lambda: _default_archs(build, toolkit))
    targets = _within_archs(build, targets, archs, named=bool(options.target))
    for target in targets:
        where = f"[tool.kernsmith.targets.{target.name}]"
        if target.only_archs:
            arch.check(target.archs_within(archs), toolkit.version, toolkit.available, where)
    if target_python:
        torch = environment.choose_torch(build, target_python, toolkit.version, bound=True)
    return Setup(toolchain.with_nvcc(build, toolkit, archs), target_python, torch, targets)


def run(build: Build, options: DeclaredOptions, setup: Setup, default_folder: Path) -> None:
    output_dir = build.output_dir(default_folder)
    toolchain.check_writable(build, output_dir)
    # Only a torch's headers and libraries are needed, so the target's is used where it lies.
    to_install = setup.torch if isinstance(setup.torch, str) else None
    venv = environment.prepare(build, setup.python, ["ninja"], to_install)
    host = python.describe(venv.python) if to_install and not build.dry_run else setup.python
    torch, importer = None, None
    if host:
        torch = _torch_flags(build, setup.toolchain, host)
        folders = [folder for target in setup.targets for folder in target.library_dirs]
        env = overlay.import_env(torch.extra_toolkit, folders)
        importer = Importer(build, host.executable, env)

    precompile = not in_ci() if options.pch is None else options.pch
    flags = Flags(setup.toolchain, options.root, torch)
    native = NativeBuild(build, flags, venv.tool("ninja"), output_dir, precompile, importer)
    native.run(setup.targets)


def _torch_flags(build: Build, found: Toolchain, host: Python) -> TorchFlags:
    if host.torch is None:  # A dry run, with torch yet to be installed.
        return TorchFlags("", "17", [], torch_includes(Path("TORCH")), Path("TORCH/lib"), None)
    torch, extra = host.torch, None
    build.report.toolchain["torch"] = torch.version
    build.say(f"Using {torch} at {torch.folder}.")
    includes = [*torch_includes(torch.folder), host.include]
    if found.toolkit:
        for folder in includes:
            toolchain.check_path(Flags(found, build.options.root).near(folder))
        extra = overlay.complete(build, found.toolkit, found.cc.path, [torch.folder.parent])
    standard, defines = python.abi(build, host, torch)
    identity = storage.digest(torch.identity, host.version)
    return TorchFlags(identity, standard, defines, includes, torch.folder / "lib", extra)
