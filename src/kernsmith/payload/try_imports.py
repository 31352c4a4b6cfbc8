"""Import each module in an interpreter of its own, which sees one folder of packages and no more.

Usage: python -I -S try_imports.py SITE ANSWER.json torch|- MODULE...
Each interpreter is a fork of this one, which has imported nothing but torch.
"""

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


def main() -> None:
    _, folder, answer, first, *modules = sys.argv
    site.addsitedir(folder)
    results = {first: attempt(first)} if first != "-" else {}
    for module in modules:
        if not (child := os.fork()):
            Path(answer).write_text(json.dumps(attempt(module)))
            os._exit(0)
        if status := os.waitpid(child, 0)[1]:
            results[module] = {
                "error": f"Python crashed (wait status {status})",
                "absent": None,
                "mapped": [],
            }
        else:
            results[module] = json.loads(Path(answer).read_text())
    Path(answer).write_text(json.dumps(results))
    os._exit(0)


if __name__ == "__main__":
    main()
