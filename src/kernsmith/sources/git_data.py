"""Give a private copy the git data of its original, so that any tool gets the same answers."""

import re
import shutil
from pathlib import Path

from kernsmith.core.runtime import storage
from kernsmith.toolchain.tools import git

_OF_THE_REPOSITORY = ("refs", "packed-refs", "reftable", "shallow", "info", "config")
_OF_THE_WORKTREE = ("HEAD", "index")
_NAMES_AT_ONCE = 500


def enclosing_checkout(folder: Path) -> Path | None:
    """Return the top of the checkout that tracks files in this folder, if any does."""
    if not git.may_be_in_checkout(folder):
        return None
    top = git.query(folder, "rev-parse", "--show-toplevel")
    if not top or (Path(top) != folder and not git.query(folder, "ls-files", ".")):
        return None
    return Path(top)


def tracked_paths(top: Path) -> set[str]:
    """Return each file of a checkout that git doesn't ignore, and the folders that lead to them."""
    names = git.query(top, "ls-files", "-z", "--recurse-submodules").split("\0")
    names += git.query(top, "ls-files", "-z", "--others", "--exclude-standard").split("\0")
    names += git.missing_submodules(top)
    paths: set[str] = set()
    for name in names:
        while name and name not in paths:
            paths.add(name)
            name = name.rpartition("/")[0]
    return {f"{top}/{name}" for name in paths}


def ignored_paths(checkout: Path) -> set[str]:
    """Return the files that git ignores. A folder stands for all that it holds."""
    flags = ["-z", "--others", "--ignored", "--exclude-standard", "--directory"]
    names = git.query(checkout, "ls-files", *flags).split("\0")
    return {f"{checkout}/{name.rstrip('/')}" for name in names if name}


def state(checkout: Path) -> list[str]:
    """Return what a tool can learn from git beyond the files: the refs, the branch and the index."""
    return [
        git.query(checkout, "show-ref", "--head"),
        git.query(checkout, "symbolic-ref", "--quiet", "HEAD"),
        git.query(checkout, "ls-files", "--stage"),
    ]


def history(checkout: Path) -> list[str]:
    """Return what a version may be made from. It is the same in any clone of one branch."""
    if not (checkout / ".git").exists():
        return []
    return [
        git.query(checkout, "show-ref", "--head", "--tags"),
        git.query(checkout, "symbolic-ref", "--quiet", "HEAD"),
        git.query(checkout, "rev-parse", "--is-shallow-repository"),
        git.query(checkout, "status", "--porcelain"),
        git.query(checkout, "diff-index", "--patch", "--no-ext-diff", "HEAD"),
    ]


def remotes(checkout: Path) -> list[str]:
    """Return every ref and each remote's URL, in which one person's clone differs from the next."""
    if not (checkout / ".git").exists():
        return []
    return [git.query(checkout, "show-ref"), git.query(checkout, "remote", "--verbose")]


def copy(checkout: Path, place: Path) -> None:
    """Make `place` a checkout with the same refs and index, which borrows the original's objects.

    It has the same files modified, so that a version from git is dirty only if the original's is.
    """
    answer = git.query(checkout, "rev-parse", "--absolute-git-dir", "--git-common-dir")
    if not answer or not place.is_dir():
        return
    own, common = (checkout / line for line in answer.split("\n"))
    private = storage.emptied(place / ".git")
    sources = [common / name for name in _OF_THE_REPOSITORY]
    sources += [*(own / name for name in _OF_THE_WORKTREE), *own.glob("sharedindex.*")]
    for source in filter(Path.exists, sources):
        if source.is_dir():
            shutil.copytree(source, private / source.name)
        else:
            shutil.copy2(source, private / source.name)
    storage.write(private / "objects/info/alternates", f"{common / 'objects'}\n")
    # A submodule's config names the original's folder, and a worktree's may be a bare repository's.
    git.query(Path("/"), "config", f"--file={private}/config", "--unset-all", "core.worktree")
    git.query(Path("/"), "config", f"--file={private}/config", "core.bare", "false")
    _drop_credentials(private / "config")
    git.query(place, "update-index", "-q", "--refresh")  # Or every file would seem to be modified.
    # The copy leads some links elsewhere, and leaves out old build products.
    if differing := _modified(place):
        names = sorted(differing - _modified(checkout))
        for start in range(0, len(names), _NAMES_AT_ONCE):
            batch = names[start : start + _NAMES_AT_ONCE]
            git.query(place, "update-index", "--assume-unchanged", "--", *batch)


def _drop_credentials(config: Path) -> None:
    """Take the logins out of a copied config, such as the token that a CI's checkout leaves there."""

    def configure(*arguments: str) -> str:
        return git.query(Path("/"), "config", f"--file={config}", *arguments)

    for entry in filter(None, configure("--list", "-z").split("\0")):
        key, _, value = entry.partition("\n")
        if key.startswith(("http.", "credential.", "url.")):
            configure("--remove-section", key.rpartition(".")[0])
        elif (public := re.sub(r"^(https?://)[^/]*@", r"\1", value)) != value:
            configure("--replace-all", key, public)


def _modified(checkout: Path) -> set[str]:
    return set(filter(None, git.query(checkout, "ls-files", "-z", "--modified").split("\0")))
