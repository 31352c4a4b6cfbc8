"""Turn a compiler's command and some sources into the declaration that pyproject.toml would hold.

A script gives one command all its flags, and the compiler's driver passes each to the stage that
takes it. A target is compiled file by file and then linked, so the flags are sorted here.
"""

import glob
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from kernsmith.builds import tool
from kernsmith.builds.targets import declarations
from kernsmith.builds.targets.declarations import (
    C_LIBRARY,
    CUDA_LIBRARY,
    EXECUTABLE,
    FLAG_KEYS,
    Declaration,
)
from kernsmith.compile.launcher.command import Argument, CompilerCommand
from kernsmith.core.errors import SettingError, origin, suggestion
from kernsmith.core.runtime.process import Command
from kernsmith.core.settings.options import dashed
from kernsmith.core.settings.values import absolute

_DEVICE_COMPILERS = ("nvcc", "corex")
_PATH_KEYS = ("sources", "cxx-sources", "includes", "library-dirs")
_KEYWORDS = {*declarations.KEYS, "name"} - {"sources", "output"}
_HEADER_FLAGS = ("-isystem", "-iquote", "-include", "-idirafter")
_OURS = "Drop it: kernsmith names each step's mode and output itself."
_REFUSED = {
    **dict.fromkeys(("-o", "-c", "-E", "-S", "-M", "-MD", "-MMD", "-MF", "-dlink", "-lib"), _OURS),
    **dict.fromkeys(("-ptx", "-cubin", "-fatbin"), "Run such a command with build.run."),
    "-dc": "Write -rdc=true.",
    "-x": "A file's ending gives its language. cxx_sources= compiles any file as C++.",
    "-ccbin": "Name the host compiler with CXX, so that every file gets the same one.",
}


def declare(
    kind: str, output: str, command: Command, sources: Any, keywords: Mapping[str, Any]
) -> tuple[str, Declaration]:
    """Return a target's name and its declaration. An empty `kind` is the compiler's library.

    Relative paths start in the current folder, as they would for the command itself.
    """
    where = f"the target {output}"
    with origin(where):
        compiler = tool.tool_of(command)
        arguments = tool.arguments_of(command)
        if compiler not in ("gcc", "gxx", *_DEVICE_COMPILERS) or arguments is None:
            raise SettingError(
                f"{command!r} is not one of the build's compilers with its flags",
                'Pass build.nvcc, .corex, .gcc or .gxx, as in build.nvcc["-O3"], with no '
                "with_env() or with_cwd(). Run any other command with build.run.",
            )
        is_device = compiler in _DEVICE_COMPILERS
        table = _table_of({**keywords, "sources": sources})
        table.setdefault("kind", kind or (CUDA_LIBRARY if is_device else C_LIBRARY))
        _check_languages(table, compiler)
        _Sorter(compiler).sort(arguments).add_to(table)
    stem, is_library, _ = Path(output).name.partition(".so")
    if is_library or table["kind"] == EXECUTABLE:
        table["output"] = output
    else:
        table["output"] = f"{output}.so"
    name = table.pop("name", [stem if kind else stem.removeprefix("lib") or stem])[0]
    return name, Declaration(table, where, compiler if is_device else "")


def _table_of(keywords: Mapping[str, Any]) -> dict[str, Any]:
    table: dict[str, Any] = {}
    for keyword, value in keywords.items():
        key = dashed(keyword)
        if key not in (*_KEYWORDS, "sources"):
            known = [name.replace("-", "_") for name in _KEYWORDS]
            raise SettingError(f"there is no keyword {keyword!r}", suggestion(keyword, known))
        if key == "flags":
            for stage in value.keys() - FLAG_KEYS:
                raise SettingError(f"flags has no key {stage!r}", suggestion(stage, FLAG_KEYS))
            table[key] = {stage: _as_list(flags) for stage, flags in value.items()}
        elif key in ("rdc", "kind"):
            table[key] = value
        elif key in _PATH_KEYS:
            table[key] = [_located(item) for item in _as_list(value)]
        elif key == "libraries":
            table[key] = [_library(item) for item in _as_list(value)]
        else:
            table[key] = [str(item) for item in _as_list(value)]
    return table


def _as_list(value: Any) -> list[Any]:
    return [value] if isinstance(value, str | Path | float) else list(value)


