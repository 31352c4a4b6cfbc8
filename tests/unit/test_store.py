"""A store's URL, its downloads, and a write that fails halfway."""

from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import write

from kernsmith.artifacts.publish import store_files
from kernsmith.artifacts.publish.store import Store, StoreEntry
from kernsmith.artifacts.publish.store_files import StoreUrl, parse_place
from kernsmith.core.errors import SettingError


@given(st.sampled_from(["", "http://", "https://me:hidden@", "s3:/", "x://"]), st.text("a/:@?[%1"))
def test_a_stores_url_is_read_or_refused_and_never_shows_its_login(start, rest):
    try:
        place = parse_place(start + rest)
    except SettingError as error:
        assert "hidden" not in error.message
    else:
        assert isinstance(place, StoreUrl) == bool(start) or ":/" in rest
        assert "hidden" not in str(place)


def test_a_download_that_trickles_is_given_up(monkeypatch):
    seconds = iter(range(0, 1000, 2))
    monkeypatch.setattr(store_files, "time", SimpleNamespace(monotonic=lambda: next(seconds)))
    assert len(store_files.gather([b"x" * 100_000] * 50)) == 5_000_000
    with pytest.raises(store_files.StoreError, match="too slowly"):
        store_files.gather([b"x"] * 50)


def test_a_wheel_whose_entry_cant_be_written_is_not_left_in_the_folder(tmp_path, monkeypatch):
    def refuse(*_):
        raise store_files.Refused("No space left on device")

    monkeypatch.setattr(store_files.FolderFiles, "create", refuse)
    wheel = write(tmp_path, {"a-1-py3-none-any.whl": "wheel"}) / "a-1-py3-none-any.whl"
    warnings = []
    entry = StoreEntry(file_name=wheel.name, sha256="", record={})
    Store(tmp_path / "store").add("key", entry, wheel, warnings.append)
    assert "No space left" in warnings[0]
    assert list((tmp_path / "store").rglob("*.whl")) == []
