"""Try each torch extension in the Python that it is for."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path

from kernsmith import payload, run
from kernsmith.build import Build


@dataclass
class Importer:
    build: Build
    python: Path
    env: run.Env
    _waiting: dict[Path, run.Process] = field(default_factory=dict)

    def _command(self, module: Path) -> run.Argv:
        return [self.python, "-B", payload.path("import_module.py"), module]

    def expect(self, module: Path) -> None:
        """Load torch while `module` compiles. If that fails, the reaper ends this Python."""
        self._waiting[module] = run.start(self._command(module), self.env, held=True)

    def check(self, module: Path) -> None:
        started = self._waiting.pop(module, None)
        self.build.run(f"Import {module.name}", self._command(module), self.env, started=started)
