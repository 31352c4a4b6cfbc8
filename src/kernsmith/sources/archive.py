"""A project in an sdist or another archive, on this machine or at a URL."""

import base64
import tempfile
from collections.abc import Collection
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import unquote, urlsplit

from kernsmith.core import fingerprint, limits
from kernsmith.core.errors import CheckError, MachineError
from kernsmith.core.fingerprint import Memo
from kernsmith.core.runtime import archives, machine, process, storage
from kernsmith.core.runtime.diagnose import CommandError
from kernsmith.core.runtime.redact import redact
from kernsmith.core.runtime.runner import Runner
from kernsmith.core.settings.indexes import local_path
from kernsmith.sources.base import Source, SourceContent, SourceState, WorkingCopy
from kernsmith.sources.folder import FolderSource
from kernsmith.toolchain.tools.uv import Uv

if TYPE_CHECKING:
    from urllib.request import Request

_LARGEST_FETCHED_TWICE = 128 * limits.MIB


def cache() -> Path:
    """Return the folder that holds every unpacked archive."""
    return storage.user_cache() / "sdists"


@dataclass
class ArchiveSource(Source):
    """An archive, which is unpacked once into the user's cache."""

    url: str
    uv: Uv
    sha256s: tuple[str, ...] = ()  # It must have one of these, if any is given.
    subfolder: str = "."
    _unpacked: Path | None = None

    def __post_init__(self) -> None:
        self.name = self.file_name.rpartition("-")[0]

    @property
    def file_name(self) -> str:
        return unquote(Path(urlsplit(self.url).path).name)

    @property
    def portable_origin(self) -> str:
        """Its URL, unless that is local or holds a login."""
        parts = urlsplit(self.url)
        return "" if parts.scheme == "file" or parts.username or parts.query else self.url

    @property
    def direct_url(self) -> str:
        """Its URL, with the project's folder in it."""
        fragment = f"#subdirectory={self.subfolder}" if self.subfolder != "." else ""
        return redact(self.url) + fragment

    def current_state(self, runner: Runner, work: Path) -> SourceState:
        """Return the archive's hash."""
        return SourceState(f"{self._unpack(runner, work).name}/{self.subfolder}")

    def content(self, runner: Runner, work: Path) -> SourceContent:
        """Read its files, so that it is the same source when uv has unpacked it."""
        folder = self.original_folder(runner, work)
        return FolderSource(folder, top=self._top(runner, work), is_unpacked=True).content(
            runner, work
        )

    def original_folder(self, runner: Runner, work: Path) -> Path:
        """Return the project's folder in the cache."""
        return (self._top(runner, work) or work / "source" / self.name) / self.subfolder

    def fetch(
        self, runner: Runner, work: Path, needed: Collection[str] | None = None
    ) -> WorkingCopy:
        source = FolderSource(self.original_folder(runner, work), top=self._top(runner, work))
        source.keeps_times = self.keeps_times
        return source.fetch(runner, work, needed)

    def _top(self, runner: Runner, work: Path) -> Path | None:
        unpacked = runner.do(self._unpack, runner, work)
        if not unpacked:
            return None
        tops = [path for path in unpacked.iterdir() if path.name != storage.COMPLETE]
        return tops[0] if len(tops) == 1 and tops[0].is_dir() else unpacked

    def _unpack(self, runner: Runner, work: Path) -> Path:
        if not self._unpacked:
            self._unpacked = self._already_unpacked() or self._download_and_unpack(runner, work)
        return self._unpacked

    @property
    def _memo(self) -> Memo:
        return Memo(cache() / f"{storage.digest(self.url)}.memo", self.url)

    def _already_unpacked(self) -> Path | None:
        if self.url.startswith("file:"):
            return None  # The file may have changed, and is quick to hash.
        hashes = list(self.sha256s)
        if not hashes and self.uv.offline and (remembered := self._memo.recall()):
            hashes = [remembered.result["sha256"]]
        return next(filter(storage.is_complete, (cache() / digest[:16] for digest in hashes)), None)

    def _download_and_unpack(self, runner: Runner, work: Path) -> Path:
        if self.url.startswith("file:"):
            return cache() / self._unpack_once(runner, local_path(self.url))[:16]
        archive = work / self.file_name
        runner.say(f"Downloading {self.file_name}.")
        try:
            download(self.uv, self.url, archive)
            sha256 = self._unpack_once(runner, archive)
        finally:
            archive.unlink(missing_ok=True)
        self._memo.remember(sha256=sha256)
        return cache() / sha256[:16]

    def _unpack_once(self, runner: Runner, archive: Path) -> str:
        """Put an archive in the cache, whole or not at all, and return its hash."""
        sha256 = storage.sha256(archive)
        if self.sha256s and sha256 not in self.sha256s:
            problem = f"{self.url} doesn't have the hash that is stated for it"
            raise CheckError(problem, "Download it again, or correct the hash.")
        folder = cache() / sha256[:16]
        storage.claim(cache())
        with runner.lock(cache(), "another download"):
            if not storage.is_complete(folder):
                try:
                    _extract(runner, archive, storage.emptied(folder))
                except BaseException:
                    storage.remove(folder)
                    raise
                storage.mark_complete(folder)
        return sha256


