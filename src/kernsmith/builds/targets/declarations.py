"""Libraries, extensions and programs, whether pyproject.toml declares them or a session does."""

import glob
import os
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from kernsmith.builds.targets import patterns
from kernsmith.core import arch, limits
from kernsmith.core.arch import Arch
from kernsmith.core.errors import SettingError, origin, suggestion
from kernsmith.core.settings import config
from kernsmith.core.settings.values import absolute
from kernsmith.toolchain.base import Toolchain

KINDS = ("c-library", "cuda-library", "torch-extension", "torch-library", "executable")
C_LIBRARY, CUDA_LIBRARY, TORCH_EXTENSION, TORCH_LIBRARY, EXECUTABLE = KINDS
LANGUAGES = {".c": "c", ".cc": "cxx", ".cpp": "cxx", ".cxx": "cxx", ".cu": "cuda"}
KEYS = """
    kind sources cxx-sources includes defines flags libraries library-dirs exports provided output
    arch min-arch depends extends rdc requires
""".split()
FLAG_KEYS = ("c", "cxx", "nvcc", "corex", "link")
_PLACEHOLDER = re.compile(r"\$\{([\w:.-]+)\}")
_LIBRARY_PATH = re.compile(r"[^:].*[/*}].*|[/*].*|[^:].*\.(a|so(\.\d+)*)")  # Else a name for -l.
_UNKNOWN = Path("/unknown")  # Stands for a ${...} until the build has prepared its tools.
_NOT_INHERITED = ("sources", "cxx-sources", "output", "exports")
# Given what stands in ${...}, the folder that it stands for. None if that is no folder's name.
Folders = Callable[[str], Path | None]


@dataclass(frozen=True)
class TargetDeclaration:
    """A target as it was written. Text in a path may be a pattern, and a Path stands for itself."""

    table: config.Table  # With the keys of docs/targets.md.
    where: str  # How an error names it.
    compiler: str = ""  # nvcc or corex, if it names one.
    default_kinds: Collection[str] = KINDS  # If it is of another, it is built only on demand.
    default_archs: tuple[Arch, ...] = ()  # Those of its command, for a user who names none.


class LinkFlag(NamedTuple):
    """A flag that keeps its place among a target's libraries, as -Wl,--whole-archive must."""

    word: str


@dataclass(frozen=True)
class Target:
    """One library, extension or program to build."""

    name: str
    kind: str
    output: str
    sources: Mapping[Path, str]  # With the language of each.
    includes: tuple[Path, ...]
    defines: tuple[str, ...]
    flags: Mapping[str, tuple[str, ...]]
    libraries: tuple[str | Path | LinkFlag, ...]
    library_dirs: tuple[Path, ...]
    exports: tuple[str, ...]
    provided: tuple[str, ...]
    only_archs: tuple[Arch, ...]
    min_arch: Arch | None
    depends: tuple[str, ...]
    rdc: bool
    requires: tuple[str, ...]
    declaration: TargetDeclaration  # With what it inherits.
    root: Path

    @property
    def languages(self) -> set[str]:
        """The languages of its sources: c, cxx or cuda."""
        return set(self.sources.values())

    @property
    def library_files(self) -> list[Path]:
        """The libraries that it names by their path."""
        return [library for library in self.libraries if isinstance(library, Path)]

    @property
    def uses_torch(self) -> bool:
        """Whether it compiles and links against torch."""
        return self.kind in (TORCH_EXTENSION, TORCH_LIBRARY)

    @property
    def uses_gpu_toolchain(self) -> bool:
        """Whether it needs more than the host's compilers."""
        if self.kind == EXECUTABLE:
            return "cuda" in self.languages or self.mentions("cuda") or self.mentions("corex")
        return self.kind != C_LIBRARY

    def mentions(self, folder: str) -> bool:
        """Tell whether any of its settings holds a placeholder that starts with ${folder."""
        return any("${" + folder in text for text in _texts(self.declaration.table))

    def located(self, folders: Folders) -> "Target":
        """Return the target with each ${...} in its paths filled in."""

        def value(match: re.Match[str]) -> str:
            if not (text := folders(match[1]) or os.environ.get(match[1])):
                problem = f"{self.declaration.where}: {match[0]} is not set"
                raise SettingError(problem, f"Set the variable {match[1]}.")
            return str(text)

        if not self.mentions(""):
            return self
        return _TargetReader(self.name, self.declaration, self.root, value).read()

    def archs_within(self, tools: Toolchain) -> list[Arch]:
        """Return the build's archs that this target takes. 9.0 restricted to 9.0a is 9.0a."""
        archs = tools.archs
        if archs and tools.arch_source.kind in ("default", "detected"):
            archs = self.declaration.default_archs or archs
        if not self.only_archs:
            return list(archs)
        return arch.merge(
            replace(wanted, suffix=only.suffix or wanted.suffix)
            for wanted in archs
            for only in self.only_archs
            if only.number == wanted.number
        )


