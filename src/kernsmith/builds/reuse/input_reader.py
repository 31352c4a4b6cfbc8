"""Read the value that each input of a record has on this machine now."""

import os
import re
import shutil
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, replace
from functools import cached_property
from pathlib import Path

from kernsmith.builds.plan import Plan
from kernsmith.builds.reuse import variables
from kernsmith.builds.reuse.portable_paths import SITE, TOOLKIT, TREE, PortablePaths
from kernsmith.builds.reuse.record import Input, InputKind, InputRecord, word_digest
from kernsmith.core import fingerprint
from kernsmith.core.arch import Version
from kernsmith.core.fingerprint import MISSING, DiskSnapshot, Signature
from kernsmith.core.runtime import storage
from kernsmith.core.settings.projects import ProjectConfig, ProjectTable
from kernsmith.sources import git_data
from kernsmith.toolchain.python.virtualenv import VenvContents
from kernsmith.toolchain.tools import git
from kernsmith.toolchain.tools.uv import Uv

# By kind and path: the signature that a file had when it was last read, and its digest.
KnownFiles = dict[tuple[str, str], tuple[Signature, str]]

PREFIXES_ON_PATH = "a CMake package beside a program on PATH"  # Where find_package also looks.

_DESCRIPTIONS = {
    InputKind.VARIABLE: "${}",
    InputKind.TORCH: "torch",
    InputKind.COMPILERS: "a compiler",
    InputKind.TABLE: "[tool.kernsmith.projects.{}]",
    InputKind.PROCESSOR: "the processor",
    InputKind.PLACE: "the path of the {} folder, which the wheel holds,",
    InputKind.ON_PATH: "the program {}",
    InputKind.PROGRAM: "the program {}",
    InputKind.GIT_SETTING: "git's setting {}",
}
_OF_GIT = {"history": "git's commit, tag or status", "remotes": "git's list of remote branches"}


