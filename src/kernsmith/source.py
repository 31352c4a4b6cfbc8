"""Private copies of other people's sources. A user's own checkout is only ever read."""

from __future__ import annotations

import filecmp
import os
import posixpath
import re
import shutil
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

from kernsmith import run, storage
from kernsmith.build import Build
from kernsmith.diagnose import CommandError
from kernsmith.errors import MachineError, SettingError


def ask_git(folder: Path, *arguments: str) -> str:
    """git's answer about a checkout; empty if it has none."""
    result = run.capture(["git", "--no-optional-locks", "-C", folder, *arguments])
    return result.out.rstrip("\n") if result.status == 0 else ""


def checkout(
    build: Build, name: str, repo: str | Path, ref: str, folder: Path, submodules: str | None = "."
) -> str:
    """Bring `folder` to a branch, tag or commit, shallowly, and return the commit.

    Files that didn't change keep their time stamps. If the tree has a folder named `submodules`,
    only the submodules in it are fetched. None fetches none.
    """
    url, login = _without_login(repo.as_uri() if isinstance(repo, Path) else repo)
    is_local = url.startswith("file://")
    git = ["git", "-C", str(folder), "-c", "gc.auto=0", *login]
    if is_local:  # A remote repository mustn't pull local ones in.
        git += ["-c", "protocol.file.allow=always"]
    key = storage.digest(url)
    record = folder / ".git/kernsmith-ref.json"

    with build.stage(f"Fetch {name} at {ref}"):
        if not build.dry_run:
            if not storage.is_stamped(folder / ".git", key):
                storage.emptied(folder)  # Another repository, or a checkout that was cut short.
            for lock in (folder / ".git").rglob("*.lock"):
                lock.unlink()
        if build.options.offline and not is_local:
            if storage.read_json(record).get("ref") != ref:
                build.lacks(
                    f"{name} at {ref} isn't fetched yet, and --offline downloads nothing",
                    "Run once without --offline, or name a local copy.",
                )
            return ask_git(folder, "rev-parse", "HEAD")
        build.run("git init", [*git, "init", "--quiet"])
        build.run("git config", [*git, "config", "remote.origin.url", url])
        commit = _fetch(build, git, folder, ref)
        if not build.dry_run:
            storage.stamp(folder / ".git", "changing")
        build.run("git checkout", [*git, "checkout", "--quiet", "--force", "--detach", commit])
        build.run("git clean", [*git, "clean", "-qffdx"])
        if submodules:
            build.run("git submodule sync", [*git, "submodule", "--quiet", "sync", "--recursive"])
            update = ["submodule", "update", "--init", "--recursive", "--force", "--depth=1"]
            within = submodules if (folder / submodules).is_dir() else "."
            build.run("git submodule update", [*git, *update, "--", within])
        if build.dry_run:
            return ref
        storage.write_json(record, {"ref": ref})
        storage.stamp(folder / ".git", key)
        build.say(f"{name}: {ask_git(folder, 'log', '-1', '--format=%H %s')}")
    return ask_git(folder, "rev-parse", "HEAD")


def _without_login(url: str) -> tuple[str, list[str]]:
    """The URL to store, and the git arguments that put its credentials back for one command."""
    if not (parts := re.fullmatch(r"(\w+://)([^/]+)@([^/]+/)(.*)", url)):
        return url, []
    scheme, login, host, path = parts.groups()
    rewrite = f"url.{scheme}{login.replace('=', '%3D')}@{host}.insteadOf={scheme}{host}"
    return scheme + host + path, ["-c", rewrite]


def _fetch(build: Build, git: list[str], folder: Path, ref: str) -> str:
    fetch = [*git, "fetch", "--no-tags", "--no-recurse-submodules"]
    try:
        build.run("git fetch", [*fetch, "--depth=1", "origin", ref])
    except CommandError as error:
        if not re.fullmatch(r"[0-9a-f]{7,40}", ref):
            raise
        # A short hash can only be looked up in the history.
        everything = ["--depth=2147483647", "origin", "+refs/heads/*:refs/fetched/heads/*"]
        build.run("git fetch", [*fetch, *everything, "+refs/tags/*:refs/fetched/tags/*"])
        if commit := ask_git(folder, "rev-parse", "--verify", f"{ref}^{{commit}}"):
            return commit
        raise error from None
    return "FETCH_HEAD"