def is_library_path(library: str | Path) -> bool:
    """Tell a library's path or pattern from a name for -l."""
    return isinstance(library, Path) or bool(_LIBRARY_PATH.fullmatch(library))


def _texts(value: object) -> Iterator[str]:
    """Yield each string in a table, however deep it lies."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _texts(item)


def from_pyproject(
    tables: object, default_kinds: Collection[str] = KINDS
) -> dict[str, TargetDeclaration]:
    """Return the declarations under `[tool.kernsmith.targets]`, once their keys are known ones."""
    declarations = {}
    for name, value in config.table(tables, "tool.kernsmith.targets").items():
        heading = f"tool.kernsmith.targets.{name}"
        table = config.table(value, heading, KEYS)
        config.table(table.get("flags", {}), f"{heading}.flags", FLAG_KEYS)
        declarations[name] = TargetDeclaration(
            table, f"[{heading}] in pyproject.toml", default_kinds=default_kinds
        )
    return declarations


def _strings(table: config.Table, key: str, where: str) -> tuple[str, ...]:
    items = config.as_list(table.get(key, []))
    for item in items:
        if not isinstance(item, Path | LinkFlag) and not config.is_one_line(item):
            raise SettingError(f"{where}: {key} holds {item!r}", config.WRITE_STRINGS)
    return tuple(map(str, items))


class _TargetReader:
    """Turns one table into a Target. `expand` gives the text that a ${...} stands for."""

    def __init__(
        self,
        name: str,
        declaration: TargetDeclaration,
        root: Path,
        expand: Callable[[re.Match[str]], str],
    ) -> None:
        self.name = name
        self.declaration = declaration
        self.table = declaration.table
        self.where = declaration.where
        self.root = root
        self.expand = expand
        self.kind = " ".join(self.strings("kind"))

    def invalid(self, problem: str, fix: str) -> SettingError:
        return SettingError(f"{self.where}: {problem}", fix)

    def strings(self, key: str) -> tuple[str, ...]:
        return _strings(self.table, key, self.where)

    def items(self, key: str) -> list[str | Path]:
        """Return a key's values as `strings` does, but leave a Path as it is."""
        pairs = zip(config.as_list(self.table.get(key, [])), self.strings(key), strict=True)
        return [item if isinstance(item, Path) else text for item, text in pairs]

    def paths(self, items: Iterable[str | Path]) -> list[Path]:
        """Expand patterns. One with no match stays as it is, and is reported as missing."""
        found: list[str | Path] = []
        for item in items:
            if isinstance(item, Path):
                found.append(item)
                continue
            matches = []
            if "*" in item:
                pattern = _PLACEHOLDER.sub(lambda match: glob.escape(self.expand(match)), item)
                matches = patterns.expand(pattern, self.root)
            found += sorted(matches) or [_PLACEHOLDER.sub(self.expand, item)]
        return [absolute(Path(path), self.root) for path in found]

    def archs(self, key: str) -> list[Arch]:
        if key not in self.table:
            return []
        with origin(f"{self.where}: {key}"):
            return arch.parse(" ".join(self.strings(key)))

    def check_kind_and_name(self) -> None:
        if self.kind not in KINDS:
            problem = f"kind is {self.kind!r}" if self.kind else "kind is missing"
            raise self.invalid(problem, suggestion(self.kind, KINDS))
        pattern = r"[A-Za-z_]\w*" if self.kind == TORCH_EXTENSION else r"\w[\w.-]*"
        if not re.fullmatch(pattern, self.name, re.ASCII):
            problem = f"{self.name!r} can't name a {self.kind}"
            raise self.invalid(problem, "Use letters, digits and underscores.")

    def output(self) -> str:
        output = " ".join(self.strings("output"))
        pattern = r"(\w[\w.+-]*/)*\w[\w.+-]*"
        if self.kind == EXECUTABLE:
            output = output or self.name
            what = "program"
        else:
            output = output or f"{self.name}.so"
            pattern += r"\.so(\.\d+)*"
            what = "library"
        if not re.fullmatch(pattern, output):
            problem = f"output {output!r} is not a {what}'s name"
            raise self.invalid(problem, "Write one such as lib/libfoo.so.")
        if self.kind == TORCH_EXTENSION and Path(output).name.partition(".")[0] != self.name:
            problem = f"Python can't import {self.name} from {output}"
            raise self.invalid(problem, "Rename the target instead.")
        return output

    def sources(self) -> dict[Path, str]:
        paths = self.paths(self.items("sources"))
        sources = {path: LANGUAGES.get(path.suffix, "") for path in paths}
        sources |= dict.fromkeys(self.paths(self.items("cxx-sources")), "cxx")
        if not sources:
            raise self.invalid("it has no sources", 'Add sources = ["..."].')
        for source, language in sources.items():
            if not language and "*" not in source.name and source.name != _UNKNOWN.name:
                fix = f"Sources end in {', '.join(LANGUAGES)}."
                raise self.invalid(f"can't compile {source.name}", fix)
            if self.kind == C_LIBRARY and language == "cuda":
                raise self.invalid(f"{source.name} is CUDA code", f'Write kind = "{CUDA_LIBRARY}".')
        return sources

    def defines(self) -> tuple[str, ...]:
        for define in self.strings("defines"):
            if not re.fullmatch(r"[^\s=(]+(\([^)]*\))?(=.*)?", define):
                fix = 'Write one NAME or NAME=VALUE to a string, as in ["A", "B=1"].'
                raise self.invalid(f"{define!r} is not one define", fix)
        return self.strings("defines")

    def libraries(self) -> tuple[str | Path | LinkFlag, ...]:
        libraries: list[str | Path | LinkFlag] = []
        written = config.as_list(self.table.get("libraries", []))
        for as_written, item in zip(written, self.items("libraries"), strict=True):
            if isinstance(as_written, LinkFlag):
                libraries.append(as_written)
            else:
                libraries += self.paths([item]) if is_library_path(item) else [item]
        return tuple(libraries)

    def read(self) -> Target:
        flags = self.table.get("flags", {})
        self.check_kind_and_name()
        rdc = self.table.get("rdc", False)
        if not isinstance(rdc, bool):
            raise self.invalid(f"rdc is {rdc!r}", "Write true or false.")
        sources = self.sources()
        return Target(
            name=self.name,
            kind=self.kind,
            output=self.output(),
            sources=sources,
            includes=tuple(self.paths(self.items("includes"))),
            defines=self.defines(),
            flags={key: _strings(flags, key, f"{self.where}: flags") for key in FLAG_KEYS},
            libraries=self.libraries(),
            library_dirs=tuple(self.paths(self.items("library-dirs"))),
            exports=self.strings("exports"),
            provided=self.strings("provided"),
            only_archs=tuple(self.archs("arch")),
            min_arch=min(self.archs("min-arch"), default=None),
            depends=self.strings("depends"),
            rdc=rdc and "cuda" in sources.values(),
            requires=self.strings("requires"),
            declaration=self.declaration,
            root=self.root,
        )


