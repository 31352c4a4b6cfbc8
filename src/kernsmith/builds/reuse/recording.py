"""Make a build's record, from what the launcher has recorded and what the tracer has seen."""

import os
import re
import shutil
import zipfile
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from kernsmith.artifacts.binaries import elf
from kernsmith.builds.plan import Plan
from kernsmith.builds.reuse import git_use, variables
from kernsmith.builds.reuse.input_reader import PREFIXES_ON_PATH, InputReader, KnownFiles
from kernsmith.builds.reuse.paths import VIRTUALENV, PathClassifier, is_ours
from kernsmith.builds.reuse.portable_paths import SITE, TOOLKIT, TREE
from kernsmith.builds.reuse.record import Input, InputKind, InputRecord, word_digest
from kernsmith.compile.launcher_setup import Launcher
from kernsmith.compile.tracing import Program, Trace
from kernsmith.core import fingerprint
from kernsmith.core.runtime.redact import redact
from kernsmith.sources.base import SourceContent, WorkingCopy
from kernsmith.sources.tree_listing import is_within
from kernsmith.toolchain.environment import BuildEnvironment
from kernsmith.toolchain.python import requirements
from kernsmith.toolchain.python.installed import Installed, packages_in

# Which release of these a machine has doesn't shape a wheel.
_PLAIN_TOOLS = frozenset(
    """
    sh bash dash make gmake ninja git env cat cp mv rm ln ls mkdir rmdir touch chmod echo printf test
    true false sed grep egrep awk gawk mawk cut tr sort uniq head tail wc expr find xargs basename
    dirname readlink realpath mktemp install uname which nproc tee cmp diff patch tar gzip pkg-config
    pkgconf ccache sccache nvidia-smi
    """.split()
)
_LINKERS = re.compile(r"(.*-)?(ld(\.\w+)?|lld|mold|nvlink)")
_SHARED_LIBRARY = re.compile(r"\.so(\.\d+)*$")
_SYSTEM_LIBRARY = re.compile(r"/(usr/)?lib(64)?/|.*/linux-vdso")
# Where CMake looks for packages and libraries. It lists any other folder for a file(GLOB).
_CMAKE_SEARCHES = re.compile(
    r"(/(lib\w*|share|[cC][mM]ake|usr|local|opt|s?bin|\w+-linux-gnu)|^\{\w+\}|^/)$"
)


@dataclass(frozen=True, kw_only=True)
class Observations:
    """All that is known of a finished build, from which `record` works out its inputs."""

    plan: Plan
    environment: BuildEnvironment
    content: SourceContent
    copy: WorkingCopy | None = None
    wheel: Path | None = None
    trace: Trace | None = None  # Without one, the caller's key must cover all but the compiles.
    more_files: Iterable[str] = ()
    more_inputs: Iterable[Input] = ()


def record(observed: Observations, known: KnownFiles) -> InputRecord:
    """Return a build's record. `known` is as for `InputReader`."""
    recorder = _Recorder(observed, known)
    recorder.add_steps()
    if observed.trace:
        recorder.add_trace(observed.trace)
    return recorder.finish()


