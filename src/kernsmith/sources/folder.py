"""A project in a folder of the user's."""

import os
import re
import shutil
import stat
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from kernsmith.core import fingerprint
from kernsmith.core.fingerprint import Inputs
from kernsmith.core.runtime.runner import Runner
from kernsmith.sources import checkout, git_data
from kernsmith.sources.base import Identity, Source
from kernsmith.sources.manifest import Manifest, is_within
from kernsmith.sources.mirror import Mirror
from kernsmith.toolchain.tools import compile_commands, git

# What an earlier build has left. setuptools would take it on trust, whatever archs it was made for.
_LEFTOVERS = r"build/(temp\.|lib\.|lib$|bdist\.)[^/]*|_skbuild|dist/(.*/)?([^/]*\.whl|report\.json)"


@dataclass
class FolderSource(Source):
    """A folder, with the rest of its git checkout if it lies inside one."""

    folder: Path
    skip: Sequence[Path] = ()  # What kernsmith itself writes there.
    offline: bool = False
    # The tree around it, if that is known not to be a checkout: an archive's, say.
    top: Path | None = None
    url: str = ""  # Where it was fetched from, if it is kernsmith's own clone.

    def __post_init__(self) -> None:
        self.name = self.folder.name

    @property
    def direct_url(self) -> str:
        """The URL that it was fetched from, or else the folder's own."""
        return self.url or self.folder.as_uri()

    def manifest(self) -> Manifest:
        """List the project's folder whole and, around it, what git tracks."""
        folder = os.path.realpath(self.folder)
        top = os.path.realpath(self.top or git_data.enclosing_checkout(Path(folder)) or folder)
        around = git_data.tracked_paths(Path(top)) if top != folder and not self.top else None
        own_files = {os.path.realpath(path) for path in self.skip}
        leftover = re.compile(rf"{re.escape(folder)}/({_LEFTOVERS})")

        def is_skipped(path: str) -> bool:
            if path in own_files or leftover.fullmatch(path) or compile_commands.is_ours(path):
                return True
            if path.endswith(
                "/CMakeCache.txt"
            ):  # It names its own folder, so CMake refuses a copy.
                return not os.path.exists(f"{os.path.dirname(path)}/__init__.py")
            return around is not None and path not in around and not is_within(path, folder)

        manifest = Manifest.scan(top, is_skipped)
        _drop_empty(manifest, [f"{folder}/dist", *own_files])
        return manifest

    def identity(self, runner: Runner, work: Path) -> Identity:
        """Return the state of each file, and of git's data."""
        manifest = self.manifest()
        history = [git_data.state(Path(folder)) for folder in manifest.checkouts]
        state = fingerprint.digest(manifest.root, manifest.state(), history)
        return Identity(state, Inputs(manifest.recent_files()))

    def content_digest(self, runner: Runner, work: Path) -> str:
        """Return a digest of each file's content, and of the version that git would give."""
        manifest = self.manifest()
        versions = [git_data.version_facts(Path(folder)) for folder in manifest.checkouts]
        within = os.path.relpath(os.path.realpath(self.folder), manifest.root)
        return fingerprint.digest(manifest.content_digest(), versions, within)

    def original(self, runner: Runner, work: Path) -> Path:
        """Return the folder itself."""
        return self.folder

    def fetch(self, runner: Runner, work: Path) -> Path:
        """Copy the tree with its edits, and add the submodules that it hasn't checked out."""
        if self.folder.is_dir():
            git.warn_if_refused(runner, self.folder)
        return runner.do(self._copy, runner, work) or self.folder

    def _copy(self, runner: Runner, work: Path) -> Path:
        manifest = self.manifest()
        name = re.sub(r"[^\w.+-]", "_", os.path.basename(manifest.root)) or "root"
        mirror = Mirror(manifest, work / "source" / name, keeps_times=self.keeps_times)
        mirror.update()
        for target in manifest.left_out:
            runner.warn(
                f"a link leads to {target}, which is too large to copy, so the build lacks it"
            )
        for folder in manifest.checkouts:
            git_data.copy(Path(folder), Path(mirror.place_of(folder)))
        copy = Path(mirror.place_of(os.path.realpath(self.folder)))
        missing = git.missing_submodules(self.folder) if manifest.checkouts else {}
        for path, commit in missing.items():
            runner.say(f"{self.folder} lacks its submodule {path}, so the copy gets it.")
            clone = work / "submodules" / fingerprint.digest(path)
            url = git.submodule_url(self.folder, path)
            checkout.check_out(runner, path, url, commit, clone, offline=self.offline)
            shutil.copytree(clone, copy / path, symlinks=True, dirs_exist_ok=True)
        return copy


def _drop_empty(manifest: Manifest, outputs: list[str]) -> None:
    """Leave out the folders that exist only to hold what kernsmith writes."""
    candidates = [
        path
        for path, entry in manifest.entries.items()
        if stat.S_ISDIR(entry.mode)
        and (is_within(path, outputs[0]) or any(is_within(output, path) for output in outputs))
    ]
    for folder in reversed(candidates):
        prefix = f"{folder}/"
        if not any(path.startswith(prefix) for path in manifest.entries):
            del manifest.entries[folder]
