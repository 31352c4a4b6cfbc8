"""Try each torch extension in the Python that it is for."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path

from kernsmith import python, run
from kernsmith.build import Build


@dataclass
class Importer:
    build: Build
    executable: Path
    env: run.Env
    _waiting: dict[Path, run.Process] = field(default_factory=dict)

    def expect(self, module: Path) -> None:
        """Load torch while `module` compiles. If that fails, the reaper ends this Python."""
        command = python.import_command(self.executable, module)
        self._waiting[module] = run.start(command, self.env, held=True)

    def check(self, module: Path) -> None:
        command = python.import_command(self.executable, module)
        started = self._waiting.pop(module, None)
        self.build.run(f"Import {module.name}", command, self.env, started=started)
