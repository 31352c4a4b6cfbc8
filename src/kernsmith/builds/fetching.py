"""Fetch a session's sources into its work folder."""

import re
from collections.abc import Mapping
from pathlib import Path

from kernsmith.builds.context import BuildContext
from kernsmith.builds.wheels import job
from kernsmith.core.errors import SettingError
from kernsmith.core.runtime import archives, storage
from kernsmith.core.settings.values import absolute, git_ref, location
from kernsmith.sources import naming
from kernsmith.sources.base import Source
from kernsmith.sources.folder import FolderSource
from kernsmith.sources.repository import GitSource
from kernsmith.toolchain.tools.uv import Uv


def source_at(
    context: BuildContext, where: str | Path, ref: str, submodules: str, *, shallow: bool
) -> Source:
    """Return the repository, the folder or the archive at a URL or a path."""
    text = str(where)
    offline = context.options.offline
    subfolder = "."
    if text.startswith("git+"):
        stated = GitSource.parse(text)
        place = stated.repo
        ref = ref or stated.ref
        subfolder = stated.subfolder
    else:
        place = location(text)
    if isinstance(place, Path):
        place = absolute(place, Path.cwd())
        if not place.exists():
            raise SettingError(f"there is no {place}", "Name a git URL, a folder or an archive.")
    is_archive = re.split("[?#]", text)[0].endswith(archives.SDIST_SUFFIXES)
    is_folder = isinstance(place, Path) and not ref and not (place / "HEAD").is_file()
    if is_archive and ref:
        raise SettingError(f"{text} is an archive, so it has no {ref}", "Drop the ref.")
    if is_archive or is_folder:
        uv = Uv.of(context.options)
        return naming.parse(str(place), Path.cwd(), uv, "", job.own_files(context))
    ref = git_ref(ref or "HEAD")
    return GitSource(place, ref, subfolder, offline, has_history=not shallow, submodules=submodules)


def folder_name(source: Source, wanted: str, earlier: Mapping[str, Source]) -> str:
    """Return a name for a source's folder that none of the build's `earlier` sources has."""
    if wanted and not re.fullmatch(r"\w[\w.+-]*", wanted):
        raise SettingError(f"{wanted!r} can't name a source's folder", "Give a plain name.")
    if wanted in earlier:
        raise SettingError(f"two sources are fetched as {wanted}", "Give each another name=.")
    stem = wanted or re.sub(r"[^\w.+-]", "_", source.name).lstrip(".") or "source"
    names = (stem, *(f"{stem}-{number + 2}" for number in range(len(earlier))))
    return next(name for name in names if name not in earlier)


def fetch(context: BuildContext, source: Source, name: str) -> Path:
    """Bring the folder `name` in the work folder up to date with a source, and return its project."""
    home = context.work / name
    if isinstance(source, GitSource):
        return source.clone_into(context.runner, home)
    if context.options.dry_run and isinstance(source, FolderSource):
        return home  # Never the user's own folder, which the session may go on to write in.
    context.runner.do(storage.folder_for, home, "a copy")  # It may have been a clone last time.
    source.keeps_times = False
    return source.fetch(context.runner, home).folder
