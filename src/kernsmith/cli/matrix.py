"""The cells of `[tool.kernsmith.matrix]` as nox sessions."""

import inspect
import subprocess
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from kernsmith.cli import callers
from kernsmith.cli.matrix_cells import Cell, Matrix, has_flag, possible_cells
from kernsmith.core import fingerprint
from kernsmith.core.errors import KernsmithError, SettingError
from kernsmith.core.runtime import storage
from kernsmith.core.runtime.console import Console
from kernsmith.core.settings import config
from kernsmith.recipes import RECIPES

if TYPE_CHECKING:
    import nox


def add_sessions(root: Path | None) -> None:
    """Define nox's session `matrix` for a project, or with None for the one where nox was started."""
    import nox

    try:
        project = root or config.find_root(_where_nox_started())
        matrix = Matrix(project)
        cells = possible_cells(matrix, project)
    except KernsmithError as error:
        _add_failing_session(error)
        return

    @nox.session(name="matrix")
    @nox.parametrize("cell", [nox.param(cell, id=cell.name) for cell in cells])
    def run_cell(session: nox.Session, cell: Cell) -> None:
        """Build one cell of [tool.kernsmith.matrix]."""
        _run(project, cell, session)

    # These run only when they are named.
    names = {cell.name for cell in cells}
    for cell in matrix.longer_names():
        if cell.name not in names and not cell.conflict:
            _add_longer_name(project, cell)


def _add_longer_name(project: Path, cell: Cell) -> None:
    import nox

    @nox.session(name=f"matrix({cell.name})", default=False)
    def run_cell(session: nox.Session) -> None:
        """Build a cell, by a name with versions that it doesn't use."""
        _run(project, cell, session)


def _run(project: Path, cell: Cell, session: "nox.Session") -> None:
    if not has_flag(session.posargs, "output-dir"):
        for axis in cell.overridden_by(session.posargs):
            Console().warn(
                f"a flag replaces this cell's {axis}, so {cell.output_dir} won't hold what its "
                "name says. To run some of the cells, name them with nox's -s or -k"
            )
    if cell.is_session:
        _run_users_session(project, cell, session)
        return
    recipe = RECIPES[cell.build]
    caller = callers.NoxCaller(session, cell.arguments(project, session.posargs))
    with callers.started(caller, recipe.name, recipe.options) as build:
        has_own_python = build.options.from_flag("python") and isinstance(
            build.options.python, Path
        )
        if recipe.name == "install" and not has_own_python:
            raise SettingError(
                "a cell of `install` would change this machine's own Python",
                "Name a virtualenv after `--`, with --python.",
            )
        recipe.run(build)


def _run_users_session(project: Path, cell: Cell, session: "nox.Session") -> None:
    """Start another nox, which gives that session its own virtualenv. One nox runs a session only once."""
    settings = session._runner.global_config  # nox has no public way to its own settings.
    command = [sys.executable, "-m", "nox", f"--noxfile={settings.noxfile}", "-s", cell.build]
    for name in ("default_venv_backend", "force_venv_backend", "reuse_venv"):
        if value := getattr(settings, name, None):
            command.append(f"--{name.replace('_', '-')}={value}")
    if settings.install_only:
        command.append("--install-only")
    command += ["--", *cell.arguments(project, session.posargs), *session.posargs]
    report = project / cell.output_dir / "report.json"
    before = fingerprint.signature(report)
    if subprocess.run(command, cwd=session.invoked_from).returncode:
        # Of a session with several builds, the last may have written its success there.
        if (written := storage.read_json(report)).get("status") == "ok":
            storage.write_json(report, written | {"status": "failed"})
        session.error(f"{cell.build} failed")
    has_own_report = has_flag(session.posargs, "report")
    if fingerprint.signature(report) == before and not has_own_report:
        problem = f"the session {cell.build} started no build, so it hasn't used the cell's values"
        fix = "Do its work in `with kernsmith.building(session) as build:`, and call any skip there too."
        Console().error(SettingError(problem, fix))
        session.error("nothing was built")


def _add_failing_session(error: KernsmithError) -> None:
    """Let a matrix with a fault fail when it is run, and leave the noxfile's other sessions usable."""
    import nox

    @nox.session(name="matrix", venv_backend="none", default=False)
    def refuse(session: nox.Session) -> None:
        """Say why [tool.kernsmith.matrix] has no cell."""
        Console().error(error)
        session.error("the matrix has no cell")


def _where_nox_started() -> Path:
    """nox moves to the noxfile's folder before it reads that, and tells only sessions where it was."""
    frame = inspect.currentframe()
    while frame and "global_config" not in frame.f_locals:
        frame = frame.f_back
    return Path(frame.f_locals["global_config"].invoked_from) if frame else Path.cwd()
