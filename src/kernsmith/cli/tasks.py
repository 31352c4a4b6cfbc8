"""Builds and commands as invoke tasks.

invoke's parser only gathers a task's flags. They are then spelled out again and parsed as the
command's are, so that both mean the same.
"""

import sys
from collections.abc import Callable, Mapping
from typing import Any

from invoke.context import Context
from invoke.exceptions import Exit
from invoke.parser.argument import Argument
from invoke.tasks import Task

from kernsmith import recipes
from kernsmith.builds.build import Build
from kernsmith.cli import callers, flags, parser
from kernsmith.core.settings.fields import declared
from kernsmith.core.settings.options import Option, Options, dashed

Run = Callable[[Context, list[str]], None]  # Takes the task's own flags, as words.
_TASK_NAMES: set[str] = set()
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
            run(context, _as_words(given))

        body.__name__ = name
        body.__doc__ = summary
        super().__init__(body, positional=[])
        self._specs = specs
        _TASK_NAMES.add(dashed(name))

    def get_arguments(self, ignore_unknown_help: Any = None) -> list[Argument]:
        """Return the flags, after a positional for each bare word on this command line."""
        arguments = []
        for name, spec in self._specs.items():
            names = [dashed(name), *filter(None, [spec.short.lstrip("-")])]
            text = flags.describe(spec)
            if spec.metavar:
                kind = list if spec.repeats else str
                arguments.append(_argument(name, names, kind=kind, help=text))
                continue
            arguments.append(_switch(name, text))
            if (
                spec.in_config
            ):  # invoke can't tell a typed value from a default, so "off" is a flag.
                arguments.append(_switch(f"no_{name}", f"Turn --{dashed(name)} off"))
        # invoke has no optional positional, so the task gets exactly as many as were typed.
        names = [f"{_BARE_WORD}{number}" for number in range(self._count_bare_words(arguments))]
        return [*(Argument(name, positional=True) for name in names), *arguments]

    def _count_bare_words(self, arguments: list[Argument]) -> int:
        """Count the words after the task's name that are neither its flags nor their values."""
        typed = sys.argv[1 : len(sys.argv) - len(callers.words_after_dashes())]
        if dashed(self.name) not in typed or not any(
            spec.positional for spec in self._specs.values()
        ):
            return 0
        known = {name: argument for argument in arguments for name in argument.names}
        words = iter(typed[typed.index(dashed(self.name)) + 1 :])
        others = []
        for word in words:
            flag, has_value, _ = word.lstrip("-").partition("=")
            if word in _TASK_NAMES:
                break
            if not word.startswith("-") or flag not in known:
                others.append(word)
            elif known[flag].takes_value and not has_value:
                next(words, None)
        # invoke's own flags count too if a bare word follows: its parser would take them for one.
        while others and others[-1].startswith("-"):
            others.pop()
        return len(others)


def _switch(name: str, text: str) -> Argument:
    return _argument(name, [dashed(name)], kind=bool, default=False, help=text)


def _argument(name: str, flag_names: list[str], **more: Any) -> Argument:
    # invoke makes the keyword an alias of the flag, and loops for ever if they are the same.
    return Argument(names=flag_names, attr_name=None if name in flag_names else name, **more)


def _as_words(given: Mapping[str, Any]) -> list[str]:
    """Spell a task's keywords as the command's flags."""
    words = []
    for name, value in given.items():
        if name.startswith(_BARE_WORD):
            words.append("--dry-run" if value in ("--dry", "-R") else value)
        elif value is True:
            words.append(f"--{dashed(name)}")
        elif value is not None and value is not False:
            values = value if isinstance(value, list | tuple) else [value]
            words += [f"--{dashed(name)}={item}" for item in values]
    return words
