"""Print which of the dotted names in the arguments this Python's torch lacks."""

import importlib
import json
import os
import sys


def exists(name: str) -> bool:
    """Follow a name through attributes and, where there is none, through submodules."""
    parts = name.removesuffix(".*").split(".")
    found = importlib.import_module(parts[0])
    for count, part in enumerate(parts[1:], 2):
        try:
            found = getattr(found, part, None) or importlib.import_module(".".join(parts[:count]))
        except Exception:
            return hasattr(found, part)
    return True


if __name__ == "__main__":
    del sys.path[0]
    missing = [name for name in sys.argv[1:] if not exists(name)]
    print("\nkernsmith-answer " + json.dumps({"missing": missing}), flush=True)
    os._exit(0)  # Taking torch down would take a second.
