"""Expand `[tool.kernsmith.matrix]` into cells, each a build or a session with values for its options."""

import itertools
import os
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from kernsmith.core import arch
from kernsmith.core.arch import Version
from kernsmith.core.errors import SettingError, origin, suggestion
from kernsmith.core.runtime import storage
from kernsmith.core.runtime.redact import redact
from kernsmith.core.settings import config
from kernsmith.core.settings.fields import declared
from kernsmith.core.settings.options import Option, Options, dashed
from kernsmith.core.settings.resolving import as_typed, config_keys, read_config
from kernsmith.recipes import OPTIONS_BY_NAME, RECIPES
from kernsmith.toolchain.python import torch_releases

WHERE = "tool.kernsmith.matrix"
_VERSIONS = ("cuda", "torch", "python")
_RUNNER = "runner"  # No option: a workflow reads it.
_SET_FOR_EACH_CELL = ("root", "output-dir", "work-dir", "report")
_SYNONYMS = {"cuda-version": "cuda", "session": "build"}
_NAMES_OF_PATHS = ("DIR", "FILE", "FOLDER", "PATH", "SOURCE", "URL")
_LIBRARIES = ("c-library", "cuda-library")
_LONGEST_NAME = 120

Value = str | bool | tuple[str, ...]
Values = dict[str, Value]  # By key. In a combination, "build" is one of them.


@dataclass(frozen=True)
class Cell:
    """One build or session, with the values that it runs with."""

    build: str
    is_session: bool
    values: Values  # Those of its axes, which make its name.
    added: Values = field(default_factory=dict)  # By `include`.
    name: str = ""

    @property
    def output_dir(self) -> str:
        """Where its results go, from the root."""
        return f"dist/{self.name}"

    @property
    def conflict(self) -> str | None:
        """Why its versions and its archs can't go together, or None if they can."""
        given = self.values | self.added
        cuda, torch, python = (_minor_release(given.get(key, "")) for key in _VERSIONS)
        if cuda and (lacking := _arch_lacking_in(cuda, given.get("arch", ""))):
            return f"CUDA {cuda} can't compile for {lacking.dotted}"
        return torch_releases.conflict(torch, cuda, python) if torch else None

    def overridden_by(self, typed: Sequence[str]) -> list[str]:
        """Return the axes in its name for which the `typed` words give a value of their own."""
        return [
            key
            for key in self.values
            if has_flag(typed, _option_for(key)) or has_flag(typed, f"no-{key}")
        ]

    def arguments(self, root: Path, typed: Sequence[str] = ()) -> list[str]:
        """Return the flags that give it its values, and an output folder of its own.

        An option among the `typed` words is left out, since a list's values would add up.
        Cells that differ only in their Python share a work folder, and so their compiles.
        """
        specs = declared(Options if self.is_session else RECIPES[self.build].options)
        words = ["--no-install"] if "install" in specs else []  # A cell only borrows its Python.
        for key, value in (self.values | self.added).items():
            option = _option_for(key)
            if key != _RUNNER and not has_flag(typed, option):
                words += _flags(option, value, specs.get(option.replace("-", "_")), root)
        work = re.sub(r"-python[^-]+", "", self.name)
        return [
            *words,
            f"--root={root}",
            f"--output-dir={root / self.output_dir}",
            f"--report={root / self.output_dir / 'report.json'}",
            f"--work-dir={root / '.kernsmith' / work}",
        ]


def has_flag(words: Sequence[str], option: str) -> bool:
    """Tell whether a command line gives an option, as `--option VALUE` or as `--option=VALUE`."""
    return any(word.partition("=")[0] == f"--{option}" for word in words)


def _option_for(key: str) -> str:
    return "cuda-version" if key == "cuda" else key


def _arch_lacking_in(cuda: Version, value: Value) -> arch.Arch | None:
    """Return an arch that only other CUDA versions have. A misspelt one is left to fail its cell."""
    try:
        archs = arch.parse(" ".join(value) if isinstance(value, tuple) else str(value))
    except SettingError:
        return None
    others = arch.SUPPORT.keys() - arch.available_in(cuda)
    return next((each for each in archs if each.name in others), None)


def _flags(option: str, value: Value, spec: Option | None, root: Path) -> list[str]:
    if isinstance(value, bool):
        return [f"--{option}" if value else f"--no-{option}"]
    texts = list(value) if isinstance(value, tuple) else [value]
    if spec and isinstance(value, tuple):
        texts = as_typed(spec, value)
    if spec and spec.metavar in _NAMES_OF_PATHS:
        # As anywhere in pyproject.toml, a relative path starts at the root.
        texts = [str(root / text) if os.path.exists(root / text) else text for text in texts]
    return [f"--{option}={text}" for text in texts]


def _minor_release(value: Value) -> Version | None:
    try:
        return Version.parse(str(value))
    except SettingError:
        return None


