"""The cells of `[tool.kernsmith.matrix]`: builds by CUDA version, torch and Python."""

import inspect
import itertools
from dataclasses import dataclass, replace
from pathlib import Path

from kernsmith.cli import callers
from kernsmith.core.arch import Version
from kernsmith.core.errors import KernsmithError, SettingError, origin, suggestion
from kernsmith.core.runtime.console import Console
from kernsmith.core.settings import config
from kernsmith.core.settings.fields import declared
from kernsmith.core.settings.resolving import read_config
from kernsmith.recipes import OPTIONS_BY_NAME, RECIPES
from kernsmith.toolchain.python import torch_releases

_WHERE = "tool.kernsmith.matrix"
_AXES = {"cuda": "--cuda-version", "torch": "--torch", "python": "--python"}


@dataclass(frozen=True)
class Cell:
    """One build, with the versions that it is for."""

    build: str
    cuda: Version | None
    torch: Version | None
    python: Version | None

    @property
    def values(self) -> dict[str, str]:
        """Its version on each axis that the matrix has."""
        return {axis: str(value) for axis in _AXES if (value := getattr(self, axis))}

    @property
    def name(self) -> str:
        """Its name, such as kernels_wheel-cuda13.0-torch2.14."""
        return "-".join([self.build, *(f"{axis}{value}" for axis, value in self.values.items())])

    @property
    def output_dir(self) -> str:
        """Where its results go, from the root."""
        return f"dist/{self.name}"

    def arguments(self, root: Path) -> list[str]:
        """Return the flags that give this cell its versions, and an output folder of its own.

        Cells that differ only in their Python share a work folder, and so their compiles.
        """
        flags = {_AXES[axis]: value for axis, value in self.values.items()}
        flags["--root"] = str(root)
        flags["--output-dir"] = str(root / self.output_dir)
        flags["--report"] = str(root / self.output_dir / "report.json")
        flags["--work-dir"] = str(root / ".kernsmith" / replace(self, python=None).name)
        words = [f"{flag}={value}" for flag, value in flags.items()]
        if "install" in declared(RECIPES[self.build].options):
            words.append("--no-install")  # Its Python is the machine's, and only lends its version.
        return words

    @property
    def conflict(self) -> str | None:
        """Why its versions can't go together, or None if they can."""
        return torch_releases.conflict(self.torch, self.cuda, self.python) if self.torch else None


def cells(root: Path) -> list[Cell]:
    """Return every combination, the impossible ones too."""
    table = config.table(
        read_config(root, OPTIONS_BY_NAME).get("matrix", {}), _WHERE, ["builds", *_AXES]
    )
    builds = [name.replace("-", "_") for name in config.strings(table, "builds", _WHERE)]
    for name in builds:
        if name not in RECIPES:
            raise SettingError(f"[{_WHERE}] names no build: {name!r}", suggestion(name, RECIPES))

    def axis(key: str) -> list[Version | None]:
        texts = config.strings(table, key, _WHERE)
        with origin(f"{key} in [{_WHERE}]"):
            return [*map(Version.parse, texts)] or [None]

    product = itertools.product(builds, axis("cuda"), axis("torch"), axis("python"))
    return list(dict.fromkeys(Cell(*values) for values in product))


def possible_cells(root: Path) -> list[Cell]:
    """Return the combinations that can be built. Raises SettingError if there is none."""
    every = cells(root)
    possible = [cell for cell in every if not cell.conflict]
    if not possible:
        raise SettingError(
            f"{root} declares no possible matrix cell",
            "List builds, and cuda, torch and python versions that go together, under "
            "[tool.kernsmith.matrix].",
            details="\n".join(f"{cell.name}: {cell.conflict}" for cell in every),
        )
    return possible


def add_sessions(root: Path | None) -> None:
    """Define nox's session `matrix` for a project, or with None for the one where nox was started."""
    import nox

    try:
        project = root or config.find_root(_where_nox_started())
        parameters = [nox.param(cell, id=cell.name) for cell in possible_cells(project)]
    except KernsmithError as error:
        _add_failing_session(error)
        return

    @nox.session(name="matrix")
    @nox.parametrize("cell", parameters)
    def run_cell(session: nox.Session, cell: Cell) -> None:
        """Build one cell of [tool.kernsmith.matrix]."""
        recipe = RECIPES[cell.build]
        caller = callers.NoxCaller(session, cell.arguments(project))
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
