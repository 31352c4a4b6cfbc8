"""Find a requirement's sdist with uv, and unpack sdists. No code of theirs runs."""

import base64
import os
import re
import shutil
from pathlib import Path
from urllib.parse import unquote, urlsplit

from kernsmith.arch import Version
from kernsmith.errors import MachineError, SettingError
from kernsmith.runtime import process, storage
from kernsmith.runtime.runner import Runner
from kernsmith.settings import config
from kernsmith.tools.uv import uv

SUFFIXES = (".tar.gz", ".tgz", ".tar.bz2", ".tar.xz", ".zip")


def cache() -> Path:
    return storage.user_cache() / "sdists"


def unpacked(runner: Runner, archive: Path) -> Path:
    """The folder that holds its project."""
    folder = cache() / storage.sha256(archive)[:16]
    runner.do(storage.claim, cache())
    with runner.lock(cache(), "another download"):
        if not storage.is_stamped(folder, "unpacked"):
            runner.do(storage.emptied, folder)
            if archive.suffix == ".zip":
                runner.do(shutil.unpack_archive, archive, folder)
            else:  # GNU tar itself keeps each member inside the folder.
                runner.run(
                    f"Unpack {archive.name}",
                    process.program("tar")["--no-same-owner", "-xf", archive, "-C", folder],
                )
            runner.do(storage.stamp, folder, "unpacked")
    tops = [path for path in folder.glob("*") if path.name != ".kernsmith-stamp"]
    return tops[0] if len(tops) == 1 and tops[0].is_dir() else folder


def fetch(runner: Runner, requirement: str, python: Version, scratch: Path, offline: bool) -> Path:
    """The unpacked sdist that fits it best. An exact version is looked up only once."""
    memo = cache() / f"{storage.digest(requirement, python)}.json"
    earlier = Path(storage.read_json(memo).get("folder", "/nowhere"))
    if earlier.is_dir() and (offline or re.fullmatch(r"[\w.-]+==[^*,;]+", requirement)):
        return earlier
    if offline:
        problem = f"{requirement} isn't fetched yet, and --offline downloads nothing"
        runner.missing(problem, "Run once without --offline, or name its sdist's file.")
    name = re.split(r"[^\w.-]", requirement)[0]
    # With its metadata stated, uv has no reason to run its setup.py.
    stated = f'[[tool.uv.dependency-metadata]]\nname = "{name}"\n'
    runner.do(storage.write, scratch / "pyproject.toml", stated)
    runner.do(storage.write, scratch / "wanted.in", requirement + "\n")
    resolve = uv(False)["pip", "compile", "--quiet", "--no-deps", "--no-binary=:all:", "--upgrade"]
    resolve = resolve[
        f"--python-version={python}", "--no-python-downloads", "wanted.in", "-o", "pylock.toml"
    ]
    runner.run(f"Find the sdist of {requirement}", resolve.with_cwd(scratch))
    if not (archive := runner.do(_download, scratch, requirement)):
        return scratch / name
    storage.write_json(memo, {"folder": (folder := unpacked(runner, archive))})
    archive.unlink()
    return folder


def _download(scratch: Path, requirement: str) -> Path:
    import urllib.request

    [package] = config.read_toml(scratch / "pylock.toml")["packages"]
    if not (sdist := package.get("sdist")):
        raise SettingError(f"{requirement} has no sdist", "Build its repository, as git+URL@ref.")
    url = sdist.get("url") or (scratch / sdist["path"]).as_uri()
    archive, request = scratch / unquote(Path(urlsplit(url).path).name), urllib.request.Request(url)
    indexes = (value for name, value in os.environ.items() if re.match("(UV|PIP)_.*INDEX", name))
    for index in map(urlsplit, indexes):
        if index.password and index.hostname == urlsplit(url).hostname:
            login = unquote(f"{index.username}:{index.password}").encode()
            request.add_unredirected_header(
                "Authorization", f"Basic {base64.b64encode(login).decode()}"
            )
    fix = "Check the network, or download the sdist yourself and name its file."
    try:
        with urllib.request.urlopen(request, timeout=180) as response, archive.open("wb") as file:
            shutil.copyfileobj(response, file)
    except OSError as error:
        raise MachineError(f"can't download {url}: {error}", fix) from None
    if sdist.get("hashes", {}).get("sha256") not in (None, storage.sha256(archive)):
        raise MachineError(f"{url} doesn't have the hash that its index states", fix)
    return archive
