"""Turn a compiler's command and some sources into the declaration that pyproject.toml would hold."""

import glob
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from kernsmith.builds import tool
from kernsmith.builds.targets import declarations
from kernsmith.builds.targets.command_flags import DEVICE_COMPILERS, LINK_INPUT, SortedFlags
from kernsmith.builds.targets.declarations import FLAG_KEYS
from kernsmith.builds.targets.target import (
    C_LIBRARY,
    CUDA_LIBRARY,
    EXECUTABLE,
    KINDS,
    TargetDeclaration,
)
from kernsmith.core.errors import SettingError, origin, suggestion
from kernsmith.core.runtime.process import Command
from kernsmith.core.settings.options import dashed
from kernsmith.core.settings.values import absolute

_PATH_KEYS = ("sources", "cxx-sources", "includes", "library-dirs")
_KEYWORDS = {*declarations.KEYS, "name", "by-default"} - {"sources", "output"}


def declare(
    kind: str, output: str, command: Command, sources: Any, keywords: Mapping[str, Any]
) -> tuple[str, TargetDeclaration]:
    """Return a target's name and its declaration. An empty `kind` is the compiler's library.

    Relative paths start in the current folder, as they would for the command itself.
    """
    where = f"the target {output}"
    with origin(where):
        compiler = tool.tool_of(command)
        arguments = tool.arguments_of(command)
        if compiler not in ("gcc", "gxx", *DEVICE_COMPILERS) or arguments is None:
            raise SettingError(
                f"{command!r} is not one of the build's compilers with its flags",
                'Pass build.nvcc, .corex, .gcc or .gxx, as in build.nvcc["-O3"], with no '
                "with_env() or with_cwd(). Run any other command with build.run.",
            )
        is_device = compiler in DEVICE_COMPILERS
        table = _table_of({**keywords, "sources": sources})
        table.setdefault("kind", kind or (CUDA_LIBRARY if is_device else C_LIBRARY))
        flags = SortedFlags.of(compiler, arguments)
        _add_flags(table, flags)
        _sort_sources(table, compiler)
    stem, is_library, _ = Path(output).name.partition(".so")
    table["output"] = str(output) if is_library or table["kind"] == EXECUTABLE else f"{output}.so"
    name = table.pop("name", [stem if kind else stem.removeprefix("lib") or stem])[0]
    return name, TargetDeclaration(
        table,
        where,
        compiler=compiler if is_device else "",
        default_kinds=KINDS if table.pop("by-default", True) else (),
        default_archs=tuple(flags.archs),
    )


def _table_of(keywords: Mapping[str, Any]) -> dict[str, Any]:
    table: dict[str, Any] = {}
    for keyword, value in keywords.items():
        key = dashed(keyword)
        if key not in (*_KEYWORDS, "sources"):
            known = [name.replace("-", "_") for name in _KEYWORDS]
            raise SettingError(f"there is no keyword {keyword!r}", suggestion(keyword, known))
        if value is not None:
            table[key] = _value_of(key, value)
    table.setdefault("sources", [])
    return table


def _value_of(key: str, value: Any) -> Any:
    if key in ("rdc", "kind", "by-default"):
        return value
    if key == "flags":
        if not isinstance(value, Mapping) or not value.keys() <= set(FLAG_KEYS):
            fix = f"Put flags in the command, or give a dict with the keys {', '.join(FLAG_KEYS)}."
            raise SettingError(f"flags is {value!r}", fix)
        return {stage: _as_list(flags) for stage, flags in value.items()}
    if key == "defines" and isinstance(value, Mapping):
        return [name if text is None else f"{name}={text}" for name, text in value.items()]
    if isinstance(value, Mapping):
        raise SettingError(f"{key} is {value!r}", "Give a list.")
    if key in _PATH_KEYS:
        return [_located(item) for item in _as_list(value)]
    if key == "libraries":
        return [_library(item) for item in _as_list(value)]
    return [str(item) for item in _as_list(value)]


def _as_list(value: Any) -> list[Any]:
    return list(value) if isinstance(value, Iterable) and not isinstance(value, str) else [value]


def _located(item: str | Path) -> str | Path:
    """Return a path as a Path, and a pattern or a ${...} as text that starts from the root too."""
    text = str(item)
    if text.startswith("${"):
        return text
    if "*" not in text and (isinstance(item, Path) or "${" not in text):
        return absolute(Path(text), Path.cwd())
    path = Path.cwd() / text
    if isinstance(item, Path) and any(
        os.path.lexists(part) for part in (path, *path.parents) if "*" in part.name
    ):
        return absolute(path, Path.cwd())  # That star is part of a folder's name.
    folder, star, rest = str(path).partition("*")
    return glob.escape(folder) + star + rest if star else folder


def _library(item: str | Path) -> str | Path:
    return _located(item) if declarations.is_library_path(item) else item


def _add_flags(table: dict[str, Any], flags: SortedFlags) -> None:
    """Put the command's flags before those of the keywords."""
    lists: dict[str, Iterable[object]] = {
        "includes": flags.includes,
        "library-dirs": flags.library_dirs,
        "libraries": flags.libraries,
    }
    for key, values in lists.items():
        table[key] = [*values, *table.get(key, [])]
    own = table.get("flags", {})
    table["flags"] = {key: [*flags.by_stage.get(key, []), *own.get(key, [])] for key in FLAG_KEYS}
    if flags.rdc:
        table["rdc"] = True
    if flags.archs and all(target.suffix for target in flags.archs):
        # It uses the instructions of those GPUs, so it may not compile for any other.
        table.setdefault("arch", [target.dotted for target in flags.archs])


def _sort_sources(table: dict[str, Any], compiler: str) -> None:
    """Take each source for what this compiler would: a language, or an input of the link."""
    linked = [source for source in table["sources"] if LINK_INPUT.fullmatch(str(source))]
    table["sources"] = [source for source in table["sources"] if source not in linked]
    table["libraries"] = [*linked, *table["libraries"]]
    for source in table["sources"]:
        if str(source).endswith(".cu") and compiler not in DEVICE_COMPILERS:
            problem = f"build.{compiler} can't compile {Path(source).name}"
            raise SettingError(problem, "Pass build.nvcc, which takes C and C++ files too.")
    if compiler == "gxx":
        as_cxx = [source for source in table["sources"] if str(source).endswith(".c")]
        table["cxx-sources"] = [*table.get("cxx-sources", []), *as_cxx]