def _extract(runner: Runner, archive: Path, folder: Path) -> None:
    size = archives.unpacked_size(archive)
    if size > machine.free_disk(folder):
        raise MachineError(
            f"{archive.name} unpacks to {limits.size_in_words(size)}, which {cache()} has no room for",
            "Free some disk space, or point KERNSMITH_HOME at another disk.",
        )
    if archive.suffix == ".zip":
        with archives.open_zip(archive) as packed:
            for member in packed.infolist():
                path = Path(packed.extract(member, folder))
                if member.external_attr >> 16 & 0o100:  # zipfile drops the mode, and pip doesn't.
                    path.chmod(0o755)
        return
    # GNU tar itself keeps each member inside the folder.
    tar = process.program("tar")["--no-same-owner", "-xf", archive, "-C", folder]
    try:
        runner.run(f"Unpack {archive.name}", tar)
    except CommandError as error:
        if error.is_machines_fault:
            raise
        raise archives.DamagedArchive(archive, error.details) from None


def check_for_uv(uv: Uv, url: str) -> None:
    """Refuse a wheel or an sdist that is past the limits, before uv unpacks it.

    An archive passes once. What can't be read is left for uv to complain of.
    """
    is_local = url.startswith("file:")
    file_name = unquote(Path(urlsplit(url).path).name)
    signature = fingerprint.signature(local_path(url)) if is_local else ()
    memo = Memo(cache() / f"{storage.digest(redact(url))}.checked", signature)
    if memo.recall():
        return
    with suppress(OSError, MachineError, archives.DamagedArchive), ExitStack() as held:
        if is_local:
            archives.unpacked_size(local_path(url))
        else:
            copy = Path(held.enter_context(tempfile.TemporaryDirectory()), file_name)
            # uv fetches it again, which only a small one is worth.
            with suppress(TooLargeToDownload):
                download(uv, url, copy, most_bytes=_LARGEST_FETCHED_TWICE)
                archives.unpacked_size(copy)
        storage.claim(cache())
        memo.remember()


class TooLargeToDownload(CheckError):
    """A file that is larger than its reader takes."""


def request_for(url: str, login: tuple[str, str] | None) -> "Request":
    """Return a GET with the login in a header, which a redirect to another host doesn't get."""
    from urllib.request import Request

    parts = urlsplit(url)
    request = Request(parts._replace(netloc=parts.netloc.rpartition("@")[2]).geturl())
    if login:
        token = base64.b64encode(":".join(login).encode()).decode()
        request.add_unredirected_header("Authorization", f"Basic {token}")
    return request


def download(uv: Uv, url: str, file: Path, most_bytes: int = limits.UNPACKED_BYTES) -> None:
    """Save a URL, with the login and the certificates that the user has configured for it."""
    import http.client
    import ssl
    import urllib.request

    if uv.offline and not url.startswith("file:"):
        problem = f"{url} isn't fetched yet, and --offline downloads nothing"
        raise MachineError(problem, "Run once without --offline, or name a local file.")
    request = request_for(url, uv.indexes.login_for(url))
    try:
        context = ssl.create_default_context(cafile=uv.indexes.variables.get("SSL_CERT_FILE"))
        response = urllib.request.urlopen(request, timeout=180, context=context)
        with response, file.open("wb") as copy:
            size = int(response.headers.get("Content-Length") or 0)
            while size <= most_bytes and (block := response.read(limits.MIB)):
                copy.write(block)
                size = max(size, copy.tell())
    except (OSError, ValueError, http.client.HTTPException) as error:
        fix = "Check the network and your login, or download it yourself and name the file."
        raise MachineError(f"can't download {url}: {error}", fix) from None
    if size > most_bytes:
        problem = f"{url} is larger than the limit of {limits.size_in_words(most_bytes)}"
        raise TooLargeToDownload(problem, "Check that it is the file that you mean.")
