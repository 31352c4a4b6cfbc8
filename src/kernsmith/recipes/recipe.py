"""What every recipe provides."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Generic, TypeVar

from kernsmith import cmake, storage
from kernsmith.build import Build
from kernsmith.options import AnyOptions

Setup = TypeVar("Setup")


@dataclass(frozen=True)
class Recipe(Generic[AnyOptions, Setup]):
    name: str
    summary: str
    options: type[AnyOptions]
    # Every check that needs no source fetched. `kernsmith doctor` runs this part alone.
    prepare: Callable[[Build, AnyOptions], Setup]
    run: Callable[[Build, AnyOptions, Setup], None]
    own_work_folder: Callable[[AnyOptions], Path] | None = None
    runs_cmake: bool = False

    def work_folder(self, options: AnyOptions) -> Path:
        if self.own_work_folder and not options.work_dir:
            folder = self.own_work_folder(options)
        else:
            folder = (options.work_dir or options.root / ".kernsmith") / self.name
        if self.runs_cmake and not cmake.can_take(folder):
            return storage.cached_work(options.root) / f"{self.name}-{storage.digest(folder)}"
        return folder
