"""Libraries and torch extensions, as declared under `[tool.kernsmith.targets]`."""

import glob
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from kernsmith import arch
from kernsmith.arch import Arch
from kernsmith.errors import SettingError, origin, suggestion
from kernsmith.settings import config
from kernsmith.settings.options import absolute

C_LIBRARY, CUDA_LIBRARY, TORCH_EXTENSION = KINDS = ("c-library", "cuda-library", "torch-extension")
LANGUAGES = {".c": "c", ".cc": "cxx", ".cpp": "cxx", ".cxx": "cxx", ".cu": "cuda"}
_KEYS = {"kind", "sources", "includes", "defines", "flags", "libraries", "library-dirs"}
_KEYS |= {"exports", "output", "arch", "min-arch"}
_FLAG_KEYS = ("c", "cxx", "nvcc", "corex", "link")


@dataclass(frozen=True)
class Target:
    name: str
    kind: str
    output: str
    sources: tuple[Path, ...]
    includes: tuple[Path, ...]
    defines: tuple[str, ...]
    flags: Mapping[str, tuple[str, ...]]
    libraries: tuple[str, ...]
    library_dirs: tuple[Path, ...]
    exports: tuple[str, ...]
    only_archs: tuple[Arch, ...]
    min_arch: Arch | None

    @property
    def languages(self) -> set[str]:
        return {LANGUAGES.get(source.suffix, "") for source in self.sources}

    def archs_within(self, archs: Sequence[Arch]) -> list[Arch]:
        """The build's archs that this target takes. 9.0 restricted to 9.0a is 9.0a."""
        if not self.only_archs:
            return list(archs)
        return arch.merge(
            replace(each, suffix=only.suffix or each.suffix)
            for each in archs
            for only in self.only_archs
            if only.number == each.number
        )


def bundled_root() -> Path:
    """The folder that holds kernsmith's own ex_engine/ and kernels/."""
    package = Path(__file__).parents[1]
    return package / "bundled" if (package / "bundled").is_dir() else package.parent.parent


def built_in(root: Path) -> dict[str, Target]:
    declarations = config.read_toml(Path(__file__).with_suffix(".toml"))
    return parse(declarations["tool"]["kernsmith"]["targets"], root)


def parse(declarations: object, root: Path) -> dict[str, Target]:
    tables = config.table(declarations, "tool.kernsmith.targets")
    targets = {name: _parse_one(name, table, root) for name, table in tables.items()}
    check_outputs(list(targets.values()))
    return targets


def check_outputs(targets: Sequence[Target]) -> None:
    owners: dict[str, str] = {}
    for target in targets:
        if (owner := owners.setdefault(target.output, target.name)) != target.name:
            raise SettingError(
                f"targets {owner} and {target.name} both write {target.output}",
                "Give one another output.",
            )


def _parse_one(name: str, value: object, root: Path) -> Target:
    where = f"tool.kernsmith.targets.{name}"
    table = config.table(value, where, _KEYS)
    flags = config.table(table.get("flags", {}), f"{where}.flags", _FLAG_KEYS)

    def invalid(problem: str, fix: str) -> SettingError:
        return SettingError(f"[{where}] in pyproject.toml: {problem}", fix)

    def strings(key: str) -> tuple[str, ...]:
        return config.strings(table, key, where)

    def paths(key: str) -> tuple[Path, ...]:
        return tuple(absolute(Path(each), root) for each in strings(key))

    def archs(key: str) -> list[Arch]:
        with origin(f"[{where}] in pyproject.toml: {key}"):
            return arch.parse(" ".join(strings(key))) if key in table else []

    kind = " ".join(strings("kind"))
    if kind not in KINDS:
        raise invalid(f"kind is {kind!r}" if kind else "kind is missing", suggestion(kind, KINDS))
    is_module = kind == TORCH_EXTENSION
    if not re.fullmatch(r"[A-Za-z_]\w*" if is_module else r"\w[\w.-]*", name, re.ASCII):
        raise invalid(f"{name!r} can't name a {kind}", "Use letters, digits and underscores.")
    output = " ".join(strings("output")) or f"{name}.so"
    if not re.fullmatch(r"\w[\w.+-]*\.so(\.\d+)*", output):
        raise invalid(f"output {output!r} is not a library's name", "Write one such as libfoo.so.")
    if is_module and output.partition(".")[0] != name:
        raise invalid(f"Python can't import {name} from {output}", "Rename the target instead.")

    sources = tuple(dict.fromkeys(s for each in strings("sources") for s in _expand(each, root)))
    if not sources:
        raise invalid("it has no sources", 'Add sources = ["..."].')
    for source in sources:
        if source.suffix not in LANGUAGES and "*" not in source.name:
            raise invalid(f"can't compile {source.name}", f"Sources end in {', '.join(LANGUAGES)}.")
        if kind == C_LIBRARY and source.suffix == ".cu":
            raise invalid(f"{source.name} is CUDA code", f'Write kind = "{CUDA_LIBRARY}".')
    return Target(
        name=name,
        kind=kind,
        output=output,
        sources=sources,
        includes=paths("includes"),
        defines=strings("defines"),
        flags={key: config.strings(flags, key, f"{where}.flags") for key in _FLAG_KEYS},
        libraries=strings("libraries"),
        library_dirs=paths("library-dirs"),
        exports=strings("exports") + ((f"PyInit_{name}",) if is_module else ()),
        only_archs=tuple(archs("arch")),
        min_arch=min(archs("min-arch"), default=None),
    )


def _expand(pattern: str, root: Path) -> list[Path]:
    """A pattern's matches. With none it stays as it is, and is reported as a missing source."""
    matches = sorted(glob.glob(pattern, root_dir=root, recursive=True)) if "*" in pattern else []
    return [absolute(Path(match), root) for match in matches or [pattern]]
