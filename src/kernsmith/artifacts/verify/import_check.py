"""Try wheels as their user will: alone with their declared dependencies, far from the build."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from kernsmith.artifacts.binaries import binary, contents, loader
from kernsmith.artifacts.binaries.binary import Binary
from kernsmith.artifacts.binaries.elf import is_torch_library
from kernsmith.artifacts.binaries.wheelfile import Wheel
from kernsmith.artifacts.record import BuildRecord
from kernsmith.artifacts.verify import faults, imports, loading
from kernsmith.artifacts.verify.checks import CheckResult
from kernsmith.artifacts.verify.imports import ImportResult
from kernsmith.artifacts.verify.loading import LoadPolicy, LoadResult
from kernsmith.artifacts.verify.python_code import module_name
from kernsmith.core.errors import CheckError
from kernsmith.core.runtime import machine, storage, threads
from kernsmith.toolchain.environment import BuildEnvironment
from kernsmith.toolchain.python import (
    clean_site,
    installed,
    interpreter,
    requirements,
    torch_releases,
)
from kernsmith.toolchain.python.interpreter import Python
from kernsmith.toolchain.python.virtualenv import Venv, VenvContents
from kernsmith.toolchain.tools.uv import Uv

_SYSTEM_LIBRARY = re.compile(r"/(usr/)?lib(64)?/([\w-]+-linux-gnu/)?[^/]+")
# What a careless setup.py packs beside the package. Nobody imports these from the wheel.
STRAY_NAMES = re.compile(r"tests?|testing|examples?|benchmarks?|docs?|scripts|setup|conftest")


@dataclass(frozen=True)
class ImportCheck:
    """Wheels that are installed in a virtualenv of their own, with links to their dependencies."""

    environment: BuildEnvironment
    python: Python
    wheels: Sequence[Wheel]
    venv: Venv
    libraries: Sequence[Binary]
    lacking: list[str]  # The dependencies that can't be had.
    unbuilt: list[str]  # Those that the same command has yet to build, as in a cycle.

    @classmethod
    def set_up(
        cls, environment: BuildEnvironment, python: Python, wheels: Sequence[Wheel]
    ) -> "ImportCheck":
        """Install the wheels, and find or download what they require."""
        # A plain folder won't do: a package may ask sysconfig where its dependencies are.
        uv = Uv(environment.work, offline=True)
        venv = Venv(storage.emptied(environment.work / "trial"), python.version, uv, python)
        venv.create(environment.runner)
        site = venv.packages
        # With --target, a wheel's programs and data lie there too, and so are checked.
        install = uv.command["pip", "install", "--no-deps"]
        install = install["--no-cache", "--python", python.executable, "--target", site]
        environment.runner.run(
            "Install the wheels alone", install[[wheel.path for wheel in wheels]]
        )
        libraries = [
            library
            for library in contents.inspect(site)
            if library.elf.kind in ("ET_DYN", "ET_EXEC")
        ]

        needs = [need for wheel in wheels for need in wheel.metadata.requires]
        sites = [site, *environment.sites, *environment.library_sites, *map(Path, python.sites)]
        is_complete = environment.options.target_is_complete
        if is_complete:
            sites[1:1] = map(Path, environment.target_sites)
        if python.torch and not python.torch.is_the_one(environment.options.torch):
            python = replace(python, torch=None)
            sites = [site]
        wanted = _added_needs(wheels) if is_complete else needs
        absent = clean_site.link_requirements(wanted, python, sites, None)
        if absent:
            python = _with_downloads(environment, python, absent)
            sites.append(python.packages)
        lacking = clean_site.link_requirements(needs, python, sites, site)
        needs_torch = any(map(requirements.is_torch, needs))
        if python.torch and needs_torch:  # Even a torch of the wrong version tells more than none.
            clean_site.link_requirements(["torch"], python, sites, site)
            clean_site.link(python.torch.folder, site / "torch")
        if not (site / "torch").exists():
            python = replace(python, torch=None)
        staged = installed.packages_in(environment.target_sites)
        names = staged.keys() & map(requirements.name_of, needs)
        unbuilt = sorted(name for name in names if staged[name].stub_key)
        return cls(environment, python, wheels, venv, libraries, lacking, unbuilt)

    @cached_property
    def site(self) -> Path:
        """The folder that holds the wheels and their dependencies."""
        return self.venv.packages

    def run(self, provided: Sequence[str]) -> CheckResult:
        """Check that every top-level name and native module imports, and every library resolves."""
        verdict = CheckResult(unchecked=[f"{need} can't be had here" for need in self.lacking])
        for library in self.libraries:
            if problem := loading.wrong_init(library):
                raise CheckError(
                    f"Python can't import {library.name}: {problem}",
                    "Make the module's name in its source agree with its file's.",
                )
        modules = [
            library.module_name
            for library in self.libraries
            if library.is_module and loading.has_module_suffix(library.name, self.python)
        ]
        parents = self._parent_packages(modules)
        tops = [*self._top_level_names(verdict), *parents]
        with threads.Pool[str, loader.Loader]() as meanwhile:
            meanwhile.start("torch", lambda: loader.inside(self.python, with_torch=True))
            results = imports.try_each(
                self.environment.runner,
                self.venv,
                list(dict.fromkeys([*tops, *modules])),
                after_torch=[*parents, *modules] if self.python.torch else [],
                env=self.environment.toolchain.loader_env(),
            )
            _, process = meanwhile.next_ended()
        mapped = {path for name in tops if name not in modules for path in results[name].mapped}
        from_toolkit = self._resolve_libraries(process, mapped, provided, verdict)
        for name, result in results.items():
            self._conclude(name, result, [*provided, *from_toolkit], verdict)
        return verdict

    def _parent_packages(self, modules: Sequence[str]) -> list[str]:
        """Return the dependencies' packages that the wheels put one of these modules in."""
        tops = {module.partition(".")[0] for module in modules}
        # Only a dependency's files are links.
        return sorted(name for name in tops if (self.site / name / "__init__.py").is_symlink())

    def _top_level_names(self, verdict: CheckResult) -> list[str]:
        names = set()
        for wheel in self.wheels:
            for path in map(binary.installed_name, wheel.files):
                if re.fullmatch(r"\w+(/__init__)?\.py", path):
                    names.add(module_name(path))
        strays = sorted(filter(STRAY_NAMES.fullmatch, names))
        verdict.unchecked += [f"import {name}: it seems no part of the package" for name in strays]
        return sorted(names.difference(strays))

    def _is_installed_here(self, path: Path) -> bool:
        """Tell whether a file belongs to the wheels or to their dependencies."""
        return any(map(path.resolve().is_relative_to, self._homes))

    @cached_property
    def _homes(self) -> set[Path]:
        return {self.site.resolve(), *(entry.resolve().parent for entry in self.site.iterdir())}

    def _resolve_libraries(
        self,
        process: loader.Loader,
        mapped: set[str],
        provided: Sequence[str],
        verdict: CheckResult,
    ) -> list[str]:
        """Resolve each library. Return the toolkit's that the wheels need and don't bring."""
        with_python = set(process.loaded.values())
        process.folders = ()
        process.trusts_absolute_paths = self.environment.options.target_is_complete
        # What the package loads by hand counts, unless the build machine lent it.
        own = {str(library.elf.path.resolve()) for library in self.libraries}
        for path in map(Path, sorted(filter(os.path.isfile, mapped))):
            if self._is_installed_here(path) and not is_torch_library(path.name):
                process.preload(path, is_global=True, is_known_good=str(path) not in own)

        policy = LoadPolicy(process, self.python, [*loader.DRIVER, *provided])
        helpers = loading.helpers(self.libraries)
        from_toolkit = []
        for library in self.libraries:
            load = policy.check(library)
            if load.faults and library.name in helpers:
                continue
            brought = [elf for elf in load.unresolved.loaded if elf not in with_python]
            lent = [
                elf.soname
                for elf in brought
                if not self._is_installed_here(elf.path)
                and not _SYSTEM_LIBRARY.fullmatch(str(elf.path))
            ]
            lent += [name for name in load.unresolved.libraries if re.match(faults.RUNTIME, name)]
            lent = [name for name in lent if not loader.matching(*policy.provided)(name)]
            self._require_loading(load, lent, verdict)
            from_toolkit += lent
        if self.libraries:
            verdict.checks.append("symbols")
        verdict.consulted |= process.consulted
        return from_toolkit

    def _require_loading(self, load: LoadResult, lent: list[str], verdict: CheckResult) -> None:
        library = load.library
        for name in lent if not self.lacking else ():
            verdict.warnings.append(
                f"{library.name} needs {name}, which the wheel neither holds nor requires"
            )
        missing = load.unresolved.libraries
        own = {Path(other.name).name for other in self.libraries}
        may_be_lacking = bool(self.lacking) and own.isdisjoint(missing)
        needs_absent_torch = not self.python.torch and library.elf.calls_torch
        if (missing and (may_be_lacking or set(missing) <= set(lent))) or (
            load.unresolved and may_be_lacking and needs_absent_torch
        ):
            verdict.unchecked.append(f"the symbols of {library.name}")
        else:
            load.require()

    def _conclude(
        self, name: str, result: ImportResult, provided: Sequence[str], verdict: CheckResult
    ) -> None:
        if not result.error:
            verdict.checks.append(f"import {name}")
            return
        excuse = self._excuse(result, provided)
        error = result.as_error(
            f"`import {name}` fails with only the wheel's dependencies", [self.site]
        )
        if excuse:
            verdict.unchecked.append(imports.excused(name, excuse))
        elif self._is_packed_by_accident(name):
            verdict.unchecked.append(f"import {name}: it seems no part of the package")
            verdict.warnings.append(
                f"{error.message}. It is pure Python, and seems packed by accident"
            )
        else:
            raise error

    def _is_packed_by_accident(self, name: str) -> bool:
        """Tell whether a folder holds no library, while another bears the project's name.

        That is what a careless find_packages() gives. A lone module is packed only if it is named.
        """
        if not (self.site / name).is_dir():
            return False
        tops = {
            re.split(r"[/.]", binary.installed_name(path))[0]
            for wheel in self.wheels
            for path in wheel.files
            if path.endswith((".py", ".so"))
        }
        own = {top for top in tops if any(_may_provide(wheel.name, top) for wheel in self.wheels)}
        native = {re.split(r"[/.]", library.name)[0] for library in self.libraries}
        return bool(own & native) and name in tops - own - native

    def _excuse(self, result: ImportResult, provided: Sequence[str]) -> str:
        """Say why a failed import tells nothing against the wheel, or return ""."""
        missing = result.missing_module.partition(".")[0] or result.missing_library
        if loader.matching(*provided)(missing or result.missing_symbol or "?"):
            return f"it needs {missing or result.missing_symbol} from its host"
        if re.match("cu[A-Z]", result.missing_symbol) and not machine.gpus():
            return f"it needs {result.missing_symbol} from a driver"
        if missing and self.unbuilt:
            return f"it needs {missing}"
        if result.missing_module:
            is_lacking = any(_may_provide(need, missing) for need in self.lacking)
            is_present = (self.site / missing).exists()
            return f"it needs {missing}" if is_lacking and not is_present else ""
        if missing and self.lacking and not any(self.site.glob(f"*/**/{missing}")):
            return f"it needs {missing}"
        return "it needs a GPU" if result.needs_gpu and not machine.gpus() else ""