def parse(declarations: Mapping[str, TargetDeclaration], root: Path) -> dict[str, Target]:
    """Read the targets. Each comes after those that it depends on."""
    extended = _extended(declarations)
    targets = {}
    for name in _in_order(extended, extended, "depends"):
        targets[name] = _TargetReader(name, extended[name], root, _variable_or_unknown).read()
    for target in targets.values():
        for dependency in (targets[name] for name in target.depends):
            if dependency.kind in (EXECUTABLE, TORCH_EXTENSION):
                what = f"{dependency.name}, which is no library but a {dependency.kind}"
                fix = "Move what they share to a library."
                raise SettingError(f"{target.name} depends on {what}", fix)
    return targets


def _variable_or_unknown(placeholder: re.Match[str]) -> str:
    """Expand a variable at once, since a source's language depends on it. Folders come later."""
    is_folder = placeholder[1] in ("cuda", "corex")
    return (not is_folder and os.environ.get(placeholder[1])) or str(_UNKNOWN)


def _extended(written: Mapping[str, TargetDeclaration]) -> dict[str, TargetDeclaration]:
    """Return each declaration with what it inherits, but for those that only lend their settings."""
    extended = dict(written)
    ancestors: dict[str, list[str]] = {}  # Of each, from the weakest to the strongest.
    for name in _in_order(written, written, "extends"):
        table = written[name].table
        parents = _strings(table, "extends", written[name].where)
        ancestors[name] = _first_and_last(
            [each for parent in parents for each in (*ancestors[parent], parent)]
        )
        for ancestor in reversed(ancestors[name]):
            settings = written[ancestor].table.items()
            table = _merged(
                {key: value for key, value in settings if key not in _NOT_INHERITED}, table
            )
        extended[name] = replace(written[name], table=table)
    lenders = {
        name
        for names in ancestors.values()
        for name in names
        if not written[name].table.keys() & {"sources", "cxx-sources"}
    }
    return {name: declaration for name, declaration in extended.items() if name not in lenders}


