"""Render command objects into a ninja file, safely."""

import re
import shlex
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from kernsmith.core.errors import SettingError
from kernsmith.core.runtime import process, storage
from kernsmith.core.runtime.process import Command


class Edge(NamedTuple):
    """One command of a ninja file, and the file that it makes."""

    description: str
    command: Command
    output: str
    inputs: Sequence[str] = ()  # Those that other edges make.


def _escaped(text: str, special: str = "$") -> str:
    if letter := next((letter for letter in "\n\r" if letter in text), None):
        raise SettingError(f"ninja can't take {letter!r}, as in {text[:200]!r}", "Remove that.")
    return re.sub(f"([{special}])", r"$\1", text)


def _path(path: str) -> str:
    if "|" in path:
        raise SettingError(f"ninja can't take a path with '|' in it: {path}", "Rename it.")
    return _escaped(path, "$ :")


def write(path: Path, edges: Iterable[Edge]) -> None:
    """Write a ninja file whose log and state lie beside it."""
    lines = [f"builddir = {_escaped(str(path.parent))}", "rule run", "  command = $line"]
    for edge in edges:
        lines.append(f"build {_path(edge.output)}: run {' '.join(map(_path, edge.inputs))}")
        lines.append(f"  line = {_escaped(shlex.join(process.describe(edge.command)[0]))}")
        lines.append(f"  description = {_escaped(edge.description)}")
    storage.write(path, "\n".join(lines) + "\n")


def count_objects(ninja_file: Path) -> int:
    """Return how many objects a ninja file makes; 0 if there is no such file."""
    text = ninja_file.read_bytes() if ninja_file.exists() else b""
    return len(re.findall(rb"^build [^\n]*\.o(?: \|[^\n]*)?: ", text, re.M))
