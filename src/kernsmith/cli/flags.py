"""A build's options as flags. The command, nox and invoke all parse them here."""

import argparse
from collections.abc import Sequence
from typing import Any

from kernsmith.core.settings.fields import declared
from kernsmith.core.settings.options import Option, Options, dashed

_GROUPS = ("common options", "options of this build", "tools and speed", "folders and output")
_COMMON = ("arch", "python", "output_dir", "dry_run", "check", "repair", "ref", "target")
_OUTPUT = ("root", "work_dir", "verbose", "report")
_BARE_WORDS = "_bare_words"


def parse(
    program: str, options: type[Options], words: Sequence[str], more_usage: str = "", **layout: Any
) -> dict[str, Any]:
    """Return the text that the words give each option, and None for one that they don't.

    Like argparse, it exits with status 2 for words that it can't read, and 0 after --help.
    """
    specs = declared(options)
    positionals = {name: spec for name, spec in specs.items() if spec.positional}
    shown = "".join(f" [{spec.metavar}{'...' * spec.repeats}]" for spec in positionals.values())
    usage = f"%(prog)s [options]{shown}{more_usage}"
    parser = argparse.ArgumentParser(prog=program, usage=usage, allow_abbrev=False, **layout)
    _add_flags(parser, specs)
    if positionals:
        name, first = next(iter(positionals.items()))
        text = f"{first.help} (or --{dashed(name)})"
        parser.add_argument(_BARE_WORDS, nargs="*", metavar=first.metavar, help=text)
    given = vars(parser.parse_intermixed_args(_attach_values(words)))
    # An empty word is what a script makes of an unset "$1".
    for word in filter(None, given.pop(_BARE_WORDS, ())):
        free = [name for name, spec in positionals.items() if spec.repeats or given[name] is None]
        if not free:
            parser.error(f"{word!r} is one {first.metavar} too many")
        repeats = positionals[free[0]].repeats
        given[free[0]] = [*(given[free[0]] or ()), word] if repeats else word
    return given


def describe(spec: Option) -> str:
    """Return an option's help, with its variables."""
    variables = [f"{name}=false" if spec.env_negated else name for name in spec.env]
    return spec.help + (f" [{', '.join(variables)}]" if variables else "")


def _add_flags(parser: argparse.ArgumentParser, specs: dict[str, Option]) -> None:
    """Add the flags in groups, with the common ones first.

    Every default is None, so that a flag that wasn't typed lets the environment speak.
    """
    groups = {title: parser.add_argument_group(title) for title in _GROUPS}
    for name in sorted(specs, key=lambda name: (name in declared(Options), name not in _COMMON)):
        spec = specs[name]
        group = groups[_group_of(name, spec)]
        flag = f"--{dashed(name)}"
        text = argparse.SUPPRESS if spec.positional else describe(spec).replace("%", "%%")
        names = filter(None, [spec.short, flag])
        if spec.metavar:
            action: Any = "append" if spec.repeats else "store"
            group.add_argument(*names, action=action, metavar=spec.metavar, help=text)
        else:
            can_negate = spec.in_config and not name.startswith("no_")
            action = argparse.BooleanOptionalAction if can_negate else "store_true"
            group.add_argument(*names, action=action, default=None, help=text)


def _group_of(name: str, spec: Option) -> str:
    common, own, tools, output = _GROUPS
    if name in _COMMON or spec.short in ("-r", "-e"):
        return common
    if name not in declared(Options):
        return own
    return output if name in _OUTPUT else tools


def _attach_values(arguments: Sequence[str]) -> list[str]:
    """Join `--cmake-args -DX=1` into one word, since argparse would take the value for a flag."""
    joined = []
    words = iter(arguments)
    for word in words:
        takes_flags = word.startswith("--") and word.endswith("-args") and "=" not in word
        joined.append(f"{word}={next(words, '')}" if takes_flags else word)
    return joined
