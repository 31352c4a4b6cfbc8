"""What `import kernsmith` offers. docs/api.md is its manual."""

import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar, overload

from kernsmith import recipes
from kernsmith.builds.build import Build
from kernsmith.builds.targets.options import TargetOptions
from kernsmith.cli import callers
from kernsmith.core.errors import KernsmithError
from kernsmith.core.runtime.report import Report
from kernsmith.core.settings.options import Options, option, switch

if TYPE_CHECKING:
    import nox
    from invoke.context import Context
    from invoke.tasks import Task

__all__ = [
    "Build",
    "KernsmithError",
    "Options",
    "Report",
    "TargetOptions",
    "build",
    "building",
    "matrix_sessions",
    "option",
    "switch",
    "task",
]

AnyOptions = TypeVar("AnyOptions", bound=Options)
_NOT_GIVEN: Any = object()


def build(
    name: str, caller: "nox.Session | Context | None" = _NOT_GIVEN, /, **options: Any
) -> Report:
    """Run a ready-made build, from any thread, and return its report.

    A keyword is a flag's name, and as strong as one. Given a nox session or an invoke context, the
    build also takes what follows `--`, which wins. Raises KernsmithError, or fails the caller.
    """
    recipe = recipes.named(name)
    starter = _caller(caller, recipe.options, options)
    with callers.started(starter, recipe.name, recipe.options, as_flags=options) as running:
        recipe.run(running)
    return running.report


@overload
def building(
    caller: "nox.Session | Context | None" = ...,
    /,
    *,
    options: type[AnyOptions],
    name: str = "",
    **defaults: Any,
) -> AbstractContextManager[Build[AnyOptions]]: ...


@overload
def building(
    caller: "nox.Session | Context | None" = ..., /, *, name: str = "", **defaults: Any
) -> AbstractContextManager[Build[Options]]: ...


def building(
    caller: Any = _NOT_GIVEN, /, *, options: Any = Options, name: str = "", **defaults: Any
) -> AbstractContextManager[Build[Any]]:
    """Start a build of your own, in a nox session, in an invoke task, or anywhere.

    Each field of `options` is a flag after `--`, and the other keywords are defaults for those.
    `name` names its work folder, and is otherwise that of the session or of the calling function.
    """
    function = sys._getframe(1).f_code.co_name
    name = name or getattr(options, "command_name", "") or getattr(caller, "name", function)
    return callers.started(_caller(caller, options, defaults), name, options, as_defaults=defaults)


def _caller(given: Any, options: type[Options], keywords: dict[str, Any]) -> callers.ScriptCaller:
    with callers.showing_errors():
        if given is _NOT_GIVEN:
            callers.refuse_ignored_flags(options, keywords)
            return callers.ScriptCaller()
        return callers.caller_of(given)


def task(
    what: "str | Callable[[Build[Any]], None]", /, *, options: type[Options] = Options
) -> "Task[Any]":
    """Return an invoke task whose flags are a build's options. It takes them after `--` too.

    `what` is the name of a ready-made build, "doctor", "clean", or a function that takes a `Build`
    with these `options`.
    """
    from kernsmith.cli import tasks

    return tasks.named(what) if isinstance(what, str) else tasks.of_function(what, options)


def matrix_sessions(root: str | Path | None = None, *, follow_cwd: bool = False) -> None:
    """Give the calling noxfile a session `matrix(...)` for each cell of [tool.kernsmith.matrix].

    The table is that of `root`, or of the noxfile's folder. With `follow_cwd` it is that of the
    project where nox was started, which suits a noxfile that other projects run.
    """
    from kernsmith.cli import matrix

    noxfile = Path(sys._getframe(1).f_code.co_filename)
    matrix.add_sessions(None if follow_cwd else Path(root or noxfile.parent).absolute())
