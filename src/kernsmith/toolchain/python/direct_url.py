"""Where an installed package came from, as PEP 610 records it.

uv would record the wheel that kernsmith has handed it. pip freeze and `install --repair` need the
source that the wheel was built from.
"""

import json
from pathlib import Path
from urllib.parse import parse_qs

from kernsmith.core.runtime import storage
from kernsmith.core.settings.indexes import local_path
from kernsmith.toolchain.python.installed import Installed

FILE_NAME = "direct_url.json"


def read(info: Path) -> tuple[str, bool]:
    """Return a package's URL as pip writes it, or "" for an index, and whether it is editable."""
    stored = storage.read_json(info / FILE_NAME)
    url = stored.get("url", "")
    if vcs := stored.get("vcs_info"):
        url = f"{vcs['vcs']}+{url}@{vcs['commit_id']}"
    if stored.get("subdirectory"):
        url += f"#subdirectory={stored['subdirectory']}"
    return url, bool(stored.get("dir_info", {}).get("editable"))


def as_requirement(package: Installed) -> str:
    """Return the line that asks for a package as it was asked for, or "" for one from an index."""
    url, is_editable = read(package.info)
    if vcs := storage.read_json(package.info / FILE_NAME).get("vcs_info"):
        asked = vcs.get("requested_revision")
        url = url.replace(f"@{vcs['commit_id']}", f"@{asked}" if asked else "")
    return f"-e {url}" if is_editable else url and f"{package.name} @ {url}"


def write(info: Path, url: str) -> None:
    """Record where a package that isn't editable came from. "" stands for an index."""
    content = json.dumps(_described(url)).encode() if url else None
    Installed(info).rewrite({FILE_NAME: content})


def _described(url: str) -> dict[str, object]:
    url, _, fragment = url.partition("#")
    described: dict[str, object] = {"url": url}
    if url.startswith("git+"):
        repository, _, commit = url.removeprefix("git+").rpartition("@")
        described = {"url": repository, "vcs_info": {"vcs": "git", "commit_id": commit}}
    elif url.startswith("file:") and local_path(url).is_dir():
        described["dir_info"] = {}
    else:
        described["archive_info"] = {}
    if subdirectory := parse_qs(fragment).get("subdirectory"):
        described["subdirectory"] = subdirectory[0]
    return described
