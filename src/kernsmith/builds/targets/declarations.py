"""Check a target's table and read it into a `Target`, whether pyproject.toml or a session wrote it."""

import glob
import os
import re
from collections.abc import Callable, Collection, Iterable, Mapping
from pathlib import Path

from kernsmith.builds.targets import patterns, relations
from kernsmith.builds.targets.target import (
    C_LIBRARY,
    CUDA_LIBRARY,
    EXECUTABLE,
    KINDS,
    TORCH_EXTENSION,
    LinkFlag,
    Target,
    TargetDeclaration,
    strings_in,
)
from kernsmith.core import arch
from kernsmith.core.arch import Arch
from kernsmith.core.errors import SettingError, origin, suggestion
from kernsmith.core.settings import config
from kernsmith.core.settings.values import absolute

LANGUAGES = {".c": "c", ".cc": "cxx", ".cpp": "cxx", ".cxx": "cxx", ".cu": "cuda"}
KEYS = """
    kind sources cxx-sources includes defines flags libraries library-dirs exports provided output
    arch min-arch depends extends rdc requires
""".split()
FLAG_KEYS = ("c", "cxx", "nvcc", "corex", "link")
_PLACEHOLDER = re.compile(r"\$\{([\w:.-]+)\}")
_LIBRARY_PATH = re.compile(r"[^:].*[/*}].*|[/*].*|[^:].*\.(a|so(\.\d+)*)")  # Else a name for -l.
_UNKNOWN = Path("/unknown")  # Stands for a ${...} until the build has prepared its tools.
# Given what stands in ${...}, the folder that it stands for. None if that is no folder's name.
Folders = Callable[[str], Path | None]


def is_library_path(library: str | Path) -> bool:
    """Tell a library's path or pattern from a name for -l."""
    return isinstance(library, Path) or bool(_LIBRARY_PATH.fullmatch(library))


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
        return strings_in(self.table, key, self.where)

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
            flags={key: strings_in(flags, key, f"{self.where}: flags") for key in FLAG_KEYS},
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
    extended = relations.with_inherited(declarations)
    targets = {}
    for name in relations.in_order(extended, extended, "depends"):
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


def located(target: Target, folders: Folders) -> Target:
    """Return the target with each ${...} in its paths filled in, from `folders` or a variable."""

    def value(match: re.Match[str]) -> str:
        text = folders(match[1]) or os.environ.get(match[1])
        if not text:
            problem = f"{target.declaration.where}: {match[0]} is not set"
            raise SettingError(problem, f"Set the variable {match[1]}.")
        return str(text)

    if not target.mentions(""):
        return target
    return _TargetReader(target.name, target.declaration, target.root, value).read()
