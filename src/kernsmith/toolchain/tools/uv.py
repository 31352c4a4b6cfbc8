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
    own_indexes: "Indexes | None" = None  # In place of those that the settings name.
    prefix: str = ""  # The target's virtualenv, which may have a pip.conf.

    @classmethod
    def of(cls, options: Options) -> "Uv":
        """Return the uv for a build with these options."""
        folder = options.root if options.is_given("root") else options.started_in
        python = options.python if isinstance(options.python, Path) else ""
        prefix = python and (python if Path(python).is_dir() else Path(python).parent.parent)
        return cls(folder, options.offline, options.indexes, str(prefix))

    @cached_property
    def indexes(self) -> "Indexes":
        """Where it looks for packages."""
        from kernsmith.toolchain.tools.indexes import discover

        return self.own_indexes or discover(self.folder, self.prefix)

    @property
    def command(self) -> Command:
        """The program, for a subcommand that looks on no index."""
        command = process.own_program("uv")
        if self.offline:
            command = command["--offline"]
        return command.with_cwd("/" if self.is_stopped_by_project() else self.folder)

    def pip(self, verb: str) -> Command:
        """Return `uv pip install` or `uv pip compile` for a build's own needs, with the user's indexes."""
        command = self.command["pip", verb]
        if self.indexes.no_index:
            command = command["--no-index"]
        # These are meant for what the user installs. uv doesn't apply them to a build either.
        resets = {
            "UV_CONSTRAINT": "",
            "UV_OVERRIDE": "",
            "UV_EXCLUDE": "",
            "UV_REQUIRE_HASHES": "0",
        }
        variables = {name: value for name, value in resets.items() if name in os.environ}
        if constraints := os.environ.get("UV_BUILD_CONSTRAINT"):
            variables["UV_CONSTRAINT"] = constraints
        return command.with_env(**variables | self.indexes.env())

    def is_stopped_by_project(self) -> bool:
        """Tell whether uv would refuse to run here: for a pin of its version, or for UTF-16."""
        for folder in (self.folder, *self.folder.parents):
            for path in (folder / "uv.toml", folder / "pyproject.toml"):
                content = path.read_bytes() if os.access(path, os.R_OK) else b""
                if b"required-version" in content or b"\0" in content:
                    return True
        return False
