"""The sources of our own kernels, which kernsmith builds where the user has none."""

from pathlib import Path


def root() -> Path:
    """Return the folder that holds kernsmith's own ex_engine/ and kernels/, installed or not."""
    package = Path(__file__).parents[1]
    return package / "bundled" if (package / "bundled").is_dir() else package.parent.parent