class Matrix:
    """The table of one project. Making one raises SettingError for a fault in it."""

    def __init__(self, root: Path) -> None:
        self._root = root
        self._settings = read_config(root, OPTIONS_BY_NAME)
        table = _with_usual_keys(self._settings.get("matrix", {}), WHERE)
        self._sessions = list(config.strings(table, "sessions", WHERE))
        builds = [_ready_made(name) for name in config.strings(table, "builds", WHERE)]
        if both := sorted(set(builds) & set(self._sessions)):
            raise SettingError(f"[{WHERE}] has {both[0]} as a build and as a session", "Keep one.")
        self._axes: dict[str, list[Value]] = {"build": [*builds, *self._sessions]}
        if "build" in table:
            raise SettingError(f"[{WHERE}] has a key 'build'", "Write builds, or sessions.")
        for key, items in table.items():
            if key not in ("builds", "sessions", "include", "exclude") and items != []:
                self._axes[key] = [_value(key, item) for item in config.as_list(items)]
        self._include = list(self._entries(table, "include"))
        self._exclude = list(self._entries(table, "exclude"))
        named = [*builds, *(str(entry["build"]) for entry in self._include if "build" in entry)]
        self._builds = [name for name in named if name not in self._sessions]
        self._check_keys()

    def _entries(self, table: config.Table, name: str) -> Iterator[Values]:
        for item in config.as_list(table.get(name, [])):
            entry = _with_usual_keys(item, f"{WHERE}.{name}")
            values = {key: _value(key, value) for key, value in entry.items()}
            if "session" in item and name == "include" and values["build"] not in self._sessions:
                self._sessions.append(str(values["build"]))
            if "build" in values and values["build"] not in self._sessions:
                values["build"] = _ready_made(str(values["build"]))
            if not values:
                raise SettingError(f"an entry of {name} in [{WHERE}] is empty", "Remove it.")
            yield values

    def _check_keys(self) -> None:
        known = {"build", "cuda", _RUNNER, *config_keys(Options), *self._options_of_builds()}
        for key in [*self._axes, *itertools.chain(*self._include)]:
            if key in _SET_FOR_EACH_CELL:
                raise SettingError(f"[{WHERE}] sets {key}", "Remove it: each cell has its own.")
            if key not in known and not self._sessions:  # Only a session knows its own options.
                choices = {*known, "builds", "sessions", "include", "exclude"} - {
                    "build",
                    *_SET_FOR_EACH_CELL,
                }
                problem = f"unknown key {key!r} in [{WHERE}]: none of its builds has that option"
                raise SettingError(problem, suggestion(key, choices))
        for entry in self._exclude:
            for key, value in entry.items():
                if value not in self._axes.get(key, []):
                    raise SettingError(
                        f"exclude in [{WHERE}] has {key} = {value!r}, which is on no axis",
                        "Spell the key and the value as the axis does.",
                    )

    def _options_of_builds(self) -> set[str]:
        return {key for build in self._builds for key in config_keys(RECIPES[build].options)}

    @cached_property
    def cells(self) -> list[Cell]:
        """Every cell, the impossible ones too."""
        distinct: dict[str, Cell] = {}
        for cell in self._combinations():
            used = self._without_unused(cell)
            distinct.setdefault(_identity(used), used)
        return _named(list(distinct.values()))

    def longer_names(self) -> list[Cell]:
        """Return each cell again under any name that also has a version which it doesn't use."""
        longer = {}
        for cell in self._combinations():
            used = self._without_unused(cell)
            if used.values != cell.values and set(cell.values) <= set(_VERSIONS):
                name = _name(cell, in_full=False)
                longer[name] = replace(used, name=name)
        return list(longer.values())

    def _combinations(self) -> list[Cell]:
        """Multiply the axes, drop what `exclude` matches, and then apply `include`, as GitHub does."""
        product = (
            dict(zip(self._axes, each, strict=True))
            for each in itertools.product(*self._axes.values())
        )
        originals = [
            self._cell(values)
            for values in product
            if not any(_matches(entry, values) for entry in self._exclude)
        ]
        new = []
        for entry in self._include:
            fitting = [
                cell for cell in originals if _matches(entry, {"build": cell.build, **cell.values})
            ]
            for cell in fitting:
                cell.added.update({key: entry[key] for key in entry if key not in self._axes})
            if not fitting:
                builds = [entry["build"]] if "build" in entry else self._axes["build"]
                new += [self._cell(entry | {"build": build}) for build in builds]
        return [*originals, *new]

    def _cell(self, combination: Values) -> Cell:
        build = str(combination["build"])
        keys = dict.fromkeys([*_VERSIONS, *self._axes, *combination])
        values = {key: combination[key] for key in keys if key in combination and key != "build"}
        return Cell(build, build in self._sessions, values)

    def _without_unused(self, cell: Cell) -> Cell:
        values = self._used(cell, cell.values)
        return replace(cell, values=values, added=self._used(cell, cell.added))

    def _used(self, cell: Cell, values: Values) -> Values:
        common = {"cuda", _RUNNER, *config_keys(Options)}
        if cell.is_session:
            # An option that a listed build declares is taken to be for that build.
            unused = self._options_of_builds() - common
            unused -= {
                key for entry in self._include if entry.get("build") == cell.build for key in entry
            }
        else:
            unused = values.keys() - common - config_keys(RECIPES[cell.build].options)
            unused |= self._unused_versions(cell)
        return {key: value for key, value in values.items() if key not in unused}

    def _unused_versions(self, cell: Cell) -> set[str]:
        if cell.build == "pytorch_cccl":  # It builds a torch of its own.
            return {"torch"}
        targets = config.table(self._settings.get("targets", {}), "tool.kernsmith.targets")
        tables = [
            config.table(table, f"tool.kernsmith.targets.{name}") for name, table in targets.items()
        ]
        names_targets = "target" in cell.values | cell.added | self._settings[dashed(cell.build)]
        uses_packages = any("requires" in table or "package:" in str(table) for table in tables)
        if cell.build == "build_ex":
            may_use_torch = names_targets or any("depends" in table for table in tables)
        elif cell.build == "build" and tables and not (self._root / "ex_engine").is_dir():
            may_use_torch = any(table.get("kind") not in _LIBRARIES for table in tables)
        else:
            may_use_torch = True
        return set() if uses_packages or may_use_torch else {"torch", "python"}


