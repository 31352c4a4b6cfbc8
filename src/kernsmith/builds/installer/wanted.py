"""Read what is asked for: requirements files as pip takes them, pylock.toml, and single sources.

uv could read these files itself, but it would run each local project's setup.py to learn its name.
"""

import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from kernsmith.core.errors import SettingError, origin
from kernsmith.core.settings.indexes import Indexes, as_url
from kernsmith.core.settings.projects import ProjectFacts
from kernsmith.core.settings.values import absolute, words
from kernsmith.sources import archive, naming
from kernsmith.toolchain.python import requirements
from kernsmith.toolchain.tools import indexes, pylock
from kernsmith.toolchain.tools.pylock import LockedPackage

_LONG_NAMES = {
    "-r": "--requirement",
    "-c": "--constraint",
    "-e": "--editable",
    "-i": "--index-url",
    "-f": "--find-links",
}
_INDEX_OPTIONS = ("--index-url", "--extra-index-url", "--find-links", "--trusted-host")
_SWITCHES = ("--no-index", "--pre", "--prefer-binary", "--require-hashes")


@dataclass
class WantedSource:
    """A project that is named by its source, and so is always built."""

    text: str  # As `kernsmith wheel` takes it.
    base: Path
    name: str = ""  # Empty until it is known.
    extras: str = ""  # Such as [dev].
    is_editable: bool = False
    hashes: tuple[str, ...] = ()
    reason: str = "named by its source"
    facts: ProjectFacts | None = None  # For a repair, those that it was built with.
    arch: str | None = None
    version: str = ""  # The one that it must turn out to have.


@dataclass
class Wanted:
    """All that one command asks for."""

    python_version: str
    requirements: list[str] = field(default_factory=list)  # From an index, or a wheel's URL.
    sources: list[WantedSource] = field(default_factory=list)
    locked: list[LockedPackage] = field(default_factory=list)
    constraints: list[str] = field(default_factory=list)
    hashes: dict[str, tuple[str, ...]] = field(default_factory=dict)  # SHA-256s, by project.
    no_binary: set[str] = field(default_factory=set)
    only_binary: set[str] = field(default_factory=set)
    index_options: dict[str, str] = field(default_factory=dict)
    allows_prereleases: bool = False

    @property
    def indexes(self) -> Indexes:
        """The indexes that the files name."""
        named = indexes.from_pip_options(self.index_options, Path())
        if named.extra:
            named.variables["UV_INDEX_STRATEGY"] = "unsafe-best-match"  # It is what pip does.
        if self.allows_prereleases:
            named.variables["UV_PRERELEASE"] = "allow"
        return named

    @property
    def names(self) -> set[str]:
        """The packages that are asked for from an index."""
        return {*map(requirements.name_of, self.requirements), *(each.name for each in self.locked)}

    def summary(self) -> list[object]:
        """Return all that is asked for, in a form that doesn't change as the builds go on."""
        sources = [
            (source.text, source.base, source.extras, source.hashes) for source in self.sources
        ]
        binaries = (sorted(self.no_binary), sorted(self.only_binary))
        return [
            self.requirements,
            sources,
            self.locked,
            self.constraints,
            self.hashes,
            binaries,
            self.indexes,
        ]

    def read_all(self, files: Sequence[Path], constraints: Sequence[Path]) -> None:
        """Add what -r and -c name."""
        for path in files:
            self.read(path)
        for path in constraints:
            self.read(path, as_constraints=True)

    def add(self, text: str, base: Path, *, is_editable: bool = False) -> None:
        """Add one requirement, path or URL, with its marker and its hashes."""
        text, *options = re.split(r"\s+(?=--\w)", text.strip(), maxsplit=1)
        hashes = _hashes("".join(options))
        named, marker = _split_marker(text)
        if not self._applies(marker):
            return
        name, extras, location = _split_location(named)
        if location.partition("#")[0].endswith(".whl"):
            name = name or requirements.name_of(os.path.basename(location).partition("-")[0])
            self.requirements.append(f"{name}{extras} @ {as_url(location, base)}")
        elif location or is_editable:
            source = WantedSource(location or named, base, name, extras, is_editable, hashes)
            if source not in self.sources:
                self.sources.append(source)
        else:
            name = requirements.name_of(requirements.parse(named).name)
            self.requirements.append(named)
        if hashes:
            self.hashes[name] = hashes

    def read(
        self, path: Path, *, as_constraints: bool = False, within: tuple[Path, ...] = ()
    ) -> None:
        """Add what a file lists. As with pip, a path in a requirement starts where the user is."""
        if path in within:
            raise SettingError(f"{path} includes itself", "Remove that -r or -c.")
        if not path.is_file():
            raise SettingError(
                f"{path} is not a file", "Name a requirements file or a pylock.toml."
            )
        if path.suffix == ".toml":
            self._read_lock(path)
            return
        for number, line in logical_lines(path.read_text("utf-8-sig", errors="replace")):
            with origin(f"line {number} of {path}"):
                if line.startswith("-"):
                    self._read_options(line, (*within, path))
                elif as_constraints:
                    self.constraints.append(re.split(r"\s+--\w", line)[0])
                else:
                    self.add(line, _base_for(line, path))

    def _read_lock(self, path: Path) -> None:
        if not path.name.startswith("pylock."):
            raise SettingError(f"{path} is not a lock file", "Name a pylock.toml, or the folder.")
        for package in pylock.read(path):
            if package.direct_url:
                marker = f" ; {package.marker}" if package.marker else ""
                text = f"{package.name} @ {package.direct_url}{marker}"
                self.add(text, path.parent, is_editable=package.is_editable)
            elif self._applies(package.marker):
                self.locked.append(package)

    def _read_options(self, line: str, files: tuple[Path, ...]) -> None:
        folder = files[-1].parent
        for flag, value in _options(line):
            if flag in ("--requirement", "--constraint"):
                included = absolute(Path(value), folder)
                self.read(included, as_constraints=flag == "--constraint", within=files)
            elif flag == "--editable":
                self.add(value, _base_for(value, files[-1]), is_editable=True)
            elif flag in ("--no-binary", "--only-binary"):
                names = self.no_binary if flag == "--no-binary" else self.only_binary
                names.update(requirements.name_of(name) or name for name in value.split(","))
            elif flag == "--pre":
                self.allows_prereleases = True
            elif flag == "--no-index":
                self.index_options["no-index"] = "1"
            elif flag in _INDEX_OPTIONS:
                self._add_index(flag.removeprefix("--"), value, files[-1])
            elif flag not in _SWITCHES:
                raise SettingError(f"{flag} is not an option of a requirements file", "Remove it.")

    def _add_index(self, key: str, value: str, file: Path) -> None:
        if key != "trusted-host":
            value = as_url(value, _base_for(value, file))
        earlier = "" if key == "index-url" else self.index_options.get(key, "")
        self.index_options[key] = f"{earlier} {value}".strip()

    def _applies(self, marker: str) -> bool:
        if not marker:
            return True
        return requirements.applies(requirements.parse(f"any ; {marker}"), self.python_version)