def files(folder: Path, skip: Callable[[Path], bool] = lambda path: False) -> dict[str, Path]:
    """Every file under `folder` by its relative name, without git's and kernsmith's own."""

    def walk(parent: Path) -> Iterator[Path]:
        for path in parent.iterdir():
            if path.name in (".git", ".nox", "__pycache__") or skip(path):
                continue
            if path.is_symlink() or path.is_file():
                yield path
            elif path.is_dir() and not any(
                (path / mark).exists() for mark in (storage.MARKER, "pyvenv.cfg")
            ):
                yield from walk(path)

    return {str(path.relative_to(folder)): path for path in walk(folder)}


def mirror(wanted: Mapping[str, Path], folder: Path, record: Path) -> int:
    """Make `folder` hold the `wanted` files, and return how many changed.

    Only files whose content differs are written, with a new time stamp, so that ninja rebuilds
    exactly what includes them. Of the other files, only those mirrored earlier are removed.
    """
    earlier = set(storage.read_json(record).get("files", []))
    storage.write_json(record, {"files": sorted({*earlier, *wanted})})
    changed = 0
    for name in earlier - wanted.keys():
        if os.path.lexists(folder / name):
            storage.remove(folder / name)
            changed += 1
    for name, source in wanted.items():
        copy = folder / name
        if not _is_same(source, copy):
            storage.remove(copy)  # Never write through a link.
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(source, copy, follow_symlinks=False)
            changed += 1
    storage.write_json(record, {"files": sorted(wanted)})
    return changed


def _is_same(source: Path, copy: Path) -> bool:
    if source.is_symlink() or copy.is_symlink():
        return source.is_symlink() and copy.is_symlink() and source.readlink() == copy.readlink()
    return copy.is_file() and filecmp.cmp(source, copy, shallow=False)


def missing_submodules(folder: Path) -> dict[str, str]:
    """The pinned commit of each submodule under `folder` that isn't checked out."""
    index = ask_git(folder, "ls-files", "--stage", "-z")
    links = re.findall(r"(?:^|\0)160000 (\w+) \d\t([^\0]+)", index)
    return {path: commit for commit, path in links if not any((folder / path).glob("*"))}


def private_copy(build: Build, folder: Path) -> Path:
    """A copy of a user's tree, edits included, with the submodules that it hasn't fetched."""
    copy = build.work / "copy"
    if not build.dry_run:
        key = storage.digest(folder)
        ignored = ask_git(folder, "ls-files", "-oiz", "--exclude-standard", "--directory")
        skipped = {folder / name for name in ignored.split("\0")} | {build.options.output_dir}
        wanted = files(folder, skip=skipped.__contains__)
        mirror(wanted, storage.kept_for(copy, key), copy / ".kernsmith-files")
    for path, commit in missing_submodules(folder).items():
        checkout(build, path, _submodule_url(folder, path), commit, copy / path)
    return copy


def _submodule_url(folder: Path, path: str) -> str | Path:
    top = Path(ask_git(folder, "rev-parse", "--show-toplevel"))
    from_top = ask_git(folder, "rev-parse", "--show-prefix") + path
    listing = ask_git(top, "config", "--file=.gitmodules", "-z", "--get-regexp", r"\.path$")
    for key, _, value in (entry.partition("\n") for entry in listing.split("\0")):
        if value == from_top:
            key = key.removesuffix("path") + "url"
            url = ask_git(top, "config", key) or ask_git(top, "config", "--file=.gitmodules", key)
            if url.startswith(("./", "../")):
                origin = ask_git(top, "config", "remote.origin.url") or str(top)
                host, base = re.split(r"(?<=://)|(?<=:)(?!//)|^(?=/)", origin, maxsplit=1)
                url = host + posixpath.normpath(f"{base}/{url}")
            return Path(url) if url.startswith("/") else url
    raise MachineError(
        f"the submodule {folder / path} is empty and has no URL in .gitmodules",
        "Check it out yourself, or remove it from the index.",
    )


def require_file(folder: Path, name: str, what: str, source: str) -> None:
    if not (folder / name).exists():
        raise SettingError(
            f"{folder} is not {what}: it has no {name} (from {source})",
            "Name the folder that holds it.",
        )
