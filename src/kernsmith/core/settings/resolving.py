"""Settle each option from flags, variables and pyproject.toml, and remember which gave it."""

import os
import shlex
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from enum import Enum
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from kernsmith.core.errors import SettingError, origin, require_known
from kernsmith.core.settings import config
from kernsmith.core.settings.fields import declared, required, restated_defaults, word_for
from kernsmith.core.settings.options import (
    DEFAULT,
    Option,
    Options,
    SettingSource,
    dashed,
    variable,
)
from kernsmith.core.settings.values import absolute, words

AnyOptions = TypeVar("AnyOptions", bound=Options)


def config_keys(options: type[Options]) -> set[str]:
    """Return the keys that a build's table in pyproject.toml may hold."""
    return {dashed(name) for name, spec in declared(options).items() if spec.in_config}


def read_config(root: Path, builds: Mapping[str, type[Options]]) -> config.Table:
    """Read `[tool.kernsmith]`, and check every key, those of the other builds too."""
    known = {*config_keys(Options), "targets", "matrix", "projects", *map(dashed, builds)}
    settings = config.table(config.load(root), "tool.kernsmith", known)
    for build, options in builds.items():
        own = settings.get(dashed(build), {})
        settings[dashed(build)] = config.table(own, f"tool.kernsmith.{build}", config_keys(options))
    return settings


def find_root(flag: str | Path | None, cwd: Path) -> Path:
    """Return the tree to work in: the one that --root names, or the project that holds `cwd`."""
    if flag is None:
        return config.find_root(cwd)
    if not (root := absolute(Path(flag), cwd)).is_dir():
        raise SettingError(f"--root {root} is not a folder", "Name the tree to build.")
    return root


@dataclass(frozen=True)
class Invocation:
    """The flags, the folder and the keywords that a build was started with."""

    flags: Mapping[str, Any]
    cwd: Path  # Where the user stands. Paths in flags and variables start here.
    project: Path | None = None  # Where to look for the root, if not there.
    defaults: Mapping[str, Any] = field(default_factory=dict)

    @property
    def root(self) -> Path:
        """The tree to work in."""
        if self.flags.get("root") is None and self.project:
            return find_root(self.defaults.get("root"), self.project)
        return find_root(self.flags.get("root"), self.cwd)


class RawValue(NamedTuple):
    """One value for a setting, before it is parsed."""

    raw: Any
    source: SettingSource
    base: Path  # Where its relative paths start.


def resolve(
    build: str, options: type[AnyOptions], request: Invocation, builds: Mapping[str, type[Options]]
) -> AnyOptions:
    """Settle each option: a flag beats a variable, then comes pyproject.toml, then the default."""
    root = request.root
    settings = read_config(root, builds)
    defaults = from_keywords(options, restated_defaults(options) | dict(request.defaults))
    request = replace(request, defaults=defaults)
    values, origins = _settle(build, declared(options), request, settings, root)
    for name in required(options):
        if name not in values:
            raise SettingError(f"{build} needs --{dashed(name)}", "Pass it.")
    values["root"] = root
    return options(**values, origins=origins, pyproject=settings, started_in=request.cwd)


def derive(options: Options, wanted: type[AnyOptions], keywords: Mapping[str, Any]) -> AnyOptions:
    """Return the options that one step of a build takes, such as a wheel's.

    Those that the build has too keep their values. The others come from `keywords` and variables.
    """
    if isinstance(options, wanted) and not keywords:
        return options
    own = declared(type(options))
    specs = declared(wanted)
    shared = [name for name in specs if name in declared(Options) or own.get(name) is specs[name]]
    # A keyword gives way only to a flag that the user has typed.
    kept = [name for name in shared if name not in keywords or options.from_flag(name)]
    others = {name: spec for name, spec in specs.items() if name not in kept}
    request = Invocation(from_keywords(wanted, keywords), Path.cwd())
    values, origins = _settle("", others, request, {}, options.root)
    for name in kept:
        values[name] = getattr(options, name)
        origins[name] = options.origins[name]
    rest = {name: getattr(options, name) for name in ("pyproject", "started_in", "indexes")}
    return wanted(**values, **rest, origins=origins)


