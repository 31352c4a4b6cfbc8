"""kernsmith clean: remove work folders, and the artifacts that are still as kernsmith left them."""

import os
from argparse import Namespace
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from kernsmith.artifacts.ledger import PUBLISHED
from kernsmith.builders.lifecycle import all_options
from kernsmith.runtime import storage
from kernsmith.settings import options
from kernsmith.toolchain.toolkits import cached_toolkits


def _work_folders(place: Path, depth: int = 4) -> Iterator[Path]:
    if (place / storage.MARKER).is_file():
        yield place
    elif depth and place.is_dir():
        for child in sorted(place.iterdir()):
            if not child.is_symlink():
                yield from _work_folders(child, depth - 1)


def _artifacts(work: Path) -> Iterator[Path]:
    for name, entry in storage.read_json(work / PUBLISHED).items():
        path = Path(name)
        # A copied tree's record names the files of the tree that it was copied from.
        if entry["work"] == str(work) and path.is_file():
            if storage.sha256(path) == entry["artifact"]["sha256"]:
                yield path
            else:
                print(f"kept {path}: it changed after it was built")


def main(flags: Namespace) -> None:
    request = options.Request({"root": flags.root, "work_dir": flags.work_dir}, Path.cwd())
    root, builds = request.root, all_options()
    places = [root / ".kernsmith", root / "build", storage.cached_work(root)]
    for name in builds:
        if work_dir := options.resolve(name, options.Options, request, builds).work_dir:
            places.append(work_dir / name)
    places += [cached_toolkits()] if flags.toolkits else []

    def remove(path: Path) -> None:
        print(f"{'would remove' if flags.dry_run else 'removed'} {path}")
        if not flags.dry_run:
            storage.remove(path)

    folders = list(dict.fromkeys(folder for place in places for folder in _work_folders(place)))
    for work in folders:
        with storage.locked(work, lambda: print("Waiting for a build to finish...")):
            for path in () if flags.keep_artifacts else _artifacts(work):
                remove(path)
            remove(work)
    if not folders:
        print("Nothing to remove.")
    elif not flags.dry_run:
        for holder, _, _ in os.walk(root / ".kernsmith", topdown=False):
            with suppress(OSError):
                os.rmdir(holder)
