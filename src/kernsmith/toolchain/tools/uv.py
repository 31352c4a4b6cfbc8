"""uv, which makes virtualenvs, and resolves and installs requirements."""

import os
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from kernsmith.core.runtime import process
from kernsmith.core.runtime.process import Command
from kernsmith.core.settings.options import Options

if TYPE_CHECKING:
    from kernsmith.core.settings.indexes import Indexes


@dataclass(frozen=True)
class Uv:
    """uv, with the index settings that hold in one folder."""

    folder: Path
    offline: bool = False
    own_indexes: "Indexes | None" = None  # Those of a requirements file, which win.

    @classmethod
    def of(cls, options: Options) -> "Uv":
        """Return the uv for a build with these options."""
        folder = options.root if options.is_given("root") else options.started_in
        return cls(folder, options.offline, options.indexes)

    @cached_property
    def indexes(self) -> "Indexes":
        """Where it looks for packages."""
        from kernsmith.toolchain.tools.indexes import discover

        found = discover(self.folder)
        return self.own_indexes.over(found) if self.own_indexes else found

    @property
    def command(self) -> Command:
        """The program, for a subcommand that looks on no index."""
        command = process.own_program("uv")
        if self.offline:
            command = command["--offline"]
        return command.with_cwd("/" if self._is_stopped_by_project() else self.folder)

    def pip(self, verb: str) -> Command:
        """Return `uv pip install` or `uv pip compile`, with the user's indexes."""
        command = self.command["pip", verb]
        if self.indexes.no_index:
            command = command["--no-index"]
        return command.with_env(**self.indexes.env())

    def _is_stopped_by_project(self) -> bool:
        """Tell whether uv would refuse to run here: for a pin of its version, or for UTF-16."""
        for folder in (self.folder, *self.folder.parents):
            for path in (folder / "uv.toml", folder / "pyproject.toml"):
                content = path.read_bytes() if os.access(path, os.R_OK) else b""
                if b"required-version" in content or b"\0" in content:
                    return True
        return False
