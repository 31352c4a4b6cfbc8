"""What every recipe provides."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Generic, TypeVar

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

    def work_folder(self, options: AnyOptions) -> Path:
        if self.own_work_folder and not options.work_dir:
            return self.own_work_folder(options)
        return (options.work_dir or options.root / ".kernsmith") / self.name
