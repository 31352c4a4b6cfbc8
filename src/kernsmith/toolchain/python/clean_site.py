"""A folder of packages that holds what some requirements need, and nothing more.

It is made of links to what is installed already, so it takes no download and no time.
"""

import csv
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from kernsmith.core.settings.projects import normal_name
from kernsmith.toolchain.python import requirements
from kernsmith.toolchain.python.interpreter import Python
from kernsmith.toolchain.python.metadata import Metadata

if TYPE_CHECKING:
    from importlib.metadata import Distribution

    from packaging.requirements import Requirement


def files_of(package: "Distribution") -> list[str]:
    """Return the paths in a package's RECORD. Its own `files` takes seconds for one like torch."""
    return [row[0] for row in csv.reader((package.read_text("RECORD") or "").splitlines()) if row]


def link_requirements(
    needs: Iterable[str], python: Python, sites: Sequence[Path], folder: Path | None
) -> list[str]:
    """Link requirements, and all that they need, from `sites`: one version of each package.

    Return those of `needs` that no site has. With no `folder`, that is all that this does.
    """
    parsed = {text: requirements.parse(text) for text in needs}
    direct = {
        text: need
        for text, need in parsed.items()
        if requirements.applies(need, python.full_version)
    }
    selection = _VersionChooser(python, sites, list(direct.values()))
    packages = selection.settle()
    if folder:
        for package in packages.values():
            _link_package(package, folder)
    return [text for text, need in direct.items() if normal_name(need.name) not in packages]


def closure(needs: Iterable[str], python: Python, sites: Sequence[Path]) -> list[str]:
    """Return the names of the packages in `sites` that these requirements come to."""
    return list(_VersionChooser(python, sites, list(map(requirements.parse, needs))).settle())


@dataclass
class _VersionChooser:
    """The choice of one version of each package, where several sites have it."""

    python: Python
    sites: Sequence[Path]
    direct: Sequence["Requirement"]
    known: set["Requirement"] = field(default_factory=set)  # Every requirement come across.

    def settle(self) -> dict[str, "Distribution"]:
        """Return the packages by name. A bound that is found late may undo an earlier choice."""
        while True:
            known_before = len(self.known)
            packages = self._walk()
            if len(self.known) == known_before:
                return packages

    def _walk(self) -> dict[str, "Distribution"]:
        packages: dict[str, Distribution] = {}
        seen: set[tuple[str, str]] = set()  # Each package, with each of its extras.
        queue = list(self.direct)
        for need in queue:
            self.known.add(need)
            name = normal_name(need.name)
            package = packages.get(name) or self._choose(need)
            if not package:
                continue
            packages[name] = package
            for extra in ("", *need.extras):
                if (name, extra) not in seen:
                    seen.add((name, extra))
                    queue += self._needs_of(package, extra)
        return packages

    def _needs_of(self, package: "Distribution", extra: str) -> list["Requirement"]:
        texts = _stated(package).requires
        # Parsing those of every extra would take most of the time.
        needs = [
            requirements.parse(text)
            for text in texts
            if extra or "extra ==" not in text or " or " in text
        ]
        version = self.python.full_version
        return [need for need in needs if requirements.applies(need, version, extra)]

    def _choose(self, need: "Requirement") -> "Distribution | None":
        """Return the installed copy that fits best, or None if each one is ruled out.

        It must meet `need` and the direct requirements. The bounds of other packages are only
        preferred, since many a working site fails `pip check`. In a tie, the earlier site wins.
        """
        required = [need, *_for_same_package(need, self.direct)]
        preferred = _for_same_package(need, self.known)
        bounds_met = {}
        for package in requirements.installed_copies(need.name, self.sites):
            version = _stated(package).version
            if all(requirements.allows(bound, version) for bound in required):
                verdicts = [requirements.allows(bound, version) for bound in preferred]
                bounds_met[package] = verdicts.count(True)
        return max(bounds_met, key=lambda package: bounds_met[package], default=None)


class _Stated(NamedTuple):
    version: str
    requires: list[str]


def _stated(package: "Distribution") -> _Stated:
    """Return a package's version and requirements.

    Distribution's own properties parse the whole of METADATA, README included, at each use.
    """
    if text := package.read_text("METADATA"):
        return _parse(text.partition("\n\n")[0])
    return _Stated(package.version, package.requires or [])


@lru_cache(maxsize=1024)
def _parse(head: str) -> _Stated:
    metadata = Metadata(head.encode())
    return _Stated(metadata.get("Version"), metadata.all("Requires-Dist"))


def _for_same_package(need: "Requirement", others: Iterable["Requirement"]) -> list["Requirement"]:
    name = normal_name(need.name)
    return [other for other in others if normal_name(other.name) == name]


def _link_package(package: "Distribution", folder: Path) -> None:
    # In spite of its name, top_level.txt may list subfolders too, as triton's does.
    paths = [*files_of(package), *(package.read_text("top_level.txt") or "").split()]
    for top in {path.partition("/")[0] for path in paths} - {"", "..", "__pycache__"}:
        link(Path(str(package.locate_file(top))), folder / top)


def link(source: Path, copy: Path) -> None:
    """Link a file or a folder. Folders of one name merge, as those of a namespace package must."""
    if not os.path.lexists(copy):
        if source.exists():
            copy.symlink_to(source)
        return
    are_two_folders = source.is_dir() and copy.is_dir() and not copy.samefile(source)
    if not are_two_folders or (copy / "__init__.py").exists():
        return
    folders = [source]
    if copy.is_symlink():
        folders.insert(0, copy.readlink())
        copy.unlink()
        copy.mkdir()
    for folder in folders:
        for entry in folder.iterdir():
            link(entry, copy / entry.name)
