"""The target as it will be, in a folder of ours, so that it changes only when all has been checked.

uv installs there, and finds a placeholder for each package that the target has. For a build or a
check, the stage is a virtualenv instead, with links to whatever stays in the target.
"""

import os
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

from kernsmith.artifacts.record import BuildRecord
from kernsmith.builds.installer.packages import ReleaseMetadata
from kernsmith.core.runtime import storage
from kernsmith.core.runtime.runner import Runner
from kernsmith.toolchain.python import clean_site, installed, interpreter
from kernsmith.toolchain.python.installed import Installed
from kernsmith.toolchain.python.interpreter import Python
from kernsmith.toolchain.python.virtualenv import Venv, write_path_file
from kernsmith.toolchain.tools.uv import Uv

_PLACEHOLDER = "kernsmith-placeholder"
# All else that uv reads. Its uv_build.json is left out, since each of our rounds has other settings.
_COPIED = ("WHEEL", "INSTALLER", "REQUESTED", "direct_url.json", "uv_cache.json")


def own_sites(python: Python) -> list[Path]:
    """Return the folders that uv installs in. It ignores any other that a Python imports from."""
    root = python.packages.parents[2]
    lib64 = root / "lib64" / python.packages.relative_to(root / python.packages.parts[-3])
    return list(
        {site.resolve(): site for site in (lib64, python.packages) if site.is_dir()}.values()
    )


class Stage:
    """A scratch copy of the target environment, for uv to change in its place.

    It has two states. After `for_uv`, the target's packages are only placeholders there. After
    `python`, they are links to the real ones, so that they can be imported.
    """

    def __init__(
        self, runner: Runner, uv: Uv, target: Python, folder: Path, *, is_fresh: bool
    ) -> None:
        """For a fresh one, uv is told of nothing in the target but torch and what that needs."""
        self._runner = runner
        self._venv = Venv(folder, target.version, uv, target)
        self.uv = uv
        self.target = target
        self.folder = folder
        self.site = folder / f"lib/python{target.version}/site-packages"
        self.before = installed.packages_in(own_sites(target))
        self._known = {} if is_fresh else dict(self.before)
        if target.torch and (is_fresh or "torch" not in self.before):
            everywhere = installed.packages_in(target.sites)
            names = clean_site.closure(["torch"], target, list(map(Path, target.sites)))
            self._known |= {name: everywhere[name] for name in names if name in everywhere}
        self.kept: dict[str, Installed] = {}  # Of those that uv is told of.
        self._links: list[Path] = []
        self._python: Python | None = None

    def reset(self) -> None:
        """Empty it, so that it stands for the target as that is now."""
        self.remove()
        self.site.mkdir(parents=True)
        self._links = []
        self._python = None
        self.kept = dict(self._known)
        self._put_placeholders()

    def for_uv(self) -> list[str]:
        """Get it ready for uv, which must not write through a link, and return uv's arguments."""
        if self._python:
            self.unlink()
            self._put_placeholders()
        return [f"--python={self.target.executable}", f"--prefix={self.folder}"]

    def note_changes(self) -> None:
        """Update `kept` after a run of uv, which deletes the placeholder of each package that it replaces."""
        self.kept = {
            name: package
            for name, package in self.kept.items()
            if (self.site / package.info.name / _PLACEHOLDER).exists()
        }

    @property
    def new(self) -> dict[str, Installed]:
        """The packages that uv has put there."""
        packages = installed.packages_in([self.site]).items()
        return {
            name: package
            for name, package in packages
            if not package.info.is_symlink() and not (package.info / _PLACEHOLDER).exists()
        }

    @property
    def removed(self) -> dict[str, Installed]:
        """The target's packages that go, or are replaced."""
        gone = (self._known.keys() - self.kept.keys()) | self.new.keys()
        return {name: package for name, package in self.before.items() if name in gone}

    def _put_placeholders(self) -> None:
        for package in self.kept.values():
            folder = self.site / package.info.name
            folder.mkdir()
            files = {name: package.info / name for name in _COPIED}
            contents = {name: path.read_bytes() for name, path in files.items() if path.is_file()}
            contents[_PLACEHOLDER] = b""
            if package.info.suffix == ".egg-info":
                contents["PKG-INFO"] = package.metadata.text
                contents["top_level.txt"] = b""
            elif record := BuildRecord.of_installed(package):
                # uv must choose as it would with its own build, which isn't pinned to one torch.
                stated = replace(
                    ReleaseMetadata.of(package.metadata, record), version=package.version
                )
                contents["METADATA"] = stated.as_metadata().encode()
            else:
                contents["METADATA"] = package.metadata.text
            listed = [*contents, "RECORD"]
            contents["RECORD"] = "".join(f"{folder.name}/{name},,\n" for name in listed).encode()
            for name, content in contents.items():
                (folder / name).write_bytes(content)

    @property
    def python(self) -> Python:
        """A Python that imports what the target will."""
        if not self._python:
            self._link()
            self._python = self.describe(self._venv)
        return self._python

    def extension(self, name: str) -> Venv:
        """Make a virtualenv that imports its own packages, and then the stage's.

        A build gets other builds' wheels there, since the stage mustn't change while any runs.
        """
        venv = replace(self._venv, path=self.folder.with_name("beside") / name)
        storage.remove(venv.path)
        with self._runner.console.mode(hushed=True):
            venv.create(self._runner)
        write_path_file(venv.packages / "kernsmith-stage.pth", [str(self.site)])
        return venv

    def describe(self, venv: Venv) -> Python:
        """Describe its Python or an extension's. What a build keeps must not lead through either."""
        python = interpreter.describe(venv.python)
        if not python.torch:
            return python
        return replace(python, torch=replace(python.torch, folder=python.torch.folder.resolve()))

    def remove(self) -> None:
        """Delete it, with its extensions."""
        storage.remove(self.folder)
        storage.remove(self.folder.with_name("beside"))

    def _link(self) -> None:
        if not self._venv.python.exists():
            with self._runner.console.mode(hushed=True):
                self._venv.create(self._runner)
        gone = {path for package in self.removed.values() for path in package.hashes()}
        for package in self.kept.values():
            storage.remove(self.site / package.info.name)
        own = own_sites(self.target)
        for site in own:
            self._link_folder(site, "", gone, _folders_of(gone))
        others = [site for site in self.target.sites if Path(site) not in own]
        write_path_file(self.site / "kernsmith-stage.pth", others)

    def _link_folder(
        self, site: Path, folder: str, gone: Collection[str], opened: Collection[str]
    ) -> None:
        """Link a folder's entries, but for those that are `gone`. Each `opened` one holds some of those."""
        for entry in os.scandir(site / folder):
            name = os.path.join(folder, entry.name)
            place = self.site / name
            if name in gone or entry.name == "__pycache__":
                continue
            if entry.is_dir() and (name in opened or (place.is_dir() and not place.is_symlink())):
                if not name.endswith((".dist-info", ".egg-info")):
                    self._link_folder(site, name, gone, opened)
            elif not os.path.lexists(place):
                place.parent.mkdir(parents=True, exist_ok=True)
                place.symlink_to(entry.path)
                self._links.append(place)

    def unlink(self) -> None:
        """Leave nothing there that leads into the target."""
        for link in self._links:
            link.unlink()
        self._links = []
        self._python = None


def _folders_of(paths: Collection[str]) -> set[str]:
    folders: set[str] = set()
    for path in paths:
        while (path := os.path.dirname(path)) not in folders and path not in ("", "/"):
            folders.add(path)
    return folders
