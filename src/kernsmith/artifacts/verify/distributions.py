"""Gather the files of a wheel, an installed package or a folder, for `packages` to judge."""

import json
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from kernsmith.artifacts.binaries import binary
from kernsmith.artifacts.binaries.wheelfile import Wheel
from kernsmith.core.runtime import archives
from kernsmith.core.settings.indexes import local_path
from kernsmith.toolchain.python import clean_site
from kernsmith.toolchain.python.metadata import Metadata

if TYPE_CHECKING:
    from importlib.metadata import Distribution

_SHARED_LIBRARY = re.compile(r"\.so(\.[\d.]+)?$")


@dataclass(frozen=True)
class PackageFiles:
    """A package as it lies, or would lie, in site-packages."""

    name: str
    version: str = ""
    requires: Sequence[str] = ()
    files: dict[str, Path] = field(default_factory=dict)  # By their path under site-packages.

    @property
    def libraries(self) -> dict[str, Path]:
        """The files that are named as shared libraries are."""
        return {name: path for name, path in self.files.items() if _SHARED_LIBRARY.search(name)}


def _matters(name: str) -> bool:
    return name.endswith(".py") or bool(_SHARED_LIBRARY.search(name))


@contextmanager
def of_wheel(wheel: Wheel, sites: Sequence[str]) -> Iterator[PackageFiles]:
    """Unpack a wheel as if it were installed beside `sites`, so that its RUNPATHs lead there."""
    import tempfile

    with tempfile.TemporaryDirectory() as scratch:
        site = Path(scratch, "site")
        files = {}
        with archives.open_zip(wheel.path) as archive:
            for member in filter(_matters, wheel.files):
                path = files[binary.installed_name(member)] = site / binary.installed_name(member)
                path.parent.mkdir(parents=True, exist_ok=True)
                os.rename(archive.extract(member, f"{scratch}/unpacked"), path)
        site.mkdir(exist_ok=True)
        for folder in filter(Path.is_dir, map(Path, sites)):
            for entry in folder.iterdir():
                clean_site.link(entry, site / entry.name)
        yield PackageFiles(wheel.name, wheel.version, wheel.metadata.requires, files)


def of_path(path: Path) -> PackageFiles:
    """Take a library, or the files in a folder, for a package."""
    if not path.is_dir():
        return PackageFiles(path.name, files={path.name: path})
    found = [file for file in sorted(path.rglob("*")) if _matters(file.name) and file.is_file()]
    return PackageFiles(path.name, files={str(file.relative_to(path)): file for file in found})


def installed(sites: Sequence[str]) -> list[PackageFiles]:
    """Return each package in these folders that has native code."""
    from importlib.metadata import distributions

    packages = []
    for package in distributions(path=list(sites)):
        names = [name for name in clean_site.files_of(package) if _matters(name)]
        editable = _editable_files(package)
        if not any(_SHARED_LIBRARY.search(name) for name in (*names, *editable)):
            continue
        site = Path(str(package.locate_file("")))
        files = {name: site / name for name in names} | editable
        metadata = Metadata((package.read_text("METADATA") or "").encode())
        name = metadata.get("Name")
        packages.append(PackageFiles(name, metadata.get("Version"), metadata.requires, files))
    return packages


def _editable_files(package: "Distribution") -> dict[str, Path]:
    """Return the files of an editable install, which lie in its project and not in its RECORD."""
    try:
        origin = json.loads(package.read_text("direct_url.json") or "{}")
    except (ValueError, RecursionError):
        return {}
    if not origin.get("dir_info", {}).get("editable"):
        return {}
    project = local_path(origin["url"])
    tops = (package.read_text("top_level.txt") or "").split()
    files: dict[str, Path] = {}
    for root in (project, project / "src", project / "python"):
        for entry in root.glob("*"):
            is_its_own = entry.name.partition(".")[0] in tops or not tops
            if is_its_own and (entry / "__init__.py").is_file():
                inside = (path for path in entry.rglob("*") if _matters(path.name))
                files |= {str(path.relative_to(root)): path for path in inside}
            elif is_its_own and entry.suffix == ".so":
                files[entry.name] = entry
    return files
