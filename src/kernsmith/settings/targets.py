"""Libraries, extensions and programs, as declared under `[tool.kernsmith.targets]`."""

import glob
import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from kernsmith import arch
from kernsmith.arch import Arch
from kernsmith.errors import SettingError, origin, suggestion
from kernsmith.settings import config
from kernsmith.settings.options import absolute

KINDS = ("c-library", "cuda-library", "torch-extension", "torch-library", "executable")
C_LIBRARY, CUDA_LIBRARY, TORCH_EXTENSION, TORCH_LIBRARY, EXECUTABLE = KINDS
LANGUAGES = {".c": "c", ".cc": "cxx", ".cpp": "cxx", ".cxx": "cxx", ".cu": "cuda"}
_KEYS = {
    "kind",
    "sources",
    "cxx-sources",
    "includes",
    "defines",
    "flags",
    "libraries",
    "library-dirs",
}
_KEYS |= {
    "exports",
    "provided",
    "output",
    "arch",
    "min-arch",
    "depends",
    "extends",
    "rdc",
    "requires",
}
_FLAG_KEYS = ("c", "cxx", "nvcc", "corex", "link")
_NOT_INHERITED = ("sources", "cxx-sources", "output", "exports")
# Given what stands in ${...}, the folder that it stands for. None if that is no folder's name.
Folders = Callable[[str], Path | None]


@dataclass(frozen=True)
class Target:
    name: str
    kind: str
    output: str
    sources: Mapping[Path, str]  # With the language of each.
    includes: tuple[Path, ...]
    defines: tuple[str, ...]
    flags: Mapping[str, tuple[str, ...]]
    libraries: tuple[str | Path, ...]
    library_dirs: tuple[Path, ...]
    exports: tuple[str, ...]
    provided: tuple[str, ...]
    only_archs: tuple[Arch, ...]
    min_arch: Arch | None
    depends: tuple[str, ...]
    rdc: bool
    requires: tuple[str, ...]
    table: config.Table
    root: Path

    @property
    def languages(self) -> set[str]:
        return set(self.sources.values())

    @property
    def uses_torch(self) -> bool:
        return self.kind in (TORCH_EXTENSION, TORCH_LIBRARY)

    @property
    def uses_gpu_toolchain(self) -> bool:
        needs_runtime = "cuda" in self.languages or self.mentions("cuda") or self.mentions("corex")
        return self.kind not in (C_LIBRARY, EXECUTABLE) or (
            self.kind == EXECUTABLE and needs_runtime
        )

    def mentions(self, folder: str) -> bool:
        return "${" + folder in str(self.table)

    def located(self, folders: Folders) -> "Target":
        """With each ${...} in its paths filled in."""

        def value(match: re.Match[str]) -> str:
            if not (text := folders(match[1]) or os.environ.get(match[1])):
                raise SettingError(f"{match[0]} is not set", f"Set the variable {match[1]}.")
            return str(text)

        with origin(f"[tool.kernsmith.targets.{self.name}] in pyproject.toml"):
            return (
                _parse_one(self.name, self.table, self.root, value) if self.mentions("") else self
            )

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


def built_in() -> config.Table:
    return dict(
        config.read_toml(Path(__file__).with_suffix(".toml"))["tool"]["kernsmith"]["targets"]
    )


def parse(
    declarations: object, root: Path, others: config.Table | None = None
) -> dict[str, Target]:
    """`others` are known too, unless a declaration of the same name replaces one."""
    tables = (others or {}) | config.table(declarations, "tool.kernsmith.targets")
    for name, value in tables.items():
        tables[name] = config.table(value, f"tool.kernsmith.targets.{name}", _KEYS)
    for name in _in_order(tables, tables, "extends"):
        for parent in config.strings(tables[name], "extends", f"tool.kernsmith.targets.{name}")[
            ::-1
        ]:
            inherited = {
                key: value for key, value in tables[parent].items() if key not in _NOT_INHERITED
            }
            tables[name] = _merged(inherited, tables[name])
    # One that only lends its settings to others needs no sources.
    parents = {each for name in tables for each in config.strings(tables[name], "extends", name)}
    real = {
        n: t for n, t in tables.items() if n not in parents or t.keys() & {"sources", "cxx-sources"}
    }
    targets = {
        n: _parse_one(n, real[n], root, lambda _: "/unknown")
        for n in _in_order(real, real, "depends")
    }
    for target in targets.values():
        for other in (targets[name] for name in target.depends):
            if other.kind in (EXECUTABLE, TORCH_EXTENSION):
                problem = (
                    f"{target.name} depends on {other.name}, which is no library but a {other.kind}"
                )
                raise SettingError(problem, "Move what they share to a library.")
    return targets


def _merged(parent: config.Table, own: config.Table) -> config.Table:
    """Lists add up, but for the archs. Any other value of one's own wins."""
    merged = parent | own
    for key in (parent.keys() & own.keys()) - {"kind", "arch", "min-arch", "rdc", "extends"}:
        pair = parent[key], own[key]
        if all(isinstance(each, dict) for each in pair):
            merged[key] = _merged(*pair)
        else:
            merged[key] = [
                item for each in pair for item in (each if isinstance(each, list) else [each])
            ]
    return merged