def _located(item: str | Path) -> str | Path:
    """Return a path as a Path, and a pattern or a ${...} as text that starts from the root too."""
    text = str(item)
    if text.startswith("${"):
        return text
    if "*" not in text and (isinstance(item, Path) or "${" not in text):
        return absolute(Path(text), Path.cwd())
    folder, star, rest = str(Path.cwd() / text).partition("*")
    return glob.escape(folder) + star + rest if star else folder


def _library(item: str | Path) -> str | Path:
    return _located(item) if declarations.is_library_path(item) else item


def _check_languages(table: dict[str, Any], compiler: str) -> None:
    """Give each source the language that this compiler would take it for."""
    for source in table["sources"]:
        if str(source).endswith(".cu") and compiler not in _DEVICE_COMPILERS:
            problem = f"build.{compiler} can't compile {Path(source).name}"
            raise SettingError(problem, "Pass build.nvcc, which takes C and C++ files too.")
    if compiler == "gxx":
        as_cxx = [source for source in table["sources"] if str(source).endswith(".c")]
        table["cxx-sources"] = [*table.get("cxx-sources", []), *as_cxx]


@dataclass
class _Sorter:
    """The flags of one command, by the key of a target's table that each belongs under."""

    compiler: str
    lists: dict[str, list[Any]] = field(default_factory=dict)
    flags: dict[str, list[str]] = field(default_factory=dict)
    rdc: bool = False

    def sort(self, arguments: list[str]) -> "_Sorter":
        for argument in CompilerCommand([self.compiler, *arguments]).arguments:
            if fix := _REFUSED.get(argument.name):
                raise SettingError(f"its command has {' '.join(argument.words)}", fix)
            if not self._sort_into_lists(argument) and not self._sort_for_the_link(argument):
                self._sort_for_the_compiles(argument)
        return self

    def add_to(self, table: dict[str, Any]) -> None:
        for key, values in self.lists.items():
            table[key] = [*values, *table.get(key, [])]
        own = table.get("flags", {})
        table["flags"] = {key: [*self.flags.get(key, []), *own.get(key, [])] for key in FLAG_KEYS}
        if self.rdc:
            table["rdc"] = True

    def _add(self, words: list[str], *stages: str) -> None:
        for stage in stages:
            self.flags.setdefault(stage, []).extend(words)

    def _sort_into_lists(self, argument: Argument) -> bool:
        name, value = argument.name, argument.value
        if not name and not re.search(r"\.(a|so(\.\d+)*)$", value):
            raise SettingError(f"its command names {value}", "List it among the sources.")
        key = {"-I": "includes", "-L": "library-dirs", "-D": "defines"}.get(name, "libraries")
        if name in ("-D", "-l"):
            self.lists.setdefault(key, []).append(value)
        elif name in ("-I", "-L", ""):
            self.lists.setdefault(key, []).append(absolute(Path(value), Path.cwd()))
        return name in ("-D", "-l", "-I", "-L", "")

    def _sort_for_the_link(self, argument: Argument) -> bool:
        name, value = argument.name, argument.value
        if name == "-Xlinker" and self.compiler == "nvcc":
            self._add([f"-Wl,{value}"], "link")
        elif name == "-Xlinker" or name.startswith("-Wl,"):
            self._add(argument.words, "link")
        elif name == "-rdc":
            self.rdc = value == "true"
        elif name == "-cudart" and value == "shared":
            self.lists.setdefault("libraries", []).append("cudart")
        else:
            return name in ("-shared", "--shared")  # The kind of target says that.
        return True

    def _sort_for_the_compiles(self, argument: Argument) -> None:
        name, value, words = argument.name, argument.value, argument.words
        device = [self.compiler] if self.compiler in _DEVICE_COMPILERS else []
        if name in _HEADER_FLAGS:
            path = absolute(Path(value), Path.cwd())
            self._add([name, str(path) if path.exists() else value], "c", "cxx", *device)
        elif name == "-std":
            self._add([f"-std={value}"], *(["cxx", *device] if "++" in value else ["c"]))
        elif not device:
            self._add(words, "c", "cxx", "link")  # Such as -fopenmp, which both stages need.
        elif name == "-Xcompiler":
            self._add(words, *device)
            self._add(re.findall(r"(?:-Wl,\S+|[^,\s]+)", value), "c", "cxx", "link")
        elif re.fullmatch(r"-O.?|-g|-U", name):
            self._add([name + value], "c", "cxx", *device)
        else:
            self._add(words, *device)
