"""A folder of packages that holds what some requirements need, and nothing more.

It is made of links to what is installed already, so it takes no download and no time.
"""

import csv
import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from kernsmith.python import requirements
from kernsmith.python.interpreter import Python
from kernsmith.settings.projects import normal_name

if TYPE_CHECKING:
    from importlib.metadata import Distribution


def files_of(package: "Distribution") -> list[str]:
    """Return the paths in a package's RECORD. Its own `files` takes seconds for one like torch."""
    return [row[0] for row in csv.reader((package.read_text("RECORD") or "").splitlines()) if row]


def link_requirements(
    needs: Iterable[str], python: Python, sites: Sequence[Path], folder: Path | None
) -> list[str]:
    """Link requirements, and all that they need, from the first of `sites` that has each.

    Return those of `needs` that no site has. With no `folder`, that is all that this does.
    """
    absent = []
    seen: set[tuple[str, str]] = set()  # Each package, with each of its extras.
    queue = [(text, "") for text in needs]
    direct = len(queue)
    for position, (text, extra) in enumerate(queue):
        need = requirements.parse(text)
        if not requirements.applies(need, python.full_version, extra):
            continue
        package = requirements.find_installed(need, sites)
        if not package:
            if position < direct:
                absent.append(text)
            continue
        name = normal_name(need.name)
        if folder and (name, "") not in seen:
            _link_package(package, folder)
        for wanted_extra in ("", *need.extras):
            if (name, wanted_extra) not in seen:
                seen.add((name, wanted_extra))
                queue += [(further, wanted_extra) for further in package.requires or []]
    return absent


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
