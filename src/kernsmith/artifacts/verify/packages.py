"""Judge whether a wheel or an installed package will load in a Python, without running any of it.

Each library is judged by the load policy. One that fails there may still be harmless, since Python
code can load libraries by hand, and may never import an optional module. Such a file is never
called sound: it is listed as unchecked, with the condition.
"""

from collections import ChainMap
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

from kernsmith.artifacts.binaries import binary, loader, wheelfile
from kernsmith.artifacts.binaries import elf as elves
from kernsmith.artifacts.binaries.binary import Binary
from kernsmith.artifacts.verify import distributions, gpu, loading
from kernsmith.artifacts.verify.distributions import PackageFiles
from kernsmith.artifacts.verify.faults import Fault
from kernsmith.artifacts.verify.loading import LoadPolicy, LoadResult
from kernsmith.artifacts.verify.python_code import PythonCode, module_name
from kernsmith.core import limits
from kernsmith.core.errors import CheckError, SettingError
from kernsmith.core.runtime import machine
from kernsmith.core.settings.projects import normal_name
from kernsmith.toolchain.python import requirements, torch_releases
from kernsmith.toolchain.python.interpreter import Python


@dataclass
class PackageResult:
    """What was found of one package. It will load if it has no fault and nothing is unchecked."""

    name: str
    version: str = ""
    faults: list[tuple[str, Fault]] = field(default_factory=list)  # With the file that has each.
    unchecked: dict[str, str] = field(default_factory=dict)  # Each excused file, and why.
    remarks: list[str] = field(default_factory=list)


class PackageChecker:
    """A Python that packages are judged against, with the GPUs that they must run on."""

    def __init__(self, python: Python, gpus: Sequence[machine.Gpu] | None = None) -> None:
        self.python = python
        self.gpus = machine.gpus() if gpus is None else gpus
        self.fresh = LoadPolicy(loader.inside(python, with_torch=False), python)

    @cached_property
    def after_torch(self) -> LoadPolicy:
        """The policy in a process that has imported torch."""
        return replace(self.fresh, process=loader.inside(self.python, with_torch=True))

    @cached_property
    def _installed(self) -> list[PackageFiles]:
        return distributions.installed(self.python.sites)

    @cached_property
    def installed_libraries(self) -> dict[str, Path]:
        """Every library of an installed package, by its file name."""
        return {path.name: path for files in self._installed for path in files.libraries.values()}

    def check_path(self, path: Path) -> list[PackageResult]:
        """Judge a wheel, a library, or a folder of either."""
        wheels = sorted(filter(Path.is_file, path.rglob("*.whl"))) if path.is_dir() else []
        if wheels or path.suffix == ".whl":
            return [self.check_wheel(wheel) for wheel in wheels or [path]]
        files = distributions.of_path(path.absolute())
        if not files.libraries:
            raise CheckError(f"{path} holds no shared library", "Name a .so or a wheel.")
        return [_PackageCheck(self, files).verdict()]

    def check_wheel(self, path: Path) -> PackageResult:
        """Judge a wheel's tags, and then its files as if it were installed."""
        wheel = wheelfile.read(path)
        with distributions.of_wheel(wheel, self.python.sites) as files:
            verdict = _PackageCheck(self, files).verdict()
        verdict.faults[:0] = [(path.name, fault) for fault in self._tag_faults(wheel)]
        return verdict

    def check_installed(self, names: Sequence[str] | None = None) -> list[PackageResult]:
        """Judge each installed package that has native code, or those of them with these names."""
        return [
            _PackageCheck(self, files).verdict()
            for files in self._installed
            if names is None or normal_name(files.name) in names
        ]

    def _tag_faults(self, wheel: wheelfile.Wheel) -> Iterator[Fault]:
        from packaging import tags

        version = self.python.version
        platforms = list(tags.platform_tags())
        accepted = set(self.python.tags())
        tag = min(wheel.tags, key=str)
        if not accepted & wheel.tags and tag.platform in (*platforms, "any"):
            yield Fault(
                "python", f"built for another Python: its tag is {tag}, and this is {version}"
            )
        elif not accepted & wheel.tags:
            problem = f"built for another platform: {tag.platform}, not {platforms[0]}"
            yield Fault("platform", problem)
        pythons = wheel.metadata.get("Requires-Python")
        if not requirements.allows_python(pythons, self.python.full_version):
            yield Fault(
                "python", f"it needs Python {pythons}, and this is {self.python.full_version}"
            )


