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
    """Add entries to the database in a folder. Return it, unless it holds anything of the user's.

    Someone else's file is left alone, and so is each entry that has been added to kernsmith's.
    """
    path = folder / FILE_NAME
    if not commands or (os.path.lexists(path) and not is_ours(str(path))):
        return None
    # Builds with different work folders run side by side, and all of them add to this file.
    with storage.locked(folder, on_wait=lambda: None):
        try:
            earlier = [dict(entry) for entry in json.loads(path.read_bytes())]
        except FileNotFoundError:
            earlier = []
        except (ValueError, TypeError):  # Only an edit by hand leaves it so.
            return None
        theirs = [entry for entry in earlier if MARK not in entry.get("arguments", ())]
        ours = {
            entry["file"]: entry
            for entry in earlier
            if entry not in theirs and os.path.exists(entry.get("file", ""))
        }
        for command in commands:
            ours[command.file] = vars(command) | {"arguments": [*command.arguments, MARK]}
        for entry in theirs:
            ours.pop(os.path.join(entry.get("directory", ""), entry.get("file", "")), None)
        storage.write_json(path, [*theirs, *(ours[file] for file in sorted(ours))])
    return None if theirs else path
