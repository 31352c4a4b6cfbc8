"""Settle each option from flags, variables and pyproject.toml, and remember which gave it."""

import os
import shlex
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from kernsmith.core.errors import SettingError, origin, suggestion
from kernsmith.core.settings import config
from kernsmith.core.settings.options import (
    DEFAULT,
    Option,
    Options,
    Source,
    dashed,
    declared,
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
class Request:
    """What a front door was asked for."""

    flags: Mapping[str, Any]
    cwd: Path  # Where the user stands. Paths in flags and variables start here.
    project: Path | None = None  # Where to look for the root, if not there.
    defaults: Mapping[str, Any] = field(default_factory=dict)
    session: Path | None = None  # The virtualenv of the nox session, if there is one.
    only_prepares: bool = False  # As under nox's --install-only.

    @property
    def root(self) -> Path:
        """The tree to work in."""
        if self.flags.get("root") is None and self.project:
            return find_root(self.defaults.get("root"), self.project)
        return find_root(self.flags.get("root"), self.cwd)


class Offer(NamedTuple):
    """One value for a setting, before it is parsed."""

    raw: Any
    source: Source
    base: Path  # Where its relative paths start.


def resolve(
    build: str, options: type[AnyOptions], request: Request, builds: Mapping[str, type[Options]]
) -> AnyOptions:
    """Settle each option: a flag beats a variable, then comes pyproject.toml, then the default."""
    root = request.root
    settings = read_config(root, builds)
    values: dict[str, Any] = {}
    sources = dict.fromkeys(declared(options), DEFAULT)
    for name, spec in declared(options).items():
        if offer := next(_offers(build, name, spec, request, settings, root), None):
            sources[name] = offer.source
            values[name] = _parse(spec, offer)
    values["root"] = root
    return options(**values, sources=sources, config=settings, started_in=request.cwd)


def report_path(build: str, request: Request) -> Path | None:
    """Settle --report alone, so that a run with other wrong settings still replaces the report."""
    spec = declared(Options)["report"]
    root = request.cwd
    settings = {}
    with suppress(SettingError):
        root = request.root
        settings = {dashed(key): value for key, value in config.load(root).items()}
    with suppress(SettingError, AttributeError):
        for offer in _offers(build, "report", spec, request, settings, root):
            return Path(_parse(spec, offer))
    return None


def _offers(
    build: str, name: str, spec: Option, request: Request, settings: config.Table, root: Path
) -> Iterator[Offer]:
    """Yield each value that is given for one setting, the strongest first."""
    key = dashed(name)
    flag = request.flags.get(name)
    if flag not in (None, []):
        typed = f"--no-{key}" if flag is False else f"--{key}"
        yield Offer(flag, Source("flag", typed), request.cwd)
    for variable_name in spec.env:
        if os.environ.get(variable_name, "").strip():
            yield Offer(os.environ[variable_name], variable(variable_name), request.cwd)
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
        yield Offer(value, Source("config", f"{key} in [{where}]"), root)
    if request.defaults.get(name) is not None:
        yield Offer(request.defaults[name], Source("config", f"the keyword {name}"), root)


def as_typed(spec: Option, value: Any) -> Any:
    """Return a value from TOML or Python as its flag would have it. A list's item is one argument."""
    if not isinstance(value, list | tuple):
        return value
    return [shlex.join(map(str, value))] if spec.parse is words else [*map(str, value)]


def from_keywords(options: type[Options], keywords: Mapping[str, Any]) -> dict[str, Any]:
    """Turn the API's keywords into flags."""
    known = declared(options)
    for name in keywords.keys() - known.keys():
        raise SettingError(f"there is no option {name!r}", suggestion(name, known))
    return {name: as_typed(known[name], value) for name, value in keywords.items()}


def _parse(spec: Option, offer: Offer) -> Any:
    items = offer.raw if isinstance(offer.raw, list) else [str(offer.raw)]
    with origin(offer.source):
        if len(items) != 1 and not spec.repeats:
            raise SettingError(f"{len(items)} values are given", "Give one.")
        if not "".join(items).strip() and spec.parse is not words:
            raise SettingError("the value is empty", "Give a value, or leave the setting out.")
        if spec.is_list:
            return tuple(_located(spec.parse(item), offer.base) for item in items)
        value = spec.parse(" ".join(items))
    if spec.env_negated and offer.source.kind == "variable":
        return not value
    return _located(value, offer.base)


def _located(value: Any, base: Path) -> Any:
    return absolute(value, base) if isinstance(value, Path) else value
