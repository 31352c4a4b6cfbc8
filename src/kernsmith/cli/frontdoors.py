"""The builds as nox sessions and invoke tasks."""

import argparse
import inspect
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from kernsmith.builds.execution import EXIT_FAILED, EXIT_INTERRUPTED, execute
from kernsmith.builds.recipe import Recipe
from kernsmith.cli import parser as cli
from kernsmith.core.errors import KernsmithError, SettingError, suggestion
from kernsmith.core.runtime.console import Console
from kernsmith.core.settings.options import Option, Options, dashed, declared
from kernsmith.core.settings.resolving import Request
from kernsmith.recipes import RECIPES

if TYPE_CHECKING:
    import nox
    from invoke.tasks import Task


class Door:
    """How a caller gives arguments and takes a failure. This one is plain Python."""

    venv: Path | None = None
    only_installs = False

    def __init__(self, caller: Any) -> None:
        self.caller = caller
        self.cwd = Path.cwd()

    def flags(self, name: str, options: type[Options], *, in_session: bool) -> dict[str, Any]:
        """Return the options that the caller's command line gives."""
        return {}

    @contextmanager
    def ending(self, name: str) -> Iterator[None]:
        """Turn a failure of the block into the caller's own way of failing."""
        yield


class NoxDoor(Door):
    """A nox session, whose arguments follow `--`."""

    def __init__(self, session: "nox.Session", preset: Sequence[str] = ()) -> None:
        self.caller = session
        self.cwd = Path(session.invoked_from)
        self.preset = preset
        self.only_installs = session._runner.global_config.install_only  # nox has no public way.
        if session.venv_backend != "none":
            self.venv = Path(session.virtualenv.location)

    def flags(self, name: str, options: type[Options], *, in_session: bool) -> dict[str, Any]:
        """Parse the arguments. The build is for the session's Python if it is `in_session`, or
        names one.
        """
        try:
            flags = _parse(f"nox -s {name} --", options, [*self.preset, *self.caller.posargs])
        except SystemExit as stop:  # Left alone, this would end the later sessions too.
            if stop.code:
                self.caller.error("nothing was built")
            self.caller.skip("nothing was built")
            raise
        if self.venv and (in_session or self.caller.python) and not flags["python"]:
            flags["python"] = str(self.venv)
        return flags

    @contextmanager
    def ending(self, name: str) -> Iterator[None]:
        """Fail the session, and let the later ones run."""
        try:
            yield
        except KernsmithError:
            self.caller.error(f"{name} failed")


class InvokeDoor(Door):
    """An invoke task of the user's, whose arguments follow `--`."""

    def flags(self, name: str, options: type[Options], *, in_session: bool) -> dict[str, Any]:
        """Parse the arguments, and honour invoke's own --dry."""
        # invoke's own copy of what follows `--` has lost its quoting.
        words = sys.argv[sys.argv.index("--") + 1 :] if "--" in sys.argv else []
        flags = _parse(f"invoke {dashed(name)} --", options, words)
        return flags | {"dry_run": flags["dry_run"] or self.caller.config.run.dry or None}

    @contextmanager
    def ending(self, name: str) -> Iterator[None]:
        """Exit with kernsmith's status, and without a traceback."""
        from invoke.exceptions import Exit

        try:
            yield
        except KernsmithError:
            raise Exit(code=EXIT_FAILED) from None
        except KeyboardInterrupt:
            raise Exit(code=EXIT_INTERRUPTED) from None


def door_of(caller: Any) -> Door:
    """Return the door for a nox session, an invoke context, or None."""
    if caller is None:
        return Door(None)
    return NoxDoor(caller) if hasattr(caller, "posargs") else InvokeDoor(caller)


@contextmanager
def showing_errors() -> Iterator[None]:
    """Print an error that arises before a build has its own console."""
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
    """Return a built-in build, by its name with dashes or with underscores."""
    if not (recipe := RECIPES.get(name.replace("-", "_"))):
        raise SettingError(f"there is no build {name!r}", suggestion(name, RECIPES))
    return recipe


def run_in_session(session: "nox.Session", build: str, preset: Sequence[str] = ()) -> None:
    """Run a built-in build in the session's virtualenv, with the arguments after `--`."""
    recipe = recipe_named(build)
    door = NoxDoor(session, preset)
    with door.ending(build):
        flags = door.flags(build, recipe.options, in_session=False)
        request = Request(flags, door.cwd, session=door.venv, only_prepares=door.only_installs)
        execute(recipe, request)


def _task_flags(options: dict[str, Option]) -> dict[str, tuple[bool | None, str]]:
    """Return the default and the help of each of a task's flags."""
    flags: dict[str, tuple[bool | None, str]] = {}
    for name, spec in options.items():
        flags[name] = None if spec.metavar else False, cli.describe(spec)
        if not spec.metavar and spec.in_config:
            # invoke can't tell a typed value from a default, so "off" is a flag of its own.
            flags[f"no_{name}"] = False, f"Turn --{dashed(name)} off"
    return flags


def task(build: str) -> "Task[Any]":
    """Return an invoke task with the build's options as its flags."""
    from invoke.context import Context
    from invoke.tasks import Task

    recipe = recipe_named(build)
    options = declared(recipe.options)

    def body(context: Context, /, **given: Any) -> None:
        flags = {name: given.get(name) for name in options}
        for name, spec in options.items():
            if not spec.metavar:
                flags[name] = False if given.get(f"no_{name}") else flags[name] or None
        if context.config.run.dry:
            flags["dry_run"] = True
        with InvokeDoor(context).ending(build):
            execute(recipe, Request(flags, Path.cwd()))

    task_flags = _task_flags(options)
    kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
    parameters = [inspect.Parameter("c", kind)]
    for name, (default, _) in task_flags.items():
        parameters.append(inspect.Parameter(name, kind, default=default))
    body.__dict__["__signature__"] = inspect.Signature(parameters)
    body.__name__ = build
    body.__doc__ = recipe.summary
    helps = {name: text for name, (_, text) in task_flags.items()}
    repeating = [name for name, spec in options.items() if spec.repeats]
    return Task(body, help=helps, iterable=repeating, auto_shortflags=False)
