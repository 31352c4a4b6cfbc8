"""Ask git about a checkout, without changing it."""

import posixpath
import re
from pathlib import Path

from kernsmith.core.errors import MachineError
from kernsmith.core.runtime import process
from kernsmith.core.runtime.runner import Runner


def query(folder: Path, *arguments: str) -> str:
    """Return what a git command prints about a checkout, or "" if it fails."""
    answer = process.capture(process.program("git")["--no-optional-locks", "-C", folder, arguments])
    return answer.out.rstrip("\n") if answer.status == 0 else ""


def may_be_in_checkout(folder: Path) -> bool:
    """Tell whether a .git lies in this folder or above it, which spares starting git if none does."""
    return any((parent / ".git").exists() for parent in (folder, *folder.parents))


def would_list(folder: Path, name: str) -> bool:
    """Tell whether a new file in a folder would show in `git status`."""
    return may_be_in_checkout(folder) and not query(folder, "check-ignore", "--", name)


def warn_if_refused(runner: Runner, folder: Path) -> None:
    """Warn of another user's checkout, which would otherwise pass for a plain folder."""
    answer = process.capture(process.program("git")["-C", folder, "rev-parse"])
    if "dubious ownership" in answer.err:
        runner.warn(
            f"git refuses {folder}, which another user owns, "
            "so its submodules and version are unread. "
            f"Allow it with `{answer.err.strip().splitlines()[-1].strip()}`"
        )


def missing_submodules(folder: Path) -> dict[str, str]:
    """Return the pinned commit of each submodule under `folder` that isn't checked out."""
    index = query(folder, "ls-files", "--stage", "-z")
    links = re.findall(r"(?:^|\0)160000 (\w+) \d\t([^\0]+)", index)
    return {path: commit for commit, path in links if not any((folder / path).glob("*"))}


def declared_submodules(top: Path) -> dict[str, str]:
    """Return the path of each submodule in a tree's .gitmodules, with its section's name."""
    if not (top / ".gitmodules").is_file():
        return {}
    listing = query(top, "config", "--file=.gitmodules", "-z", "--get-regexp", r"\.path$")
    entries = (entry.partition("\n") for entry in listing.split("\0") if entry)
    return {path: key.removesuffix(".path") for key, _, path in entries}


def submodule_url(folder: Path, path: str) -> str | Path:
    """Return where a submodule is cloned from, with a relative URL resolved as git would."""
    top = Path(query(folder, "rev-parse", "--show-toplevel"))
    section = declared_submodules(top).get(query(folder, "rev-parse", "--show-prefix") + path)
    if not section:
        raise MachineError(
            f"the submodule {folder / path} is empty and has no URL in .gitmodules",
            "Check it out yourself, or remove it from the index.",
        )
    key = f"{section}.url"
    url = query(top, "config", key) or query(top, "config", "--file=.gitmodules", key)
    if url.startswith(("./", "../")):
        origin = query(top, "config", "remote.origin.url") or str(top)
        host, base = re.split(r"(?<=://)|(?<=:)(?!//)|^(?=/)", origin, maxsplit=1)
        url = host + posixpath.normpath(f"{base}/{url}")
    return Path(url) if url.startswith("/") else url
