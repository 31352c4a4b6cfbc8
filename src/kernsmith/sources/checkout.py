"""Fetch one commit of a repository into a clone of kernsmith's own."""

import re
from contextlib import suppress
from pathlib import Path

from kernsmith.core.fingerprint import Memo
from kernsmith.core.runtime import process, storage
from kernsmith.core.runtime.diagnose import CommandError
from kernsmith.core.runtime.process import Command
from kernsmith.core.runtime.runner import Runner
from kernsmith.toolchain.tools import git

_WHOLE_HISTORY = "--depth=2147483647"


def is_remote(repo: str | Path) -> bool:
    """Tell whether fetching a repository takes the network."""
    return not str(repo).startswith(("/", "file:"))


def is_hash(ref: str) -> bool:
    """Tell whether a ref may be a commit's hash, whole or short."""
    return bool(re.fullmatch(r"[0-9a-f]{7,40}", ref))


def check_out(
    runner: Runner,
    name: str,
    repo: str | Path,
    ref: str,
    folder: Path,
    *,
    offline: bool = False,
    submodules: str | None = ".",
    with_history: bool = False,
) -> str | None:
    """Bring `folder` to a branch, tag or commit, and return the commit. A dry run returns None.

    Files that didn't change keep their time stamps. If the tree has a folder named `submodules`,
    only the submodules in it are fetched. None fetches none.
    """
    runner.require_program("git")
    url, login = _without_login(repo.as_uri() if isinstance(repo, Path) else repo)
    command = process.program("git")["-C", folder, "-c", "gc.auto=0", login]
    if not is_remote(url):  # A remote repository mustn't pull local ones in.
        command = command["-c", "protocol.file.allow=always"]
    whole = Memo(folder / ".git/kernsmith.memo", url)
    if offline and is_remote(url):
        remembered = whole.recall()
        if not remembered or remembered.result["ref"] != ref:
            runner.missing(
                f"{name} at {ref} isn't fetched yet, and --offline downloads nothing",
                "Run once without --offline, or name a local copy.",
            )
        runner.run("git clean", command["clean", "-qffdx"])
        return runner.do(git.query, folder, "rev-parse", "HEAD")

    with runner.section(f"Fetch {name} at {ref}"), runner.console.mode(spinner=False):
        runner.do(_recover, folder, whole)
        runner.run("git init", command["init", "--quiet"])
        runner.run("git config", command["config", "remote.origin.url", url])
        commit = fetch_ref(runner, command, folder, "origin", ref, with_history=with_history)
        runner.do(whole.forget)
        runner.run("git checkout", command["checkout", "--quiet", "--force", "--detach", commit])
        runner.run("git clean", command["clean", "-qffdx"])
        # A dry run has fetched nothing, so it can't tell that there are none.
        if submodules and runner.do((folder / ".gitmodules").exists) is not False:
            within = submodules if (folder / submodules).is_dir() else "."
            update = command["submodule", "update", "--init", "--recursive", "--force", "--depth=1"]
            runner.run("git submodule sync", command["submodule", "--quiet", "sync", "--recursive"])
            runner.run("git submodule update", update["--", within])
            each = command["submodule", "--quiet", "foreach", "--recursive"]
            runner.run("git clean", each["git clean -qffdx"])
        runner.do(whole.remember, ref=ref)
        summary = runner.do(git.query, folder, "log", "-1", "--format=%H %s")
        if summary:
            runner.say(f"{name}: {summary}")
    return summary and summary.split()[0]


def _recover(folder: Path, whole: Memo) -> None:
    if not whole.recall():
        storage.emptied(folder)  # It is another repository, or a checkout that was cut short.
    for lock in (folder / ".git").rglob("*.lock"):
        lock.unlink()


def _without_login(url: str) -> tuple[str, list[str]]:
    """Return the URL to store, and the arguments that put its login back for one command."""
    parts = re.fullmatch(r"(\w+://)([^/]+)@([^/]+/)(.*)", url)
    if not parts:
        return url, []
    scheme, login, host, path = parts.groups()
    rewrite = f"url.{scheme}{login.replace('=', '%3D')}@{host}.insteadOf={scheme}{host}"
    return scheme + host + path, ["-c", rewrite]


def fetch_ref(
    runner: Runner,
    command: Command,
    folder: Path,
    remote: str | Path,
    ref: str,
    *,
    with_history: bool,
) -> str:
    """Fetch a ref into the repository in `folder`, and return its commit."""
    fetch = command["fetch", "--no-tags", "--no-recurse-submodules", "--update-shallow"]
    tags = "+refs/tags/*:refs/tags/*"
    if is_hash(ref) and len(ref) < 40:
        with suppress(CommandError), runner.console.mode(spinner=False, hushed=True):
            # A short hash can only be looked up in the history.
            heads = "+refs/heads/*:refs/fetched/*"
            runner.run("git fetch", fetch[_WHOLE_HISTORY, "--", remote, heads, tags])
        if commit := git.query(folder, "rev-parse", "--verify", f"{ref}^{{commit}}"):
            return commit
    wanted = ["--prune", "--", remote, ref, tags] if with_history else ["--", remote, ref]
    try:
        runner.run("git fetch", fetch[_WHOLE_HISTORY if with_history else "--depth=1", wanted])
    except CommandError as error:
        if "shallow capabilities" not in error.details:
            raise
        runner.report.mark_failed_steps("restarted")
        runner.run("git fetch", fetch[wanted])  # A plain web server gives all or nothing.
    return runner.do(git.query, folder, "rev-parse", "FETCH_HEAD^{commit}") or "FETCH_HEAD"
