"""A store in a bucket of S3, Google Cloud Storage or Azure, through obstore."""

import configparser
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from functools import cached_property
from pathlib import Path
from typing import Any

from obstore import exceptions
from obstore.store import ObjectStore, from_url

from kernsmith.artifacts.publish.store_files import (
    SECONDS_OF_SILENCE,
    SECONDS_TO_CONNECT,
    Refused,
    StoreError,
    StoreUrl,
    gather,
    save,
)

_REPEATS = 2
_ENDPOINTS = ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT", "AZURE_STORAGE_ENDPOINT")
# With one of these, the environment has AWS credentials, which win over a profile's.
_AWS_CREDENTIALS = ("AWS_ACCESS_KEY_ID", "AWS_WEB_IDENTITY_TOKEN_FILE")


class BucketFiles:
    """The files under a bucket's URL."""

    is_writable = True

    def __init__(self, url: StoreUrl) -> None:
        self._url = str(url)

    @cached_property
    def _bucket(self) -> ObjectStore:
        config = _from_aws_profile() if self._url.startswith("s3:") else {}
        endpoints = [config.get("endpoint", ""), *(os.environ.get(name, "") for name in _ENDPOINTS)]
        if not all(re.fullmatch(r"https?://\S+", endpoint) for endpoint in endpoints if endpoint):
            raise StoreError("its endpoint must be a URL that starts with https:// or http://")
        client: Any = {
            "allow_http": any(endpoint.startswith("http://") for endpoint in endpoints),
            "connect_timeout": timedelta(seconds=SECONDS_TO_CONNECT),
            "read_timeout": timedelta(seconds=SECONDS_OF_SILENCE),
            "timeout": timedelta(hours=1),  # The default of 30 s would cut off a large wheel.
        }
        retries: Any = {"max_retries": _REPEATS, "retry_timeout": timedelta(seconds=15)}
        return from_url(self._url, client_options=client, retry_config=retries, **config)

    def _blocks(self, name: str) -> Iterator[bytes]:
        return map(bytes, self._bucket.get(name).stream(min_chunk_size=1))

    def read(self, name: str) -> bytes | None:
        with _as_store_errors(), suppress(FileNotFoundError):
            return gather(self._blocks(name))
        return None

    def fetch(self, name: str, copy: Path) -> Path | None:
        with _as_store_errors(), suppress(FileNotFoundError):
            return save(self._blocks(name), copy)
        return None

    def upload(self, name: str, file: Path) -> None:
        """Upload a file, in parts if it is large."""
        with _as_store_errors():
            self._bucket.put(name, file)

    def create(self, name: str, content: bytes) -> bool:
        """Write a file on the condition that it isn't there, which the server checks."""
        with (
            _as_store_errors(),
            suppress(exceptions.AlreadyExistsError, exceptions.PreconditionError),
        ):
            # A server may hang up on the loser of a race, and obstore never repeats such a write.
            # If the first one did arrive, the only harm is a second entry for the same wheel.
            for _ in range(_REPEATS):
                with suppress(exceptions.GenericError):
                    self._bucket.put(name, content, mode="create")
                    return True
            self._bucket.put(name, content, mode="create")
            return True
        return False

    def discard(self, name: str) -> None:
        """Leave it: a write whose answer was lost may have arrived, and name this wheel."""


@contextmanager
def _as_store_errors() -> Iterator[None]:
    """obstore's messages quote whole requests and answers, which may hold a signature or a key's id."""
    try:
        yield
    except (exceptions.BaseError, OSError, ValueError, NotImplementedError) as error:
        code = re.search(r"<Code>(\w+)</Code>", str(error))
        detail = f" ({code[1]})" if code else ""
        if isinstance(error, exceptions.PermissionDeniedError | exceptions.UnauthenticatedError):
            raise Refused(f"it refuses these credentials{detail}") from None
        if code:
            raise StoreError(f"it answers with an error{detail}") from None
        raise StoreError(
            "no answer came. Check the endpoint, the region and the credentials"
        ) from None
    except BaseException as error:
        # obstore panics on a value that no request can hold, and that class can't be imported.
        if type(error).__name__ != "PanicException":
            raise
        raise StoreError("its endpoint or its credentials are malformed") from None


def _from_aws_profile() -> dict[str, Any]:
    """Return what `aws configure` has saved and no variable overrides. obstore reads only variables."""
    profile = os.environ.get("AWS_PROFILE") or "default"
    files = configparser.RawConfigParser(strict=False)
    with suppress(configparser.Error):
        paths = [
            os.environ.get("AWS_CONFIG_FILE") or "~/.aws/config",
            os.environ.get("AWS_SHARED_CREDENTIALS_FILE") or "~/.aws/credentials",
        ]
        files.read(map(os.path.expanduser, paths), encoding="utf-8-sig")
    saved: dict[str, str] = {}
    for section in filter(files.has_section, (f"profile {profile}", profile)):
        saved |= files[section]
    overridden_by = {
        ("aws_access_key_id", "access_key_id"): _AWS_CREDENTIALS,
        ("aws_secret_access_key", "secret_access_key"): _AWS_CREDENTIALS,
        ("aws_session_token", "token"): _AWS_CREDENTIALS,
        ("region", "region"): ("AWS_REGION", "AWS_DEFAULT_REGION"),
        ("endpoint_url", "endpoint"): _ENDPOINTS[:3],
    }
    return {
        setting: saved[key]
        for (key, setting), variables in overridden_by.items()
        if key in saved and not any(map(os.environ.get, variables))
    }