def _in_order(names: Iterable[str], tables: Mapping[str, config.Table], key: str) -> list[str]:
    """Those `names` and all that they name under `key`, each after those that it names."""
    ordered: dict[str, None] = {}

    def visit(name: str, path: list[str]) -> None:
        if name in path:
            cycle = " -> ".join([*path[path.index(name) :], name])
            raise SettingError(
                f"`{key}` in pyproject.toml makes a cycle: {cycle}", "Remove one link."
            )
        for other in config.strings(tables[name], key, f"tool.kernsmith.targets.{name}") * (
            name not in ordered
        ):
            if other not in tables:
                where = f"{key} in [tool.kernsmith.targets.{name}] of pyproject.toml"
                problem = f"{where} names no target: {other!r}"
                raise SettingError(problem, suggestion(other, tables))
            visit(other, [*path, name])
        ordered[name] = None

    for name in names:
        visit(name, [])
    return list(ordered)


def with_dependencies(names: Iterable[str], known: Mapping[str, Target]) -> list[Target]:
    tables = {name: target.table for name, target in known.items()}
    return [known[name] for name in _in_order(names, tables, "depends")]


def check_outputs(targets: Iterable[Target]) -> None:
    owners: dict[str, str] = {}
    for target in targets:
        if (owner := owners.setdefault(target.output, target.name)) != target.name:
            problem = f"targets {owner} and {target.name} both write {target.output}"
            raise SettingError(problem, "Give one another output.")


def _parse_one(
    name: str, table: config.Table, root: Path, value: Callable[[re.Match[str]], str]
) -> Target:
    where = f"tool.kernsmith.targets.{name}"
    flags = config.table(table.get("flags", {}), f"{where}.flags", _FLAG_KEYS)

    def invalid(problem: str, fix: str) -> SettingError:
        return SettingError(f"[{where}] in pyproject.toml: {problem}", fix)

    def strings(key: str) -> tuple[str, ...]:
        return config.strings(table, key, where)

    def paths(texts: Iterable[str]) -> list[Path]:
        """A pattern with no match stays as it is, and is reported as missing."""
        found = []
        for text in texts:
            plain = re.sub(r"\$\{([\w:.-]+)\}", value, text)
            pattern = re.sub(r"\$\{([\w:.-]+)\}", lambda match: glob.escape(value(match)), text)
            found += (
                "*" in text and sorted(glob.glob(pattern, root_dir=root, recursive=True))
            ) or [plain]
        return [absolute(Path(each), root) for each in found]

    def archs(key: str) -> list[Arch]:
        with origin(f"[{where}] in pyproject.toml: {key}"):
            return arch.parse(" ".join(strings(key))) if key in table else []

    kind = " ".join(strings("kind"))
    if kind not in KINDS:
        raise invalid(f"kind is {kind!r}" if kind else "kind is missing", suggestion(kind, KINDS))
    is_module, ending = kind == TORCH_EXTENSION, "" if kind == EXECUTABLE else ".so"
    if not re.fullmatch(r"[A-Za-z_]\w*" if is_module else r"\w[\w.-]*", name, re.ASCII):
        raise invalid(f"{name!r} can't name a {kind}", "Use letters, digits and underscores.")
    output = " ".join(strings("output")) or name + ending
    if not re.fullmatch(r"(\w[\w.+-]*/)*\w[\w.+-]*" + (ending and r"\.so(\.\d+)*"), output):
        what = "library's" if ending else "program's"
        raise invalid(f"output {output!r} is not a {what} name", "Write one such as lib/libfoo.so.")
    if is_module and Path(output).name.partition(".")[0] != name:
        raise invalid(f"Python can't import {name} from {output}", "Rename the target instead.")

    sources = {path: LANGUAGES.get(path.suffix, "") for path in paths(strings("sources"))}
    sources |= dict.fromkeys(paths(strings("cxx-sources")), "cxx")
    if not sources:
        raise invalid("it has no sources", 'Add sources = ["..."].')
    for source, language in sources.items():
        if not language and "*" not in source.name and source != Path("/unknown"):
            raise invalid(f"can't compile {source.name}", f"Sources end in {', '.join(LANGUAGES)}.")
        if kind == C_LIBRARY and language == "cuda":
            raise invalid(f"{source.name} is CUDA code", f'Write kind = "{CUDA_LIBRARY}".')
    if not isinstance(rdc := table.get("rdc", False), bool):
        raise invalid(f"rdc is {rdc!r}", "Write true or false.")
    is_path = re.compile(r"[^:].*[/*}].*|[/*].*|[^:].*\.(a|so(\.\d+)*)").fullmatch
    return Target(
        name=name,
        kind=kind,
        output=output,
        sources=sources,
        includes=tuple(paths(strings("includes"))),
        defines=strings("defines"),
        flags={key: config.strings(flags, key, f"{where}.flags") for key in _FLAG_KEYS},
        libraries=tuple(
            e for each in strings("libraries") for e in (paths([each]) if is_path(each) else [each])
        ),
        library_dirs=tuple(paths(strings("library-dirs"))),
        exports=strings("exports"),
        provided=strings("provided"),
        only_archs=tuple(archs("arch")),
        min_arch=min(archs("min-arch"), default=None),
        depends=strings("depends"),
        rdc=rdc and "cuda" in sources.values(),
        requires=strings("requires"),
        table=table,
        root=root,
    )
