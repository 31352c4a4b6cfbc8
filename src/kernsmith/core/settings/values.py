"""Parse the text of one setting: a number, a list of names, a path and so on."""

import os
import re
import shlex
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TypeVar, cast

from kernsmith.core.errors import SettingError, suggestion

T = TypeVar("T")


def boolean(text: str) -> bool:
    """Parse true or false, in their usual spellings."""
    word = text.strip().lower()
    if word not in ("true", "yes", "on", "1", "false", "no", "off", "0"):
        raise SettingError(f"{text!r} is neither true nor false", "Write true or false.")
    return word in ("true", "yes", "on", "1")


def count(text: str) -> int:
    """Parse a positive whole number."""
    if not re.fullmatch(r"0*[1-9]\d{0,8}", text.strip(), re.ASCII):
        raise SettingError(f"{text!r} is not a positive whole number", "Write one, such as 8.")
    return int(text)


def names(text: str) -> tuple[str, ...]:
    """Parse names that are separated by spaces, commas or semicolons."""
    if not (found := tuple(re.findall(r"[^\s,;]+", text))):
        raise SettingError("no name is given", "Name at least one.")
    return found


def words(text: str) -> tuple[str, ...]:
    """Split arguments as a shell would."""
    try:
        return tuple(shlex.split(text))
    except ValueError as error:
        raise SettingError(f"can't split {text!r}: {error}", "Quote it as in a shell.") from None


def config_setting(text: str) -> str:
    """Check a setting for a build backend, which is written KEY=VALUE."""
    if "=" not in text.lstrip("="):
        raise SettingError(f"{text!r} is not a config setting", "Write KEY=VALUE.")
    return text


def git_ref(text: str) -> str:
    """Check the name of a branch, a tag or a commit."""
    if re.search(r"^[-+]|[\s\x00-\x1f~^:?*\[\\]|\.\.|@\{", text):
        raise SettingError(f"{text!r} is not a git ref", "Name a branch, a tag or a commit.")
    return text


def location(text: str) -> str | Path:
    """Parse a git URL, which stays text, or a local path."""
    if text.startswith("-"):
        raise SettingError(f"{text!r} is not a repository", "Give a git URL or a folder.")
    return text if re.match(r"\w[\w+.-]*://|[\w.-]+@[\w.-]+:", text) else Path(text)


def program(text: str) -> str | Path:
    """Parse a path, or a name to look up, which stays text."""
    return Path(text) if "/" in text else text


def one_of(*choices: str) -> Callable[[str], str]:
    """Return a parser that takes one of these words."""

    def parse(text: str) -> str:
        if text.strip().lower() not in choices:
            raise SettingError(f"{text!r} is not a choice", suggestion(text, choices))
        return text.strip().lower()

    return parse


def absolute(path: Path, base: Path) -> Path:
    """Make a path absolute, with ~ expanded."""
    # Links stay unresolved: a virtualenv's python is one.
    return Path(os.path.abspath(base / os.path.expanduser(path)))


def as_list(values: Iterable[T]) -> list[T]:
    """Take a lone string or path for a list of one, and not for a list of its letters."""
    if isinstance(values, str | Path):
        return [cast(T, values)] if values else []
    return list(values)
