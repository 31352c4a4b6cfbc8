"""What a built-in build is: its options, its function, and where it works."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kernsmith.builds.build import Build
from kernsmith.core.runtime import storage
from kernsmith.core.settings.options import Options

BuildFunction = Callable[[Build, Any], None]


@dataclass(frozen=True)
class Recipe:
    """One kind of build. A user's own `building()` block has a name and nothing else."""

    name: str
    options: type[Options] = Options
    run: BuildFunction = lambda build, options: None
    summary: str = ""  # Its line in --help.
    work_folder: Callable[[Any], Path] | None = None  # If not under the root.
    unsafe: str = ""  # The characters that its tools can't take in a path.

    def can_take(self, path: Path) -> bool:
        """Tell whether its tools can work in a folder with this path."""
        return not any(letter in str(path) for letter in self.unsafe)

    def work(self, options: Options) -> Path:
        """Return its work folder, which moves to the user's cache if the usual path won't do."""
        if self.work_folder and not options.work_dir:
            folder = self.work_folder(options)
        else:
            name = re.sub(r"[^\w.-]+", "-", self.name).strip("-.")
            folder = (options.work_dir or options.root / ".kernsmith") / name
        if not self.can_take(folder):
            folder = storage.cached_work(options.root) / f"{self.name}-{storage.digest(folder)}"
            storage.check_path(folder, self.unsafe, self.name)
        return folder


RECIPES: dict[str, Recipe] = {}


def register(*recipes: Recipe) -> None:
    """Add built-in builds, in the order of --help."""
    RECIPES.update((recipe.name, recipe) for recipe in recipes)


def all_options() -> Mapping[str, type[Options]]:
    """Return the options of each built-in build, by its name."""
    return {name: registered.options for name, registered in RECIPES.items()}
