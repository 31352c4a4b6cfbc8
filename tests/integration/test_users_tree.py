"""A build leaves the user's tree as it was, and takes the user's files as they are saved."""

from pathlib import Path

import pytest
from projects import KERNEL, c_project, pure_wheel, setup_project
from support import declare, virtualenv, write
from upstreams import commit, git


def test_a_wheel_writes_nothing_in_the_project(user):
    tree = setup_project(user.cwd / "mine")
    before = sorted(tree.rglob("*"))
    user("wheel", "mine", "--arch=8.9").ok()
    assert sorted(tree.rglob("*")) == before


def test_the_database_waits_until_git_ignores_it(user):
    declare(user.cwd, {"a.c": "int a;"}, "a", "c-library")
    write(user.cwd, {".gitignore": "build/\n"})
    commit(user.cwd)
    assert "add compile_commands.json to .gitignore" in user("build").ok().out
    assert git(user.cwd, "status", "--porcelain") == ""
    assert ".gitignore" not in user("build").ok().out
    write(user.cwd, {".gitignore": "build/\ncompile_commands.json\n"})
    user("build").ok()
    assert (user.cwd / "compile_commands.json").exists()


PATCH = f"--- a/k.cu\n+++ b/k.cu\n@@ -1 +1 @@\n-oops\n+{KERNEL}"
SAVED = {
    "CRLF": PATCH.replace("\n", "\r\n").encode(),
    "a BOM": PATCH.encode("utf-8-sig"),
    "no last line end": PATCH.rstrip().encode(),
}


@pytest.mark.parametrize("form", SAVED)
def test_a_patch_as_an_editor_has_saved_it_applies(user, form):
    setup_project(user.cwd / "mine", {"k.cu": "oops\n"})
    (user.cwd / "fix.patch").write_bytes(SAVED[form])
    user("wheel", "mine", "--arch=8.9", "--patch=fix.patch", "--check").ok()
    [copy] = Path(user.env["KERNSMITH_HOME"]).rglob("source/mine/k.cu")
    assert copy.read_bytes() == KERNEL.encode()


def test_a_patch_in_utf_16_is_refused_for_that(user):
    setup_project(user.cwd / "mine")
    (user.cwd / "fix.patch").write_text(PATCH, encoding="utf-16")
    user("wheel", "mine", "--arch=8.9", "--patch=fix.patch").fails("UTF-16")


def test_a_patch_that_only_adds_a_file_lands_where_git_meant_it(user):
    setup_project(user.cwd / "repo/python", {"k.cu": '#include "local.h"\n'})
    commit(user.cwd / "repo")
    write(user.cwd, {"add.patch": f"--- /dev/null\n+++ b/python/local.h\n@@ -0,0 +1 @@\n+{KERNEL}"})
    user("wheel", "repo/python", "--arch=8.9", "--patch=add.patch", "--check").ok()


def test_the_tables_patch_for_an_editable_project_is_refused(user, tmp_path):
    setup_project(user.cwd / "mine")
    table = '[tool.kernsmith.projects.mine]\npatches = ["fix.patch"]\n'
    write(user.cwd, {"fix.patch": PATCH, "pyproject.toml": table})
    python = f"--python={virtualenv(tmp_path / 'venv')}"
    user("install", "-e", "mine", "--arch=8.9", python).fails("fix.patch", "never patched")


@pytest.mark.parametrize("ref", ["", "@v1"])
def test_a_repository_in_a_folder_with_an_at_sign_is_fetched(user, tmp_path, ref):
    tree = setup_project(tmp_path / "job@2/tiny")
    commit(tree, "v1")
    user("wheel", f"git+file://{tree}{ref}", "--arch=8.9", "--check").ok()


def test_no_page_of_an_index_links_to_a_deleted_wheel(user):
    wheels = [pure_wheel(user.cwd / "dist", name) for name in ("kept", "gone")]
    user("index", "dist", "--output-dir=site").ok()
    wheels[1].unlink()
    next(user.cwd.glob("site/files/*/gone-*.whl")).unlink()
    user("index", "dist", "--output-dir=site").ok()
    pages = [page.read_text() for page in user.cwd.glob("site/**/index.html")]
    assert any(wheels[0].name in page for page in pages)
    assert not any("gone" in page for page in pages)


def test_a_folder_that_imports_only_in_the_repository_gets_a_warning(user):
    stray = {"modules/__init__.py": "from ..functions import attention\n"}
    tree = c_project(user.cwd / "mine", files=stray)
    script = (tree / "setup.py").read_text()
    write(tree, {"setup.py": script.replace("['mine']", "['mine', 'modules']")})
    [warning] = user("wheel", "mine", "--arch=8.9").ok().report["warnings"]
    assert "import modules" in warning
    write(tree, {"mine/__init__.py": stray["modules/__init__.py"]})
    user("wheel", "mine", "--arch=8.9").fails("import mine")
