"""Import each module in an interpreter of its own, which sees one folder of packages and no more.

Usage: python -I -S try_imports.py SITE ANSWER.json torch|- MODULE...
Each is a fork of one that has imported nothing but torch and that module's own package.
"""

from __future__ import annotations

import importlib
import json
import os
import site
import sys
import traceback
from pathlib import Path


def attempt(module: str) -> dict[str, object]:
    error, absent = "", None
    try:
        importlib.import_module(module)
    except BaseException as failure:
        error = "".join(
            traceback.format_exception(type(failure), failure, failure.__traceback__, -2)
        )
        absent = failure.name if isinstance(failure, ModuleNotFoundError) else None
    rows = (line.split(maxsplit=5) for line in Path("/proc/self/maps").read_text().splitlines())
    return {
        "error": error,
        "absent": absent,
        "mapped": sorted({r[5] for r in rows if r[5:] and "x" in r[1]}),
    }


def in_a_fork(answer: Path, module: str, members: list[str]) -> dict[str, object]:
    """The result for `module`, and for each of the `members` of that package."""
    if not (child := os.fork()):
        results: dict[str, object] = {module: attempt(module)}
        for member in members:
            results |= in_a_fork(answer, member, [])
        answer.write_text(json.dumps(results))
        os._exit(0)
    if status := os.waitpid(child, 0)[1]:
        error = f"Python crashed (wait status {status})"
        return {each: {"error": error, "absent": None, "mapped": []} for each in (module, *members)}
    return dict(json.loads(answer.read_text()))


def main() -> None:
    _, folder, answer, first, *modules = sys.argv
    site.addsitedir(folder)
    results: dict[str, object] = {first: attempt(first)} if first != "-" else {}
    for module in modules:
        if module not in results:
            members = [each for each in modules if each.startswith(f"{module}.")]
            results |= in_a_fork(Path(answer), module, members)
    Path(answer).write_text(json.dumps(results))
    os._exit(0)


if __name__ == "__main__":
    main()
