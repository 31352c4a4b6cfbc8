"""The protocol that every toolchain follows."""

import os
import shutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from kernsmith.core.arch import Arch, Version
from kernsmith.core.runtime import process, storage
from kernsmith.core.runtime.process import Command
from kernsmith.core.runtime.runner import Runner
from kernsmith.core.settings.options import DEFAULT, Options, SettingSource
from kernsmith.toolchain.host import Compiler, file_identity
from kernsmith.toolchain.python.interpreter import Python, Torch
from kernsmith.toolchain.python.torch_choice import TorchConstraints
from kernsmith.toolchain.tools.uv import Uv

PathFormatter = Callable[[Path], str]  # Writes a path as the command line should have it.


@dataclass(frozen=True, kw_only=True)
class Toolchain:
    """The host's compilers, which is all that a C library needs. Each subclass adds a GPU compiler.

    So the methods here are the answers for a build with no GPU code, and `program` is the C++ compiler.
    """

    cc: Compiler
    cxx: Compiler
    program: Path
    version: str
    home: Path
    archs: Sequence[Arch] = ()  # NVIDIA's.
    arch_names: Sequence[str] = ()  # Any vendor's, as users write them.
    arch_source: SettingSource = DEFAULT
    cuda: Version | None = None
    private: Path | None = None  # A copy of `home`, with the headers and libraries that it lacks.

    kind = "host"  # Also the key of a target's flags for this compiler.

    @cached_property
    def host_identity(self) -> str:
        """All that shapes a host object but shows on no command line, as WHAT:WHERE."""
        binutils = [file_identity(Path(shutil.which(name) or name)) for name in ("as", "ld")]
        what = storage.digest(self.cc.identity, self.cxx.identity, binutils)
        return f"{what}:{storage.digest(self.cc.search_path, self.cxx.search_path)}"

    @cached_property
    def identity(self) -> str:
        """All that shapes any object but shows on no command line, as WHAT:WHERE."""
        host, _, where = self.host_identity.partition(":")
        what = storage.digest(host, self.version, file_identity(self.program), self.own_flags())
        return f"{what}:{storage.digest(where, self.home)}"

    @property
    def codes(self) -> list[str]:
        """The device code that a binary must hold, as far as its format can be read."""
        return []

    def own_flags(self) -> list[str]:
        """Return what kernsmith's settings add to each command of the device compiler."""
        return []

    def device_link(self) -> Command:
        """Return the command that joins relocatable device code."""
        raise NotImplementedError

    def compilers_to_wrap(self, folder: Path) -> dict[Path, Path]:
        """Return each script that must stand in for a compiler, and that compiler.

        `folder` comes first on PATH. A device compiler may also be sought in its own toolkit.
        """
        wrappers = {folder / "cc": self.cc.path, folder / "c++": self.cxx.path}
        if self.cxx.gcc:
            wrappers |= {folder / "gcc": self.cc.path, folder / "g++": self.cxx.path}
        return wrappers

    def check_available(self, runner: Runner, uv: Uv) -> None:
        """Refuse what is neither installed nor downloadable."""

    def provide(self, runner: Runner, uv: Uv) -> "Toolchain":
        """Download what isn't installed, and return the toolchain as it then is."""
        return self

    def completed(self, runner: Runner, home: Path, sites: Sequence[Path]) -> "Toolchain":
        """Return it with all that torch and CMake look for, if need be in a private `home`."""
        return self

    def restricted_to(self, archs: Sequence[Arch]) -> "Toolchain":
        """Return the toolchain for only some of the build's archs."""
        return self

    def choose_torch(
        self, runner: Runner, options: Options, python: Python, constraints: TorchConstraints
    ) -> Torch | Version | None:
        """Return the torch to build against. A vendor's comes with the vendor's Python."""
        if not python.torch:
            runner.missing(f"{python} has no torch", f"Name {self.kind}'s Python with --python.")
        return python.torch

    def device_compiler(self, flags: Sequence[str] = (), *, for_torch: bool = False) -> Command:
        """Return the command for position-independent device code, with general `flags`."""
        return process.program(self.program)[flags]

    def device_define(self, define: str) -> str:
        """Return the flag that gives the device compiler a define, as the host's would see it."""
        return f"-D{define}"

    def check_path(self, path: str, *, is_absolute: bool = False) -> None:
        """Refuse a path that the device compiler would misread."""

    def header_flags(self, spell: PathFormatter, *, is_device: bool, for_torch: bool) -> list[str]:
        """Return the flags with which a compile finds the toolkit's headers."""
        return []

    def linker(self, *, for_torch: bool) -> Path:
        """Return the program that links a file with device code."""
        return self.cxx.path

    def link_flags(self, *, is_strict: bool, keeps_symbols: bool) -> list[str]:
        """Return the flags for such a link. A strict one allows no undefined symbol."""
        return []

    def runtime(self, *, for_torch: bool) -> tuple[list[Path], list[str]]:
        """Return the folders and the libraries that such a link ends with."""
        return [], []

    def env(self) -> dict[str, str]:
        """Return the variables that lead someone else's build to this toolchain and its archs."""
        return {"CC": str(self.cc.path), "CXX": str(self.cxx.path)}

    def cmake_defines(self) -> dict[str, str]:
        """Return the defines that lead a CMake project to this toolchain and its archs."""
        return {}

    def library_path(self) -> list[Path]:
        """Return the folders that its libraries need on LD_LIBRARY_PATH on this machine."""
        return []

    def loader_env(self, folders: Sequence[Path] = ()) -> dict[str, str]:
        """Return the variables under which its libraries load, with `folders` searched first."""
        known = [*folders, os.environ.get("LD_LIBRARY_PATH", ""), *self.library_path()]
        return {"LD_LIBRARY_PATH": os.pathsep.join(filter(None, map(str, known)))}


def host_only(cc: Compiler, cxx: Compiler) -> Toolchain:
    """Return a toolchain with no device compiler."""
    return Toolchain(cc=cc, cxx=cxx, program=cxx.path, version=cxx.version, home=cxx.path.parent)
