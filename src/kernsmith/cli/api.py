"""What `import kernsmith` offers."""

import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from kernsmith.builds import execution
from kernsmith.builds.build import Build
from kernsmith.builds.recipe import Recipe
from kernsmith.cli import frontdoors, matrix
from kernsmith.core.errors import KernsmithError
from kernsmith.core.runtime.report import Report
from kernsmith.core.settings.options import Options
from kernsmith.core.settings.resolving import Request, from_keywords

if TYPE_CHECKING:
    import nox
    from invoke.context import Context

__all__ = ["Build", "KernsmithError", "Report", "build", "building", "matrix_sessions"]


def build(name: str, /, **options: Any) -> Report:
    """Run a built-in build, from any thread. A keyword is a flag's name, and as strong as one."""
    recipe = frontdoors.recipe_named(name)
    return execution.execute(recipe, Request(from_keywords(recipe.options, options), Path.cwd()))


def building(
    caller: "nox.Session | Context | None" = None, /, *, name: str = "", **defaults: Any
) -> AbstractContextManager[Build]:
    """Start a build of your own, in a nox session, in an invoke task, or anywhere.

    It takes the options that every build has, after `--`. Keywords are their defaults. `name` names
    its work folder, and is otherwise that of the session or of the calling function.
    """
    function = sys._getframe(1).f_code.co_name
    return _building(caller, name or getattr(caller, "name", function), defaults)


@contextmanager
def _building(caller: Any, name: str, keywords: dict[str, Any]) -> Iterator[Build]:
    door = frontdoors.door_of(caller)
    with door.ending(name):
        with frontdoors.showing_errors():
            defaults = from_keywords(Options, keywords)
        flags = door.flags(name, Options, in_session=True)
        if door.only_installs:
            flags["dry_run"] = True
        request = Request(flags, door.cwd, Path.cwd(), defaults, door.venv)
        with execution.running(Recipe(name), request) as started:
            yield started


def matrix_sessions(root: str | Path | None = None) -> None:
    """Give the calling noxfile a session `matrix(...)` for each cell of [tool.kernsmith.matrix]."""
    import nox

    project = Path(root or Path(sys._getframe(1).f_code.co_filename).parent).absolute()
    try:
        cells = [nox.param(cell, id=cell.name) for cell in matrix.possible_cells(project)]
    except KernsmithError as error:
        sys.exit(f"error: {error.message}\n  fix: {error.fix}")

    @nox.session(name="matrix")
    @nox.parametrize("cell", cells)
    def run_cell(session: nox.Session, cell: matrix.Cell) -> None:
        """Build one cell of [tool.kernsmith.matrix]."""
        frontdoors.run_in_session(session, cell.build, cell.arguments(project))
