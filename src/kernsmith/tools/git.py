"""Private checkouts and copies of other people's sources. A user's checkout is only ever read."""

import os
import posixpath
import re
from collections.abc import Collection
from pathlib import Path

from kernsmith.errors import MachineError
from kernsmith.runtime import mirror, process, storage
from kernsmith.runtime.diagnose import CommandError
from kernsmith.runtime.process import Command
from kernsmith.runtime.runner import Runner

_WHOLE_HISTORY = "--depth=2147483647"


def ask(folder: Path, *arguments: str) -> str:
    """git's answer about a checkout; empty if it has none."""
    answer = process.ask(process.program("git")["--no-optional-locks", "-C", folder, arguments])
    return answer.out.rstrip("\n") if answer.status == 0 else ""


def warn_if_refused(runner: Runner, folder: Path) -> None:
    """Otherwise such a checkout would pass for a plain folder."""
    answer = process.ask(process.program("git")["-C", folder, "rev-parse"])
    if "dubious ownership" in answer.err:
        runner.warn(
            f"git refuses {folder}, which another user owns, "
            "so its submodules and version are unread. "
            f"Allow it with `{answer.err.strip().splitlines()[-1].strip()}`"
        )


def versions_by_git(folder: Path) -> bool:
    """Whether a project in it takes its version from the tags."""
    names = ("pyproject.toml", "setup.py", "*/pyproject.toml")
    texts = (path.read_bytes() for name in names for path in folder.glob(name))
    return any(re.search(rb"setuptools.scm|hatch.vcs|versioneer", text) for text in texts)


def remote_state(repo: str | Path, ref: str, offline: bool) -> str:
    """Changes whenever `ref` names another commit; empty if that can't be told."""
    if re.fullmatch(r"[0-9a-f]{40}", ref) or (offline and not str(repo).startswith(("/", "file:"))):
        return ref
    command = process.program("git")["ls-remote", "--", repo, ref].with_env(GIT_TERMINAL_PROMPT="0")
    return process.ask(command).out


def checkout(
    runner: Runner,
    name: str,
    repo: str | Path,
    ref: str,
    folder: Path,
    *,
    offline: bool = False,
    submodules: str | None = ".",
) -> str | None:
    """Bring `folder` to a branch, tag or commit, shallowly, and return the commit.

    Files that didn't change keep their time stamps. If the tree has a folder named `submodules`,
    only the submodules in it are fetched. None fetches none.
    """
    runner.require_program("git")
    url, login = _without_login(repo.as_uri() if isinstance(repo, Path) else repo)
    git = process.program("git")["-C", folder, "-c", "gc.auto=0", login]
    if is_local := url.startswith("file://"):  # A remote repository mustn't pull local ones in.
        git = git["-c", "protocol.file.allow=always"]
    key, record = storage.digest(url), folder / ".git/kernsmith-ref.json"
    if offline and not is_local:
        is_whole = storage.is_stamped(folder / ".git", key)
        if not is_whole or storage.read_json(record) != {"ref": ref}:
            runner.missing(
                f"{name} at {ref} isn't fetched yet, and --offline downloads nothing",
                "Run once without --offline, or name a local copy.",
            )
        runner.run("git clean", git["clean", "-qffdx"])
        return runner.do(ask, folder, "rev-parse", "HEAD")

    with runner.stage(f"Fetch {name} at {ref}"), runner.console.mode(spinner=False):
        runner.do(_recover, folder, key)
        runner.run("git init", git["init", "--quiet"])
        runner.run("git config", git["config", "remote.origin.url", url])
        commit = _fetch(runner, git, folder, ref)
        runner.do(storage.stamp, folder / ".git", "changing")
        runner.run("git checkout", git["checkout", "--quiet", "--force", "--detach", commit])
        runner.run("git clean", git["clean", "-qffdx"])
        if submodules:
            within = submodules if (folder / submodules).is_dir() else "."
            update = git["submodule", "update", "--init", "--recursive", "--force", "--depth=1"]
            runner.run("git submodule sync", git["submodule", "--quiet", "sync", "--recursive"])
            runner.run("git submodule update", update["--", within])
        if versions_by_git(folder):
            runner.run(
                "git fetch", git["fetch", _WHOLE_HISTORY, "--force", "--tags", "origin", ref]
            )
        runner.do(storage.write_json, record, {"ref": ref})
        runner.do(storage.stamp, folder / ".git", key)
        if summary := runner.do(ask, folder, "log", "-1", "--format=%H %s"):
            runner.say(f"{name}: {summary}")
    return summary and summary.split()[0]


