"""What this machine has now for each input of a record."""

import os
import re
import shutil
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, replace
from functools import cached_property
from pathlib import Path

from kernsmith.builds.plan import Plan
from kernsmith.builds.reuse import variables
from kernsmith.builds.reuse.places import SITE, TOOLKIT, TREE, Places
from kernsmith.builds.reuse.record import Input, Kind, Record, word_digest
from kernsmith.core import fingerprint
from kernsmith.core.arch import Version
from kernsmith.core.fingerprint import MISSING, Disk, Signature
from kernsmith.core.runtime import storage
from kernsmith.core.settings.projects import ProjectFacts, ProjectTable
from kernsmith.sources import git_data
from kernsmith.toolchain.python.virtualenv import Contents
from kernsmith.toolchain.tools import git
from kernsmith.toolchain.tools.uv import Uv

# By kind and path: the signature that a file had when it was last read, and its digest.
KnownFiles = dict[tuple[str, str], tuple[Signature, str]]

PREFIXES_ON_PATH = "a CMake package beside a program on PATH"  # Where find_package also looks.

_DESCRIPTIONS = {
    Kind.VARIABLE: "${}",
    Kind.TORCH: "torch",
    Kind.COMPILERS: "a compiler",
    Kind.TABLE: "[tool.kernsmith.projects.{}]",
    Kind.PROCESSOR: "the processor",
    Kind.PLACE: "the path of the {} folder, which the wheel holds,",
    Kind.ON_PATH: "the program {}",
    Kind.PROGRAM: "the program {}",
    Kind.GIT_SETTING: "git's setting {}",
}
_OF_GIT = {"history": "git's commit, tag or status", "remotes": "git's list of remote branches"}


