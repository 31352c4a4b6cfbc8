"""A folder of packages that holds what some requirements need, and nothing more.

It is made of links to what is installed already, so it takes no download and no time.
"""

import csv
import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from kernsmith.python.interpreter import Python

if TYPE_CHECKING:
    from importlib.metadata import Distribution


def files_of(package: "Distribution") -> list[str]:
    """Its own `files` takes seconds for a package the size of torch."""
    return [row[0] for row in csv.reader((package.read_text("RECORD") or "").splitlines()) if row]


def link_requirements(
    needs: Iterable[str], python: Python, sites: Sequence[Path], folder: Path | None
) -> list[str]:
    """Link them and all that they need from the first of `sites` that has each.

    Returns those of `needs` that none has. With no `folder`, that is all that it does.
    """
    from importlib.metadata import distributions

    from packaging.requirements import Requirement
    from packaging.utils import canonicalize_name

    markers = {"python_version": str(python.version), "python_full_version": f"{python.version}.99"}
    queue, absent = [(each, "", True) for each in needs], []
    seen: set[tuple[str, str]] = set()
    for text, extra, is_direct in queue:
        need = Requirement(text)
        if need.marker and not need.marker.evaluate({**markers, "extra": extra}):
            continue
        name = canonicalize_name(need.name)
        installed = distributions(name=need.name, path=[*map(str, sites)])
        fitting = (d for d in installed if need.specifier.contains(d.version, prereleases=True))
        if not (found := next(fitting, None)):
            absent += [text] * is_direct
            continue
        if folder and (name, "") not in seen:
            tops = {name.partition("/")[0] for name in files_of(found)} - {"..", "__pycache__"}
            for top in tops | set((found.read_text("top_level.txt") or "").split()):
                link(Path(str(found.locate_file(top))), folder / top)
        for own in {"", *need.extras} - {extra for other, extra in seen if other == name}:
            seen.add((name, own))
            queue += [(each, own, False) for each in found.requires or []]
    return absent


def link(source: Path, copy: Path) -> None:
    """Folders of one name merge, as those of a namespace package must."""
    if not os.path.lexists(copy) and source.exists():
        copy.symlink_to(source)
    elif (
        source.is_dir()
        and copy.is_dir()
        and not copy.samefile(source)
        and not (copy / "__init__.py").exists()
    ):
        earlier = [copy.readlink()] if copy.is_symlink() else []
        if earlier:
            copy.unlink()
            copy.mkdir()
        for entry in (entry for each in (*earlier, source) for entry in each.iterdir()):
            link(entry, copy / entry.name)