def _ready_made(name: str) -> str:
    build = name.replace("-", "_")
    if build not in RECIPES:
        fix = f"{suggestion(build, RECIPES)} A session of your own goes under `sessions`."
        raise SettingError(f"[{WHERE}] names no build: {build!r}", fix)
    return build


def _with_usual_keys(value: object, where: str) -> config.Table:
    table: config.Table = {}
    for key, item in config.table(value, where).items():
        usual = _SYNONYMS.get(dashed(key), dashed(key))
        if usual in table:
            raise SettingError(f"[{where}] in pyproject.toml sets {usual} twice", "Keep one.")
        if not re.fullmatch(r"[a-z][a-z0-9-]*", usual):
            raise SettingError(f"unknown key {key!r} in [{where}]", "Spell it as its flag.")
        table[usual] = item
    return table


def _value(key: str, item: Any) -> Value:
    if isinstance(item, bool) and key not in (*_VERSIONS, "build"):
        return item
    texts = config.strings({key: item}, key, WHERE)
    if key == "python" and not _minor_release(str(item)):
        raise SettingError(f"python in [{WHERE}] holds {item!r}", "Write a version, such as 3.12.")
    if key in _VERSIONS:
        with origin(f"{key} in [{WHERE}]"):
            Version.parse(str(item))
    return texts if isinstance(item, list) else texts[0].strip()


def _matches(entry: Mapping[str, Value], values: Mapping[str, Value]) -> bool:
    return all(entry[key] == values[key] for key in entry if key in values)


def _identity(cell: Cell) -> str:
    values = cell.values | cell.added
    if "cuda" in values:  # A toolkit is chosen by its minor release alone.
        values["cuda"] = str(_minor_release(values["cuda"]))
    return storage.digest(cell.build, sorted(values.items()))


def _name(cell: Cell, *, in_full: bool) -> str:
    """Return a name that suits a folder, a nox session and an artifact of GitHub's."""
    parts = [cell.build]
    for key, value in cell.values.items():
        if isinstance(value, bool):
            parts.append(key if value else f"no-{key}")
        elif key in _VERSIONS and not in_full:
            parts.append(f"{key}{_minor_release(value)}")
        else:
            text = redact(value if isinstance(value, str) else " ".join(value))
            text = re.sub(r"(://[^?\s]*)\?\S*", r"\1", text)  # A URL's query may be a token.
            parts.append(key + re.sub(r"[^A-Za-z0-9.]+", "_", text))
    return re.sub(r"[^\w.-]", "_", "-".join(parts))[:_LONGEST_NAME]


def _named(cells: list[Cell]) -> list[Cell]:
    """Give each its short name. Those that would share one get patch numbers, and then a hash."""
    short = Counter(_name(cell, in_full=False) for cell in cells)
    full = Counter(_name(cell, in_full=True) for cell in cells)
    named = []
    for cell in cells:
        name = _name(cell, in_full=False)
        if short[name] > 1:
            name = _name(cell, in_full=True)
            name += f"-{_identity(cell)[:6]}" if full[name] > 1 else ""
        named.append(replace(cell, name=name))
    return named


def possible_cells(matrix: Matrix, root: Path) -> list[Cell]:
    """Return the cells that can be built. Raises SettingError if there is none."""
    every = matrix.cells
    possible = [cell for cell in every if not cell.conflict]
    if not possible:
        raise SettingError(
            f"{root} declares no possible matrix cell",
            f"List builds or sessions, and versions that go together, under [{WHERE}].",
            details="\n".join(f"{cell.name}: {cell.conflict}" for cell in every),
        )
    return possible
