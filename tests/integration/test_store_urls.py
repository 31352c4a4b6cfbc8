"""The store behind a URL, with a real S3 server and a real web server on 127.0.0.1."""

import functools
import http.server
import json
import re
import subprocess
import threading
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import buckets
import pytest
from projects import setup_project
from support import KERNSMITH, User, clean_env, virtualenv, write

from kernsmith.artifacts.publish.store import Store, StoreEntry
from kernsmith.artifacts.publish.store_files import parse_place
from kernsmith.core.runtime import storage

pytestmark = pytest.mark.xdist_group("store-urls")


@pytest.fixture(scope="module")
def port(tmp_path_factory):
    with buckets.s3_server(tmp_path_factory.mktemp("s3")) as number:
        yield number


@pytest.fixture
def newcomer(toolkit, tmp_path):
    """Makes users who share nothing but downloads. Each has a copy of one project."""

    def make(name, port, **keys):
        env = clean_env(tmp_path / name) | buckets.variables(port, **keys)
        env |= {"CUDA_HOME": toolkit.home, "TORCH_CUDA_ARCH_LIST": "8.9"}
        return User(setup_project(tmp_path / name / "tree/mine").parent, env)

    return make


def of_the_store(outcome):
    return [text for text in outcome.ok().report["warnings"] if "://" in text]


def test_two_writers_fill_a_bucket_for_a_third_and_a_damaged_wheel_is_built_again(
    port, newcomer, tmp_path
):
    store = "--store=s3://wheels/team"
    writers = [newcomer(name, port) for name in ("one", "two")]
    started = [
        subprocess.Popen([*KERNSMITH, "wheel", "mine", store], cwd=each.cwd, env=each.environment())
        for each in writers
    ]
    assert [writer.wait() for writer in started] == [0, 0]
    third = newcomer("third", port)
    python = virtualenv(tmp_path / "venv")
    installed = third("install", "./mine", store, f"--python={python}", "--local-version").ok()
    assert "is in s3://wheels/team" in installed.text and not installed.compiled
    third.run(python, "-Ic", "import mine").ok()

    bucket = buckets.client(port, "team")
    for file in bucket.list().collect():
        if file["path"].endswith(".whl"):
            bucket.put(file["path"], bytes(bucket.get(file["path"]).bytes())[:-1])
    rebuilt = third("wheel", "mine", store)
    assert "damaged" in "".join(of_the_store(rebuilt)) and rebuilt.compiled
    again = newcomer("fourth", port)("wheel", "mine", store)
    assert not of_the_store(again) and again.report["results"]["reused"] == "store"


def test_wrong_keys_get_one_warning_and_reach_no_file(port, newcomer, tmp_path):
    user = newcomer("user", port, secret="wrong-secret-77aa")
    built = user("wheel", "mine", "--store=s3://wheels/refused", "--verbose")
    [warning] = of_the_store(built)
    assert "refuses these credentials" in warning
    written = [path.read_bytes() for path in (tmp_path / "user").rglob("*") if path.is_file()]
    with zipfile.ZipFile(built.wheel) as wheel:
        written += map(wheel.read, wheel.namelist())
    assert not any(b"wrong-secret" in data for data in [*written, built.text.encode()])


def test_a_build_outlives_a_server_that_dies_during_its_upload(port, newcomer):
    with buckets.Relay(port, dies_at=re.compile(rb"PUT \S+\.whl")) as relay:
        built = newcomer("user", relay.port)("wheel", "mine", "--store=s3://wheels/dying")
    assert len(of_the_store(built)) == 1 and built.wheel.is_file() and relay.is_dead
    assert not buckets.client(port, "dying").list().collect()


@pytest.fixture
def open_store(monkeypatch):
    def opened(url, port):
        for name, value in buckets.variables(port).items():
            monkeypatch.setenv(name, value)
        return Store(parse_place(url))

    return opened


def add(store, folder, content, warn=pytest.fail):
    wheel = folder / f"a-{len(content)}-py3-none-any.whl"
    wheel.write_bytes(content)
    entry = StoreEntry(file_name=wheel.name, sha256=storage.sha256(wheel), record={})
    store.add("key", entry, wheel, warn)


