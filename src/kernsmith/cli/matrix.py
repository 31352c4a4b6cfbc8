"""The cells of `[tool.kernsmith.matrix]`: builds by CUDA version, torch and Python."""

import itertools
from dataclasses import dataclass, replace
from pathlib import Path

from kernsmith.builds.recipe import all_options
from kernsmith.core.arch import Version
from kernsmith.core.errors import SettingError, origin, suggestion
from kernsmith.core.settings import config
from kernsmith.core.settings.resolving import read_config
from kernsmith.recipes import RECIPES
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
        return [f"{flag}={value}" for flag, value in flags.items()]

    @property
    def conflict(self) -> str | None:
        """Why its versions can't go together, or None if they can."""
        return torch_releases.conflict(self.torch, self.cuda, self.python) if self.torch else None


def cells(root: Path) -> list[Cell]:
    """Return every combination, the impossible ones too."""
    table = config.table(
        read_config(root, all_options()).get("matrix", {}), _WHERE, ["builds", *_AXES]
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
    """Return the combinations that can be built."""
    return [cell for cell in cells(root) if not cell.conflict]
