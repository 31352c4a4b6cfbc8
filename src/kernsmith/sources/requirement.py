"""A project that is named by a requirement, and found as an sdist on the user's package index."""

import re
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from pathlib import Path

from kernsmith.core.errors import KernsmithError, MachineError, SettingError
from kernsmith.core.fingerprint import Memo
from kernsmith.core.runtime import process, storage
from kernsmith.core.runtime.diagnose import CommandError, Diagnosis
from kernsmith.core.runtime.process import Command
from kernsmith.core.runtime.runner import Runner
from kernsmith.core.settings.indexes import Indexes
from kernsmith.sources import archive
from kernsmith.sources.archive import ArchiveSource
from kernsmith.sources.base import Source, SourceContent, SourceState, WorkingCopy
from kernsmith.toolchain.python import requirements
from kernsmith.toolchain.python.metadata import Metadata
from kernsmith.toolchain.tools import pylock
from kernsmith.toolchain.tools.pylock import LockedPackage
from kernsmith.toolchain.tools.uv import Uv

NATIVE_SUFFIXES = {".c", ".cc", ".cpp", ".cxx", ".cu", ".cuh", ".hip", ".pyx", ".rs", ".f90"}
_LOG_LINE = re.compile(r"^(DEBUG|INFO|WARN) .*\n", re.M)
_UNREADABLE_BOUND = re.compile(
    r"file for `?([\w.-]+?)`?: Failed to parse `requires-python`: `(.*?)`"
)


