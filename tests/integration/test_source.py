"""Checkouts and copies, with the real git."""

import base64
import http.server
import os
import select
import subprocess
import threading

import pytest
from projects import cmake_project, wheel_of
from support import KERNSMITH, snapshot, write
from upstreams import commit, git

from kernsmith.core.runtime.console import Console
from kernsmith.core.runtime.diagnose import CommandError
from kernsmith.core.runtime.report import Report
from kernsmith.core.runtime.runner import Runner
from kernsmith.sources.checkout import check_out
from kernsmith.sources.folder import FolderSource


@pytest.fixture
def runner():
    return Runner(Console(quiet=True), Report("test"))


@pytest.fixture
def work(tmp_path):
    return tmp_path / "work"


@pytest.fixture
def repo(tmp_path):
    """Three commits, the first one tagged, and a submodule at a relative URL."""
    commit(write(tmp_path / "part", {"inner.h": "inner"}))
    folder = write(tmp_path / "repo", {"same": "", "changes": "1"})
    commit(folder)
    git(folder, "submodule", "add", "../part", "third/part")
    commit(folder, "v1")
    commit(write(folder, {"changes": "2"}))
    return folder


@pytest.mark.parametrize("kind", ["branch", "tag", "hash", "short hash"])
def test_any_kind_of_ref_is_checked_out(runner, work, repo, kind):
    tagged = git(repo, "rev-parse", "v1")
    ref = {"branch": "main", "tag": "v1", "hash": tagged, "short hash": tagged[:9]}[kind]
    assert check_out(runner, "it", repo, ref, work) == git(repo, "rev-parse", ref)
    assert (work / "third/part/inner.h").read_text() == "inner"
    assert kind == "short hash" or git(work, "rev-list", "--count", "HEAD") == "1"


@pytest.fixture
def private_host(tmp_path, monkeypatch):
    """git's own HTTP backend on 127.0.0.1, behind a password."""

    class Backend(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            if self.headers["Authorization"] != f"Basic {base64.b64encode(b'me:s3cr3t=').decode()}":
                self.wfile.write(b"HTTP/1.0 401 No\r\nWWW-Authenticate: Basic\r\n\r\n")
                return
            path, _, query = self.path.partition("?")
            request = {"PATH_INFO": path, "QUERY_STRING": query, "REQUEST_METHOD": self.command}
            request["CONTENT_TYPE"] = self.headers.get("Content-Type", "")
            env = os.environ | request | {"GIT_PROJECT_ROOT": tmp_path, "GIT_HTTP_EXPORT_ALL": "1"}
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            answer = subprocess.check_output(["git", "http-backend"], input=body, env=env)
            self.wfile.write(b"HTTP/1.0 200 OK\r\n" + answer)

        do_POST = do_GET

    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Backend) as server:
        threading.Thread(target=server.serve_forever).start()
        yield f"127.0.0.1:{server.server_port}"
        server.shutdown()


def test_a_password_reaches_the_submodules_and_no_file(
    runner, work, repo, private_host, monkeypatch
):
    monkeypatch.setenv("GIT_TERMINAL_PROMPT", "0")
    with pytest.raises(CommandError):
        check_out(runner, "it", f"http://{private_host}/repo", "v1", work)
    check_out(runner, "it", f"http://me:s3cr3t=@{private_host}/repo", "v1", work)
    stored = snapshot(work)
    assert stored["third/part/inner.h"] == b"inner" and b"s3cr3t" not in b"".join(stored.values())


def test_a_terminal_shows_gits_prompt_and_no_spinner(user, repo, private_host):
    ours, theirs = os.openpty()
    command = [*KERNSMITH, "wheel", f"git+http://{private_host}/repo", "--arch=8.0"]
    env = user.environment(
        GIT_TERMINAL_PROMPT=None, GIT_ASKPASS=None, SSH_ASKPASS=None, no_proxy="127.0.0.1"
    )
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
    with subprocess.Popen(
        ["setsid", "--ctty", *command], cwd=user.cwd, env=env, **streams
    ) as build:
        screen = b""
        while select.select([ours], [], [], 1.5 if b"Username" in screen else 60)[0]:
            screen += os.read(ours, 4096)
        build.terminate()
    assert screen.decode().endswith(f"Username for 'http://{private_host}': ")


def test_gits_refusal_of_anothers_checkout_is_shown(user):
    commit(write(user.cwd, cmake_project("")))
    planned = wheel_of(user, "--arch=8.0", "--dry-run", GIT_TEST_ASSUME_DIFFERENT_OWNER=1).ok()
    assert "git refuses" in planned.err and "safe.directory" in planned.err


def test_a_nested_submodule_is_relative_to_its_own_parent(runner, work, tmp_path):
    commit(write(tmp_path / "other/leaf", {"leaf.h": "leaf"}))
    for folder, url in (("other/middle", "../leaf"), ("top", "../other/middle")):
        commit(write(tmp_path / folder, {"file": ""}))
        git(tmp_path / folder, "submodule", "add", url, "inner")
        commit(tmp_path / folder)
    check_out(runner, "it", tmp_path / "top", "main", work)
    assert (work / "inner/inner/leaf.h").read_text() == "leaf"


def test_a_rerun_resumes_whatever_was_left(runner, work, repo):
    check_out(runner, "it", repo, "v1", work)
    stamp = (work / "same").stat().st_mtime_ns
    with pytest.raises(CommandError):
        check_out(runner, "it", repo, "absent", work)
    write(work, {".git/index.lock": "", ".git/shallow.lock": "", "stray": ""})
    check_out(runner, "it", repo, "main", work)
    assert (work / "changes").read_text() == "2" and not (work / "stray").exists()
    assert (work / "same").stat().st_mtime_ns == stamp


def test_a_git_hooks_variables_do_not_reach_the_users_checkout(runner, work, repo, monkeypatch):
    before = snapshot(repo)
    monkeypatch.setenv("GIT_DIR", str(repo / ".git"))
    check_out(runner, "it", repo, "v1", work)
    assert snapshot(repo) == before


def test_a_copy_gets_edits_and_submodules_and_the_checkout_stays_as_it_is(
    runner, work, repo, tmp_path
):
    git(tmp_path, "clone", "-q", repo, "mine")
    mine = write(tmp_path / "mine", {"changes": "edited", "new": ""})
    before = snapshot(mine)
    copy = FolderSource(mine).fetch(runner, work).folder
    assert snapshot(mine) == before
    assert (copy / "changes").read_text() == "edited" and (copy / "third/part/inner.h").exists()
    (mine / "new").unlink()
    assert not (FolderSource(mine).fetch(runner, work).folder / "new").exists()
