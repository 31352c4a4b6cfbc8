"""Keep a private copy of a tree up to date. The tree itself is only ever read."""

import filecmp
import os
import shutil
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path

from kernsmith.launcher.inputs import Disk
from kernsmith.runtime import storage


def files(folder: Path, skip: Collection[Path | None] = ()) -> dict[str, str]:
    """Every file under `folder` by its relative name, without git's and kernsmith's own."""
    skipped = set(map(str, skip))

    def walk(parent: str) -> Iterator[str]:
        entries = list(os.scandir(parent))
        if parent != str(folder) and any(e.name in (storage.MARKER, "pyvenv.cfg") for e in entries):
            return
        for entry in entries:
            if entry.name in (".git", ".nox", "__pycache__") or entry.path in skipped:
                continue
            if entry.is_symlink() or entry.is_file():
                yield entry.path
            elif entry.is_dir():
                yield from walk(entry.path)

    return {
        path[len(str(folder)) + 1 :]: path
        for path in (walk(str(folder)) if folder.is_dir() else ())
    }


def mirror(wanted: Mapping[str, str], folder: Path, record: Path) -> int:
    """Make `folder` hold the `wanted` files, and return how many changed.

    Only files whose content differs are written, with a new time stamp, so that ninja rebuilds
    exactly what includes them. Of the other files, only those mirrored earlier are removed.
    """
    earlier = storage.read_json(record).get("files")
    earlier = earlier if isinstance(earlier, dict) else dict.fromkeys(earlier or [])
    storage.write_json(record, {"files": dict.fromkeys(wanted) | earlier})
    gone = [name for name in earlier.keys() - wanted.keys() if os.path.lexists(folder / name)]
    for name in gone:
        storage.remove(folder / name)
    changed, disk, state = len(gone), Disk(), {}
    for name, source in wanted.items():
        copy = f"{folder}/{name}"
        seen = [list(disk.trusted(path) or ()) for path in (source, copy)]
        if not (all(seen) and seen == earlier.get(name)) and not _is_same(source, copy):
            storage.remove(Path(copy))  # Never write through a link.
            os.makedirs(os.path.dirname(copy), exist_ok=True)
            shutil.copy(source, copy, follow_symlinks=False)
            changed, seen = changed + 1, []
        state[name] = seen
    storage.write_json(record, {"files": state})
    return changed


def _is_same(source: str, copy: str) -> bool:
    if os.path.islink(source) or os.path.islink(copy):
        return all(map(os.path.islink, (source, copy))) and os.readlink(source) == os.readlink(copy)
    filecmp.clear_cache()  # It goes by size and mtime.
    has_mode = os.path.isfile(copy) and os.stat(source).st_mode == os.stat(copy).st_mode
    return has_mode and filecmp.cmp(source, copy, shallow=False)
