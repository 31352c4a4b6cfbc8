"""What the user asks for, as uv is to get it. Only pip's settings are added, which uv ignores."""

import os
import re
import sys
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from kernsmith.builds.installer.file_options import FileOptions
from kernsmith.builds.installer.options import UvOptions, flags_of, for_uv
from kernsmith.builds.wheels.options import ThirdPartyOptions
from kernsmith.core.errors import MachineError, SettingError
from kernsmith.core.runtime import storage
from kernsmith.core.runtime.process import Command
from kernsmith.core.settings.indexes import Index, Indexes, as_url
from kernsmith.sources import archive, naming
from kernsmith.toolchain.python.interpreter import Python
from kernsmith.toolchain.tools import indexes
from kernsmith.toolchain.tools.uv import Uv

_NOT_FOR_PIP = {
    r".*\.ya?ml": (
        "a conda environment",
        "Put the lines of its pip: section in a requirements.txt.",
    ),
    r"uv\.lock": ("uv's own lock file", "Run `uv export -o pylock.toml`, and pass that."),
    r"(poetry|pdm|Pipfile)\.lock": ("another tool's lock file", "Export it as a requirements.txt."),
}
_PROJECT_FILES = ("pyproject.toml", "setup.py")


@dataclass(frozen=True)
class InstallRequest:
    """One command's packages, for one Python."""

    options: ThirdPartyOptions
    python: Python
    lines: Sequence[str]  # What is named outside any file, as `line_for` spells it.
    prefers_binary: bool = False
    earlier_indexes: Indexes | None = None  # For a repair, those that the package came from.

    def __post_init__(self) -> None:
        indexes.require_no_other_place(Uv.of(self.options).folder)
        for file in self.options.requirement:
            for pattern, (what, fix) in _NOT_FOR_PIP.items():
                if re.fullmatch(pattern, os.path.basename(file)):
                    raise SettingError(f"{file} is {what}, and not a requirements file", fix)

    @property
    def has_lock(self) -> bool:
        """Whether it is a lock file, beside which uv takes no constraint."""
        return any(
            os.path.basename(file).startswith("pylock.") for file in self.options.requirement
        )

    @cached_property
    def _text(self) -> str:
        """Its lines as one file, with the standard input if -r names that."""
        piped = [sys.stdin.read()] if "-" in self.options.requirement else []
        return "".join(f"{line}\n" for line in (*self.lines, *piped))

    @cached_property
    def _files(self) -> list[Path | str]:
        return [file for file in self.options.requirement if file != "-"]

    @cached_property
    def files(self) -> FileOptions:
        """The options in its files."""
        found = FileOptions()
        for file in (*self._files, *self.options.constraint):
            found.read(Uv.of(self.options), for_uv(file))
        found.read_text(Uv.of(self.options), (self.options.started_in / "-").as_uri(), self._text)
        return found

    @cached_property
    def _pip_settings(self) -> dict[str, str]:
        settings = indexes.pip_settings(str(self.python.packages.parents[2]))
        if "index-url" in self.files.settings:  # For pip too, that line replaces every index.
            settings = {key: settings[key] for key in settings if not key.endswith("index-url")}
        return settings

    @property
    def wants_binaries(self) -> bool:
        """Whether an older wheel is better than a newer sdist."""
        settings = self._pip_settings | self.files.settings
        return self.prefers_binary or indexes.is_on(settings.get("prefer-binary", ""))

    @cached_property
    def _of_uv(self) -> Indexes:
        return indexes.of_uv(Uv.of(self.options).folder)

    @cached_property
    def _added(self) -> Indexes:
        """The indexes of which uv wouldn't know."""
        folder = Uv.of(self.options).folder
        found = self.earlier_indexes or indexes.of_pip(self._pip_settings, folder, self._of_uv)
        return replace(found, default=None) if self._of_flags().default else found

    def _of_flags(self) -> Indexes:
        options = self.options
        if not isinstance(options, UvOptions):
            return Indexes()
        base = options.started_in
        default = options.default_index or options.index_url
        variables = {
            "UV_INDEX_STRATEGY": options.index_strategy,
            "UV_KEYRING_PROVIDER": options.keyring_provider,
            "UV_EXCLUDE_NEWER": options.exclude_newer,
            "UV_CONSTRAINT": " ".join(map(for_uv, options.build_constraints)),
        }
        return Indexes(
            default=Index.parse(default, base) if default else None,
            extra=[Index.parse(text, base) for text in (*options.index, *options.extra_index_url)],
            find_links=[as_url(text, base) for text in options.find_links],
            no_index=options.no_index,
            variables={name: value for name, value in variables.items() if value},
        )

    @cached_property
    def indexes(self) -> Indexes:
        """Every place in which the request looks for packages. Its builds look there too."""
        of_files = indexes.from_pip_options(self.files.settings, Path())
        of_settings = (
            self._added.over(self._of_uv) if self.earlier_indexes else self._of_uv.over(self._added)
        )
        return self._of_flags().over(of_files).over(of_settings)

    @cached_property
    def _downloader(self) -> Uv:
        """The settings under which an archive that it names can be fetched."""
        logins = Indexes(find_links=self.files.urls_with_logins)
        return Uv.of(replace(self.options, indexes=self.indexes.over(logins)))

    def check_archives(self) -> None:
        """Refuse a wheel or an sdist that it names, if that is past the limits."""
        for url in self.files.archives:
            archive.check_for_uv(self._downloader, url)

    def sha256_of(self, url: str) -> str:
        """Return the hash of an archive that it names, which uv doesn't tell, or "" if that can't be had."""
        with tempfile.NamedTemporaryFile() as copy, suppress(MachineError):
            archive.download(self._downloader, url, Path(copy.name))
            return storage.sha256(Path(copy.name))
        return ""

    def command(self, scratch: Path) -> tuple[Command, list[str]]:
        """Return `uv pip install` with its variables, and apart from that its arguments."""
        options = self.options
        uv = Uv.of(options)
        arguments = flags_of(options)
        if not isinstance(options, UvOptions):  # A wheel that is kept must not lead to a folder.
            arguments.append("--no-editable")
        # On its command line, uv would take each folder for changed, and show any login in `ps`.
        named = scratch / "named.txt"
        named.write_text(self._text)
        files = [*self._files, *([named] if self._text else [])]
        arguments += [f"--requirements={file}" for file in files]
        constraints = [*options.constraint, *os.environ.get("UV_CONSTRAINT", "").split()]
        if not self.has_lock:
            pips = self._pip_settings.get("constraint", "").split()
            constraints += [as_url(text, uv.folder) for text in pips]
        arguments += [f"--constraints={for_uv(file)}" for file in constraints]
        # In a folder whose settings stop it, uv is run elsewhere and is told of those too.
        added = self._of_uv.over(self._added) if uv.is_stopped_by_project() else self._added
        if added.no_index and "--no-index" not in arguments:
            arguments.append("--no-index")
        variables = added.env() if self.earlier_indexes else _after_uvs_own(added.env())
        return uv.command["pip", "install"].with_env(**variables), arguments


