"""Tell which source some text names, in any of the forms that pip takes."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

from kernsmith.core.errors import SettingError
from kernsmith.core.runtime import archives
from kernsmith.core.settings.indexes import local_path
from kernsmith.core.settings.values import absolute
from kernsmith.sources.archive import ArchiveSource
from kernsmith.sources.base import Source
from kernsmith.sources.folder import FolderSource
from kernsmith.sources.repository import GitSource, split_url, subdirectory
from kernsmith.sources.requirement import RequirementSource
from kernsmith.toolchain.python import requirements
from kernsmith.toolchain.tools.uv import Uv

_URL = re.compile(r"git\+|[a-z][a-z0-9+]*://|file:")
FORMS = "a folder, an sdist, git+URL@ref or a requirement"


def existing_path(text: str, base: Path) -> Path | None:
    """Return the file or folder that the text names, with or without [extras], if there is one."""
    for spelled in (text, re.sub(r"\[[\w\s,.-]*\]$", "", text)):
        path = absolute(Path(spelled), base)
        if spelled and os.path.exists(path):
            return path
    return None


def project_key(text: str, base: Path) -> str:
    """Return what stays the same for one project, whatever its version or its ref."""
    if path := existing_path(text, base):
        return str(path)
    if not _URL.match(text):
        return requirements.name_of(text)
    url, _, fragment = text.partition("#")
    host, place, _ = split_url(url.removeprefix("git+"))
    return re.sub(r"[^/]*@", "", host) + place + fragment


def parse(text: str, base: Path, uv: Uv, python_version: str, skip: Sequence[Path] = ()) -> Source:
    """Return the source. An existing path is never taken for a name. `skip` is for a folder."""
    if path := existing_path(text, base):
        return _from_path(path, uv, skip)
    if _URL.match(text):
        return _from_url(text.partition(" ;")[0].partition("; ")[0].strip(), uv, skip)
    before_url = text.partition("@")[0].partition(";")[0].strip()
    if (
        "/" in before_url
        or before_url.endswith((*archives.SDIST_SUFFIXES, ".whl"))
        or text.startswith(".")
    ):
        problem = f"{text} is not {FORMS}"
        raise SettingError(problem, "Check its path. A repository's URL starts with git+.")

    requirement = requirements.parse(text)
    if not requirements.applies(requirement, python_version):
        problem = f"the marker of {text!r} excludes Python {python_version} on this machine"
        raise SettingError(problem, "Drop the marker, or name another Python with --python.")
    if not requirement.url:
        return RequirementSource(f"{requirement.name}{requirement.specifier}", python_version, uv)
    source = parse(requirement.url, base, uv, python_version, skip)
    source.name = requirement.name
    return source


def _from_path(path: Path, uv: Uv, skip: Sequence[Path]) -> Source:
    if path.is_dir():
        return FolderSource(path, skip, uv.offline)
    if path.name.endswith(archives.SDIST_SUFFIXES):
        return ArchiveSource(path.as_uri(), uv)
    if path.suffix == ".whl":
        raise SettingError(f"{path} is a wheel already", "Name the project's source instead.")
    fix = f"If it lists requirements, pass it with -r. Otherwise name {FORMS}."
    raise SettingError(f"{path} is a file, but not an sdist", fix)


def _from_url(text: str, uv: Uv, skip: Sequence[Path]) -> Source:
    if text.startswith("git+"):
        return GitSource.parse(text, offline=uv.offline)
    url, _, fragment = text.partition("#")
    if url.startswith("file:") and local_path(url).is_dir():
        return FolderSource(local_path(url) / subdirectory(fragment), skip, uv.offline)
    is_archive = url.partition("?")[0].endswith(archives.SDIST_SUFFIXES)
    if not is_archive or not url.startswith(("file:", "http://", "https://")):
        problem = f"{text} is not {FORMS}"
        raise SettingError(problem, "Check its path. A repository's URL starts with git+.")
    sha256s = tuple(re.findall(r"(?:^|&)sha256=(\w+)", fragment))
    return ArchiveSource(url, uv, sha256s, subdirectory(fragment))
