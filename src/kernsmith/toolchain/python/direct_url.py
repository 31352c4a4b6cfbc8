"""Where an installed package came from, as PEP 610 records it.

uv would record the wheel that kernsmith has handed it. pip freeze and `install --repair` need the
source that the wheel was built from.
"""

import base64
import hashlib
import json
from pathlib import Path
from urllib.parse import parse_qs

from kernsmith.core.runtime import storage
from kernsmith.core.settings.indexes import local_path
from kernsmith.core.settings.projects import normal_name

_FILE_NAME = "direct_url.json"


def installed_packages(site: Path) -> dict[str, Path]:
    """Return each .dist-info folder in a site-packages, by its project's name."""
    return {normal_name(info.stem.partition("-")[0]): info for info in site.glob("*.dist-info")}


def read(info: Path) -> tuple[str, bool]:
    """Return a package's URL as pip writes it, or "" for an index, and whether it is editable."""
    stored = storage.read_json(info / _FILE_NAME)
    url = stored.get("url", "")
    if vcs := stored.get("vcs_info"):
        url = f"{vcs['vcs']}+{url}@{vcs['commit_id']}"
    if stored.get("subdirectory"):
        url += f"#subdirectory={stored['subdirectory']}"
    return url, bool(stored.get("dir_info", {}).get("editable"))


def write(info: Path, url: str, *, is_editable: bool = False) -> None:
    """Record what `read` returns, and keep the package's RECORD true."""
    name = f"{info.name}/{_FILE_NAME}"
    record = info / "RECORD"
    lines = [line for line in record.read_text().splitlines() if not line.startswith(f"{name},")]
    if url:
        text = json.dumps(_described(url, is_editable=is_editable))
        digest = base64.urlsafe_b64encode(hashlib.sha256(text.encode()).digest()).rstrip(b"=")
        lines.append(f"{name},sha256={digest.decode()},{len(text)}")
        storage.write(info / _FILE_NAME, text)
    else:
        storage.remove(info / _FILE_NAME)
    storage.write(record, "\n".join(lines) + "\n")


def _described(url: str, *, is_editable: bool) -> dict[str, object]:
    url, _, fragment = url.partition("#")
    described: dict[str, object] = {"url": url}
    if url.startswith("git+"):
        repository, _, commit = url.removeprefix("git+").rpartition("@")
        described = {"url": repository, "vcs_info": {"vcs": "git", "commit_id": commit}}
    elif url.startswith("file:") and local_path(url).is_dir():
        described["dir_info"] = {"editable": is_editable}
    else:
        described["archive_info"] = {}
    if subdirectory := parse_qs(fragment).get("subdirectory"):
        described["subdirectory"] = subdirectory[0]
    return described
