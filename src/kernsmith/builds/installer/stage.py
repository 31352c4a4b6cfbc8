"""A virtualenv that is what the target will be, so that the target changes only when all is ready.

It sees the target's packages, and holds those that the target lacks. uv links files from its cache,
so a second copy of torch takes a second and no room.
"""

import os
from collections.abc import Sequence
from pathlib import Path

from kernsmith.core.runtime import storage
from kernsmith.core.runtime.runner import Runner
from kernsmith.toolchain.python import direct_url, interpreter
from kernsmith.toolchain.python.interpreter import Python
from kernsmith.toolchain.python.virtualenv import Contents, Venv
from kernsmith.toolchain.tools.uv import Uv


class Stage:
    """The stage of one target."""

    def __init__(self, runner: Runner, uv: Uv, target: Python, work: Path) -> None:
        self._runner = runner
        self._target = target
        self._venv = Venv.choose(work, uv, target)
        self._list = work / "stage.txt"
        self._held: list[str] | None = None
        self.python = target

    def hold(self, lines: Sequence[str], names: Sequence[str]) -> None:
        """Make it hold exactly these packages, given as lines of a requirements file."""
        if self._held == list(lines):
            return
        venv = self._venv
        venv.fill(self._runner, Contents(borrowed_sites=self._target.sites))
        if stale := sorted(direct_url.installed_packages(venv.packages).keys() - set(names)):
            uninstall = venv.uv.command["pip", "uninstall", "--python", venv.python, stale]
            # uv's list of what it removes would read as if the user's own packages had gone.
            with self._runner.console.mode(hushed=True):
                self._runner.run("Tidy kernsmith's staging virtualenv", uninstall)
        if lines:
            storage.write(self._list, os.linesep.join([*lines, ""]))
            install = venv.uv.pip("install")["--no-deps", "--python", venv.python]
            with self._runner.console.mode(hushed=True):
                self._runner.run("Download the wheels", install["-r", self._list.as_uri()])
        self._held = list(lines)
        self.python = interpreter.describe(venv.python) if lines else self._target
