"""Import each module in an interpreter of its own, and say what came of it.

Usage: python -I try_imports.py REQUEST.json. The answer replaces the request.

Each interpreter is a fork of one that has imported nothing but that module's own package. A bare
extension that needs torch's libraries gets a second try after torch, as its users will import it.
"""

from __future__ import annotations

import importlib.util
import json
import os
import sys
import traceback
import warnings
from collections.abc import Callable
from functools import partial
from importlib.machinery import ExtensionFileLoader
from pathlib import Path
from types import ModuleType
from typing import Any

Results = dict[str, dict[str, Any]]

initialised_files: set[str] = set()  # The extension modules whose initialisation has succeeded.


def watch_extensions() -> None:
    """Wrap Python's loader of extensions, so that it notes each success in `initialised_files`.

    sys.modules won't do: it may hold an extension whose initialisation failed.
    """
    execute = ExtensionFileLoader.exec_module

    def execute_and_note(self: ExtensionFileLoader, module: ModuleType) -> None:
        execute(self, module)
        initialised_files.add(os.path.realpath(self.path))

    ExtensionFileLoader.exec_module = execute_and_note  # type: ignore[method-assign]


def is_imported_under_another_name(module: str) -> bool:
    """Tell whether an extension's package has loaded its file. pybind11 refuses a second time."""
    if module in sys.modules:
        return False
    spec = importlib.util.find_spec(module)
    return bool(spec and spec.origin and os.path.realpath(spec.origin) in initialised_files)


def loaded_libraries() -> list[str]:
    """Return the files that this process runs code from."""
    rows = (line.split(maxsplit=5) for line in Path("/proc/self/maps").read_text().splitlines())
    return sorted({row[5] for row in rows if len(row) == 6 and "x" in row[1]})


def attempt(module: str) -> dict[str, Any]:
    """Import a module in this process."""
    result: dict[str, Any] = {"error": "", "exception": "", "missing_module": ""}
    try:
        if not is_imported_under_another_name(module):
            importlib.import_module(module)
    except BaseException as failure:
        lines = traceback.format_exception(type(failure), failure, failure.__traceback__, -2)
        result["error"] = "".join(lines).strip()
        result["exception"] = f"{type(failure).__name__}: {failure}"
        if isinstance(failure, ModuleNotFoundError):
            result["missing_module"] = failure.name or ""
    return {**result, "mapped": loaded_libraries()}


def start_fork(
    answer: Path, names: list[str], work: Callable[[], Results]
) -> Callable[[], Results]:
    """Do `work` in a copy of this process, and return what waits for its results.

    If the copy dies, each of `names` has failed.
    """
    own = answer.with_suffix(f".{os.urandom(4).hex()}")
    own.write_text("{}")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Of torch's idle threads, which no import waits for.
        child = os.fork()
    if not child:
        own.write_text(json.dumps(work()))
        os._exit(0)

    def wait() -> Results:
        status = os.waitpid(child, 0)[1]
        error = f"Python ended in the middle of the import (wait status {status})"
        crashed = {"error": error, "exception": error, "missing_module": "", "mapped": []}
        return {**dict.fromkeys(names, crashed), **json.loads(own.read_text())}

    return wait


def import_family(answer: Path, top: str, members: list[str]) -> Results:
    """Import a top-level name, and then each of its `members` in a fork of its own."""
    results = {top: attempt(top)}
    for member in members:
        results |= start_fork(answer, [member], partial(import_family, answer, member, []))()
    return results


def import_all(answer: Path, names: list[str]) -> Results:
    """Import each family of names in a fork of its own."""
    results: Results = {}
    for name in names:
        if name not in results:
            members = [other for other in names if other.startswith(f"{name}.")]
            work = partial(import_family, answer, name, members)
            results |= start_fork(answer, [name, *members], work)()
    return results


def import_with_second_try(answer: Path, names: list[str], after_torch: list[str]) -> Results:
    """Import each name, and again after torch if it fails and may need that."""
    results = import_all(answer, names)
    again = [name for name in after_torch if name in results and results[name]["error"]]
    if again:
        attempt("torch")
        results |= import_all(answer, again)
    return results


def main() -> None:
    answer = Path(sys.argv[1])
    request = json.loads(answer.read_text())
    # torch warns without NumPy, which is left out here unless the wheel requires it.
    warnings.filterwarnings("ignore", "Failed to initialize NumPy")
    watch_extensions()
    # Packages and bare extensions each take an import of torch, so the two groups go side by side.
    names = request["names"]
    after_torch = request["after_torch"]
    bare = [name for name in names if name.partition(".")[0] in after_torch]
    groups = [bare, [name for name in names if name not in bare]]
    forks = [
        start_fork(answer, group, partial(import_with_second_try, answer, group, after_torch))
        for group in groups
    ]
    results = {name: result for wait in forks for name, result in wait().items()}
    results = {name: results[name] for name in names}
    answer.write_text(json.dumps(results))
    os._exit(0)  # Taking torch down would take a second.


if __name__ == "__main__":
    main()
