"""A store that any web server serves. It is only read."""

import http.client
import urllib.error
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import quote, urlsplit

from kernsmith.artifacts.publish.store_files import (
    SECONDS_OF_SILENCE,
    Refused,
    StoreError,
    StoreUrl,
    gather,
    save,
)
from kernsmith.core import limits
from kernsmith.core.settings.indexes import Indexes
from kernsmith.sources.archive import request_for


class WebFiles:
    """The files under an http or https URL. Its login comes from the URL, or from a netrc file."""

    is_writable = False

    def __init__(self, url: StoreUrl) -> None:
        self._base = str(url).rstrip("/")
        self._query = urlsplit(url.whole).query
        self._login = Indexes().login_for(url.whole)

    @contextmanager
    def _opened(self, name: str) -> Iterator[http.client.HTTPResponse | None]:
        url = f"{self._base}/{quote(name)}?{self._query}".removesuffix("?")
        request = request_for(url, self._login)
        try:
            with urllib.request.urlopen(request, timeout=SECONDS_OF_SILENCE) as response:
                yield response
        except urllib.error.HTTPError as error:
            if error.code in (401, 403):
                raise Refused(f"it refuses access (HTTP {error.code})") from None
            if error.code != 404:
                raise StoreError(f"it answers HTTP {error.code}") from None
            yield None
        except (OSError, ValueError, http.client.HTTPException) as error:
            cause = getattr(error, "reason", error)
            reason = getattr(cause, "strerror", None) or type(cause).__name__
            raise StoreError(f"the request failed ({reason})") from None

    def read(self, name: str) -> bytes | None:
        with self._opened(name) as response:
            return gather(_blocks(response)) if response else None

    def fetch(self, name: str, copy: Path) -> Path | None:
        with self._opened(name) as response:
            return save(_blocks(response), copy) if response else None

    def upload(self, name: str, file: Path) -> None:
        raise Refused("it is read-only")

    def create(self, name: str, content: bytes) -> bool:
        raise Refused("it is read-only")

    def discard(self, name: str) -> None:
        raise Refused("it is read-only")


def _blocks(response: http.client.HTTPResponse) -> Iterator[bytes]:
    while block := response.read1(limits.MIB):
        yield block
    if response.length:
        raise StoreError("the download broke off")