class Answers:
    """Answers for the inputs of one record, under one plan. This may download the plan's tools."""

    def __init__(self, plan: Plan, tree: str, record: Record, known: KnownFiles) -> None:
        """`tree` is the top of the source. `known` spares reading a file again, and is added to."""
        if record.cuda and str(plan.toolchain.cuda) != record.cuda:
            cuda = Version.parse(record.cuda)
            # Otherwise the compilers will be found to differ.
            if plan.allows_cuda(cuda, uses_torch=Input(Kind.TORCH) in record.answers):
                plan = plan.with_cuda(cuda, "as in the earlier build")
        self._plan = plan
        self._tools = plan.toolchain.provide(plan.runner, Uv.of(plan.options))
        self._record = record
        self._known = known
        self._disk = Disk()
        self.places = Places.of(tree, plan.target_python, self._tools)
        self._tree = Path(tree)
        # No cached_property: before Python 3.12, that has all threads take turns.
        self._releases: dict[str, str] | None = None

    def changes(self) -> Iterator[str]:
        """Name each input that isn't as the record has it, the quickest to tell first."""
        for question, recorded in self._record.answers.items():
            answer = self.to(question)
            if answer != recorded and not _is_excused(question, answer):
                yield self._describe(question, recorded, answer)

    def _describe(self, question: Input, recorded: str, answer: str) -> str:
        subject = question.subject
        match question.kind:
            case Kind.VARIABLE_PREFIX:
                differing = set(recorded.split()) ^ set(answer.split())
                return f"${min(differing).partition('=')[0]}"
            case Kind.REQUIREMENT:
                versions = dict.fromkeys(text.partition(" ")[0] for text in (recorded, answer))
                return f"the build requirement {subject} ({', now '.join(versions)})"
            case Kind.GIT:
                return _OF_GIT[subject]
            case Kind.LISTING | Kind.NAMES | Kind.CMAKE_SEARCH if subject != PREFIXES_ON_PATH:
                return f"the folder {self.places.locate(subject) or subject}"
            case kind if kind in _DESCRIPTIONS:
                return _DESCRIPTIONS[kind].format(subject.strip("{}"))
        return self.places.locate(subject) or subject

    def to(self, question: Input) -> str:
        """Return a short text that changes whenever the input does."""
        subject = question.subject
        match question.kind:
            case Kind.VARIABLE:
                return self._variable(subject)
            case Kind.VARIABLE_PREFIX:
                names = [name for name in sorted(os.environ) if name.startswith(subject)]
                names = list(filter(variables.can_matter, names))
                return " ".join(f"{name}={self._variable(name)}" for name in names)
            case Kind.PLACE:
                return fingerprint.digest(self.places.folders.get(subject))
            case Kind.GIT_SETTING:
                return fingerprint.digest(git.ask(self._tree, "config", "--get-all", subject))
            case Kind.ON_PATH:
                return "found" if shutil.which(subject) else MISSING
            case Kind.PROGRAM:
                return self._read(Kind.FILE, shutil.which(subject) or "", _content)
            case Kind.REQUIREMENT:
                if self._releases is None:
                    self._releases = self._resolve()
                return self._releases.get(subject, MISSING)
            case Kind.TORCH | Kind.COMPILERS | Kind.TABLE | Kind.PROCESSOR | Kind.GIT:
                return fingerprint.digest(self._setting(question))
        return self._on_disk(question, self.places.locate(subject))

    def _variable(self, name: str) -> str:
        value = variables.value_of(name)
        return "" if value is None else fingerprint.digest(name, self.places.spell_in(value))

    def _setting(self, question: Input) -> object:
        options = self._plan.options
        tools = self._tools
        match question.kind:
            case Kind.TORCH:
                own = self._plan.target_python.torch
                is_taken = own and own.is_the_one(options.torch)
                return own.identity if own and is_taken else f"PyPI's {options.torch}"
            case Kind.COMPILERS:
                searched = [*tools.cc.search_path, *tools.cxx.search_path]
                return tools.identity.partition(":")[0], list(map(self.places.spell, searched))
            case Kind.TABLE:
                table = ProjectTable(options.pyproject.get("projects", {}), options.root)
                return described(table.facts(question.subject, *question.names))
            case Kind.PROCESSOR:
                text = Path("/proc/cpuinfo").read_text()
                return re.findall(r"^(?:model name|flags|Features).*", text, re.M)[:2]
        ask = git_data.remotes if question.subject == "remotes" else git_data.history
        return ask(self._tree)

    def _on_disk(self, question: Input, path: str) -> str:
        match question.kind:
            case Kind.FILE:
                return self._read(Kind.FILE, path, _content) + _link_target(path)
            case Kind.LIBRARY:
                return self._read(Kind.LIBRARY, path, _symbols) + _link_target(path)
            case Kind.PRESENCE:
                return _presence(path) + _link_target(path)
            case Kind.SIZE:
                return str(self._disk.signature(path)[:1])
        folders = self._folders(question.subject)
        if question.kind == Kind.CMAKE_SEARCH:
            names = {name for folder in folders for name in self._may_cmake_take(folder)}
        else:
            names = set().union(*map(self._disk.listing, folders)) - {".", "..", "__pycache__"}
        if question.subject.startswith(TREE):
            names -= {".kernsmith", ".nox", "dist"}  # Where kernsmith itself writes.
        if question.kind == Kind.NAMES:
            names &= set(question.names)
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

    def _read(self, kind: Kind, path: str, digest_of: Callable[[Path], str]) -> str:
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
        contents = Contents(record.needs, record.optional, sites, leaves_torch=record.leaves_torch)
        contents = replace(contents, pins=self._plan.pins([*record.needs, *record.optional]))
        return self._plan.venv_for(contents).resolve(contents)


def _is_excused(question: Input, answer: str) -> bool:
    """Tell whether this machine can't answer: it has no index, or a smaller copy of the toolkit."""
    may_lack_it = question.kind == Kind.REQUIREMENT or question.subject.startswith(TOOLKIT)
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


def described(facts: ProjectFacts) -> dict[str, object]:
    """Return the facts with each patch's content in place of its path."""
    paths = facts.all_patches
    contents = [_content(path) if path.is_file() else MISSING for path in paths]
    return asdict(facts) | {"patches": contents, "sdist_patches": list(facts.sdist_patches)}
