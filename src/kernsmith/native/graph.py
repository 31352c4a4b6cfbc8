"""Write commands into a ninja file, safely."""

from __future__ import annotations

import io
import re
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Any, cast

from kernsmith import storage
from kernsmith.errors import SettingError

# ninja holds a command's whole output in memory, so it is shown only this much, and the end.
SHOWN_BYTES = 1 << 20


def _path(path: str) -> str:
    return re.sub(r"([$ :])", r"$\1", path)


def unwrap(command: str) -> list[str]:
    """The tool's own arguments in an edge's shell command, be it one of ours or CMake's."""
    ours = re.search(r"; \{ (.*); \} >", command)
    return shlex.split(ours[1] if ours else command)


class Graph:
    def __init__(self, builddir: str) -> None:
        from ninja import ninja_syntax

        self._escape = ninja_syntax.escape
        self._text = io.StringIO()
        self._ninja = ninja_syntax.Writer(cast(Any, self._text), width=1 << 30)
        self._ninja.variable("builddir", self._escape(builddir))
        self._ninja.rule("run", "$script", description="$what")
        self._ninja.rule("compile", "$script", description="$what", deps="gcc")
        self.commands: dict[str, list[str]] = {}

    def add(
        self,
        what: str,
        output: str,
        argv: Sequence[str],
        inputs: Sequence[str],
        *,
        compiles: bool = False,
    ) -> None:
        """One edge. `argv` lacks its `-o`. An edge that `compiles` also tracks its headers."""
        for path in (output, *inputs):
            if letter := next((letter for letter in "|\n\r" if letter in path), None):
                raise SettingError(
                    f"ninja can't take a path with {letter!r} in it: {path}", "Rename it."
                )
        # ninja notices a half-written object by its missing header list. Others need a rename.
        written = output if compiles else f"{output}.partial"
        argv = [*argv, *(["-MD", "-MF", f"{output}.d"] if compiles else []), "-o", written]
        self.commands[output] = argv
        out, new, log = map(shlex.quote, (output, written, f"{output}.log"))
        script = [
            f"rm -f {out} {new}",
            f"{{ {shlex.join(argv)}; }} >{log} 2>&1",
            f"status=$?; head -c {SHOWN_BYTES} {log}",
            f"tail -c +{SHOWN_BYTES + 1} {log} | tail -c 8192",
            "[ $status = 0 ] || exit $status",
            f"[ -s {new} ] || {{ echo error: the compiler wrote nothing to {out}; exit 1; }}",
            *([] if compiles else [f"mv {new} {out}"]),
        ]
        variables = {"script": "; ".join(script), "what": what}
        variables |= {"depfile": f"{output}.d"} if compiles else {}
        if any("\n" in word for word in argv):
            raise SettingError(f"a flag for {output} has a line break in it", "Remove that.")
        # Not Writer.build: its escaping of paths leaves a `$` as it is.
        rule = "compile" if compiles else "run"
        self._text.write(f"build {_path(output)}: {rule} {' '.join(map(_path, inputs))}\n")
        for name, value in variables.items():
            self._ninja.variable(name, self._escape(value), indent=1)

    def write(self, path: Path) -> None:
        storage.write(path, self._text.getvalue())
