"""CMake's arguments and its cache file."""

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from kernsmith.core.errors import SettingError
from kernsmith.core.fingerprint import Memo
from kernsmith.core.runtime import storage

# CMake's globs and lists, PATH and nvcc's shell each break on some of these.
UNSAFE = "[]*?;:\"'$`,\\\n"
_CONDA_DEFINE = re.compile(
    r"-DCMAKE_\w+=.*-conda[-_]|-DCMAKE_(FIND_ROOT_PATH|INSTALL_|PROGRAM_PATH)"
)


def can_take(path: Path) -> bool:
    """Tell whether CMake can build in a folder with this path."""
    return not any(letter in str(path) for letter in UNSAFE)


def defines(arguments: Sequence[str]) -> dict[str, str]:
    """Return the variables that arguments set, typed or not. As in CMake, the last one wins."""
    found = {}
    words = iter(arguments)
    for word in words:
        if word.startswith("-D"):
            definition = word[2:] or next(words, "")
            if not (match := re.fullmatch(r"([^:=]+)(?::\w*)?=(.*)", definition, re.S)):
                raise SettingError(f"CMake can't read -D{definition}", "Write -DNAME=VALUE.")
            found[match[1]] = match[2]
    return found


def without_condas(arguments: Sequence[str]) -> list[str]:
    """Drop what conda's activation puts in CMAKE_ARGS: its tools don't fit other compilers."""
    condas = [word for word in arguments if _CONDA_DEFINE.match(word)]
    if os.environ.get("CONDA_PREFIX") and any("-conda" in word for word in condas):
        return [word for word in arguments if word not in condas]
    return list(arguments)


def combine(ours: Mapping[str, str], theirs: Sequence[str]) -> list[str]:
    """Return our defines where the user has none of that name, and then the user's arguments."""
    taken = defines(theirs)
    return [*(f"-D{name}={value}" for name, value in ours.items() if name not in taken), *theirs]


def read_cache(folder: Path) -> dict[str, str]:
    """Return the variables in a build folder's CMakeCache.txt."""
    text = (folder / "CMakeCache.txt").read_text(errors="replace")
    return dict(re.findall(r"^([^#/\s][^:=\n]*):\w+=(.*)$", text, re.M))


def keep_folder(folder: Path, tools: object, arguments: object) -> None:
    """Keep a build folder for the next run, as far as that is safe.

    Other `tools` need a new folder. Other `arguments` only need a new cache, which would
    otherwise remember the dropped ones; ninja then rebuilds whatever command changed.
    """
    configured = Memo(storage.folder_for(folder, tools) / "kernsmith-arguments.memo", arguments)
    if not configured.recall():
        (folder / "CMakeCache.txt").unlink(missing_ok=True)
        configured.remember()