def test_writers_at_once_lose_no_entry(port, open_store, tmp_path):
    stores = [open_store("s3://wheels/crowd", port) for _ in range(8)]
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda size: add(stores[size], tmp_path, b"x" * size), range(8)))
    assert len({entry.sha256 for entry in stores[0].entries("key", pytest.fail)}) == 8


def test_a_server_that_dies_during_a_download_is_not_asked_again(port, open_store, tmp_path):
    add(open_store("s3://wheels/cut", port), tmp_path, b"x" * 1_000_000)
    warnings = []
    with buckets.Relay(port, dies_at=re.compile(rb"GET \S+\.whl")) as relay:
        store = open_store("s3://wheels/cut", relay.port)
        [entry] = store.entries("key", pytest.fail)
        assert not store.wheel_of("key", entry, tmp_path / "copy", warnings.append)
        add(store, tmp_path, b"y")
    assert len(warnings) == 1 and store.is_down and not list(store.entries("key", pytest.fail))


@pytest.mark.parametrize("others", [300, pytest.param(10_000, marks=pytest.mark.slow)])
def test_a_lookup_takes_as_many_requests_in_a_large_store(port, open_store, tmp_path, others):
    def requests_among(count):
        place = f"among-{others}-{count}"
        bucket = buckets.client(port, place)
        with ThreadPoolExecutor(8) as pool:
            list(pool.map(lambda n: bucket.put(f"v2/{n}/0/entry.json", b"{}"), range(count - 1)))
        add(open_store(f"s3://wheels/{place}", port), tmp_path, b"x")
        with buckets.Relay(port) as relay:
            store = open_store(f"s3://wheels/{place}", relay.port)
            [entry] = store.entries("key", pytest.fail)
            assert store.wheel_of("key", entry, tmp_path / "copy", pytest.fail)
        return relay.requests

    assert requests_among(10) == requests_among(others) == 3


def test_the_keys_of_an_aws_profile_are_used(port, tmp_path, monkeypatch):
    for name in buckets.variables(port):
        monkeypatch.delenv(name, raising=False)
    saved = "".join(f"{name.lower()} = {text}\n" for name, text in buckets.variables(port).items())
    write(tmp_path, {"keys": f"[mine]\n{saved}".replace("aws_endpoint", "endpoint")})
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "keys"))
    monkeypatch.setenv("AWS_PROFILE", "mine")
    # Should the profile go unread, these keep the client on this machine.
    monkeypatch.setenv("AWS_METADATA_ENDPOINT", f"http://127.0.0.1:{port}")
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{port}")
    add(Store(parse_place("s3://wheels/profile")), tmp_path, b"x")
    assert len(buckets.client(port, "profile").list().collect()) == 2


def test_a_web_server_serves_a_folders_store_and_is_never_written_to(newcomer, tmp_path):
    asked = []

    class Handler(http.server.SimpleHTTPRequestHandler):
        def log_request(self, *_):
            asked.append((self.command, self.path, self.headers["Authorization"]))

    newcomer("writer", 1)("wheel", "mine", f"--store={tmp_path}/served").ok()
    handler = functools.partial(Handler, directory=tmp_path / "served")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://me:hidden-word@127.0.0.1:{server.server_port}/?t=hidden-sig"
        read = newcomer("reader", 1)("wheel", "mine", f"--store={url}").ok()
        add(Store(parse_place(url)), tmp_path, b"x")
        server.shutdown()
    assert read.report["results"]["reused"] == "store"
    assert read.setting("store") == f"http://127.0.0.1:{server.server_port}/"
    assert (
        "hidden-" not in read.text + json.dumps(read.report) + Path(read.report["log"]).read_text()
    )
    assert all(verb == "GET" and "hidden-sig" in path and login for verb, path, login in asked)
    warnings = []
    assert not list(Store(parse_place(url)).entries("key", warnings.append))
    assert "refused" in warnings[0]


@pytest.mark.parametrize(
    ("url", "cause"),
    [("ftp://host/x", "ftp://"), ("s3:/x", "no bucket"), ("s3://me:hidden@x", "no login")],
)
def test_a_url_that_is_no_store_is_an_error(user, url, cause):
    assert "hidden" not in user("wheel", ".", f"--store={url}").fails(cause).text
    assert not list(user.cwd.iterdir())