def _first_and_last(names: list[str]) -> list[str]:
    """Drop the repeats between a name's first and last place, which would double with each level.

    Both ends count: the first of two include folders wins, and the last of two flags.
    """
    last = {name: place for place, name in enumerate(names)}
    first = {name: place for place, name in reversed(list(enumerate(names)))}
    return [name for place, name in enumerate(names) if place in (first[name], last[name])]


def _merged(parent: config.Table, own: config.Table) -> config.Table:
    """Lay a table over its parent. Lists add up, but for the archs; any other value replaces."""
    merged = parent | own
    for key in (parent.keys() & own.keys()) - {"kind", "arch", "min-arch", "rdc", "extends"}:
        if isinstance(parent[key], dict) and isinstance(own[key], dict):
            merged[key] = _merged(parent[key], own[key])
        else:
            merged[key] = config.as_list(parent[key]) + config.as_list(own[key])
    return merged


def _in_order(names: Iterable[str], known: Mapping[str, TargetDeclaration], key: str) -> list[str]:
    """Return `names` and all that they name under `key`, each after those that it names."""
    depths: dict[str, int] = {}  # The longest chain that starts at each.

    def visit(name: str, path: list[str]) -> int:
        where = known[name].where
        if len(path) + depths.get(name, 0) > limits.NESTING:
            raise limits.too_deep(f"{known[path[0]].where}: `{key}`")
        if name in depths:
            return depths[name]
        if name in path:
            cycle = " -> ".join([*path[path.index(name) :], name])
            raise SettingError(f"{where}: `{key}` makes a cycle: {cycle}", "Remove one link.")
        depth = 0
        for other in _strings(known[name].table, key, where):
            if other not in known:
                problem = f"{where}: {key} names no target: {other!r}"
                raise SettingError(problem, suggestion(other, known))
            depth = max(depth, 1 + visit(other, [*path, name]))
        depths[name] = depth
        return depth

    for name in names:
        visit(name, [])
    return list(depths)


def with_dependencies(names: Iterable[str], known: Mapping[str, Target]) -> list[Target]:
    """Return these targets and all that they depend on, each after its dependencies."""
    declarations = {name: target.declaration for name, target in known.items()}
    return [known[name] for name in _in_order(names, declarations, "depends")]


def check_outputs(targets: Iterable[Target]) -> None:
    """Refuse two targets that write one file."""
    owners: dict[str, str] = {}
    for target in targets:
        if (owner := owners.setdefault(target.output, target.name)) != target.name:
            problem = f"targets {owner} and {target.name} both write {target.output}"
            raise SettingError(problem, "Give one another output.")
