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

from kernsmith.core.errors import SettingError
from kernsmith.core.fingerprint import Memo

# A folder that holds this file was made by kernsmith, and may be deleted by it.
MARKER = ".kernsmith-work"
FORMAT = 1
COMPLETE = ".kernsmith-stamp"


def user_cache() -> Path:
    """Return the folder for downloads, and for work that belongs in no tree."""
    if chosen := os.environ.get("KERNSMITH_HOME"):
        return Path(chosen).absolute()
    caches = os.environ.get("XDG_CACHE_HOME") or fallback_cache() or Path.home() / ".cache"
    return Path(caches, "kernsmith")


def fallback_cache() -> Path | None:
    """Return a cache folder for a user with no home to write in, as under `docker run -u`."""
    home = Path(os.path.expanduser("~"))
    has_home = home.is_absolute() and os.access(nearest_existing(home / ".cache"), os.W_OK)
    if has_home or os.environ.get("XDG_CACHE_HOME"):
        return None
    folder = Path(os.environ.get("TMPDIR") or "/tmp", f"kernsmith-cache-{os.getuid()}")
    folder.mkdir(mode=0o700, exist_ok=True)
    if folder.lstat().st_uid != os.getuid():
        raise SettingError(f"{folder} belongs to another user", "Set HOME or XDG_CACHE_HOME.")
    return folder


def cached_work(root: Path) -> Path:
    """Return the parent of the work folders of builds that must leave nothing in `root`."""
    return user_cache() / "work" / digest(str(root))


def digest(*parts: object) -> str:
    """Return a short hash for naming a file or a folder. It must not change between releases."""
    return hashlib.sha256(json.dumps(parts, default=str, sort_keys=True).encode()).hexdigest()[:16]


def sha256(path: Path) -> str:
    hashed = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            hashed.update(block)
    return hashed.hexdigest()


def check_path(path: str | Path, unsafe: str, tool: str) -> None:
    """Refuse a path that holds one of the characters that `tool` would misread."""
    for letter in unsafe:
        if letter in str(path):
            raise SettingError(
                f"{tool} can't take a path with {letter!r} in it: {path}",
                "Rename that folder or, for a work folder, pass --work-dir.",
            )


def require_file(folder: Path, name: str, what: str, source: object) -> None:
    """Refuse a folder that lacks the file which would make it `what`."""
    if not (folder / name).exists():
        raise SettingError(
            f"{folder} is not {what}: it has no {name} (from {source})",
            "Name the folder that holds it.",
        )


def nearest_existing(path: Path) -> Path:
    """Return `path`, or else its nearest parent that exists."""
    return next(folder for folder in (path, *path.parents) if folder.exists())


@contextmanager
def replacing(path: Path, tag: str = "") -> Iterator[Path]:
    """Yield a temporary name that becomes `path` only if the block succeeds.

    The name is fixed, so the next attempt overwrites what a killed one left. Writers that share no
    lock each need a `tag` of their own.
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
        # Builds in different work folders can write one file at once, such as a report.
        with replacing(path, tag=os.urandom(4).hex()) as partial:
            partial.write_bytes(data)
            if mode:
                partial.chmod(mode)


def write_json(path: Path, value: object) -> None:
    """Write a value as JSON, atomically."""
    write(path, json.dumps(value, indent=1, default=str) + "\n")


def read_json(path: Path) -> dict[str, Any]:
    """Read a JSON object. A missing or damaged file gives an empty one."""
    try:
        value = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError):
        return {}
    return value if isinstance(value, dict) else {}


def remove(path: Path) -> None:
    """Remove a file, a link or a whole folder, if it is there."""
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def emptied(folder: Path) -> Path:
    """Return `folder`, made anew."""
    remove(folder)
    folder.mkdir(parents=True)
    return folder


def is_complete(folder: Path) -> bool:
    """Tell whether a download into `folder` ran to its end."""
    return read_json(folder / COMPLETE).get("key") == folder.name


def mark_complete(folder: Path) -> None:
    """Record that `folder` is whole. This comes last, so half-done work never counts."""
    write_json(folder / COMPLETE, {"key": folder.name})


def folder_for(folder: Path, *arguments: object) -> Path:
    """Return a folder that is emptied whenever the arguments change."""
    memo = Memo(folder / ".kernsmith-memo", *arguments)
    if not memo.recall():
        emptied(folder)
        memo.remember()
    return folder


def check_claimable(folder: Path) -> None:
    """Refuse a work folder that holds someone else's files."""
    contents = os.listdir(folder) if folder.is_dir() else []
    if contents and MARKER not in contents:
        raise SettingError(
            f"{folder} holds files that kernsmith didn't make",
            "Move them away, or pass --work-dir.",
        )


def claim(folder: Path) -> None:
    """Make `folder` a work folder, unless it holds someone else's files."""
    folder.mkdir(parents=True, exist_ok=True)
    check_claimable(folder)
    if not (folder / MARKER).exists() or not (folder / ".gitignore").exists():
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
