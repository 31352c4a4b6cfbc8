"""Tell whether an environment's packages will work: their libraries load, and ours import."""

import os
import re
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path

from kernsmith import __version__, probes
from kernsmith.artifacts.binaries import contents, loader
from kernsmith.artifacts.record import BuildRecord
from kernsmith.artifacts.verify.faults import Fault
from kernsmith.artifacts.verify.import_check import STRAY_NAMES
from kernsmith.artifacts.verify.imports import ImportResult, excused_for_good
from kernsmith.artifacts.verify.packages import PackageChecker
from kernsmith.builds.context import BuildContext
from kernsmith.builds.installer.stage import own_sites
from kernsmith.builds.wheels.options import ThirdPartyOptions
from kernsmith.core import arch, fingerprint
from kernsmith.core.errors import CheckError
from kernsmith.core.fingerprint import Memo
from kernsmith.core.runtime import machine, process, storage
from kernsmith.core.runtime.diagnose import CommandError
from kernsmith.core.runtime.process import Command
from kernsmith.core.settings.indexes import local_path
from kernsmith.core.settings.projects import normal_name
from kernsmith.toolchain.python import direct_url
from kernsmith.toolchain.python.installed import Installed, packages_in
from kernsmith.toolchain.python.interpreter import Python

_LIBRARY = re.compile(r"\.so(\.[\d.]+)?$")


def is_built_here(package: Installed) -> bool:
    """Tell whether kernsmith has built a package."""
    return bool(package.origin or BuildRecord.of_installed(package))


class EnvironmentChecker:
    """Checks the packages of the stage or of the target, for the GPUs that --arch names."""

    def __init__(self, context: BuildContext, options: ThirdPartyOptions) -> None:
        self._context = context
        self._runner = context.runner
        self._options = options
        self.gpus = _gpus(options)

    def faults(self, python: Python, names: Iterable[str]) -> dict[str, Fault]:
        """Return the first fault of each of these packages that has one, without running any."""
        # Every other judgement loads torch and NVIDIA's libraries anyway.
        names = [
            name for name in names if name != "torch" and not name.startswith(("nvidia-", "triton"))
        ]
        verdicts = PackageChecker(python, self.gpus).check_installed(names) if names else []
        faults = {normal_name(each.name): each.faults[0][1] for each in verdicts if each.faults}
        for name, fault in faults.items():
            if fault.fix:  # No other build of it would do better.
                raise CheckError(f"{name} won't load: {fault.problem}", fault.fix)
        return faults

    def import_errors(
        self, python: Python, packages: Iterable[Installed], preloaded: Command | None = None
    ) -> dict[str, CommandError]:
        """Import these packages in one process, and return the error of each that fails.

        `preloaded` is that Python, under -I and with torch imported.
        """
        owners = {name: package.name for package in packages for name in _modules_of(package)}
        if not owners:
            return {}
        request = self._context.work / "imports.json"
        storage.write_json(request, {"names": list(owners)})
        isolated = preloaded or process.program(python.executable)["-I"]
        command = isolated[probes.path("import_installed.py"), request]
        self._runner.run("Import what was built", command.with_cwd(self._context.work))
        errors = {}
        for name, fields in storage.read_json(request).items():
            result = ImportResult(**fields)
            if excuse := self._excuse(result):
                self._runner.say(f"not checked: import {name}: {excuse}")
            else:
                errors[owners[name]] = result.as_error(f"`import {name}` fails", python.sites)
        return errors

    def _excuse(self, result: ImportResult) -> str:
        module = result.missing_module.partition(".")[0]
        missing = module or result.missing_library or result.missing_symbol
        if missing and loader.matching(*self._options.provided)(missing):
            return f"it needs {missing} from its host"
        if (
            module
            and getattr(self._options, "no_deps", False)
            and not getattr(self._options, "repair", False)
        ):
            return f"it needs {module}, and --no-deps installs nothing else"
        return "it needs a GPU" if result.needs_gpu and not machine.gpus() else ""

    def require_own_files(
        self, new: Mapping[str, Installed], kept: Mapping[str, Installed]
    ) -> None:
        """Refuse a package that would overwrite another's GPU code. Warn of any other that overwrites."""
        owners: dict[str, tuple[Installed, str]] = {}
        clashes: dict[tuple[Installed, Installed], str] = {}
        for package in (*kept.values(), *new.values()):
            for path, digest in package.hashes().items():
                owner, theirs = owners.setdefault(path, (package, digest))
                if theirs != digest and digest and theirs and package.name in new:
                    clashes.setdefault((owner, package), path)
        for (first, second), path in clashes.items():
            problem = f"{first.name} and {second.name} both own {path}"
            for_gpu = [each.name for each in (first, second) if _is_for_gpu(each)]
            if len(for_gpu) == 1:
                [other] = {first.name, second.name}.difference(for_gpu)
                raise CheckError(
                    f"{problem}, so the one for the GPU may be overwritten",
                    f"Keep {for_gpu[0]}: uninstall {other}, and list it in a file for --excludes.",
                )
            self._runner.warn(f"{problem}, so one overwrites the other")

    def _memo(self, target: Python) -> Memo:
        infos = [package.info for package in packages_in(own_sites(target)).values()]
        return Memo(
            self._context.work / "sound.memo",
            (
                __version__,
                target.executable,
                self.gpus,
                self._options.provided,
                os.environ.get("LD_LIBRARY_PATH"),
            ),
            [(info.name, fingerprint.signature(info)[1:2]) for info in infos],
        )

    def known_sound(self, target: Python) -> set[str]:
        """Return the packages that have passed the checks, if nothing has changed since."""
        remembered = self._memo(target).recall()
        files = remembered.result["files"] if remembered else {}
        is_same = all(fingerprint.signature(path)[:2] == files[path] for path in files)
        return set(remembered.result["names"]) if remembered and is_same else set()

    def remember_sound(self, target: Python, names: Collection[str]) -> None:
        """Note that these packages of the target have just passed."""
        files = {}
        for name, package in packages_in(own_sites(target)).items():
            paths = package.hashes() if name in names else {}
            is_ours = name in names and is_built_here(package)
            for path in paths if is_ours else filter(_LIBRARY.search, paths):
                place = os.path.join(package.info.parent, path)
                files[place] = fingerprint.signature(place)[:2]
        self._memo(target).remember(names=sorted(names), files=files)