def _settle(
    build: str, specs: Mapping[str, Option], request: Invocation, settings: config.Table, root: Path
) -> tuple[dict[str, Any], dict[str, SettingSource]]:
    """Return the value of each option that is given anywhere, and where each one's came from."""
    values = {}
    origins = dict.fromkeys(specs, DEFAULT)
    for name, spec in specs.items():
        if given := next(_raw_values(build, name, spec, request, settings, root), None):
            origins[name] = given.source
            values[name] = _parse(spec, given)
    return values, origins


def report_path(build: str, request: Invocation) -> Path | None:
    """Settle --report alone, so that a run with other wrong settings still replaces the report."""
    spec = declared(Options)["report"]
    root = request.cwd
    settings = {}
    with suppress(SettingError):
        root = request.root
        settings = {dashed(key): value for key, value in config.load(root).items()}
    with suppress(SettingError, AttributeError):
        for given in _raw_values(build, "report", spec, request, settings, root):
            return Path(_parse(spec, given))
    return None


def _raw_values(
    build: str, name: str, spec: Option, request: Invocation, settings: config.Table, root: Path
) -> Iterator[RawValue]:
    """Yield each value that is given for one setting, the strongest first."""
    key = dashed(name)
    flag = request.flags.get(name)
    if flag not in (None, []):
        typed = f"--no-{key}" if flag is False else f"--{key}"
        yield RawValue(flag, SettingSource("flag", typed), request.cwd)
    for variable_name in spec.env:
        if os.environ.get(variable_name, "").strip() not in ("", *spec.env_unset):
            yield RawValue(os.environ[variable_name], variable(variable_name), request.cwd)
    tables = {f"tool.kernsmith.{build}": settings.get(dashed(build), {})}
    if name in declared(Options):  # Another key there may be a build's table, as `install` is.
        tables["tool.kernsmith"] = settings
    for where, table in tables.items():
        value = table.get(key)
        if value is None:
            continue
        if spec.metavar or not isinstance(value, bool):
            items = config.strings(table, key, where)
            value = as_typed(spec, items if isinstance(value, list) else items[0])
        yield RawValue(value, SettingSource("config", f"{key} in [{where}]"), root)
    if request.defaults.get(name) is not None:
        yield RawValue(request.defaults[name], SettingSource("config", f"the keyword {name}"), root)


def as_typed(spec: Option, value: Any) -> Any:
    """Return a value from TOML or Python as its flag would have it. A list's item is one argument."""
    if isinstance(value, Enum):
        return word_for(value)
    if type(value) not in (list, tuple):  # A version is a tuple too, and is written as one word.
        return value
    return [shlex.join(map(str, value))] if spec.parse is words else [*map(str, value)]


def from_keywords(options: type[Options], keywords: Mapping[str, Any]) -> dict[str, Any]:
    """Turn the API's keywords into flags."""
    known = declared(options)
    require_known("there is no option", keywords, known)
    return {name: as_typed(known[name], value) for name, value in keywords.items()}


def _parse(spec: Option, given: RawValue) -> Any:
    items = given.raw if isinstance(given.raw, list) else [str(given.raw)]
    with origin(given.source):
        if len(items) != 1 and not spec.repeats:
            raise SettingError(f"{len(items)} values are given", "Give one.")
        if not "".join(items).strip() and spec.parse is not words and not spec.may_be_empty:
            raise SettingError("the value is empty", "Give a value, or leave the setting out.")
        if spec.is_list:
            return tuple(_located(_parse_text(spec, item), given.base) for item in items)
        value = _parse_text(spec, " ".join(items))
    if spec.env_negated and given.source.kind == "variable":
        return not value
    return _located(value, given.base)


def _parse_text(spec: Option, text: str) -> Any:
    assert spec.parse
    try:
        return spec.parse(text)
    except ValueError as error:  # From int, or from a parser of the user's.
        form = {"N": "a whole number", "X": "a number"}.get(spec.metavar, spec.metavar)
        raise SettingError(f"can't read {text!r}: {error}", f"Give it as {form}.") from None


def _located(value: Any, base: Path) -> Any:
    return absolute(value, base) if isinstance(value, Path) else value
