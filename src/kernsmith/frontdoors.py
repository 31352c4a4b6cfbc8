"""The builds as nox sessions and invoke tasks."""

import argparse
import inspect
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from kernsmith.cli import parser as cli
from kernsmith.errors import KernsmithError, SettingError, suggestion
from kernsmith.lifecycle.execution import FAILED, INTERRUPTED, Recipe, execute
from kernsmith.recipes import RECIPES
from kernsmith.runtime.console import Console
from kernsmith.settings.options import Options, Request, dashed, declared

if TYPE_CHECKING:
    import nox
    from invoke.tasks import Task


class Door:
    """How a caller gives arguments and takes a failure. This one is plain Python."""

    venv: Path | None = None
    only_installs = False

    def __init__(self, caller: Any) -> None:
        self.caller, self.cwd = caller, Path.cwd()

    def flags(self, name: str, options: type[Options], in_session: bool) -> dict[str, Any]:
        return {}

    @contextmanager
    def ending(self, name: str) -> Iterator[None]:
        yield


class NoxDoor(Door):
    def __init__(self, session: "nox.Session", preset: Sequence[str] = ()) -> None:
        self.caller, self.cwd, self.preset = session, Path(session.invoked_from), preset
        self.only_installs = session._runner.global_config.install_only  # nox has no public way.
        if session.venv_backend != "none":
            self.venv = Path(session.virtualenv.location)

    def flags(self, name: str, options: type[Options], in_session: bool) -> dict[str, Any]:
        """The build is for the session's own Python if it is `in_session`, or names a Python."""
        try:
            flags = _parse(f"nox -s {name} --", options, [*self.preset, *self.caller.posargs])
        except SystemExit as stop:  # Left alone, this would end the later sessions too.
            (self.caller.error if stop.code else self.caller.skip)("nothing was built")
            raise
        if self.venv and (in_session or self.caller.python) and not flags["python"]:
            flags["python"] = str(self.venv)
        return flags

    @contextmanager
    def ending(self, name: str) -> Iterator[None]:
        try:
            yield
        except KernsmithError:
            self.caller.error(f"{name} failed")


class InvokeDoor(Door):
    def flags(self, name: str, options: type[Options], in_session: bool) -> dict[str, Any]:
        # invoke's own copy of what follows `--` has lost its quoting.
        words = sys.argv[sys.argv.index("--") + 1 :] if "--" in sys.argv else []
        flags = _parse(f"invoke {dashed(name)} --", options, words)
        return flags | {"dry_run": flags["dry_run"] or self.caller.config.run.dry or None}

    @contextmanager
    def ending(self, name: str) -> Iterator[None]:
        from invoke.exceptions import Exit

        try:
            yield
        except (KernsmithError, KeyboardInterrupt) as error:
            raise Exit(code=FAILED if isinstance(error, KernsmithError) else INTERRUPTED) from None


def door_of(caller: Any) -> Door:
    if caller is None:
        return Door(None)
    return NoxDoor(caller) if hasattr(caller, "posargs") else InvokeDoor(caller)


@contextmanager
def showing_errors() -> Iterator[None]:
    try:
        yield
    except KernsmithError as error:
        Console().error(error)
        raise


def _parse(command: str, options: type[Options], words: Sequence[str]) -> dict[str, Any]:
    parser = argparse.ArgumentParser(prog=command, allow_abbrev=False)
    cli.add_options(parser, options)
    return vars(parser.parse_args(cli.attach_values(words)))


def recipe_named(name: str) -> Recipe:
    if not (recipe := RECIPES.get(name.replace("-", "_"))):
        raise SettingError(f"there is no build {name!r}", suggestion(name, RECIPES))
    return recipe


def run_in_session(session: "nox.Session", build: str, preset: Sequence[str] = ()) -> None:
    """Run a built-in build in the session's virtualenv, with the arguments after `--`."""
    recipe, door = recipe_named(build), NoxDoor(session, preset)
    with door.ending(build):
        flags = door.flags(build, recipe.options, in_session=False)
        execute(
            recipe, Request(flags, door.cwd, session=door.venv, only_prepares=door.only_installs)
        )


def task(build: str) -> "Task[Any]":
    """An invoke task with the build's options as its flags."""
    from invoke.context import Context
    from invoke.tasks import Task

    recipe = recipe_named(build)
    options, helps = declared(recipe.options), {}
    defaults: dict[str, Any] = {}
    for name, spec in options.items():
        defaults[name], helps[name] = None if spec.metavar else False, cli.describe(spec)
        if not spec.metavar and spec.in_config:
            # invoke can't tell a typed value from a default, so "off" is a flag of its own.
            defaults[f"no_{name}"], helps[f"no_{name}"] = False, f"Turn --{dashed(name)} off"

    def body(context: Context, /, **given: Any) -> None:
        flags = {name: given.get(name) for name in options}
        for name, spec in options.items():
            if not spec.metavar:
                flags[name] = False if given.get(f"no_{name}") else flags[name] or None
        if context.config.run.dry:
            flags["dry_run"] = True
        with InvokeDoor(context).ending(build):
            execute(recipe, Request(flags, Path.cwd()))

    kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
    parameters = [inspect.Parameter(name, kind, default=value) for name, value in defaults.items()]
    body.__dict__["__signature__"] = inspect.Signature([inspect.Parameter("c", kind), *parameters])
    body.__name__, body.__doc__ = build, recipe.summary
    repeating = [name for name, spec in options.items() if spec.repeats]
    return Task(body, help=helps, iterable=repeating, auto_shortflags=False)
