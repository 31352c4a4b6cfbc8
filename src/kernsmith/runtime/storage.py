"""Files and folders that survive a kill: atomic writes, locks, and what kernsmith owns."""

import fcntl
import hashlib
import json
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from kernsmith.errors import SettingError

# A folder that holds this file was made by kernsmith, and may be deleted by it.
MARKER = ".kernsmith-work"
FORMAT = 1


def user_cache() -> Path:
    if chosen := os.environ.get("KERNSMITH_HOME"):
        return Path(chosen).absolute()
    return Path(
        os.environ.get("XDG_CACHE_HOME") or stand_in_cache() or Path.home() / ".cache", "kernsmith"
    )


def stand_in_cache() -> Path | None:
    """For a user with no home to write in, as under `docker run -u`."""
    home = Path(os.path.expanduser("~"))
    if os.environ.get("XDG_CACHE_HOME") or (
        home.is_absolute() and os.access(nearest_existing(home / ".cache"), os.W_OK)
    ):
        return None
    folder = Path(os.environ.get("TMPDIR") or "/tmp", f"kernsmith-cache-{os.getuid()}")
    folder.mkdir(mode=0o700, exist_ok=True)
    if folder.lstat().st_uid != os.getuid():
        raise SettingError(f"{folder} belongs to another user", "Set HOME or XDG_CACHE_HOME.")
    return folder


def cached_work(root: Path) -> Path:
    """Work folders for builds that must leave nothing in `root`."""
    return user_cache() / "work" / digest(str(root))


def digest(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts, default=str, sort_keys=True).encode()).hexdigest()[:16]


def sha256(path: Path) -> str:
    hashed = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            hashed.update(block)
    return hashed.hexdigest()


def signature(path: Path | str) -> list[int]:
    """Cheap evidence that a file is as it was. Empty if it is missing."""
    try:
        status = os.stat(path)
    except OSError:
        return []
    return [status.st_mtime_ns, status.st_size]


def check_path(path: str | Path, unsafe: str, tool: str) -> None:
    if letter := next((letter for letter in unsafe if letter in str(path)), None):
        raise SettingError(
            f"{tool} can't take a path with {letter!r} in it: {path}",
            "Rename that folder or, for a work folder, pass --work-dir.",
        )


def require_file(folder: Path, name: str, what: str, source: object) -> None:
    if not (folder / name).exists():
        raise SettingError(
            f"{folder} is not {what}: it has no {name} (from {source})",
            "Name the folder that holds it.",
        )


def nearest_existing(path: Path) -> Path:
    return next(folder for folder in (path, *path.parents) if folder.exists())


@contextmanager
def replacing(path: Path, tag: str = "") -> Iterator[Path]:
    """Yield a temporary name that becomes `path` only if the block succeeds.

    The name is fixed, so the next attempt overwrites what a killed one left.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{tag}partial")
    try:
        partial.unlink(missing_ok=True)
        yield partial
        partial.replace(path)
    finally:
        with suppress(OSError):
            partial.unlink()


def write(path: Path, text: str, mode: int = 0) -> None:
    """Write atomically. An identical file keeps its time stamp, so nothing rebuilds."""
    data = os.fsencode(text)
    if not (path.is_file() and path.read_bytes() == data):
        with replacing(path) as partial:
            partial.write_bytes(data)
            if mode:
                partial.chmod(mode)


def write_json(path: Path, value: object) -> None:
    write(path, json.dumps(value, indent=1, default=str) + "\n")


def read_json(path: Path) -> dict[str, Any]:
    """A record of earlier work. A missing or damaged one only means doing the work again."""
    try:
        value = json.loads(path.read_bytes())
    except (OSError, ValueError):
        return {}
    return value if isinstance(value, dict) else {}


def remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def emptied(folder: Path) -> Path:
    remove(folder)
    folder.mkdir(parents=True)
    return folder


def is_stamped(folder: Path, key: str) -> bool:
    return read_json(folder / ".kernsmith-stamp").get("key") == key


def stamp(folder: Path, key: str) -> None:
    """Record that `folder` is complete for `key`. Written last, so half-done work never counts."""
    write_json(folder / ".kernsmith-stamp", {"key": key})


def kept_for(folder: Path, key: str) -> Path:
    """A folder that is emptied whenever `key` changes."""
    if not is_stamped(folder, key):
        stamp(emptied(folder), key)
    return folder


def check_claimable(folder: Path) -> None:
    if folder.is_dir() and (contents := os.listdir(folder)) and MARKER not in contents:
        raise SettingError(
            f"{folder} holds files that kernsmith didn't make",
            "Move them away, or pass --work-dir.",
        )


def claim(folder: Path) -> None:
    """Make `folder` a work folder, unless it holds someone else's files."""
    folder.mkdir(parents=True, exist_ok=True)
    check_claimable(folder)
    if not signature(folder / MARKER)[1:] or not (folder / ".gitignore").exists():
        (folder / MARKER).write_text(json.dumps({"format": FORMAT}) + "\n")
        (folder / ".gitignore").write_text("*\n")


@contextmanager
def locked(path: Path, on_wait: Callable[[], None]) -> Iterator[int]:
    """Hold a lock on a file or folder, and yield its descriptor.

    The kernel drops the lock with its last holder, so none is ever stale. This is flock itself,
    not filelock, because the reaper has to inherit the descriptor.
    """
    descriptor = os.open(path, os.O_RDONLY)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            on_wait()
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield descriptor
    finally:
        os.close(descriptor)
