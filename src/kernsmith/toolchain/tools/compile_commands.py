"""compile_commands.json, from which clangd and editors learn how each file is compiled."""

import json
import os
from dataclasses import dataclass
from pathlib import Path

from kernsmith.core.runtime import storage

FILE_NAME = "compile_commands.json"
# clangd refuses a key that it doesn't know, so a define is what marks a file as kernsmith's.
MARK = "-DKERNSMITH_COMPILE_COMMANDS"


@dataclass(frozen=True)
class CompileCommand:
    """One file's entry."""

    directory: str
    file: str
    arguments: list[str]


def is_ours(path: str) -> bool:
    """Tell whether a path is a database that kernsmith has written."""
    if not path.endswith(f"/{FILE_NAME}") or os.path.islink(path) or not os.path.isfile(path):
        return False
    return MARK.encode() in Path(path).read_bytes()


def write(folder: Path, commands: list[CompileCommand]) -> Path | None:
    """Add entries to the database in a folder, and return it. Someone else's is left alone."""
    path = folder / FILE_NAME
    if not commands or (os.path.lexists(path) and not is_ours(str(path))):
        return None
    # Builds with different work folders run side by side, and all of them add to this file.
    with storage.locked(folder, on_wait=lambda: None):
        _add(path, commands)
    return path


def _add(path: Path, commands: list[CompileCommand]) -> None:
    try:
        earlier = [CompileCommand(**entry) for entry in json.loads(path.read_bytes())]
    except (OSError, ValueError, TypeError):
        earlier = []
    by_file = {command.file: command for command in earlier if os.path.exists(command.file)}
    for command in commands:
        by_file[command.file] = CompileCommand(
            command.directory, command.file, [*command.arguments, MARK]
        )
    storage.write_json(path, [vars(by_file[file]) for file in sorted(by_file)])
