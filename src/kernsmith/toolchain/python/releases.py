"""Ask uv which releases a new virtualenv would get today."""

import os
import tempfile
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from kernsmith.core import fingerprint
from kernsmith.core.arch import Version
from kernsmith.core.runtime import process, storage, threads
from kernsmith.core.runtime.process import Command
from kernsmith.core.settings.indexes import local_path
from kernsmith.toolchain.python import interpreter
from kernsmith.toolchain.tools import pylock
from kernsmith.toolchain.tools.pylock import LockedPackage


def resolve(compile: Command, needs: Sequence[str], python: Version) -> dict[str, str] | None:
    """Return each package's release by its name, or None if the needs can't be met.

    `compile` is `uv pip compile`. A release is a version and a digest of its file.
    """
    ask = partial(_lock, compile, needs)
    names_a_file = any("file:" in need for need in needs)  # That may be built again meanwhile.
    packages = (
        ask() if names_a_file else threads.once(repr((process.describe(compile), needs)), ask)
    )
    if packages is None:
        return None
    return {package.name: _release(package, python) for package in packages}


def _lock(compile: Command, needs: Sequence[str]) -> list[LockedPackage] | None:
    with tempfile.TemporaryDirectory() as folder:
        listing = Path(folder, "needs.txt")
        lock = Path(folder, "pylock.toml")
        listing.write_text("\n".join(needs))
        command = compile[listing.as_uri(), "--quiet", "--output-file", lock]
        # An index that is down must not hold up a build that has all it needs.
        for attempt in (command.with_env(UV_HTTP_RETRIES="0"), command.with_env(UV_OFFLINE="1")):
            if not process.capture(attempt).status:
                return pylock.read(lock)
    return None


def _release(package: LockedPackage, python: Version) -> str:
    url = package.direct_url.partition("#")[0]
    hashes: Sequence[str] = [package.direct_url]
    if not url and (file := package.wheel_for(interpreter.tags_of(python)) or package.sdist):
        url = file.url
        hashes = file.sha256s
    if url.startswith("file:"):  # It may have been built again, whatever its index says.
        hashes = [_digest(local_path(url))]
    return f"{package.version} {fingerprint.digest(list(hashes))}"


def _digest(path: Path) -> str:
    """Digest a file, or a project's folder without what building it leaves there."""
    if path.is_file():
        return storage.sha256(path)
    digests = []
    for parent, folders, names in os.walk(path):
        folders[:] = [name for name in folders if not _is_left_by_a_build(name)]
        digests += [fingerprint.read_and_digest(f"{parent}/{name}")[1] for name in names]
    return fingerprint.digest(sorted(digests))


def _is_left_by_a_build(name: str) -> bool:
    return name in ("build", "__pycache__") or name.startswith(".") or name.endswith(".egg-info")
