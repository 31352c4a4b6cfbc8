"""CMake's arguments and its cache file."""

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from kernsmith.errors import SettingError
from kernsmith.runtime import storage

# CMake's globs and lists, PATH and nvcc's shell each break on some of these.
UNSAFE = "[]*?;:\"'$`,\\\n"


def can_take(path: Path) -> bool:
    return not any(letter in str(path) for letter in UNSAFE)


def defines(arguments: Sequence[str]) -> dict[str, str]:
    """The variables that arguments set, typed or not. As in CMake, the last one wins."""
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
    """conda's activation fills CMAKE_ARGS with its own tools, which don't fit other compilers."""
    prefix = os.environ.get("CONDA_PREFIX")
    is_condas = re.compile(
        r"-DCMAKE_\w+=.*-conda[-_]|-DCMAKE_(FIND_ROOT_PATH|INSTALL_|PROGRAM_PATH)"
    ).match
    has_condas = prefix and any("-conda" in word and is_condas(word) for word in arguments)
    return [word for word in arguments if not (has_condas and is_condas(word))]


def combine(ours: Mapping[str, str], theirs: Sequence[str]) -> list[str]:
    """Our defines where the user has none of that name, then the user's arguments."""
    taken = defines(theirs)
    return [*(f"-D{name}={value}" for name, value in ours.items() if name not in taken), *theirs]


def read_cache(folder: Path) -> dict[str, str]:
    text = (folder / "CMakeCache.txt").read_text(errors="replace")
    return dict(re.findall(r"^([^#/\s][^:=\n]*):\w+=(.*)$", text, re.M))


def keep_folder(folder: Path, tools: str, arguments: object) -> None:
    """Keep a build folder for the next run, as far as that is safe.

    Other `tools` need a new folder. Other `arguments` only need a new cache, which would
    otherwise remember the dropped ones; ninja then rebuilds whatever command changed.
    """
    record = storage.kept_for(folder, tools) / "kernsmith-arguments.json"
    key = storage.digest(arguments)
    if storage.read_json(record).get("key") != key:
        (folder / "CMakeCache.txt").unlink(missing_ok=True)
        storage.write_json(record, {"key": key})
