"""Read the options that a class declares, whether with `option()` or as plain typed fields."""

import dataclasses
import types
import typing
from collections.abc import Callable, Sequence
from dataclasses import replace
from enum import Enum
from functools import cache
from pathlib import Path
from typing import Any, cast

from kernsmith.core.errors import SettingError, suggestion
from kernsmith.core.settings.options import Option, Options
from kernsmith.core.settings.values import boolean

_METAVARS: dict[type, str] = {int: "N", float: "X", Path: "PATH"}
_TAKEN = {
    *dir(Options),
    "origins",
    "pyproject",
    "started_in",
    "indexes",
    "target_is_complete",
    "help",
}


def declared(options: type[Options]) -> dict[str, Option]:
    """Return the declaration of each option of a class, by its name.

    A plain field with the name of an inherited option keeps that option's declaration.
    Raises SettingError for a class whose fields can't be flags.
    """
    _check_class(options)
    return _declared(cast(type, options))  # mypy takes the narrower type for unhashable.


@cache
def _declared(options: type[Options]) -> dict[str, Option]:
    parents = [parent for parent in reversed(options.__bases__) if issubclass(parent, Options)]
    inherited = {name: spec for parent in parents for name, spec in declared(parent).items()}
    parents_fields = {field for parent in parents for field in dataclasses.fields(parent)}
    specs = {}
    for field in dataclasses.fields(options):
        spec = field.metadata.get("option")
        if "option" in field.metadata and not spec:
            continue
        if field in parents_fields:
            spec = inherited[field.name]
        elif parents and field.name in _TAKEN and field.name not in inherited:
            problem = f"{options.__name__}.{field.name} has a name that kernsmith uses itself"
            raise SettingError(problem, "Rename that field.")
        spec = spec or inherited.get(field.name)
        specs[field.name] = spec if spec and spec.parse else _from_type(options, field, spec)
    return specs


def restated_defaults(options: type[Options]) -> dict[str, Any]:
    """Return the defaults that a class gives to the options of every build, as plain fields."""
    fields = [field for field in dataclasses.fields(options) if not field.metadata]
    common = declared(Options)
    return {field.name: _default_of(field) for field in fields if field.name in common}


def required(options: type[Options]) -> list[str]:
    """Return the names of the options that have no default."""
    fields = dataclasses.fields(options)
    return [field.name for field in fields if _default_of(field) is dataclasses.MISSING]


def _default_of(field: "dataclasses.Field[Any]") -> Any:
    if field.default_factory is dataclasses.MISSING:
        return field.default
    return field.default_factory()


def _check_class(options: type[Options]) -> None:
    fix = "Write a class derived from kernsmith.Options, under @dataclass(frozen=True)."
    if not (isinstance(options, type) and issubclass(options, Options)):
        raise SettingError(f"{options!r} is not a class of options", fix)
    own = vars(options)
    if "__dataclass_fields__" in own:
        return
    for name in {*own, *getattr(options, "__annotations__", ())}:
        is_constant = name.startswith("_") or name in ("command_name", "unsafe_characters")
        is_method = callable(own.get(name)) or isinstance(own.get(name), property)
        if not is_constant and not is_method:
            raise SettingError(f"{options.__name__} is no dataclass, so {name} is no flag", fix)


def _from_type(options: type, field: "dataclasses.Field[Any]", spec: Option | None) -> Option:
    """Complete a declaration, or make one, from the field's type."""
    where = f"{options.__name__}.{field.name}"
    kind = _without_none(_type_of(options, field))
    is_list = (typing.get_origin(kind) or kind) in (tuple, list, Sequence)
    if is_list:
        kind = next(iter(typing.get_args(kind)), str)
    metavar, parse = _parser_of(kind, where)
    if not spec:
        default = _default_of(field)
        has_default = default not in (dataclasses.MISSING, None, "", (), [])
        text = f"Default: {default}" if has_default else ""
        spec = Option(field.metadata.get("help", text), metavar, parse, may_be_empty=kind is str)
    return replace(spec, parse=parse, repeats=spec.repeats or is_list, is_list=is_list)


def _type_of(options: type, field: "dataclasses.Field[Any]") -> Any:
    """Return a field's type, which `from __future__ import annotations` leaves as text."""
    if not isinstance(field.type, str):
        return field.type
    # Not every nox keeps its noxfile in sys.modules, where typing looks for these names.
    usual = {**vars(typing), "Path": Path, "Sequence": Sequence}
    holder = type("Holder", (), {"__annotations__": {field.name: field.type}})
    holder.__module__ = options.__module__
    try:
        return typing.get_type_hints(holder, localns=usual)[field.name]
    except NameError as error:
        problem = f"the type of {options.__name__}.{field.name} can't be read: {error}"
        raise SettingError(problem, "Import that name at the top of the file.") from None


def _without_none(kind: Any) -> Any:
    if typing.get_origin(kind) not in (typing.Union, types.UnionType):
        return kind
    others = [each for each in typing.get_args(kind) if each is not type(None)]
    return str if str in others else others[0]


def _parser_of(kind: Any, where: str) -> tuple[str, Callable[[str], Any]]:
    """Return the metavar and the parser for a type. An on/off flag has no metavar."""
    if kind is bool:
        return "", boolean
    if kind is str:
        return "TEXT", str
    if typing.get_origin(kind) is typing.Literal:
        return _choice_among({str(choice): choice for choice in typing.get_args(kind)})
    if isinstance(kind, type) and issubclass(kind, Enum):
        return _choice_among({word_for(member): member for member in kind})
    if kind in _METAVARS:
        return _METAVARS[kind], kind
    raise SettingError(
        f"{where} has the type {kind}, which no flag can give",
        "Use str, int, float, bool, Path, a Literal, an Enum or a tuple of one of those, "
        "or give kernsmith.option() a parser.",
    )


def word_for(member: Enum) -> str:
    """Return what a user types for a member: its value if that is text, and otherwise its name."""
    return member.value if isinstance(member.value, str) else member.name.lower()


def _choice_among(choices: dict[str, Any]) -> tuple[str, Callable[[str], Any]]:
    def parse(text: str) -> Any:
        if text not in choices:
            raise SettingError(f"{text!r} is not a choice", suggestion(text, choices))
        return choices[text]

    return "|".join(choices), parse
