"""Read `[tool.kernsmith]` from pyproject.toml, and find the project that holds a folder."""

import codecs
import difflib
import re
import sys
from collections.abc import Collection, Mapping
from functools import lru_cache
from pathlib import Path
from typing import Any

from kernsmith.core import limits
from kernsmith.core.errors import SettingError, suggestion

Table = dict[str, Any]
WRITE_STRINGS = "Write a string, or a list of strings, each on one line and not empty."
_LONG_DOTTED_KEY = rf"""(?m)(^|[\[{{,])[ \t]*([\w"'-]+[ \t]*\.[ \t]*){{{limits.NESTING}}}"""
_PROJECT_MARKS = ("ex_engine/csrc", "ex_engine/xllm_kernels", "ci/install_cccl.sh")


def read_toml(path: Path) -> Table:
    """Read a TOML file. Callers share the result, so they must not change it."""
    return _parsed(path, limits.read_metadata(path))


@lru_cache(maxsize=8)
def _parsed(path: Path, data: bytes) -> Table:
    if sys.version_info >= (3, 11):
        import tomllib
    else:
        import tomli as tomllib

    is_utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        # Floats stay text, or `cuda-version = 12.10` would read as 12.1.
        text = data.decode("utf-16" if is_utf16 else "utf-8-sig")
        if re.search(_LONG_DOTTED_KEY, text):  # tomllib takes memory by the square of its length.
            raise limits.too_deep(path)
        document = tomllib.loads(text, parse_float=str)
    except RecursionError:
        raise limits.too_deep(path) from None
    except UnicodeDecodeError as error:
        raise SettingError(f"{path} is not UTF-8: {error}", "Save it as UTF-8.") from None
    except tomllib.TOMLDecodeError as error:
        raise SettingError(f"{path} is not valid TOML: {error}", "Correct that line.") from None
    if _depth(document) > limits.NESTING:
        raise limits.too_deep(path)
    return document


def _depth(document: Table) -> int:
    depth = 0
    level: list[Any] = [document]
    while level:
        depth += 1
        groups = (each.values() if isinstance(each, dict) else each for each in level)
        level = [item for group in groups for item in group if isinstance(item, dict | list)]
    return depth


def load(root: Path) -> Table:
    """Return the project's `[tool.kernsmith]` table, which is empty if it has none."""
    path = root / "pyproject.toml"
    if not path.is_file():
        return {}
    document = read_toml(path)
    names = list(document)
    for outer, value in document.items():
        if isinstance(value, dict):
            names += [f"{outer}.{inner}" for inner in value]
    for name in names:
        near = difflib.get_close_matches(name.lower(), ["tool.kernsmith", "kernsmith"], cutoff=0.9)
        if near and name != "tool.kernsmith":
            raise SettingError(f"{path} has a table [{name}]", "Name it [tool.kernsmith].")
    if "tool.kernsmith" not in names:
        return {}
    return table(document["tool"]["kernsmith"], "tool.kernsmith")


def table(value: object, where: str, known: Collection[str] | None = None) -> Table:
    """Check that `value` is a table. With `known`, check its keys too, which may use _ for -."""
    if not isinstance(value, dict):
        raise SettingError(f"{where} in pyproject.toml must be a table", f"Write [{where}].")
    if known is None:
        return value
    checked: Table = {}
    for key, item in value.items():
        name = key.replace("_", "-")
        if name not in known:
            raise SettingError(
                f"unknown key {key!r} in [{where}] of pyproject.toml", suggestion(name, known)
            )
        if name in checked:
            raise SettingError(f"[{where}] in pyproject.toml sets {name} twice", "Keep one.")
        checked[name] = item
    return checked


def as_list(value: Any) -> list[Any]:
    """Return a list as it is, and a single value as a list of one."""
    return value if isinstance(value, list) else [value]


def is_one_line(item: object) -> bool:
    """Tell whether a value is a number, or text on one line that isn't blank."""
    return type(item) in (str, int) and bool(str(item).strip()) and str(item).isprintable()


def strings(values: Mapping[str, Any], key: str, where: str) -> tuple[str, ...]:
    """Return the value of a key as a tuple of one-line strings, or refuse it."""
    items = as_list(values.get(key, []))
    for item in items:
        if not is_one_line(item):
            problem = f"{key} in [{where}] of pyproject.toml holds {item!r}"
            raise SettingError(problem, WRITE_STRINGS)
    return tuple(map(str, items))


def find_root(start: Path) -> Path:
    """Return the nearest project that holds `start`, within its git checkout; else `start`."""
    for folder in (start, *start.parents):
        if any((folder / mark).exists() for mark in _PROJECT_MARKS) or load(folder):
            return folder
        if (folder / ".git").exists():
            break
    return start
