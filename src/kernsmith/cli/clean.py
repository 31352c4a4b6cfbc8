"""kernsmith clean: remove work folders, and the artifacts that are still as kernsmith left them."""

import os
from argparse import Namespace
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from kernsmith.lifecycle.execution import all_options
from kernsmith.publish.ledger import PUBLISHED
from kernsmith.runtime import storage
from kernsmith.runtime.console import Console
from kernsmith.settings import config, options

_DOWNLOADS = ("toolkits", "sdists", "wheels")


def _work_folders(place: Path, depth: int = 4) -> Iterator[Path]:
    if (place / storage.MARKER).is_file():
        yield place
    elif depth and place.is_dir():
        for child in sorted(place.iterdir()):
            if not child.is_symlink():
                yield from _work_folders(child, depth - 1)


def _is_of(root: Path, work: Path, path: Path, entry: dict[str, Any]) -> bool:
    """Trees may share a work folder. The first release didn't record which one published a file."""
    if "root" in entry:
        return bool(entry["root"] == str(root))
    project = config.find_root(storage.nearest_existing(path.parent))
    is_anothers = project != root and (config.load(project) or (project / "ex_engine").is_dir())
    return work.is_relative_to(root) or path.is_relative_to(root) or not is_anothers


def _has_ours(ledger: Path, root: Path) -> bool:
    """This is how the folder of a user's own session is told from another tree's."""
    return any(entry.get("root") == str(root) for entry in storage.read_json(ledger).values())


def _keep_in_mind(root: Path, entries: dict[str, Any]) -> None:
    """So that a later `clean` in that tree still finds them."""
    storage.claim(folder := storage.cached_work(root) / "kept")
    moved = {
        name: entry | {"work": str(folder), "root": str(root)} for name, entry in entries.items()
    }
    storage.write_json(folder / PUBLISHED, storage.read_json(folder / PUBLISHED) | moved)


def main(flags: Namespace) -> None:
    request = options.Request({"root": flags.root, "work_dir": flags.work_dir}, Path.cwd())
    root, builds, say = request.root, all_options(), Console().say
    places = [storage.cached_work(root), root / ".kernsmith", root / "build"]
    for name in builds:
        if work_dir := options.resolve(name, options.Options, request, builds).work_dir:
            places += [
                work_dir / name,
                *(p.parent for p in work_dir.glob(f"*/{PUBLISHED}") if _has_ours(p, root)),
            ]
    places += [storage.user_cache() / name for name in _DOWNLOADS] * flags.toolkits

    def remove(path: Path) -> None:
        say(f"{'would remove' if flags.dry_run else 'removed'} {path}")
        if not flags.dry_run:
            storage.remove(path)

    folders = list(dict.fromkeys(folder for place in places for folder in _work_folders(place)))
    for work in folders:
        with storage.locked(work, lambda: say("Waiting for a build to finish...")):
            staying: dict[Path, dict[str, Any]] = {}
            for name, entry in storage.read_json(work / PUBLISHED).items():
                # A copied tree's record names the files of the tree that it was copied from.
                if (
                    entry["work"] != str(work)
                    or not (path := Path(name)).is_file()
                    or path.is_relative_to(work)
                ):
                    continue
                if not _is_of(root, work, path, entry):
                    owner = Path(entry.get("root") or config.find_root(path.parent))
                    staying.setdefault(owner, {})[name] = entry
                elif flags.keep_artifacts:
                    staying.setdefault(root, {})[name] = entry
                elif storage.sha256(path) == entry["artifact"]["sha256"]:
                    remove(path)
                else:
                    say(f"kept {path}: it changed after it was built")
            remove(work)
        for owner, entries in staying.items() if not flags.dry_run else ():
            _keep_in_mind(owner, entries)
    if not folders:
        say("Nothing to remove.")
    elif not flags.dry_run:
        for holder, _, _ in os.walk(root / ".kernsmith", topdown=False):
            with suppress(OSError):
                os.rmdir(holder)
