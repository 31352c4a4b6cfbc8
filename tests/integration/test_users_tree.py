"""A build leaves the user's tree as it was, and takes the user's files as they are saved."""

from projects import setup_project
from support import commit, declare, git, write


def test_a_wheel_writes_nothing_in_the_project(user):
    tree = setup_project(user.cwd / "mine")
    before = sorted(tree.rglob("*"))
    user("wheel", "mine", "--arch=8.9").ok()
    assert sorted(tree.rglob("*")) == before


def test_the_database_waits_until_git_ignores_it(user):
    declare(user.cwd, {"a.c": "int a;", ".gitignore": "build/\n"}, "a", "c-library")
    commit(user.cwd)
    assert "add compile_commands.json to .gitignore" in user("build").ok().out
    assert git(user.cwd, "status", "--porcelain") == ""
    assert ".gitignore" not in user("build").ok().out
    write(user.cwd, {".gitignore": "build/\ncompile_commands.json\n"})
    user("build").ok()
    assert (user.cwd / "compile_commands.json").exists()