class InputReader:
    """Reads this machine's value for each input of a record. Making one may download the plan's tools."""

    def __init__(self, plan: Plan, tree: str, record: InputRecord, known: KnownFiles) -> None:
        """`tree` is the top of the source. `known` spares reading a file again, and is added to."""
        if record.cuda and str(plan.toolchain.cuda) != record.cuda:
            cuda = Version.parse(record.cuda)
            # Otherwise the compilers will be found to differ.
            if plan.allows_cuda(cuda, uses_torch=Input(InputKind.TORCH) in record.answers):
                plan = plan.with_cuda(cuda, "as in the earlier build")
        self._plan = plan
        self._tools = plan.toolchain.provide(plan.runner, Uv.of(plan.options))
        self._record = record
        self._known = known
        self._disk = DiskSnapshot()
        self.places = PortablePaths.of(tree, plan.target_python, self._tools)
        self._tree = Path(tree)
        # No cached_property: before Python 3.12, that has all threads take turns.
        self._releases: dict[str, str] | None = None

    def changes(self) -> Iterator[str]:
        """Name each input that isn't as the record has it, the quickest to tell first."""
        for input_, recorded in self._record.answers.items():
            answer = self.value_of(input_)
            if answer != recorded and not _is_excused(input_, answer):
                yield self._describe(input_, recorded, answer)

    def _describe(self, input_: Input, recorded: str, answer: str) -> str:
        subject = input_.subject
        match input_.kind:
            case InputKind.VARIABLE_PREFIX:
                differing = set(recorded.split()) ^ set(answer.split())
                return f"${min(differing).partition('=')[0]}"
            case InputKind.REQUIREMENT:
                versions = dict.fromkeys(text.partition(" ")[0] for text in (recorded, answer))
                return f"the build requirement {subject} ({', now '.join(versions)})"
            case InputKind.GIT:
                return _OF_GIT[subject]
            case InputKind.LISTING | InputKind.NAMES | InputKind.CMAKE_SEARCH if (
                subject != PREFIXES_ON_PATH
            ):
                return f"the folder {self.places.locate(subject) or subject}"
            case kind if kind in _DESCRIPTIONS:
                return _DESCRIPTIONS[kind].format(subject.strip("{}"))
        return self.places.locate(subject) or subject

    def value_of(self, input_: Input) -> str:
        """Return a short text that changes whenever the input does."""
        subject = input_.subject
        match input_.kind:
            case InputKind.VARIABLE:
                return self._variable(subject)
            case InputKind.VARIABLE_PREFIX:
                names = [name for name in sorted(os.environ) if name.startswith(subject)]
                names = list(filter(variables.can_matter, names))
                return " ".join(f"{name}={self._variable(name)}" for name in names)
            case InputKind.PLACE:
                return fingerprint.digest(self.places.folders.get(subject))
            case InputKind.GIT_SETTING:
                return fingerprint.digest(git.query(self._tree, "config", "--get-all", subject))
            case InputKind.ON_PATH:
                return "found" if shutil.which(subject) else MISSING
            case InputKind.PROGRAM:
                return self._read(InputKind.FILE, shutil.which(subject) or "", _content)
            case InputKind.REQUIREMENT:
                if self._releases is None:
                    self._releases = self._resolve()
                return self._releases.get(subject, MISSING)
            case (
                InputKind.TORCH
                | InputKind.COMPILERS
                | InputKind.TABLE
                | InputKind.PROCESSOR
                | InputKind.GIT
            ):
                return fingerprint.digest(self._setting(input_))
        return self._on_disk(input_, self.places.locate(subject))

    def _variable(self, name: str) -> str:
        value = variables.value_of(name)
        return "" if value is None else fingerprint.digest(name, self.places.spell_in(value))

    def _setting(self, input_: Input) -> object:
        options = self._plan.options
        tools = self._tools
        match input_.kind:
            case InputKind.TORCH:
                own = self._plan.target_python.torch
                is_taken = own and own.is_the_one(options.torch)
                return own.identity if own and is_taken else f"PyPI's {options.torch}"
            case InputKind.COMPILERS:
                searched = [*tools.cc.search_path, *tools.cxx.search_path]
                return tools.identity.partition(":")[0], list(map(self.places.spell, searched))
            case InputKind.TABLE:
                table = ProjectTable(options.pyproject.get("projects", {}), options.root)
                return described(table.config_for(input_.subject, *input_.names))
            case InputKind.PROCESSOR:
                text = Path("/proc/cpuinfo").read_text()
                return re.findall(r"^(?:model name|flags|Features).*", text, re.M)[:2]
        ask = git_data.remotes if input_.subject == "remotes" else git_data.history
        return ask(self._tree)

    def _on_disk(self, input_: Input, path: str) -> str:
        match input_.kind:
            case InputKind.FILE:
                return self._read(InputKind.FILE, path, _content) + _link_target(path)
            case InputKind.LIBRARY:
                return self._read(InputKind.LIBRARY, path, _symbols) + _link_target(path)
            case InputKind.PRESENCE:
                return _presence(path) + _link_target(path)
            case InputKind.SIZE:
                return str(self._disk.signature(path)[:1])
        folders = self._folders(input_.subject)
        if input_.kind == InputKind.CMAKE_SEARCH:
            names = {name for folder in folders for name in self._may_cmake_take(folder)}
        else:
            names = set().union(*map(self._disk.listing, folders)) - {".", "..", "__pycache__"}
        if input_.subject.startswith(TREE):
            names -= {".kernsmith", ".nox", "dist"}  # Where kernsmith itself writes.
        if input_.kind == InputKind.NAMES:
            names &= set(input_.names)
        return fingerprint.digest(sorted(names))

    def _folders(self, subject: str) -> Sequence[str]:
        if subject == PREFIXES_ON_PATH:
            prefixes = {re.sub(r"/s?bin/?$", "", folder) for folder in os.get_exec_path()}
            inside = ("/lib/cmake", "/lib64/cmake", "/share", "/share/cmake")
            return [prefix + folder for prefix in prefixes for folder in inside]
        return self.places.folders[SITE] if subject == SITE else [self.places.locate(subject)]

    def _may_cmake_take(self, folder: str) -> Iterator[str]:
        packages = tuple(self._record.cmake_packages)
        for name in self._disk.listing(folder):
            if library := re.fullmatch(r"lib(.+)\.(so|a)", name):
                is_taken = bool({word_digest(library[1]), word_digest(name)} & self._cmake_words)
            else:
                is_taken = name.lower().startswith(packages) and (
                    name.endswith((".cmake", ".cps")) or os.path.isdir(f"{folder}/{name}")
                )
            if is_taken:
                yield name

    @cached_property
    def _cmake_words(self) -> set[str]:
        return set(self._record.cmake_words)

    def _read(self, kind: InputKind, path: str, digest_of: Callable[[Path], str]) -> str:
        signature = self._disk.settled_signature(path)
        earlier, digest = self._known.get((kind.value, path), (None, ""))
        if signature and signature == earlier:
            return digest
        if not os.path.isfile(path) or not os.access(path, os.R_OK):
            return MISSING
        digest = digest_of(Path(path))
        if signature:
            self._known[kind.value, path] = signature, digest
        return digest

    def _resolve(self) -> dict[str, str]:
        record = self._record
        sites = self._plan.target_python.sites if record.borrows else ()
        contents = VenvContents(
            record.needs, record.optional, sites, leaves_torch=record.leaves_torch
        )
        contents = replace(contents, pins=self._plan.pins([*record.needs, *record.optional]))
        return self._plan.venv_for(contents).resolve(contents)


def _is_excused(input_: Input, answer: str) -> bool:
    """Tell whether this machine can't answer: it has no index, or a smaller copy of the toolkit."""
    may_lack_it = input_.kind == InputKind.REQUIREMENT or input_.subject.startswith(TOOLKIT)
    return may_lack_it and answer == MISSING


def _presence(path: str) -> str:
    if os.path.isdir(path):
        return "folder"
    if not os.path.exists(path):
        return MISSING
    return "program" if os.access(path, os.X_OK) else "file"


def _link_target(path: str) -> str:
    """Return the name that a link leads to, from which a build may take a version."""
    name = os.path.basename(os.path.realpath(path) if os.path.islink(path) else path)
    return "" if name == os.path.basename(path) else f" {name}"


def _content(path: Path) -> str:
    return storage.sha256(path)[:24]


def _symbols(path: Path) -> str:
    from kernsmith.artifacts.binaries import elf

    strings = elf.read(path).strings if elf.is_elf(path) else b""
    return fingerprint.digest(strings) if strings else _content(path)


def described(project_config: ProjectConfig) -> dict[str, object]:
    """Return a project's settings with each patch's content in place of its path."""
    paths = project_config.all_patches
    contents = [_content(path) if path.is_file() else MISSING for path in paths]
    return asdict(project_config) | {
        "patches": contents,
        "sdist_patches": list(project_config.sdist_patches),
    }
