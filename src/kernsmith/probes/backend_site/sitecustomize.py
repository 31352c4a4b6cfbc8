"""Start in each Python that a project's build runs, to learn what the build asks for.

kernsmith puts this folder on PYTHONPATH for the backend alone, so nothing here reaches the import
check or the wheel. What it learns, it tells by leaving a file in the folder KERNSMITH_NOTES.
"""

from __future__ import annotations

import importlib.machinery
import importlib.util
import os
import sys
from typing import Any


def note(name: str) -> None:
    """Tell kernsmith that something has happened."""
    with open(os.path.join(os.environ["KERNSMITH_NOTES"], name), "w"):
        pass


class TorchWatcher:
    """An import hook that sees the build ask for torch, however deep in a helper that is."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        """End a build that asks for a torch before kernsmith has chosen one. It starts again."""
        if name == "torch" and not os.environ.get("KERNSMITH_HAS_TORCH"):
            note("wants-torch")
            os._exit(1)
        return None


def run_the_one_that_this_hides() -> None:
    """Run the sitecustomize that Python would have found without this folder."""
    others = [folder for folder in sys.path if folder != os.path.dirname(__file__)]
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize", others)
    if spec and spec.loader:
        spec.loader.exec_module(importlib.util.module_from_spec(spec))


if "KERNSMITH_NOTES" in os.environ:
    sys.meta_path.insert(0, TorchWatcher())
run_the_one_that_this_hides()
