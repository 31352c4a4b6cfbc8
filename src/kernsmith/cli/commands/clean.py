"""kernsmith clean: remove work folders, and the artifacts that are still as kernsmith left them."""

import os
from argparse import Namespace
from collections.abc import Callable, Iterator
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

from kernsmith.artifacts.publish import ledger, store
from kernsmith.artifacts.publish.ledger import Published
from kernsmith.builds.running_program import live_programs
from kernsmith.cli.commands.disk_use import StoredFolder
from kernsmith.core.errors import SettingError
from kernsmith.core.runtime import storage
from kernsmith.core.runtime.console import Console
from kernsmith.core.settings import config
from kernsmith.core.settings.options import Options
from kernsmith.core.settings.projects import normal_name
from kernsmith.core.settings.resolving import Invocation, resolve
from kernsmith.recipes import OPTIONS_BY_NAME

_DOWNLOADS = ("toolkits", "editable-toolkits", "sdists", "wheels", "header-index", "run")


def _work_folders(place: Path, depth: int = 4) -> Iterator[Path]:
    if (place / storage.MARKER).is_file():
        yield place
    elif depth and place.is_dir():
        for child in sorted(place.iterdir()):
            if not child.is_symlink():
                yield from _work_folders(child, depth - 1)


def _is_of(root: Path, work: Path, path: Path, entry: Published) -> bool:
    """Tell whether a file was built for this tree. Trees may share a work folder."""
    if entry.root:
        return entry.root == str(root)
    project = config.find_root(storage.nearest_existing(path.parent))
    is_anothers = project != root and (config.load(project) or (project / "ex_engine").is_dir())
    return work.is_relative_to(root) or path.is_relative_to(root) or not is_anothers


def _has_ours(record: Path, root: Path) -> bool:
    return any(entry.root == str(root) for entry in ledger.read(record.parent).values())


def _move_ledger_entries(root: Path, entries: dict[str, Published]) -> None:
    """Move the record of some files, so that a later `clean` in their tree still finds them."""
    folder = storage.cached_work(root) / "kept"
    storage.claim(folder)
    moved = {
        name: replace(entry, work=str(folder), root=str(root)) for name, entry in entries.items()
    }
    ledger.write(folder, ledger.read(folder) | moved)


def _places(root: Path, request: Invocation, *, with_downloads: bool) -> list[Path]:
    """Return the folders under which this tree's work folders may lie."""
    places = [storage.cached_work(root), root / ".kernsmith", root / "build"]
    for name in OPTIONS_BY_NAME:
        work_dir = resolve(name, Options, request, OPTIONS_BY_NAME).work_dir
        if work_dir:
            # Only its ledger tells the folder of a user's own session from another tree's.
            records = work_dir.glob(f"*/{ledger.FILE_NAME}")
            places += [work_dir / name, *(path.parent for path in records if _has_ours(path, root))]
    if with_downloads:
        places += [storage.user_cache() / name for name in _DOWNLOADS]
    return places


@dataclass
class _Cleaner:
    root: Path
    folders: list[Path]  # The work folders to remove.
    keeps_artifacts: bool
    is_dry: bool
    say: Callable[[str], None]
    removed: set[Path] = field(default_factory=set)  # A dry run leaves these on disk.

    @cached_property
    def _as_built(self) -> set[tuple[str, str]]:
        """Each path with the hash that a build left there. Several may have written one in turn."""
        records = (ledger.read(work) for work in self.folders)
        return {(name, entry.sha256) for record in records for name, entry in record.items()}

    def remove(self, path: Path, description: object = None) -> None:
        if path in self.removed:
            return
        self.removed.add(path)
        self.say(f"{'would remove' if self.is_dry else 'removed'} {description or path}")
        if not self.is_dry:
            storage.remove(path)

    def clean(self, work: Path) -> None:
        """Remove a work folder, and what it has published for this tree."""
        staying: dict[Path, dict[str, Published]] = {}  # By the tree that each is for.
        lock = storage.locked(work, lambda: self.say("Waiting for a build to finish..."))
        with nullcontext() if self.is_dry else lock:
            for name, entry in ledger.read(work).items():
                path = Path(name)
                # A copied tree's record names the files of the tree that it was copied from.
                if entry.work != str(work) or not path.is_file() or path.is_relative_to(work):
                    continue
                if not _is_of(self.root, work, path, entry):
                    owner = Path(entry.root or config.find_root(path.parent))
                    staying.setdefault(owner, {})[name] = entry
                elif self.keeps_artifacts:
                    staying.setdefault(Path(entry.root or self.root), {})[name] = entry
                elif (name, storage.sha256(path)) in self._as_built:
                    self.remove(path)
                else:
                    self.say(f"kept {path}: it changed after it was built")
            self.remove(work, StoredFolder.work_folder(work))
        for owner, entries in staying.items() if not self.is_dry else ():
            _move_ledger_entries(owner, entries)


def _refuse_if_in_use(folders: list[Path]) -> None:
    if programs := [number for work in folders for number in live_programs(work)]:
        raise SettingError(
            f"a program under `kernsmith run` uses these tools: process {', '.join(programs)}",
            "Clean once it has ended. Nothing was removed.",
        )


def main(flags: Namespace) -> None:
    """Remove this tree's work folders and artifacts, or those that are chosen from all trees."""
    request = Invocation({"root": flags.root, "work_dir": flags.work_dir}, Path.cwd())
    root = request.root
    chooses = bool(flags.project) or flags.unused_days is not None
    if flags.unused_days is not None and not flags.unused_days >= 0:
        raise SettingError(f"--unused-days is {flags.unused_days:g}", "Give 0 or more.")
    # What is old enough to be removed unseen may well have a published file that is still in use.
    keeps_artifacts = flags.keep_artifacts or flags.unused_days is not None
    places = _places(root, request, with_downloads=flags.toolkits)
    if chooses:
        places.append(storage.user_cache() / "work")
    folders = list(dict.fromkeys(folder for place in places for folder in _work_folders(place)))
    if not flags.dry_run:
        _refuse_if_in_use(folders)
    stored = []
    if chooses:
        choice = (flags.project, flags.unused_days)
        folders = [
            work
            for work in folders
            if work.name != "kept" and StoredFolder.work_folder(work).is_chosen(*choice)
        ]
        stored = [StoredFolder(path, (normal_name(name),)) for path, name in store.local_entries()]
        stored = [entry for entry in stored if entry.is_chosen(*choice)]
    cleaner = _Cleaner(root, folders, keeps_artifacts, flags.dry_run, Console().say)
    for work in folders:
        cleaner.clean(work)
    for entry in stored:
        cleaner.remove(entry.path, entry)
    if not folders and not stored:
        cleaner.say("Nothing to remove.")
    elif not flags.dry_run:
        for holder, _, _ in os.walk(root / ".kernsmith", topdown=False):
            with suppress(OSError):
                os.rmdir(holder)
