"""The workarounds that change a finished wheel, so that it loads where it is installed."""

import os
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from kernsmith.artifacts.binaries import binary, loader
from kernsmith.artifacts.binaries.binary import Binary
from kernsmith.artifacts.binaries.wheelfile import Wheel
from kernsmith.artifacts.verify.python_code import PythonCode
from kernsmith.builds.workarounds import cuda_libraries, header_packages, toolkit_folder
from kernsmith.builds.workarounds.base import announce
from kernsmith.builds.workarounds.build_tools import LAST_WITH_PKG_RESOURCES
from kernsmith.builds.workarounds.header_packages import SuppliedPackage
from kernsmith.builds.workarounds.known_modules import PACKAGE_FOR_MODULE
from kernsmith.toolchain.environment import BuildEnvironment
from kernsmith.toolchain.python import requirements
from kernsmith.toolchain.python.virtualenv import Venv, VenvContents
from kernsmith.toolchain.tools.uv import Uv


@dataclass
class WheelFixes:
    """What one wheel must require, and which of its libraries must look elsewhere."""

    environment: BuildEnvironment
    requires: list[str] = field(default_factory=list)
    runpaths: dict[str, list[str]] = field(default_factory=dict)  # By the library's name.
    bundled: dict[str, Path] = field(default_factory=dict)  # Files to add, by their name in it.
    edited: Mapping[bytes, bytes] = field(default_factory=dict)  # As `BuiltWheel` has it.

    def require_pkg_resources(self, code: PythonCode) -> None:
        """Require a setuptools that has pkg_resources, if importing the package imports that."""
        if code.mentions("pkg_resources") and code.certain_imports() & {"pkg_resources"}:
            self.requires.append(LAST_WITH_PKG_RESOURCES)
            reason = f"The package imports pkg_resources, so it requires {LAST_WITH_PKG_RESOURCES}."
            announce(self.environment.runner, "pkg-resources", reason)

    def require_if_imported(self, wheel: Wheel, packages: Sequence[str]) -> None:
        """Require each of these packages that the wheel imports, and doesn't declare."""
        declared = set(map(requirements.name_of, wheel.metadata.requires))
        imported = PythonCode.of_wheel(wheel).certain_imports()
        for name in packages:
            if name in imported and name not in declared:
                self.requires.append(name)
                self.environment.runner.say(
                    f"The package imports {name}, so its wheel requires it."
                )

    def require_known_packages(self, wheel: Wheel, missing: str) -> bool:
        """Require the well-known packages that it imports undeclared. Return whether `missing` is one."""
        imported = {name.partition(".")[0] for name in PythonCode.of_wheel(wheel).certain_imports()}
        declared = set(map(requirements.name_of, [*wheel.metadata.requires, *self.requires]))
        known = (PACKAGE_FOR_MODULE.get(module) for module in sorted({*imported, missing}))
        packages = [package for package in known if package and package not in declared]
        if PACKAGE_FOR_MODULE.get(missing) not in packages:
            return False
        self.requires += packages
        reason = (
            f"The package imports {', '.join(packages)} undeclared, so its wheel requires that."
        )
        announce(self.environment.runner, "undeclared-packages", reason)
        return True

    def require_cuda_libraries(self, wheel: Wheel, libraries: Sequence[Binary]) -> None:
        """Require and find each of NVIDIA's libraries that neither torch nor the wheel brings."""
        environment = self.environment
        cuda = environment.toolchain.cuda
        brought = {Path(library.name).name for library in libraries}
        uses_torch = any(map(requirements.is_torch, wheel.metadata.requires))
        if environment.torch and (
            uses_torch or any(library.elf.links_torch for library in libraries)
        ):
            brought |= {path.name for path in environment.sites[0].glob("nvidia/*/lib/*.so*")}
        is_provided = loader.matching(*environment.options.provided)
        for library in libraries:
            for soname in library.elf.needed:
                known = cuda_libraries.with_soname(soname)
                if not cuda or not known or soname in brought or is_provided(soname):
                    continue
                requirement = known.requirement(cuda, soname)
                self._look_in(library, known.folder(cuda))
                if requirement not in self.requires:
                    self.requires.append(requirement)
                    reason = (
                        f"The wheel needs {soname}, so it requires {requirement} and looks there."
                    )
                    announce(environment.runner, "runtime-libraries", reason)

    def bundle_supplied(
        self, wheel: Wheel, libraries: Sequence[Binary], supplied: Sequence[SuppliedPackage]
    ) -> None:
        """Put each library that kernsmith has supplied in the wheel: its user won't have it either."""
        folder = f"{wheel.name.replace('-', '_')}.libs"
        for library in libraries:
            if needed := header_packages.needed_by(library.elf.needed, supplied):
                self.bundled |= {f"{folder}/{path.name}": path for path in needed}
                self._look_in(library, folder)

    def _look_in(self, library: Binary, folder: str) -> None:
        """Add a folder of site-packages to a library's RUNPATH."""
        home = os.path.dirname(binary.installed_name(library.name)) or "."
        own = library.elf.runpath or library.elf.rpath
        entry = f"$ORIGIN/{os.path.relpath(folder, home)}"
        self.runpaths.setdefault(library.name, list(own)).append(entry)

    def apply(self, unpacked: Path) -> None:
        """Add and restore files in the unpacked wheel, and write its new RUNPATHs with patchelf."""
        for name, path in self.bundled.items():
            (unpacked / name).parent.mkdir(exist_ok=True)
            shutil.copy(path, unpacked / name)
        toolkit_folder.restore_in(unpacked, self.edited)
        if not self.runpaths:
            return
        environment = self.environment
        venv = Venv.choose(environment.work / "patchelf", Uv.of(environment.options), None)
        venv.fill(environment.runner, VenvContents(["patchelf"]))
        for name, entries in self.runpaths.items():
            # An entry in the work folder would hide the wheel's faults here, and help nowhere else.
            kept = [
                entry
                for entry in dict.fromkeys(entries)
                if not entry.startswith(str(environment.work))
            ]
            command = venv.program("patchelf")["--set-rpath", ":".join(kept), unpacked / name]
            environment.runner.run(f"Set the RUNPATH of {name}", command)