class _PackageCheck:
    def __init__(self, checker: PackageChecker, files: PackageFiles) -> None:
        self.checker = checker
        self.python = checker.python
        self.files = files
        self.code = PythonCode(files.files, self._read_source)
        self.result = PackageResult(files.name, files.version)
        self.libraries: list[Binary] = []
        self._imports: dict[str, dict[str, bool]] = {}

    def verdict(self) -> PackageResult:
        for name, path in self.files.libraries.items():
            self._read_library(name, path)
        helpers = loading.helpers(self.libraries)
        entries = [library for library in self.libraries if library.name not in helpers]
        loads = [self._check(library) for library in entries or self.libraries]
        has_working_part = self._has_working_part(entries, loads, helpers)
        for load in loads:
            self._conclude(load, may_be_optional=has_working_part)
        self._check_gpus()
        if not self.result.faults:
            self._check_torch_requirement()
        return self.result

    def _has_working_part(
        self, entries: list[Binary], loads: list[LoadResult], helpers: set[str]
    ) -> bool:
        """Tell whether some library of the package loads. Only then can another pass for optional."""
        if any(not load.faults for load in loads):
            return True
        if any(entry.is_module or entry.elf.links_torch for entry in entries):
            return False
        # Among plain libraries, the one that others need may be the main one, and they its plugins.
        if any(fault.kind != "library" for load in loads for fault in load.faults):
            return False
        needed = (library for library in self.libraries if library.name in helpers)
        return any(not self._check(library).faults for library in needed)

    def _read_source(self, name: str) -> bytes:
        path = self.files.files[name]
        is_readable = path.is_file() and path.stat().st_size <= limits.METADATA_BYTES
        return path.read_bytes() if is_readable else b""

    def _fault(self, name: str, kind: str, problem: str) -> None:
        self.result.faults.append((name, Fault(kind, problem)))

    def _read_library(self, name: str, path: Path) -> None:
        """Keep a library that this Python could open, and find fault with a file that it can't."""
        built_for = loading.python_of_suffix(name)
        if built_for and not loading.has_module_suffix(name, self.python):
            own = [name.rpartition(".cpython-")[0] + suffix for suffix in self.python.suffixes]
            if not any(sibling in self.files.files for sibling in own):
                problem = (
                    f"built for another Python: {built_for}, and this is {self.python.version}"
                )
                self._fault(name, "python", problem)
            return
        if not path.is_file():
            self._fault(name, "library", "the file is missing")
            return
        if not elves.is_elf(path):
            with path.open("rb") as file:
                is_pointer = b"git-lfs" in file.read(100)
            if is_pointer:
                self._fault(name, "platform", "it is a git-lfs pointer, not a library")
            elif not path.name.startswith("lib"):  # A libfoo.so may be a linker script.
                self._fault(name, "platform", "it is not an ELF file")
            return
        try:
            library = Binary(name, elves.read(path, name))
            # Reading the GPU code of torch's and NVIDIA's own libraries would take a minute.
            if self.checker.gpus and not self.files.name.startswith(("nvidia", "cuda")):
                library = library if self.files.name == "torch" else binary.read(path, name)
        except CheckError as error:
            self._fault(name, "platform", error.message)
            return
        if library.elf.kind == "ET_DYN":
            self.libraries.append(library)

    def _reached(self, library: Binary) -> dict[str, bool]:
        """Return what importing the library's top-level package reaches, in order."""
        top = module_name(library.name).partition(".")[0]
        if top not in self._imports:
            self._imports[top] = self.code.imports_of(top)
        return self._imports[top]

    def _is_certainly_imported(self, library: Binary) -> bool:
        return "/" in library.name and self._reached(library).get(module_name(library.name), False)

    def _imported_before(self, library: Binary) -> list[str]:
        order = list(self._reached(library))
        name = module_name(library.name)
        return order[: order.index(name)] if name in order else order

    def _check(self, library: Binary) -> LoadResult:
        load = self.checker.fresh.check(library)
        if load.faults:
            load = self._after_earlier_imports(library).check(library)
        faults = [*self.checker.fresh.mismatches(library), *load.faults]
        problem = self._import_problem(library)
        if problem:
            faults.append(Fault("python", f"Python can't import it: {problem}"))
        return replace(load, faults=faults)

    def _after_earlier_imports(self, library: Binary) -> LoadPolicy:
        """Return the process as it is by the time that the package imports this library."""
        earlier = self._imported_before(library)
        # A user imports torch before a bare extension. Only the package's own order can be wrong.
        comes_first = self._is_certainly_imported(library) and not any(
            map(self.code.is_third_party, earlier)
        )
        has_torch = "torch" in earlier or (library.elf.links_torch and not comes_first)
        policy = self.checker.after_torch if has_torch else self.checker.fresh
        process = policy.process.fork()
        for sibling in self.libraries:
            if sibling.module_name in earlier and self._is_certainly_imported(sibling):
                process.preload(sibling.elf.path, is_global=False, is_known_good=False)
        return replace(policy, process=process)

    def _import_problem(self, library: Binary) -> str:
        if library.is_module or not loading.has_module_suffix(library.name, self.python):
            return ""
        is_named_as_module = bool(
            loading.python_of_suffix(library.name) or ".abi3." in library.name
        )
        problem = loading.wrong_init(library)
        if not problem and (is_named_as_module or not Path(library.name).name.startswith("lib")):
            problem = "it exports no PyInit function"
        if not problem or self._is_certainly_imported(library):
            return problem
        # torch.ops.load_library and ctypes open such a file without importing it.
        is_plain_library = not is_named_as_module and not library.elf.module_inits
        return "" if is_plain_library or self.code.loads_by_hand else problem

    def _conclude(self, load: LoadResult, *, may_be_optional: bool) -> None:
        if not load.faults:
            return
        library = load.library
        excuse = self._if_preloaded(load)
        if not excuse and may_be_optional:
            excuse = self._if_torch_is_global(library) or self._if_unused(load)
        if excuse:
            self.result.unchecked[library.name] = excuse
            return
        faults = load.faults
        if self.python.torch and not self.checker.after_torch.check(library).faults:
            problem = "it needs torch's libraries, but torch isn't imported before it"
            faults = [
                Fault("library", problem) if fault.kind == "torch" else fault for fault in faults
            ]
        self.result.faults += [(library.name, fault) for fault in faults]

    def _if_preloaded(self, load: LoadResult) -> str:
        """Return the condition under which it loads, if the package's code could bring it about."""
        library = load.library
        if any(fault.kind not in ("library", "symbol", "torch") for fault in load.faults):
            return ""
        process = self.checker.after_torch.process.fork()
        own = {sibling.elf.path.name: sibling.elf.path for sibling in self.libraries}
        if self.code.loads_by_hand:
            process.by_hand = ChainMap(own, self.checker.installed_libraries)
            process.global_scope += [sibling.elf for sibling in self.libraries]
        elif not library.is_module or any(
            map(self.code.is_third_party, self._imported_before(library))
        ):
            if not own.keys().isdisjoint(load.unresolved.libraries):
                return ""  # Another package wouldn't load this one's libraries.
            process.by_hand = self.checker.installed_libraries
        else:
            return ""
        if replace(self.checker.fresh, process=process).check(library).faults:
            return ""
        lacking = load.unresolved.libraries or [f"what defines {load.unresolved.symbols[0]}"]
        return f"it loads only if {', '.join(lacking)} is loaded before it"

    def _if_torch_is_global(self, library: Binary) -> str:
        """Return the condition for a module that takes torch's symbols without linking torch.

        No Python file names it, so compiled code imports it, and what that does first can't be read.
        """
        name = library.module_name.rpartition(".")[2]
        if not self.python.torch or not library.is_module or self.code.mentions(name):
            return ""
        process = self.checker.after_torch.process.fork()
        process.global_scope += process.loaded.values()
        if replace(self.checker.fresh, process=process).check(library).faults:
            return ""
        return "it loads only if torch's libraries are opened with RTLD_GLOBAL before it"

    def _if_unused(self, load: LoadResult) -> str:
        """Return why it won't load, if the package may well work without it."""
        library = load.library
        kinds = {fault.kind for fault in load.faults}
        if library.is_module or "python" in kinds:
            name = library.module_name.rpartition(".")[2]
            is_optional = "/" in library.name and kinds == {"library"} and self.code.mentions(name)
            is_optional = is_optional and not self._is_certainly_imported(library)
        else:
            is_optional = not library.elf.links_torch or kinds == {"library"}
        return f"it seems optional, and won't load: {load.faults[0].problem}" if is_optional else ""

    def _check_gpus(self) -> None:
        with_code = [library for library in self.libraries if library.units]
        for card in {card.capability: card for card in self.checker.gpus}.values():
            problems = [gpu.problem(library, card) for library in with_code]
            if problems and all(problems):
                self._fault(self.files.name, "gpu", problems[0])

    def _check_torch_requirement(self) -> None:
        """Go by the metadata: every symbol may resolve, though a class has another layout."""
        torch = self.python.torch
        try:
            bounds = requirements.torch_bounds(self.files.requires, self.python.full_version)
        except SettingError:
            return
        if not torch or torch_releases.allows(bounds, torch.version):
            return
        pinned = requirements.pinned_torch(self.files.requires)
        calls_torch = any(library.elf.calls_torch for library in self.libraries)
        if calls_torch and pinned not in ("", str(torch.release)):
            problem = f"built for another torch: {pinned}, and this is {torch}"
            self._fault(self.files.name, "torch", problem)
        else:
            self.result.remarks.append(f"it requires torch{bounds}, and this is {torch}")
