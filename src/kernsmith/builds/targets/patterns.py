"""Expand a pattern of files. glob's own ** follows a link that leads back to its folder for ever."""

import glob
import os
from collections.abc import Iterator
from pathlib import Path


def expand(pattern: str, root: Path) -> list[str]:
    """Return what `glob.glob` would, but with ** entering each real folder only once."""
    parts = pattern.split("/")
    if "**" not in parts:
        return glob.glob(pattern, root_dir=root)
    position = parts.index("**")
    head = "".join(f"{part}/" for part in parts[:position])
    tail = "/".join(parts[position + 1 :] or ["*"])
    tops = glob.glob(head, root_dir=root) if head else [""]
    folders = (folder for top in tops for folder in _folders(top, root))
    matches = (match for folder in folders for match in expand(glob.escape(folder) + tail, root))
    return list(dict.fromkeys(matches))


def _folders(top: str, root: Path) -> Iterator[str]:
    """Yield `top` and each folder below it, with a final slash. Those nearer the top come first."""
    seen = set()
    pending = [top]
    for folder in pending:
        real = os.path.realpath(root / folder)
        if real not in seen:
            seen.add(real)
            yield folder
            pending += sorted(glob.glob(f"{glob.escape(folder)}*/", root_dir=root))