@dataclass
class RequirementSource(Source):
    """The sdist of the newest release that fits a requirement. No code runs to find it."""

    requirement: str  # A name, with any version specifiers.
    python_version: str
    uv: Uv
    _archive: ArchiveSource | None = field(default=None, init=False)
    _version: str = field(default="", init=False)

    def __post_init__(self) -> None:
        self.name = requirements.name_of(self.requirement)

    @property
    def portable_origin(self) -> str:
        """The requirement for exactly this release."""
        return f"{self.name}=={self._version}"

    @property
    def direct_url(self) -> str:
        """Nothing: it comes from an index."""
        return ""

    def current_state(self, runner: Runner, work: Path) -> SourceState:
        """Return the hash of the sdist that the requirement means now."""
        return self._find(runner, work).current_state(runner, work)

    def content(self, runner: Runner, work: Path) -> SourceContent:
        return self._find(runner, work).content(runner, work)

    def original_folder(self, runner: Runner, work: Path) -> Path:
        """Return the unpacked sdist, unless it has nothing to compile."""
        found = runner.do(self._find, runner, work)
        if not found:
            return work / "source" / self.name
        folder = found.original_folder(runner, work)
        require_native_sources(folder)
        return folder

    def fetch(
        self, runner: Runner, work: Path, needed: Collection[str] | None = None
    ) -> WorkingCopy:
        folder = self.original_folder(runner, work)
        return self._archive.fetch(runner, work, needed) if self._archive else WorkingCopy(folder)

    def _find(self, runner: Runner, work: Path) -> ArchiveSource:
        """Ask the index. An exact version is looked up only once for the same indexes."""
        if self._archive:
            return self._archive
        arguments = (self.requirement, self.python_version, self.uv.indexes)
        memo = Memo(archive.cache() / f"{storage.digest(arguments)}.memo", arguments)
        is_exact = re.fullmatch(r"[\w.-]+===?[^*,]+", self.requirement)
        remembered = memo.recall() if is_exact or self.uv.offline else None
        if remembered and remembered.result["sha256s"]:
            found = remembered.result
        else:
            package = self._newest_sdist(runner, work / "lookup")
            assert package.sdist
            found = {"url": package.sdist.url, "sha256s": package.sdist.sha256s}
            found["version"] = package.version
            storage.claim(archive.cache())
            memo.remember(**found)
        self._version = found["version"]
        self._archive = ArchiveSource(found["url"], self.uv, found["sha256s"])
        return self._archive

    def _newest_sdist(self, runner: Runner, scratch: Path) -> LockedPackage:
        runner.say(f"Looking for the sdist of {self.requirement}.")
        newest = self._resolve(runner, scratch, "--universal")
        if newest.sdist:
            return newest
        repository = self._repository_of(newest, scratch)
        advice = f"kernsmith wheel git+{repository or 'URL'}@REF"
        try:
            older = self._resolve(runner, scratch, "--no-binary=:all:")
        except CommandError:
            raise SettingError(
                f"no release of {self.requirement} has an sdist, so there is no source to build",
                f"Build its repository instead: {advice}",
            ) from None
        runner.warn(
            f"{self.name} {newest.version} has no sdist, so the older {older.version} is built. "
            f"For the newest, run `{advice}`"
        )
        return older

    def _resolve(self, runner: Runner, scratch: Path, flag: str) -> LockedPackage:
        answer = process.capture(self._lookup(scratch)[flag])
        warn_of_unreadable_bounds(runner, answer.err)
        if not answer.status:
            return pylock.read(scratch / "pylock.toml")[0]
        if self.uv.offline:
            problem = f"{self.requirement} isn't fetched yet, and --offline downloads nothing"
            raise MachineError(problem, "Run once without --offline, or name its sdist's file.")
        diagnosis = Diagnosis(_LOG_LINE.sub("", answer.err))
        raise CommandError(f"{self.requirement} was not found on the package index", diagnosis)

    def _lookup(self, scratch: Path) -> Command:
        """Return the command with which uv writes the newest fitting release to pylock.toml."""
        uv = self.uv
        if pinned := uv.indexes.pinned.get(self.name):
            uv = replace(uv, own_indexes=Indexes(default=pinned, extra=[pinned]).over(uv.indexes))
        # With its metadata stated, uv has no reason to run its setup.py.
        stated = f'[[dependency-metadata]]\nname = "{self.name}"\n'
        storage.write(storage.emptied(scratch) / "uv.toml", stated)
        storage.write(scratch / "wanted.in", self.requirement + "\n")
        command = uv.pip("compile")["--no-deps", "--no-python-downloads", "wanted.in"]
        command = command[f"--python-version={self.python_version}", "-o", "pylock.toml"]
        if not uv.offline:  # uv tells of a file that it skips only in its log, and on first sight.
            command = command["--verbose", "--no-cache"]
        # The index settings are in the variables by now, so this file may take any other's place.
        command = command["--directory", scratch, "--config-file", scratch / "uv.toml"]
        return command.with_env(UV_NO_CONFIG="0")

    def _repository_of(self, package: LockedPackage, scratch: Path) -> str:
        """Read the repository's address from the metadata of one of the release's wheels."""
        file = scratch / "download"
        url = package.wheels[0].url
        try:
            archive.download(self.uv, f"{url}.metadata", file)
            return Metadata(file.read_bytes()).repository
        except KernsmithError:
            file = scratch / package.wheels[0].file_name
        try:
            archive.download(self.uv, url, file)
            return Metadata.of_wheel(file).repository
        except KernsmithError:
            return ""


def warn_of_unreadable_bounds(runner: Runner, log: str) -> None:
    """Tell of the releases that uv's log says it has passed over."""
    for name, bound in sorted(set(_UNREADABLE_BOUND.findall(log))):
        runner.warn(
            f"a release of {name} says Requires-Python: {bound}, which is no valid bound, "
            "so it is passed over. To take that release, name its file's URL"
        )


def require_native_sources(folder: Path) -> None:
    """Refuse an sdist with nothing to compile before its code runs: it may be a stranger's."""
    if any(path.suffix in NATIVE_SUFFIXES for path in folder.rglob("*")):
        return
    metadata = Metadata.of_sdist(folder)
    what = f"{metadata.get('Name') or folder.name} {metadata.get('Version')}".rstrip()
    setup = folder / "setup.py"
    advice = f"kernsmith wheel git+{metadata.repository or 'URL'}@REF"
    if setup.is_file() and re.search(rb"""\.cu["']""", setup.read_bytes()):
        problem = f"the sdist of {what} lacks its sources: its setup.py names .cu files"
        raise SettingError(problem, f"Build its repository instead: {advice}")
    raise SettingError(
        f"{what} is pure Python: its sdist has no native sources, so none of it was run",
        f"If that is the project you mean, pip installs it. Otherwise name yours: {advice}",
        details=metadata.get("Summary") and f"It describes itself as: {metadata.get('Summary')}",
    )