def _gpus(options: ThirdPartyOptions) -> list[machine.Gpu]:
    """Return the GPUs to run on: those of --arch, with the newest driver, or else those here."""
    asked = options.arch or ""
    if options.rocm or not re.search(r"\d", asked):
        return list(machine.gpus())
    driver = str(max(machine.DRIVER_FOR_CUDA.values()))
    return [machine.Gpu("GPU", target.number, driver) for target in arch.parse(asked)]


def _is_for_gpu(package: Installed) -> bool:
    if re.search(r"-(gpu|cuda\w*|cu\d+|rocm)$", package.name):
        return True
    paths = (package.info.parent / path for path in filter(_LIBRARY.search, package.hashes()))
    return any(contents.codes(contents.inspect(path)) for path in paths if path.is_file())


def _modules_of(package: Installed) -> list[str]:
    """Return the top-level names to import, but for those that its wheel's own check has excused."""
    url, is_editable = direct_url.read(package.info)
    paths = [path for path in package.hashes() if not path.startswith(("..", "_"))]
    names = [path.partition("/")[0] for path in paths if path.partition("/")[2] == "__init__.py"]
    names += [
        path.partition(".")[0]
        for path in paths
        if "/" not in path and path.endswith((".py", ".so")) and not path.startswith("lib")
    ]
    if is_editable:  # Its files are elsewhere.
        names += _editable_modules(package, local_path(url))
    excused = excused_for_good(package.origin.get("unchecked", ()))
    wanted = (name for name in dict.fromkeys(names) if name.isidentifier() and name not in excused)
    return [name for name in wanted if not STRAY_NAMES.fullmatch(name)]


def _editable_modules(package: Installed, project: Path) -> list[str]:
    listed = package.info / "top_level.txt"  # Only setuptools writes that.
    if listed.is_file():
        return listed.read_text().split()
    own = package.name.replace("-", "_")
    names = [init.parent.name for init in project.glob("src/*/__init__.py")]
    places = (
        f"{root}{own}{end}" for root in ("", "src/", "python/") for end in ("/__init__.py", ".py")
    )
    return [*names, *([own] if any((project / place).is_file() for place in places) else [])]
