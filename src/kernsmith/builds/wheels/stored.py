"""Look a build's wheel up in the store, and put it there.

The key holds all that shapes a wheel, and no path. Whether a project uses torch, and which
variables it reads, is known only after its build. So a lookup tries the key with and without torch,
and then compares the variables that each entry names.
"""

import os
import platform
import re
from dataclasses import asdict
from functools import cached_property
from pathlib import Path

from kernsmith import __version__
from kernsmith.artifacts.binaries import wheelfile
from kernsmith.artifacts.publish.publisher import Publisher, warn_if_other_archs
from kernsmith.artifacts.publish.store import Entry, Store
from kernsmith.artifacts.verify.checks import Verdict
from kernsmith.artifacts.verify.packages import Target
from kernsmith.builds.context import BuildContext
from kernsmith.builds.plan import Plan
from kernsmith.builds.wheels import reuse
from kernsmith.builds.wheels.builder import BuiltWheel, WheelSpec
from kernsmith.builds.wheels.options import ForeignOptions
from kernsmith.compile.launcher import protocol
from kernsmith.compile.launcher_setup import Launcher
from kernsmith.core import fingerprint
from kernsmith.core.runtime import storage
from kernsmith.core.runtime.report import Artifact
from kernsmith.core.settings.fields import declared
from kernsmith.core.settings.projects import ProjectFacts, normal_name
from kernsmith.sources.base import Source
from kernsmith.toolchain import downloads
from kernsmith.toolchain.python.interpreter import Python

# Compilers and backends read these for any project.
_ALWAYS_READ = re.compile(
    r"\w*FLAGS|NVCC_\w+_FLAGS|CPATH|\w*INCLUDE_PATH|LIBRARY_PATH|LDSHARED|SOURCE_DATE_EPOCH"
    r"|CMAKE_(BUILD_TYPE|PREFIX_PATH|TOOLCHAIN_FILE)|(SKBUILD|SETUPTOOLS_SCM)_\w+"
)
# These say where a machine keeps things. What they lead to is in the key in other ways.
_PLACES = re.compile(r"HOME|USER|PWD|PATH|TMPDIR|CC|CXX|PYTHONPATH|LD_LIBRARY_PATH|CONDA_PREFIX")
_MENTION = re.compile(rb"""["'{]([A-Z][A-Z0-9_]+)["'}]""")
_BUILD_FILES = ("*.py", "*.toml", "*.cmake", "CMakeLists.txt", "meson.build")
_SYSTEM_FOLDERS = ("/usr/", "/lib", "/etc/", "/bin/")


