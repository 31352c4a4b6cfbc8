"""Import each extension module named by its path, after torch if this Python has it."""

import importlib.util
import os
import sys
from pathlib import Path

del sys.path[0]
if importlib.util.find_spec("torch"):
    importlib.import_module("torch")
for path in sys.argv[1:]:
    spec = importlib.util.spec_from_file_location(Path(path).name.partition(".")[0], path)
    assert spec and spec.loader, f"{path} is not named like an extension module"
    spec.loader.exec_module(importlib.util.module_from_spec(spec))
    print(f"imported {spec.name}", flush=True)
os._exit(0)  # Taking torch down would take a second.
