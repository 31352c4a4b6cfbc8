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
_KEYS = """
    kind sources cxx-sources includes defines flags libraries library-dirs exports provided output
    arch min-arch depends extends rdc requires
""".split()
_FLAG_KEYS = ("c", "cxx", "nvcc", "corex", "link")
_PLACEHOLDER = re.compile(r"\$\{([\w:.-]+)\}")
_LIBRARY_PATH = re.compile(r"[^:].*[/*}].*|[/*].*|[^:].*\.(a|so(\.\d+)*)")  # Else a name for -l.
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
    def library_files(self) -> list[Path]:
        return [each for each in self.libraries if isinstance(each, Path)]

    @property
    def uses_torch(self) -> bool:
        return self.kind in (TORCH_EXTENSION, TORCH_LIBRARY)

    @property
    def uses_gpu_toolchain(self) -> bool:
        if self.kind == EXECUTABLE:
            return "cuda" in self.languages or self.mentions("cuda") or self.mentions("corex")
        return self.kind != C_LIBRARY

    def mentions(self, folder: str) -> bool:
        return "${" + folder in str(self.table)

    def located(self, folders: Folders) -> "Target":
        """With each ${...} in its paths filled in."""

        def value(match: re.Match[str]) -> str:
            if not (text := folders(match[1]) or os.environ.get(match[1])):
                raise SettingError(f"{match[0]} is not set", f"Set the variable {match[1]}.")
            return str(text)

        if not self.mentions(""):
            return self
        with origin(f"[{_where(self.name)}] in pyproject.toml"):
            return _parse_one(self.name, self.table, self.root, value)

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
    document = config.read_toml(Path(__file__).with_suffix(".toml"))
    return dict(document["tool"]["kernsmith"]["targets"])


def _where(name: str) -> str:
    return f"tool.kernsmith.targets.{name}"


def parse(
    declarations: object, root: Path, others: config.Table | None = None
) -> dict[str, Target]:
    """`others` are known too, unless a declaration of the same name replaces one."""
    tables = (others or {}) | config.table(declarations, "tool.kernsmith.targets")
    tables = _extended({n: config.table(each, _where(n), _KEYS) for n, each in tables.items()})
    targets = {
        name: _parse_one(name, tables[name], root, lambda _: "/unknown")
        for name in _in_order(tables, tables, "depends")
    }
    for target in targets.values():
        for other in (targets[name] for name in target.depends):
            if other.kind in (EXECUTABLE, TORCH_EXTENSION):
                what = f"{other.name}, which is no library but a {other.kind}"
                fix = "Move what they share to a library."
                raise SettingError(f"{target.name} depends on {what}", fix)
    return targets


def _extended(tables: dict[str, config.Table]) -> dict[str, config.Table]:
    """Each with what it inherits, and without those that only lend their settings."""
    lenders = set()
    for name in _in_order(tables, tables, "extends"):
        for parent in reversed(config.strings(tables[name], "extends", _where(name))):
            lent = {k: value for k, value in tables[parent].items() if k not in _NOT_INHERITED}
            tables[name] = _merged(lent, tables[name])
            if not tables[parent].keys() & {"sources", "cxx-sources"}:
                lenders.add(parent)
    return {name: table for name, table in tables.items() if name not in lenders}


def _merged(parent: config.Table, own: config.Table) -> config.Table:
    """Lists add up, but for the archs. Any other value of one's own wins."""
    merged = parent | own
    for key in (parent.keys() & own.keys()) - {"kind", "arch", "min-arch", "rdc", "extends"}:
        if isinstance(parent[key], dict) and isinstance(own[key], dict):
            merged[key] = _merged(parent[key], own[key])
        else:
            merged[key] = config.as_list(parent[key]) + config.as_list(own[key])
    return merged


def _in_order(names: Iterable[str], tables: Mapping[str, config.Table], key: str) -> list[str]:
    """Those `names` and all that they name under `key`, each after those that it names."""
    ordered: dict[str, None] = {}

    def visit(name: str, path: list[str]) -> None:
        if name in ordered:
            return
        if name in path:
            cycle = " -> ".join([*path[path.index(name) :], name])
            problem = f"`{key}` in pyproject.toml makes a cycle: {cycle}"
            raise SettingError(problem, "Remove one link.")
        for other in config.strings(tables[name], key, _where(name)):
            if other not in tables:
                problem = f"{key} in [{_where(name)}] of pyproject.toml names no target: {other!r}"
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
    where = _where(name)
    flags = config.table(table.get("flags", {}), f"{where}.flags", _FLAG_KEYS)

    def invalid(problem: str, fix: str) -> SettingError:
        return SettingError(f"[{where}] in pyproject.toml: {problem}", fix)

    def strings(key: str) -> tuple[str, ...]:
        return config.strings(table, key, where)

    def paths(texts: Iterable[str]) -> list[Path]:
        """A pattern with no match stays as it is, and is reported as missing."""
        found = []
        for text in texts:
            pattern = _PLACEHOLDER.sub(lambda match: glob.escape(value(match)), text)
            matches = glob.glob(pattern, root_dir=root, recursive=True) if "*" in text else []
            found += sorted(matches) or [_PLACEHOLDER.sub(value, text)]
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
    libraries: list[str | Path] = []
    for text in strings("libraries"):
        libraries += paths([text]) if _LIBRARY_PATH.fullmatch(text) else [text]
    return Target(
        name=name,
        kind=kind,
        output=output,
        sources=sources,
        includes=tuple(paths(strings("includes"))),
        defines=strings("defines"),
        flags={key: config.strings(flags, key, f"{where}.flags") for key in _FLAG_KEYS},
        libraries=tuple(libraries),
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
