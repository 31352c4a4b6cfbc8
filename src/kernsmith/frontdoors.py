"""The builds as nox sessions and invoke tasks."""

from __future__ import annotations

import argparse
import inspect
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from kernsmith import cli
from kernsmith.execute import INTERRUPTED, execute
from kernsmith.options import dashed, declared
from kernsmith.recipes import RECIPES

if TYPE_CHECKING:
    import nox
    from invoke.tasks import Task


def run_in_session(session: nox.Session, build: str, preset: Sequence[str] = ()) -> None:
    """Run a build in the session's virtualenv, with the arguments after `--`."""
    recipe = RECIPES[build]
    parser = argparse.ArgumentParser(
        prog=f"nox -s {build} --", description=recipe.summary, allow_abbrev=False
    )
    cli.add_options(parser, recipe)
    try:
        flags = parser.parse_args(cli.attach_values([*preset, *session.posargs]))
    except SystemExit as stop:  # Left alone, this would end the later sessions too.
        if stop.code:
            session.error("the arguments don't parse")
        return
    venv = Path(session.virtualenv.location) if session.venv_backend != "none" else None
    status = execute(recipe, vars(flags), Path(session.invoked_from), venv)
    if status == INTERRUPTED:
        raise KeyboardInterrupt
    if status:
        session.error(f"{build} failed")


def task(build: str) -> Task[Any]:
    """An invoke task with the build's options as its flags."""
    from invoke.context import Context
    from invoke.exceptions import Exit
    from invoke.tasks import Task

    recipe, options = RECIPES[build], declared(RECIPES[build].options)
    defaults: dict[str, Any] = {}
    helps = {}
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
        if status := execute(recipe, flags, Path.cwd()):
            raise Exit(code=status)

    kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
    parameters = [inspect.Parameter(name, kind, default=value) for name, value in defaults.items()]
    body.__dict__["__signature__"] = inspect.Signature([inspect.Parameter("c", kind), *parameters])
    body.__name__, body.__doc__ = build, recipe.summary
    repeating = [name for name, spec in options.items() if spec.repeats]
    return Task(body, help=helps, iterable=repeating, auto_shortflags=False)