def logical_lines(text: str) -> Iterator[tuple[int, str]]:
    """Yield each line and its number: continued, without its comment, with ${NAME} filled in."""
    pending = ""
    for number, line in enumerate([*text.splitlines(), ""], 1):
        if line.endswith("\\") and not line.lstrip().startswith("#"):
            pending += line.removesuffix("\\")
            continue
        whole = pending + (f" {line}" if line.startswith("#") else line)
        whole = re.sub(r"(^|\s)#.*", "", whole).strip()
        pending = ""
        if whole:
            yield (
                number,
                re.sub(r"\$\{(\w+)\}", lambda name: os.environ.get(name[1], name[0]), whole),
            )


def _options(line: str) -> Iterator[tuple[str, str]]:
    """Yield the long name and the value of each option in a line."""
    remaining = list(words(line))
    while remaining:
        word = remaining.pop(0)
        flag, _, value = word.partition("=")
        if not word.startswith("--"):
            flag = _LONG_NAMES.get(word[:2], word)
            value = word[2:].removeprefix("=")
        if not value and flag not in _SWITCHES and remaining:
            value = remaining.pop(0)
        yield flag, value


def _hashes(options: str) -> tuple[str, ...]:
    hashes = []
    for flag, value in _options(options):
        if flag != "--hash" or not value.startswith("sha256:"):
            fix = "Give --hash=sha256:..., or put settings under [tool.kernsmith.projects.NAME]."
            raise SettingError(f"{flag} {value} can't follow a requirement", fix)
        hashes.append(value.removeprefix("sha256:"))
    return tuple(hashes)


def _split_marker(text: str) -> tuple[str, str]:
    """Split off a marker. A URL may hold a semicolon, so there it takes a space too."""
    named, *marker = re.split(r"\s;|;\s" if "://" in text else ";", text, maxsplit=1)
    return named.strip(), "".join(marker).strip()


def _split_location(text: str) -> tuple[str, str, str]:
    """Return the name, the extras, and the path or URL. A plain requirement has none of them."""
    if direct := re.fullmatch(r"([\w.-]+)\s*(\[[^]]*\])?\s*@\s*(.+)", text):
        return requirements.name_of(direct[1]), direct[2] or "", direct[3]
    extras = "".join(re.findall(r"\[[\w\s,.-]*\]$", text))
    location = text.removesuffix(extras)
    is_file = location.endswith((*archive.SUFFIXES, ".whl"))
    if "/" in location or location.startswith(".") or is_file:
        return (
            requirements.name_of("".join(re.findall(r"[#&]egg=(.+)", location))),
            extras,
            location,
        )
    return "", "", ""


def _base_for(text: str, file: Path) -> Path:
    """Return where a relative path starts: as for pip, where the user is, or else by the file."""
    path = _split_marker(text)[0].rpartition(" @ ")[2]
    return Path.cwd() if naming.existing_path(path, Path.cwd()) else file.parent