def _recover(folder: Path, key: str) -> None:
    if not storage.is_stamped(folder / ".git", key):
        storage.emptied(folder)  # Another repository, or a checkout that was cut short.
    for lock in (folder / ".git").rglob("*.lock"):
        lock.unlink()


def _without_login(url: str) -> tuple[str, list[str]]:
    """The URL to store, and the git arguments that put its credentials back for one command."""
    if not (parts := re.fullmatch(r"(\w+://)([^/]+)@([^/]+/)(.*)", url)):
        return url, []
    scheme, login, host, path = parts.groups()
    rewrite = f"url.{scheme}{login.replace('=', '%3D')}@{host}.insteadOf={scheme}{host}"
    return scheme + host + path, ["-c", rewrite]


def _fetch(runner: Runner, git: Command, folder: Path, ref: str) -> str:
    fetch = git["fetch", "--no-tags", "--no-recurse-submodules"]
    try:
        runner.run("git fetch", fetch["--depth=1", "origin", ref])
    except CommandError as error:
        if not re.fullmatch(r"[0-9a-f]{7,40}", ref):
            raise
        # A short hash can only be looked up in the history.
        everything = ["+refs/heads/*:refs/fetched/heads/*", "+refs/tags/*:refs/fetched/tags/*"]
        runner.run("git fetch", fetch[_WHOLE_HISTORY, "origin", everything])
        if commit := ask(folder, "rev-parse", "--verify", f"{ref}^{{commit}}"):
            return commit
        raise error from None
    return "FETCH_HEAD"


def missing_submodules(folder: Path) -> dict[str, str]:
    """The pinned commit of each submodule under `folder` that isn't checked out."""
    index = ask(folder, "ls-files", "--stage", "-z")
    links = re.findall(r"(?:^|\0)160000 (\w+) \d\t([^\0]+)", index)
    return {path: commit for commit, path in links if not any((folder / path).glob("*"))}


def private_copy(
    runner: Runner, folder: Path, copy: Path, skip: Collection[Path | None], offline: bool = False
) -> Path:
    """A copy of a user's tree, edits included, with the submodules that it hasn't fetched."""
    absent = missing_submodules(folder)
    history = copy.with_suffix(".git")

    def refresh() -> None:
        wanted = mirror.files(folder, skip)
        storage.kept_for(copy, storage.digest(folder))
        # What the last build left there would make this one differ from a clean one.
        own = [copy / name for name in (*absent, ".kernsmith-stamp")]
        for name in mirror.files(copy, own).keys() - wanted.keys():
            os.unlink(copy / name)
        mirror.mirror(wanted, copy, copy.with_suffix(".json"))

    runner.do(refresh)
    runner.do(storage.remove, copy / ".git")
    if versions_by_git(folder) and (folder / ".git").exists():
        runner.do(storage.remove, history)
        git = process.program("git")
        runner.run(
            "git clone", git["clone", "--quiet", "--shared", "--no-checkout", folder, history]
        )
        runner.do(os.rename, history / ".git", copy / ".git")
        runner.run("git reset", git["-C", copy, "reset", "--quiet"])
    for path, commit in absent.items():
        checkout(runner, path, _submodule_url(folder, path), commit, copy / path, offline=offline)
    return copy


def _submodule_url(folder: Path, path: str) -> str | Path:
    top = Path(ask(folder, "rev-parse", "--show-toplevel"))
    from_top = ask(folder, "rev-parse", "--show-prefix") + path
    listing = ask(top, "config", "--file=.gitmodules", "-z", "--get-regexp", r"\.path$")
    for key, _, value in (entry.partition("\n") for entry in listing.split("\0")):
        if value == from_top:
            key = key.removesuffix("path") + "url"
            url = ask(top, "config", key) or ask(top, "config", "--file=.gitmodules", key)
            if url.startswith(("./", "../")):
                origin = ask(top, "config", "remote.origin.url") or str(top)
                host, base = re.split(r"(?<=://)|(?<=:)(?!//)|^(?=/)", origin, maxsplit=1)
                url = host + posixpath.normpath(f"{base}/{url}")
            return Path(url) if url.startswith("/") else url
    raise MachineError(
        f"the submodule {folder / path} is empty and has no URL in .gitmodules",
        "Check it out yourself, or remove it from the index.",
    )
