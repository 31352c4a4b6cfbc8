"""The EX engine's tree, whose targets need no declaring, and which kernsmith has a copy of."""

from collections.abc import Collection
from pathlib import Path

from kernsmith.builds.targets.options import TargetOptions
from kernsmith.core.errors import SettingError
from kernsmith.core.runtime.runner import Runner
from kernsmith.core.settings import config, targets
from kernsmith.core.settings.targets import Target


def _built_in() -> config.Table:
    document = config.read_toml(Path(__file__).with_name("targets.toml"))
    return dict(document["tool"]["kernsmith"]["targets"])


def has_own_layout(options: TargetOptions) -> bool:
    """Tell whether the root is a project with targets of its own, and no EX engine."""
    return bool(options.config.get("targets")) and not (options.root / "ex_engine").is_dir()


def usual_output_dir(options: TargetOptions) -> Path:
    """Return where the results go by default."""
    return options.root / ("build" if has_own_layout(options) else "ex_engine/build")


def known_targets(
    runner: Runner, options: TargetOptions, folder: str, kinds: Collection[str] | None = None
) -> dict[str, Target]:
    """Return the declared targets, and the engine's if the root has its `folder`.

    A build of some `kinds` in a place that has neither takes the sources bundled with kernsmith.
    """
    root = options.root
    has_engine = (root / folder).is_dir()
    declared = options.config.get("targets", {})
    known = targets.parse(declared, root, _built_in() if has_engine else {})
    if has_engine:
        _warn_of_unused_sources(runner, root, known, folder)
    elif kinds and not known and not options.is_given("root"):
        runner.say(f"{root} has no {folder}: building the sources bundled with kernsmith.")
        known = targets.parse(_built_in(), targets.bundled_root())
    has_wanted = any(not kinds or target.kind in kinds for target in known.values())
    if not known or not (has_wanted or options.target):
        raise SettingError(
            f"{root} declares no {' or '.join(kinds or ['target'])}, and has no {folder}",
            "Declare one under [tool.kernsmith.targets] in pyproject.toml, or point --root at "
            "the folder that does, or that holds ex_engine/.",
        )
    return known


def _warn_of_unused_sources(
    runner: Runner, root: Path, known: dict[str, Target], folder: str
) -> None:
    used = {source for target in known.values() for source in target.sources}
    engine = root / folder
    candidates = [*engine.glob("**/bindings/*_bind.cpp"), *engine.glob("**/factor_*.cu")]
    unused = sorted(path.relative_to(root) for path in candidates if path not in used)
    if not unused:
        return
    kind = targets.CUDA_LIBRARY if unused[0].suffix == ".cu" else targets.TORCH_EXTENSION
    runner.warn(
        f"no target builds {', '.join(map(str, unused))}. Declare each in pyproject.toml, as in:\n"
        f"    [tool.kernsmith.targets.{unused[0].stem.removesuffix('_bind')}]\n"
        f'    kind = "{kind}"\n    sources = ["{unused[0]}"]'
    )