def _after_uvs_own(variables: dict[str, str]) -> dict[str, str]:
    """Put the user's own lists of places first, which these variables would otherwise replace."""
    for name, separator in (("UV_INDEX", " "), ("UV_FIND_LINKS", ",")):
        if name in variables and os.environ.get(name):
            variables[name] = os.environ[name] + separator + variables[name]
    return variables


def line_for(text: str, base: Path, *, is_editable: bool = False) -> str:
    """Return a word of the command line as a line of a requirements file."""
    if "\n" in text or text.startswith("-"):
        raise SettingError(f"{text!r} is not a requirement", "Name a package, a path or a URL.")
    is_path = (
        is_editable or "/" in text or "." in text[:1] or text.endswith((".whl", ".gz", ".zip"))
    )
    path = naming.existing_path(text, base) if is_path else None
    if path and path.is_dir():
        _require_project(path)
    if path:
        extras = (
            "" if path.name == os.path.basename(text) else "".join(re.findall(r"\[[^]]*\]$", text))
        )
        text = path.as_uri() + extras
    return f"-e {text}" if is_editable else text


def _require_project(folder: Path) -> None:
    if any((folder / name).is_file() for name in _PROJECT_FILES):
        return
    patterns = [f"{inside}/{name}" for inside in ("*", "*/*") for name in _PROJECT_FILES]
    projects = sorted({str(path.parent) for pattern in patterns for path in folder.glob(pattern)})
    advice = [f"kernsmith install {' '.join(projects[:5])}"] if projects else []
    advice += [f"kernsmith install -r {path}" for path in folder.glob("requirements.txt")]
    raise SettingError(
        f"{folder} is not a Python project: it has no pyproject.toml and no setup.py",
        f"Try: {', or: '.join(advice)}" if advice else "Name the folder that holds one.",
    )
