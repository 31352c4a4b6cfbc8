"""A project at one commit of a git repository."""

import os
import re
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import unquote

from kernsmith.core import fingerprint
from kernsmith.core.errors import SettingError
from kernsmith.core.runtime import process
from kernsmith.core.runtime.runner import Runner
from kernsmith.core.settings.values import git_ref, location
from kernsmith.sources import checkout
from kernsmith.sources.base import Source, SourceContent, SourceState, WorkingCopy
from kernsmith.sources.folder import FolderSource
from kernsmith.toolchain.tools import git


@dataclass
class GitSource(Source):
    """A repository at a branch, a tag or a commit."""

    repo: str | Path
    ref: str = "HEAD"
    subfolder: str = "."
    offline: bool = False
    has_history: bool = True  # With the tags, from which many a project takes its version.
    submodules: str = "."  # If the tree has this folder, only the submodules in it are fetched.
    _commit: str | None = field(default=None, init=False)
    _clone: Path | None = field(default=None, init=False)

    def __post_init__(self) -> None:
        folder = self.subfolder if self.subfolder != "." else str(self.repo)
        self.name = Path(folder).name.rpartition(":")[2].removesuffix(".git")

    @classmethod
    def parse(cls, text: str, *, offline: bool = False) -> "GitSource":
        """Read git+URL, then perhaps @REF, then perhaps #subdirectory=FOLDER, as pip does."""
        url, _, fragment = text.removeprefix("git+").partition("#")
        host, path, ref = split_url(url)
        if not path or ref == "":
            raise SettingError(f"{text!r} is not a git source", "Write git+URL@REF.")
        return cls(location(host + path), git_ref(ref or "HEAD"), subdirectory(fragment), offline)

    @property
    def portable_origin(self) -> str:
        """Its URL at the commit that was fetched, without any login."""
        if not checkout.is_remote(self.repo):
            return ""
        return re.sub(r"(https?://)[^/]+@", r"\1", self.url)

    @property
    def direct_url(self) -> str:
        """Its URL at the commit that was fetched, even if it is local."""
        return self.portable_origin or self.url

    @property
    def url(self) -> str:
        """Its URL as pip writes it, at the commit that was fetched."""
        repo = self.repo.as_uri() if isinstance(self.repo, Path) else self.repo
        fragment = f"#subdirectory={self.subfolder}" if self.subfolder != "." else ""
        return f"git+{repo}@{self._commit or self.ref}{fragment}"

    def current_state(self, runner: Runner, work: Path) -> SourceState | None:
        """Ask the repository what the ref and the tags are now. Offline, ask the clone."""
        if self.offline and checkout.is_remote(self.repo):
            state = git.query(work / "clone", "show-ref", "--head")
        elif checkout.is_hash(self.ref):
            state = self.ref
        else:
            patterns = [self.ref, "refs/tags/*"] if self.has_history else [self.ref]
            question = process.program("git")["ls-remote", "--", self.repo, patterns]
            state = process.capture(question.with_env(GIT_TERMINAL_PROMPT="0")).out
        return SourceState(fingerprint.digest(self.ref, self.subfolder, state)) if state else None

    def content(self, runner: Runner, work: Path) -> SourceContent:
        """Read the project's folder in the clone."""
        return FolderSource(self.original_folder(runner, work)).content(runner, work)

    def original_folder(self, runner: Runner, work: Path) -> Path:
        """Clone it, once in a build."""
        return self.clone_into(runner, self._clone or work / "clone")

    def clone_into(self, runner: Runner, clone: Path) -> Path:
        """Bring a clone to the ref, and return the project's folder in it."""
        if self._commit is None:
            self._clone = clone
            commit = checkout.check_out(
                runner,
                self.name,
                self.repo,
                self.ref,
                clone,
                offline=self.offline,
                submodules=self.submodules,
                with_history=self.has_history,
            )
            self._commit = commit or ""
        folder = clone / self.subfolder
        if folder.is_dir() or not self._commit:
            return folder
        problem = f"the repository has no folder {self.subfolder}"
        raise SettingError(problem, "Correct what follows #subdirectory=.")

    def url_of(self, folder: Path) -> str:
        """Return the URL of a folder in its clone as pip writes it, or "" for any other folder."""
        if not (self._clone and folder.is_relative_to(self._clone)):
            return ""
        within = str(folder.relative_to(self._clone))
        repository = self.direct_url.partition("#")[0]
        return repository if within == "." else f"{repository}#subdirectory={within}"

    def fetch(
        self, runner: Runner, work: Path, needed: Collection[str] | None = None
    ) -> WorkingCopy:
        clone = FolderSource(self.original_folder(runner, work), offline=self.offline)
        return clone.fetch(runner, work, needed)


def split_url(url: str) -> tuple[str, str, str | None]:
    """Return a repository's scheme with its host, its path, and what follows its last @, if any."""
    host, whole = re.findall(r"(?s)^(\w+://[^/]*|[^/:]*:|)(.*)", url)[0]
    # Jenkins names its folders job@2.
    if "@" not in whole or (host.startswith("file:") and os.path.isdir(unquote(whole))):
        return host, whole, None
    path, _, ref = whole.rpartition("@")
    return host, path, ref


def subdirectory(fragment: str) -> str:
    """Return the folder that a URL's fragment names, or "."."""
    folder = next(iter(re.findall(r"(?:^|&)subdirectory=([^&]+)", fragment)), ".")
    if {"..", "/"} & set(Path(folder).parts):
        raise SettingError(f"the subdirectory {folder!r} leads out of the source", "Correct it.")
    return folder
