"""Start in each Python that a project's build runs, to learn what the build asks for.

kernsmith puts this folder on PYTHONPATH for the backend alone, so nothing here reaches the import
check or the wheel. What it learns, it tells by leaving a file in the folder KERNSMITH_NOTES.
"""

from __future__ import annotations

import contextlib
import importlib.machinery
import importlib.util
import os
import sys
from collections.abc import Callable
from typing import Any

import _kernsmith_variables  # type: ignore[import-not-found]


def note(name: str) -> None:
    """Tell kernsmith that something has happened."""
    with open(os.path.join(os.environ["KERNSMITH_NOTES"], name), "w"):
        pass


def answer_for_the_builds_gpus(torch: Any) -> None:
    """Have torch.cuda tell of the GPUs that the build is for."""
    if os.environ.get("KERNSMITH_GPUS"):
        importlib.import_module("_kernsmith_gpus").answer_for_torch(getattr(torch, "cuda", None))


def compile_extensions_together(build_ext: Any) -> None:
    """Take the place of setuptools' loop over the extensions."""
    import _kernsmith_extensions  # type: ignore[import-not-found]

    loop = getattr(_kernsmith_extensions, os.environ["KERNSMITH_EXTENSIONS"])
    build_ext.build_ext._build_extensions_serial = loop


def use_ninja_wrapper(ninja: Any) -> None:
    """Reach scikit-build too, which takes its ninja from this package and not from PATH."""
    ninja.BIN_DIR = os.environ["KERNSMITH_NINJA"]


# What follows the import of a module, and the variable that asks for it.
AFTER_IMPORT: dict[str, tuple[Callable[[Any], None], str]] = {
    "torch": (answer_for_the_builds_gpus, "KERNSMITH_HAS_TORCH"),
    "setuptools.command.build_ext": (compile_extensions_together, "KERNSMITH_EXTENSIONS"),
    "ninja": (use_ninja_wrapper, "KERNSMITH_NINJA"),
}


class ImportWatcher:
    """An import hook that sees what the build asks for, however deep in a helper that is."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        """Find a module of AFTER_IMPORT's, and have its import end with that function.

        A build that asks for torch before kernsmith has chosen one is ended, to start again with it.
        """
        if name == "torch" and not os.environ.get("KERNSMITH_HAS_TORCH"):
            note("wants-torch")
            os._exit(1)
        if name == "pip":
            # The build's virtualenv is the only place to install in.
            sys.argv[1:] = [word for word in sys.argv[1:] if word != "--user"]
            if not importlib.machinery.PathFinder.find_spec(name, path):
                note("wants-pip")
        if name not in AFTER_IMPORT or not os.environ.get(AFTER_IMPORT[name][1]):
            return None
        spec: Any = importlib.machinery.PathFinder.find_spec(name, path)
        if not spec or not spec.loader:
            return None
        execute = spec.loader.exec_module

        def execute_and_adjust(module: Any) -> None:
            # torch reads hundreds of files and variables as it starts. Its version stands for those.
            with _kernsmith_variables.untraced() if name == "torch" else contextlib.nullcontext():
                execute(module)
            AFTER_IMPORT[name][0](module)

        spec.loader.exec_module = execute_and_adjust
        return spec


def keep_objects_in(folder: str) -> None:
    """Give an editable build one temporary folder, not a new one each time.

    setuptools has its objects there, and scikit-build-core tells CMake of it.
    """
    import tempfile

    make_temporary = tempfile.mkdtemp

    def make(suffix: Any = None, *more: Any, **keywords: Any) -> Any:
        caller = sys._getframe(1).f_back  # That of TemporaryDirectory.
        is_cmakes = caller and caller.f_globals.get("__name__") == "scikit_build_core.build.wheel"
        if suffix != ".build-temp" and not is_cmakes:
            return make_temporary(suffix, *more, **keywords)
        os.makedirs(folder, exist_ok=True)
        return folder

    tempfile.mkdtemp = make


def run_the_one_that_this_hides() -> None:
    """Run the sitecustomize that Python would have found without this folder."""
    others = [folder for folder in sys.path if folder != os.path.dirname(__file__)]
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize", others)
    if spec and spec.loader:
        spec.loader.exec_module(importlib.util.module_from_spec(spec))


if "KERNSMITH_NOTES" in os.environ:
    sys.meta_path.insert(0, ImportWatcher())
if "KERNSMITH_TRACE" in os.environ:
    _kernsmith_variables.watch()
if "KERNSMITH_CMAKE" in os.environ:
    importlib.import_module("_kernsmith_cmake").watch()
if "KERNSMITH_OBJECTS" in os.environ:
    keep_objects_in(os.environ["KERNSMITH_OBJECTS"])
run_the_one_that_this_hides()