def _added_needs(wheels: Sequence[Wheel]) -> list[str]:
    """Return what kernsmith has made wheels require, which uv hasn't put beside them."""
    needs = []
    for wheel in wheels:
        if record := BuildRecord.of(wheel):
            needs += record.added_to(wheel.metadata.requires)
    return requirements.without_torch(needs)


def _may_provide(requirement: str, module: str) -> bool:
    """Tell whether a module is named like a package, as cv2 is not, but yaml and nccl are."""
    name = requirements.name_of(requirement).replace("-", "")
    module = module.lower().replace("_", "")
    return module in name or name in module


def _with_downloads(environment: BuildEnvironment, python: Python, needs: list[str]) -> Python:
    """Return a Python whose own packages are those of `needs` that can be had."""
    options = environment.options
    cuda = environment.toolchain.cuda
    if python.torch:
        needs = requirements.without_torch(needs)
    elif any(map(requirements.is_torch, needs)):
        bounds = requirements.torch_bounds(needs, python.full_version)
        release = options.torch or (cuda and torch_releases.best(cuda, python.version, bounds))
        if release:
            needs = [*needs, f"torch=={release}.*"]
    venv = Venv.choose(environment.work / "dependencies", Uv.of(options), python)
    sites = python.sites if options.offline else ()
    venv.fill(environment.runner, VenvContents((), needs, sites, leaves_torch=bool(python.torch)))
    torch = python.torch
    if not torch and not options.offline:
        torch = interpreter.describe(venv.python).torch
    return replace(python, packages=venv.packages, torch=torch)
