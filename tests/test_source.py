"""Checkouts and copies, with the real git."""

import pytest
from support import snapshot, write
from upstreams import commit, git

from kernsmith import source
from kernsmith.build import Build
from kernsmith.console import Console
from kernsmith.diagnose import CommandError
from kernsmith.options import Options
from kernsmith.report import Report


@pytest.fixture
def build(tmp_path):
    return Build(Options(root=tmp_path), tmp_path / "work", Console(quiet=True), Report("test"))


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
def test_any_kind_of_ref(build, repo, kind):
    tagged = git(repo, "rev-parse", "v1")
    ref = {"branch": "main", "tag": "v1", "hash": tagged, "short hash": tagged[:9]}[kind]
    assert source.checkout(build, "it", repo, ref, build.work) == git(repo, "rev-parse", ref)
    assert (build.work / "third/part/inner.h").read_text() == "inner"
    assert kind == "short hash" or git(build.work, "rev-list", "--count", "HEAD") == "1"


def test_a_rerun_resumes_whatever_was_left(build, repo):
    source.checkout(build, "it", repo, "v1", build.work)
    stamp = (build.work / "same").stat().st_mtime_ns
    with pytest.raises(CommandError):
        source.checkout(build, "it", repo, "absent", build.work)
    write(build.work, {".git/index.lock": "", ".git/shallow.lock": "", "stray": ""})
    source.checkout(build, "it", repo, "main", build.work)
    assert (build.work / "changes").read_text() == "2" and not (build.work / "stray").exists()
    assert (build.work / "same").stat().st_mtime_ns == stamp


def test_a_git_hooks_variables_do_not_reach_the_users_checkout(build, repo, monkeypatch):
    before = snapshot(repo)
    monkeypatch.setenv("GIT_DIR", str(repo / ".git"))
    source.checkout(build, "it", repo, "v1", build.work)
    assert snapshot(repo) == before


def test_a_copy_gets_edits_and_submodules_and_the_checkout_stays_as_it_is(build, repo, tmp_path):
    git(tmp_path, "clone", "-q", repo, "mine")
    mine = write(tmp_path / "mine", {"changes": "edited", "new": ""})
    before = snapshot(mine)
    copy = source.private_copy(build, mine)
    assert snapshot(mine) == before
    assert (copy / "changes").read_text() == "edited" and (copy / "third/part/inner.h").exists()
    (mine / "new").unlink()
    assert not (source.private_copy(build, mine) / "new").exists()
