"""Builds and commands as invoke tasks.

invoke's parser only gathers a task's flags. They are then spelled out again and parsed as the
command's are, so that both mean the same.
"""

import itertools
import sys
from collections.abc import Callable, Mapping
from typing import Any

from invoke.collection import Collection
from invoke.context import Context
from invoke.exceptions import Exit
from invoke.parser.argument import Argument
from invoke.parser.context import to_flag
from invoke.tasks import Task

from kernsmith import recipes
from kernsmith.builds.build import Build
from kernsmith.cli import callers, flags, parser
from kernsmith.core.settings.fields import declared
from kernsmith.core.settings.options import Option, Options, dashed

Run = Callable[[Context, list[str]], None]  # Takes the task's own flags, as words.
_BARE_WORD = "bare_word_"


def named(name: str) -> "Task[Any]":
    """Return the task for a ready-made build, or for a command such as doctor."""
    if name not in parser.TASK_COMMANDS:
        recipe = recipes.named(name)
        return _of_build(recipe.name, recipe.summary, recipe.run, recipe.options)
    summary, specs = parser.TASK_COMMANDS[name]

    def run(context: Context, words: list[str]) -> None:
        dry = ["--dry-run"] if context.config.run.dry and "dry_run" in specs else []
        if status := parser.main([name, *words, *dry, *callers.words_after_dashes()]):
            raise Exit(code=status)

    return _FlagsTask(name, summary, specs, run)


def of_function(function: Callable[[Build[Any]], None], options: type[Options]) -> "Task[Any]":
    """Return the task for a function that takes a `Build`."""
    name = options.command_name or function.__name__
    return _of_build(name, function.__doc__ or "", function, options)


def _of_build(
    name: str, summary: str, function: Callable[[Build[Any]], None], options: type[Options]
) -> "Task[Any]":
    def run(context: Context, words: list[str]) -> None:
        with callers.started(callers.InvokeCaller(context, words), name, options) as build:
            function(build)

    return _FlagsTask(name, summary, declared(options), run)


class _FlagsTask(Task[Any]):
    """A task whose flags come from declared options, and not from a function's signature."""

    def __init__(self, name: str, summary: str, specs: Mapping[str, Option], run: Run) -> None:
        def body(context: Context, /, **given: Any) -> None:
            if self._valueless:
                raise Exit(f"{self._valueless} needs a value", code=2)
            run(context, _as_words(specs, given))

        body.__name__ = name
        body.__doc__ = summary
        super().__init__(body, positional=[])
        self._specs = specs
        self._valueless = ""  # A flag that was typed without its value, which invoke lets pass.

    def get_arguments(self, ignore_unknown_help: Any = None) -> list[Argument]:
        """Return the flags, after a positional for each bare word on this command line."""
        arguments = []
        for name, spec in self._specs.items():
            names = [dashed(name), *filter(None, [spec.short.lstrip("-")])]
            text = flags.describe(spec)
            if spec.metavar:
                kind = list if spec.repeats else str
                if spec.repeats:  # invoke's help shows no value for a list.
                    text = f"Takes {spec.metavar}. {text}"
                arguments.append(_argument(name, names, kind=kind, help=text))
                continue
            arguments.append(_switch(name, text))
            if spec.in_config:
                # invoke can't tell a typed value from a default, so "off" is a flag.
                arguments.append(_switch(f"no_{name}", f"Turn --{dashed(name)} off"))
        # invoke has no optional positional, so the task gets exactly as many as were typed.
        collection = sys._getframe(1).f_locals.get("self")  # invoke tells a task of no others.
        typed = _words_of(self, collection) if isinstance(collection, Collection) else []
        names = [
            f"{_BARE_WORD}{number}" for number in range(self._scan(typed, arguments, collection))
        ]
        return [*(Argument(name, positional=True) for name in names), *arguments]

    def _scan(self, typed: list[str], arguments: list[Argument], collection: Any) -> int:
        """Count the task's words that are neither its flags nor their values, up to the next task."""
        known = {to_flag(name): argument for argument in arguments for name in argument.names}
        words = iter(typed)
        others = []
        for word in words:
            if word in known and known[word].takes_value:
                if next(words, word) in known:
                    self._valueless = word
            elif _is_task(word, collection):
                break
            elif word.partition("=")[0] not in known:
                others.append(word)
        # invoke's own flags count too if a bare word follows: its parser would take them for one.
        while others and others[-1].startswith("-"):
            others.pop()
        return len(others) if any(spec.positional for spec in self._specs.values()) else 0


def _is_task(word: str, collection: Collection) -> bool:
    try:
        return bool(word) and word in collection
    except ValueError:  # It names a collection that has no default task.
        return False


def _words_of(task: "Task[Any]", collection: Collection) -> list[str]:
    """Return the command line from the task's name up to `--`, or nothing if it isn't named."""
    typed = list(itertools.takewhile(lambda word: word != "--", sys.argv[1:]))
    for index, word in enumerate(typed):
        if _is_task(word, collection) and collection[word] is task:
            return typed[index + 1 :]
    return []


def _switch(name: str, text: str) -> Argument:
    return _argument(name, [dashed(name)], kind=bool, help=text)


def _argument(name: str, flag_names: list[str], **more: Any) -> Argument:
    # invoke makes the keyword an alias of the flag, and loops for ever if they are the same.
    return Argument(names=flag_names, attr_name=None if name in flag_names else name, **more)


def _as_words(specs: Mapping[str, Option], given: Mapping[str, Any]) -> list[str]:
    """Spell a task's keywords as the command's flags. None stands for one that wasn't given."""
    words = []
    switches = []
    for name, value in given.items():
        if name.startswith(_BARE_WORD):
            words.append("--dry-run" if value in ("--dry", "-R") else value)
        elif value is True:
            switches.append(f"--{dashed(name)}")
        elif value is False and name in specs and specs[name].in_config:
            switches.append(f"--no-{dashed(name)}")
        elif value is not None and value is not False:
            values = value if isinstance(value, list | tuple) else [value]
            words += [f"--{dashed(name)}={item}" for item in values]
    # Of a switch and its negation, the last one typed wins.
    places = {word: place for place, word in enumerate(sys.argv)}
    return words + sorted(switches, key=lambda switch: places.get(switch, -1))
