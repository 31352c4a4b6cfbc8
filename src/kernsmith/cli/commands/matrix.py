"""kernsmith matrix: the build matrix as JSON for GitHub Actions."""

import json
import sys
from argparse import Namespace
from pathlib import Path

from kernsmith.cli.matrix_cells import Matrix, possible_cells
from kernsmith.core.runtime.redact import redacted
from kernsmith.core.settings.resolving import find_root


def main(flags: Namespace) -> None:
    """Print each possible cell, and say which are left out."""
    root = find_root(flags.root, Path.cwd())
    include = []
    matrix = Matrix(root)
    for cell in possible_cells(matrix, root):
        named = {"name": cell.name, "session": f"matrix({cell.name})", "build": cell.build}
        include.append({**cell.values, **cell.added, **named, "output": cell.output_dir})
    for cell in matrix.cells:
        if cell.conflict:
            print(f"left out {cell.name}: {cell.conflict}", file=sys.stderr)
    print(json.dumps({"include": redacted(include)}))
