"""Import installed packages in one process, so that torch is imported once. Report the failures."""

import contextlib
import importlib
import json
import os
import sys
import traceback
from pathlib import Path


def main() -> None:
    """Read the names from the file that is named, and write the failures there."""
    request = Path(sys.argv[1])
    failures = {}
    for name in json.loads(request.read_text())["names"]:
        try:
            try:
                importlib.import_module(name)
            except ImportError:  # A bare extension needs its user to import torch first.
                with contextlib.suppress(ImportError):
                    importlib.import_module("torch")
                importlib.import_module(name)
        except Exception as error:
            lines = traceback.format_exc().strip().splitlines()
            failures[name] = {
                "error": "\n".join(lines[-12:]),
                "exception": lines[-1],
                "missing_module": (error.name or "")
                if isinstance(error, ModuleNotFoundError)
                else "",
                "mapped": [],
            }
    request.write_text(json.dumps(failures))
    sys.stdout.flush()
    os._exit(0)  # Taking torch down would take a second.


if __name__ == "__main__":
    main()