class StoredWheel:
    """The store's side of one project's build."""

    def __init__(
        self,
        context: BuildContext,
        options: ForeignOptions,
        plan: Plan,
        source: Source,
        spec: WheelSpec,
    ) -> None:
        assert options.chosen_store
        self._store: Store = options.chosen_store
        self.is_shared = isinstance(options.store, Path)
        self._context = context
        self._options = options
        self._plan = plan
        self._source = source
        self._spec = spec

    @cached_property
    def _content(self) -> str:
        """The source's digest, as it was before the build."""
        return self._source.content_digest(self._context.runner, self._context.work)

    def restore(self) -> bool:
        """Publish the stored wheel, and return True, if there is one and it suits the target."""
        runner = self._context.runner
        for key in (self._key(with_torch=True), self._key(with_torch=False)):
            for folder in self._store.entries(key):
                entry = Entry.read(folder)
                if entry and folder.name != self._full_key(key, entry):
                    continue
                if not entry or not entry.is_whole(folder):
                    runner.warn(f"{folder} is damaged, so the wheel is built again")
                    self._store.discard(folder)
                elif problem := self._problem(folder / entry.file_name, entry):
                    runner.warn(f"the stored {entry.file_name} won't load here: {problem}")
                else:
                    self._publish(folder, entry)
                    return True
        return False

    def add(self, built: BuiltWheel, publisher: Publisher, artifact: Artifact) -> None:
        """Store the wheel that has just been published, unless its key doesn't tell all of it."""
        runner = self._context.runner
        inputs = _inputs(built)
        if outside := _outside(built, inputs):
            runner.say(f"The wheel isn't stored: its build read {outside[0]}, outside its source.")
            runner.report.results["outside_inputs"] = outside
            return
        if self._source.content_digest(runner, self._context.work) != self._content:
            return
        wheel = Path(artifact.path)
        torch = built.environment.torch
        entry = Entry(
            file_name=wheel.name,
            sha256=artifact.sha256,
            variables=_mentioned_variables(built),
            borrowed=_borrowed(built.plan.target_python, inputs),
            torch=torch.version if torch else "",
            codes=artifact.archs,
            checks=artifact.checks,
            unchecked=artifact.unchecked,
            warnings=publisher.warnings,
            workarounds=runner.report.workarounds,
        )
        key = self._full_key(self._key(with_torch=bool(torch)), entry)
        try:
            self._store.add(normal_name(wheelfile.read(wheel).name), key, wheel, entry)
        except OSError as error:
            runner.warn(f"the wheel isn't stored in {self._store.folder}: {error.strerror}")

    @cached_property
    def _shape(self) -> list[object]:
        """What shapes the wheel, but for its torch, its entry in the table and its variables."""
        options = self._options
        tools = self._plan.toolchain
        python = self._plan.target_python
        switches = ("headers", "workarounds", "compress", "manylinux", "local_version", "provided")
        return [
            __version__,
            self._content,
            (python.version, python.suffixes[0], platform.libc_ver()),
            (tools.kind, tools.version, tools.cxx.version, tools.cxx.gcc, tools.arch_names),
            [getattr(options, name) for name in switches],
            _described(self._spec.facts or options.own_facts),
            self._spec.built_with,
            (dict(self._spec.defines), self._spec.undeclared_imports),
        ]

    def _key(self, *, with_torch: bool) -> str:
        own = self._plan.target_python.torch
        wanted = self._options.torch
        torch = own.identity if own and wanted in (None, own.release) else f"PyPI's {wanted}"
        return storage.digest(self._shape, with_torch and torch)

    def _full_key(self, key: str, entry: Entry) -> str:
        """Add what could be told only once the project's name and its build files were known."""
        name = entry.file_name.partition("-")[0]
        facts = self._spec.facts or self._options.project_table.facts(name, self._source.name)
        ours = {name for spec in declared(ForeignOptions).values() for name in spec.env}
        prefixes = tuple(name for name in entry.variables if name.endswith("_"))
        variables = {
            name: value
            for name, value in os.environ.items()
            if name in entry.variables or name.startswith(prefixes) or _ALWAYS_READ.fullmatch(name)
            if name not in ours and not _PLACES.fullmatch(name)
        }
        sites = self._plan.target_python.sites
        borrowed = [Path(site, name) for name in entry.borrowed for site in sites]
        hashes = dict.fromkeys(storage.sha256(path) for path in borrowed if path.is_file())
        return f"{key}-{storage.digest(_described(facts), variables, list(hashes))}"

    def _problem(self, wheel: Path, entry: Entry) -> str:
        python = self._plan.target_python
        kinds = {"python", "platform"}
        if self._is_ready_for(python, entry):
            kinds |= {"torch", "symbol", "library"}
        verdict = Target(python, gpus=()).judge_wheel(wheel)
        return next((fault.problem for _, fault in verdict.faults if fault.kind in kinds), "")

    def _is_ready_for(self, python: Python, entry: Entry) -> bool:
        """Tell whether the target already has the libraries that the wheel would bring with it."""
        has_its_torch = not entry.torch or bool(
            python.torch and python.torch.version == entry.torch
        )
        return has_its_torch and "runtime-libraries" not in entry.workarounds

    def _publish(self, folder: Path, entry: Entry) -> None:
        context = self._context
        report = context.report
        verdict = Verdict(codes=entry.codes, checks=entry.checks, unchecked=entry.unchecked)
        place = context.output_dir / entry.file_name
        warn_if_other_archs(context.runner, place, entry.codes)
        report.artifacts.append(context.ledger.publish(folder / entry.file_name, place, verdict))
        report.workarounds |= entry.workarounds
        report.results["reused"] = "store"
        if entry.torch:
            report.toolchain["torch"] = entry.torch
        self._store.note_use(folder)
        context.runner.say(f"Nothing to build: {entry.file_name} is in {self._store.folder}.")
        for warning in entry.warnings:
            context.runner.warn(warning)


def _described(facts: ProjectFacts) -> dict[str, object]:
    """Return the facts with each patch's content in place of its path."""
    paths = facts.all_patches
    contents = [fingerprint.digest(path.read_bytes()) for path in paths if path.is_file()]
    versions = list(facts.sdist_patches)
    return asdict(facts) | {"patches": (contents, len(paths)), "sdist_patches": versions}


def _mentioned_variables(built: BuiltWheel) -> list[str]:
    """Return each word in a project's build files that may be the name of a variable."""
    names = set(built.facts.env)
    for pattern in _BUILD_FILES:
        for path in filter(Path.is_file, built.project.folder.rglob(pattern)):
            names.update(word.decode() for word in _MENTION.findall(path.read_bytes()))
    return sorted(names)


def _inputs(built: BuiltWheel) -> list[str]:
    """Return the files that the build's compiles and links have read, but for its own."""
    inputs = reuse.inputs_of_steps(Launcher(built.environment))
    paths = {os.path.realpath(path) for path in inputs.files} if inputs else set()
    return sorted(filter(os.path.isfile, paths))


def _borrowed(python: Python, inputs: list[str]) -> list[str]:
    """Return those inputs that are in the target's packages. The key covers torch and its CUDA."""
    sites = [f"{os.path.realpath(site)}/" for site in python.sites]
    names = [path.removeprefix(site) for path in inputs for site in sites if path.startswith(site)]
    return [name for name in names if not name.startswith(("torch/", "nvidia/"))]


def _outside(built: BuiltWheel, inputs: list[str]) -> list[str]:
    """Return those inputs that are neither a package's nor a tool's."""
    environment = built.environment
    tools = environment.toolchain
    folders = [
        *(storage.user_cache(), environment.work, tools.home, tools.cxx.path.resolve().parents[1]),
        built.plan.target_python.include,
        downloads.folder(),
        Path(protocol.__file__).parent,
    ]
    if environment.torch:
        folders.append(environment.torch.folder)
    known = (*_SYSTEM_FOLDERS, *(f"{os.path.realpath(folder)}/" for folder in folders))
    return [path for path in inputs if not path.startswith(known) and "-packages/" not in path]
