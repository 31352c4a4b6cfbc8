"""Files that run or compile outside kernsmith's own process. The scripts import nothing of it.

Elsewhere in the code, a "probe" may also be a project's own trial compile, as of a configure script.
"""

from pathlib import Path


def path(name: str) -> Path:
    """Return the path of one of these files."""
    return Path(__file__).parent / name
