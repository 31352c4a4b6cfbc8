"""Where a store's files lie: in a folder, or behind a URL."""

import os
import re
import shutil
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Protocol
from urllib.parse import SplitResult, unquote, urlsplit

from kernsmith.core import limits
from kernsmith.core.errors import SettingError
from kernsmith.core.runtime import threads

BUCKET_SCHEMES = ("s3", "gs", "az")
WEB_SCHEMES = ("https", "http")
SECONDS_TO_CONNECT = 5
SECONDS_OF_SILENCE = 30
_FEWEST_BYTES_A_SECOND = 10_000
_FORMS = "Name a folder, none, or a URL that starts with s3://, gs://, az://, https:// or http://."


class StoreError(Exception):
    """A store hasn't done what it was asked. The text is our own, so it holds no credential."""


class Refused(StoreError):
    """The store has denied one request, and may well allow others."""


class Files(Protocol):
    """What a store asks of its place. Names are relative, with slashes. Each may raise StoreError."""

    is_writable: bool

    def read(self, name: str) -> bytes | None:
        """Return a small file's content, or None if there is no such file."""

    def fetch(self, name: str, copy: Path) -> Path | None:
        """Return a file on this machine, or None if there is none. A download goes to `copy`."""

    def upload(self, name: str, file: Path) -> None:
        """Store a file under a name that nobody else uses."""

    def create(self, name: str, content: bytes) -> bool:
        """Store a file whole or not at all. Return False if another writer has taken its name."""

    def discard(self, name: str) -> None:
        """Take back an upload after `create` has failed, if it is certain that nothing was created."""


class StoreUrl:
    """A store's URL. As text it lacks its login and its query, so it may be shown anywhere.

    It is no dataclass, since a report would then hold its field.
    """

    def __init__(self, whole: str) -> None:
        self.whole = whole

    def __repr__(self) -> str:
        parts = urlsplit(self.whole)
        return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"


def parse_place(text: str) -> Path | StoreUrl | str:
    """Read the value of --store: a folder, a URL, or "none"."""
    if text == "none":
        return text
    if not re.match(r"\s*[A-Za-z][\w+.-]*:/", text):
        return Path(text)
    try:
        parts = urlsplit(text.strip())
        is_whole = bool(parts.hostname) and parts.port != 0
    except ValueError:
        raise SettingError("the store's URL can't be read", _FORMS) from None
    if parts.scheme == "file" and not parts.netloc:
        return Path(unquote(parts.path))
    if parts.scheme not in (*BUCKET_SCHEMES, *WEB_SCHEMES):
        raise SettingError(f"a store can't be reached by {parts.scheme}://", _FORMS)
    if not is_whole:
        raise SettingError("the store's URL names no bucket or host", _FORMS)
    if parts.scheme in BUCKET_SCHEMES:
        _check_bucket(parts)
    return StoreUrl(parts.geturl())


def _check_bucket(parts: SplitResult) -> None:
    if "@" in parts.netloc or parts.query:
        fix = "Put credentials and the endpoint in variables, such as AWS_ACCESS_KEY_ID."
        raise SettingError("a bucket's URL takes no login and no query", fix)
    if re.search(r"//|/\.\.?(/|$)", parts.path):
        raise SettingError("the path in a bucket's URL has an empty part, . or ..", "Remove it.")
    if not find_spec("obstore"):
        fix = "Install kernsmith with its extra, kernsmith[cloud], or add obstore beside it."
        raise SettingError(f"{parts.scheme}:// needs the package obstore", fix)


def unless_slow(blocks: Iterable[bytes]) -> Iterator[bytes]:
    """Pass a download on, but give up one that only trickles, which no socket's timeout would end."""
    deadline = time.monotonic() + SECONDS_OF_SILENCE
    for block in blocks:
        threads.check_stopped()
        deadline += len(block) / _FEWEST_BYTES_A_SECOND
        if time.monotonic() > deadline:
            raise StoreError("it answers too slowly")
        yield block


def gather(blocks: Iterable[bytes]) -> bytes:
    """Return a small download. One past the limit is cut off, and so counts as damaged."""
    content = bytearray()
    for block in unless_slow(blocks):
        content += block
        if len(content) > limits.METADATA_BYTES:
            break
    return bytes(content)


def save(blocks: Iterable[bytes], copy: Path) -> Path:
    """Write a download to a file. One past the limit is cut off, and so fails its hash."""
    copy.parent.mkdir(parents=True, exist_ok=True)
    with copy.open("wb") as file:
        for block in unless_slow(blocks):
            file.write(block)
            if file.tell() > limits.UNPACKED_BYTES:
                break
    return copy


@dataclass
class FolderFiles:
    """The files of a store on a disk."""

    folder: Path
    is_writable: bool = True

    def read(self, name: str) -> bytes | None:
        """Return a file's content. One that can't be read counts as empty, and so as damaged."""
        if not os.path.exists(self.folder / name):
            return None
        try:
            return limits.read_metadata(self.folder / name)
        except (OSError, SettingError):
            return b""

    def fetch(self, name: str, copy: Path) -> Path | None:
        """Return the file where it lies."""
        path = self.folder / name
        with suppress(OSError):
            os.utime(path.parents[1])  # So that it isn't cleaned as unused.
        return path if os.access(path, os.R_OK) else None

    def upload(self, name: str, file: Path) -> None:
        """Copy a file into a new folder, and leave nothing if that fails."""
        path = self.folder / name
        try:
            path.parent.mkdir(parents=True)
            shutil.copyfile(file, path)
        except OSError as error:
            shutil.rmtree(path.parent, ignore_errors=True)
            raise Refused(error.strerror) from None

    def create(self, name: str, content: bytes) -> bool:
        """Rename a new folder that holds the file: unlike a file's rename, that replaces nothing."""
        path = self.folder / name
        partial = path.parent.with_name(f"partial-{os.urandom(8).hex()}")
        try:
            partial.mkdir()
            (partial / path.name).write_bytes(content)
            partial.rename(path.parent)
        except OSError as error:
            shutil.rmtree(partial, ignore_errors=True)
            if os.path.exists(path.parent):
                return False
            raise Refused(error.strerror) from None
        return True

    def discard(self, name: str) -> None:
        shutil.rmtree((self.folder / name).parent, ignore_errors=True)
