"""kernsmith matrix: the build matrix as JSON for GitHub Actions."""

import json
import sys
from argparse import Namespace
from pathlib import Path

from kernsmith.cli import matrix
from kernsmith.core.settings.resolving import find_root


def main(flags: Namespace) -> None:
    """Print each possible cell, and say which are left out."""
    root = find_root(flags.root, Path.cwd())
    include = []
    for cell in matrix.possible_cells(root):
        named = {"name": cell.name, "session": f"matrix({cell.name})", "build": cell.build}
        include.append({**named, **cell.values, "output": cell.output_dir})
    for cell in matrix.cells(root):
        if cell.conflict:
            print(f"left out {cell.name}: {cell.conflict}", file=sys.stderr)
    print(json.dumps({"include": include}))