class _Recorder:
    def __init__(self, observed: Observations, known: KnownFiles) -> None:
        self._observed = observed
        environment = self._environment = observed.environment
        contents = environment.contents
        self._record = InputRecord(
            cuda=str(environment.toolchain.cuda or ""),
            # A URL with a login is left out, and so is trusted to give the same each time.
            needs=[need for need in contents.needs if redact(need) == need],
            optional=list(contents.optional),
            leaves_torch=contents.leaves_torch,
            borrows=bool(contents.borrowed_sites),
        )
        self._reader = InputReader(observed.plan, observed.content.top, self._record, known)
        own = [observed.trace.temporary] if observed.trace else []
        self._classifier = PathClassifier(environment, self._reader.places, own)
        if observed.copy and observed.copy.top:
            self._classifier.add(observed.copy.top, TREE)
        self._inputs = {Input(InputKind.COMPILERS), *observed.more_inputs}
        self._sought_names: dict[str, set[str]] = {}  # By folder.
        self._used_packages: set[str] = set()  # The top-level names in the virtualenv.
        self._products: set[str] = set()
        self._path = {os.path.normpath(folder) for folder in os.get_exec_path()}
        self._own_files = {
            os.path.normpath(f"{TREE}/{observed.content.folder}/{name}")
            for name in observed.content.files.keys() - observed.content.unread
        }

    def add_steps(self) -> None:
        """Add what the launcher knows of the compiles and links."""
        launcher = Launcher(self._environment)
        journal = launcher.journal()
        programs = self._observed.trace.programs if self._observed.trace else []
        products = [os.path.join(entry.cwd, entry.output) for entry in journal]
        for program in programs:
            products += [*program.written, *program.made_folders]
        self._products = set(map(self._classifier.real, products))

        read, unscanned = launcher.inputs()
        if unscanned and not self._observed.trace:
            self._record.unknown.append(f"made {unscanned[0].output} from files that can't be told")
        for path in read.files:
            self._add_path(
                InputKind.LIBRARY if _SHARED_LIBRARY.search(path) else InputKind.FILE, path
            )
        for folder, (sought, _) in read.folders.items():
            self._add_path(InputKind.NAMES, folder + "/.", sought)
        for entry in journal:
            self._add_started(entry.argv[0])
            self._record.unknown += [f"read {path} while it changed" for path in entry.edited]
            if any(re.search(r"-m(arch|cpu|tune)=native", word) for word in entry.argv):
                self._inputs.add(Input(InputKind.PROCESSOR))

    def add_trace(self, trace: Trace) -> None:
        """Add what the backend, and each program that it started, has read."""
        if not trace.programs:
            self._record.unknown.append("couldn't be traced")
        copy = self._observed.copy
        tree = os.path.realpath(copy.top if copy and copy.top else self._observed.content.top)
        own = [tree, os.path.realpath(self._environment.work), str(trace.temporary)]
        inputs, unknown = git_use.inputs_of(trace.programs, own)
        programs = [each for each in trace.programs if not (git_use.is_git(each) or is_ours(each))]
        self._inputs |= inputs | variables.read_by(programs, tree)
        self._record.unknown += unknown
        self._record.unknown += [f"ran {name}, which can't be traced" for name in trace.untraced()]
        for program in programs:
            self._add_program(program)
        self._add_cmake_names(
            {path for each in programs if each.name == "cmake" for path in each.read}
        )

    def _add_program(self, program: Program) -> None:
        if program.connections:
            self._record.unknown.append(f"used the network, in {program.name}")
        for path in program.started:
            self._add_started(path)
        if program.name == "ninja":
            return  # It only compares the times of files that its commands read.
        is_cmake = program.name == "cmake"
        if "/proc/cpuinfo" in program.read and not is_cmake:
            self._inputs.add(Input(InputKind.PROCESSOR))
        for path in program.read - program.listed:
            # pyproject-hooks hands each hook its arguments in a temporary file of this name.
            if not (path.endswith("/input.json") and not os.path.exists(path)):
                self._add_read(path, is_linker=bool(_LINKERS.fullmatch(program.name)))
        # A search from our copy up to the root, as setuptools-scm makes, finds nothing of the user's.
        passed = set(map(str, self._environment.work.resolve().parents))
        passed = passed if "/" in program.listed else set()
        for path in program.sought - program.read - program.listed:
            if os.path.dirname(path) not in passed:
                self._add_sought(path, program)
        for folder in program.listed - passed:
            self._add_listing(folder, is_cmakes=is_cmake)
        self._add_loaded(program)

    def _add_sought(self, path: str, program: Program) -> None:
        if "__pycache__" in path.split("/"):
            return  # Any import may write bytecode, and its source is recorded anyway.
        # CMake asks for a folder only so as to look inside it.
        is_entered = program.name == "cmake" and os.path.isdir(path) and not os.path.islink(path)
        if is_entered or self._classifier.is_on_the_way(path):
            return
        self._add_path(InputKind.PRESENCE, path)
        may_ask_size = variables.is_python(program) or program.name in ("stat", "ls", "du")
        if may_ask_size and os.path.isfile(path) and not self._is_lookup_on_path(path):
            self._add_path(InputKind.SIZE, path)

    def _add_loaded(self, program: Program) -> None:
        """Add the libraries whose code has run, but for those of the system and of Python."""
        for path in program.libraries:
            is_called = os.path.basename(path) in program.called
            is_systems = _SYSTEM_LIBRARY.match(self._classifier.real(path))
            is_pythons = self._classifier.spell(path).startswith(("{python}", SITE, VIRTUALENV))
            if is_called or not (is_systems or is_pythons or not self._classifier.spell(path)):
                self._add_path(InputKind.FILE, path)
                self._inputs.add(Input(InputKind.VARIABLE, "LD_LIBRARY_PATH"))

    def _add_listing(self, folder: str, *, is_cmakes: bool) -> None:
        spelled = self._classifier.spell(f"{folder}/.")
        if is_cmakes and os.path.normpath(folder) in self._path:
            return
        if is_cmakes and (_CMAKE_SEARCHES.search(spelled) or self._is_a_prefix(folder)):
            self._add_path(InputKind.CMAKE_SEARCH, f"{folder}/.")
        elif spelled != SITE:  # Python lists that to import, and then asks for each name.
            self._add_path(InputKind.LISTING, f"{folder}/.")

    def _is_a_prefix(self, folder: str) -> bool:
        prefixes = [*self._path, *os.environ.get("CMAKE_PREFIX_PATH", "").split(os.pathsep)]
        return any(is_within(prefix, folder) for prefix in prefixes)

    def _add_read(self, path: str, *, is_linker: bool) -> None:
        path = re.sub(r"/__pycache__/([^/.]*)\.[^/]*$", r"/\1.py", path)
        if os.path.isdir(path):
            if not self._classifier.is_on_the_way(path):
                self._add_path(InputKind.LISTING, f"{path}/.")
        else:
            is_library = is_linker and _SHARED_LIBRARY.search(path)
            self._add_path(InputKind.LIBRARY if is_library else InputKind.FILE, path)

    def _add_started(self, path: str) -> None:
        """Add a program, which may have only its name."""
        tools = self._environment.toolchain
        if os.path.basename(path) == "ldconfig":  # It is static, and this is all that it reads.
            self._inputs.add(Input(InputKind.FILE, "/etc/ld.so.cache"))
        if "/" not in path:
            trace = self._observed.trace
            found = shutil.which(path, path=trace.search_path if trace else None)
            path = found or os.path.join(min(self._path), path)
        if path not in (str(tools.cc.path), str(tools.cxx.path)):
            self._add_path(InputKind.FILE, path)

    def _add_cmake_names(self, paths: set[str]) -> None:
        packages: set[str] = set()
        words: set[str] = set()
        for path in paths:
            if path.endswith((".cmake", "CMakeLists.txt")):
                text = variables.text_of(path).decode(errors="replace").lower()
                text = re.sub(r"(?s)#\[(=*)\[.*?\]\1\]|#[^\n]*", "", text)
                packages.update(re.findall(r"find_(?:package|dependency)\s*\(\s*([\w.+-]+)", text))
                if "find_library" in text or "/Modules/" not in path:
                    words.update(re.findall(r"[\w.+-]+", text))
        if packages:
            self._inputs.add(Input(InputKind.CMAKE_SEARCH, PREFIXES_ON_PATH))
        self._record.cmake_packages = sorted(packages)
        self._record.cmake_words = sorted(map(word_digest, words))

    def _add_path(self, kind: InputKind, path: str, names: Iterable[str] = ()) -> None:
        spelled = self._classifier.spell(path)
        # What the build has made outside, and left there, is there for the next one to read.
        is_product = self._classifier.real(path) in self._products
        if not spelled or (is_product and not (kind == InputKind.FILE and os.path.exists(path))):
            return
        if spelled.startswith(VIRTUALENV):
            if kind in (InputKind.FILE, InputKind.LIBRARY) and os.path.exists(path):
                self._used_packages.add(spelled.split("/")[1])
        elif spelled.startswith(TREE):
            self._add_in_tree(kind, spelled, names, is_copy=self._classifier.is_in_work(path))
        elif spelled.startswith(TOOLKIT):
            # Toolkits of one release differ in which libraries they have, and we add the others.
            if kind in (InputKind.FILE, InputKind.LIBRARY) and os.path.exists(
                self._locate(spelled)
            ):
                self._inputs.add(Input(kind, spelled))
        elif kind in (InputKind.FILE, InputKind.PRESENCE) and self._is_lookup_on_path(path):
            self._add_on_path(kind, os.path.basename(path))
        else:
            self._add(kind, spelled, names)

    def _locate(self, spelled: str) -> str:
        return self._reader.places.locate(spelled)

    def _add_in_tree(
        self, kind: InputKind, spelled: str, names: Iterable[str], *, is_copy: bool
    ) -> None:
        """Add what lies around the project, or is left out of the key."""
        project = os.path.normpath(f"{TREE}/{self._observed.content.folder}")
        is_unread = os.path.relpath(spelled, project) in self._observed.content.unread
        if "/.git/" in spelled or (spelled.endswith("/.git") and kind != InputKind.PRESENCE):
            self._inputs.add(git_use.HISTORY)
        elif is_unread and kind not in (InputKind.PRESENCE, InputKind.SIZE):
            self._add(InputKind.FILE, spelled, ())
        elif not is_within(spelled, project) or spelled.endswith("/.git"):
            self._add(kind, spelled, names)
        elif (
            not is_copy
            and kind in (InputKind.FILE, InputKind.LIBRARY)
            and spelled not in self._own_files
        ):
            self._add(kind, spelled, names)  # Such as a file in a virtualenv there.

    def _is_lookup_on_path(self, path: str) -> bool:
        if os.path.normpath(os.path.dirname(path)) not in self._path:
            return False
        name = os.path.basename(path)
        is_plain = name in _PLAIN_TOOLS and is_within(os.path.realpath(path), "/usr")
        return is_plain or not os.path.exists(path) or shutil.which(name) == path

    def _add_on_path(self, kind: InputKind, name: str) -> None:
        found = os.path.realpath(shutil.which(name) or "/usr")
        if name in _PLAIN_TOOLS and found.startswith(("/usr", "/bin")):
            return
        is_read = kind == InputKind.FILE and (
            name not in _PLAIN_TOOLS or not elf.is_elf(Path(found))
        )
        self._inputs.add(Input(InputKind.PROGRAM if is_read else InputKind.ON_PATH, name))

    def _add(self, kind: InputKind, spelled: str, names: Iterable[str]) -> None:
        if kind == InputKind.NAMES:
            self._sought_names.setdefault(spelled, set()).update(names)
        else:
            self._inputs.add(Input(kind, spelled))

    def finish(self) -> InputRecord:
        """Answer each input, and return the record."""
        for path in self._observed.more_files:
            self._add_path(InputKind.FILE, path)
        for folder, names in self._sought_names.items():
            self._inputs.add(Input(InputKind.NAMES, folder, tuple(sorted(names))))
        if self._environment.torch:
            self._inputs.add(Input(InputKind.TORCH))
        if secret := {each for each in self._inputs if redact(each.subject) != each.subject}:
            self._inputs -= secret
            self._record.unknown.append("used a path that holds a secret")
        self._inputs.update(Input(InputKind.PLACE, name) for name in self._places_in_wheel())
        order = list(InputKind)
        for input_ in sorted(self._inputs, key=lambda each: (order.index(each.kind), each)):
            self._record.answers[input_] = self._reader.value_of(input_)
        for name, release in self._used_releases().items():
            self._record.answers[Input(InputKind.REQUIREMENT, name)] = release
        if self._observed.trace:
            changed = fingerprint.changed_since(self._paths(), self._observed.trace.started_ns)
            self._record.unknown += [f"read {path} while it changed" for path in changed]
        self._record.unknown = list(dict.fromkeys(self._record.unknown))
        return self._record

    def _places_in_wheel(self) -> set[str]:
        """Return the user's folders whose paths are in the wheel, as in a RUNPATH."""
        if not self._observed.wheel:
            return set()
        folders = b"|".join(re.escape(os.fsencode(each)) for each in self._reader.places.names)
        pattern = re.compile(rb"(?:%s)(?![\w.-])[^\0\s\"':]*" % folders)
        paths = set()
        with zipfile.ZipFile(self._observed.wheel) as wheel:
            for content in map(wheel.read, wheel.namelist()):
                for found in pattern.finditer(content):
                    if not re.search(rb"\w\w$", content[max(0, found.start() - 2) : found.start()]):
                        paths.add(os.fsdecode(found[0]))
        # Python's own folder is in the RUNPATH of each extension, where it does no harm.
        paths = {path for path in paths if not self._classifier.is_in_work(path)}
        names = {self._classifier.spell(path).partition("/")[0] for path in paths}
        return names & {"{home}", "{conda}", TREE}

    def _paths(self) -> list[str]:
        """Return the files that the answers rest on. A toolkit may have been downloaded meanwhile."""
        paths = []
        for input_ in self._inputs:
            if input_.kind in (
                InputKind.FILE,
                InputKind.LIBRARY,
                InputKind.PRESENCE,
                InputKind.NAMES,
            ):
                path = "" if input_.subject.startswith(TOOLKIT) else self._locate(input_.subject)
                found = set(input_.names).intersection(_listing(path)) if input_.names else ()
                paths += [path, *(f"{path}/{name}" for name in found)]
        return [path for path in paths if self._classifier.real(path) not in self._products]

    def _used_releases(self) -> dict[str, str]:
        """Return the release of each package in the virtualenv that the build has read from."""
        environment = self._environment
        releases = dict(environment.contents.releases)
        if not self._observed.trace or environment.venv.is_base:
            return releases
        installed = packages_in([environment.venv.packages])
        stated = set(map(requirements.name_of, environment.contents.needs))
        return {
            name: release
            for name, release in releases.items()
            if (
                _top_level_names(installed[name]) & self._used_packages
                if name in installed
                else name in stated
            )
        }


def _listing(folder: str) -> Sequence[str]:
    return os.listdir(folder) if os.path.isdir(folder) and os.access(folder, os.R_OK) else ()


def _top_level_names(package: Installed) -> set[str]:
    return {path.partition("/")[0] for path in package.hashes()}
