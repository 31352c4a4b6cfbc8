"""The compile and link commands of declared targets."""

import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from kernsmith.builds.targets.target import (
    CUDA_LIBRARY,
    EXECUTABLE,
    TORCH_EXTENSION,
    LinkFlag,
    Target,
)
from kernsmith.builds.workarounds.header_packages import SuppliedPackage
from kernsmith.compile.launcher.command import raise_standard
from kernsmith.core.errors import SettingError
from kernsmith.core.runtime import process
from kernsmith.core.runtime.process import Command
from kernsmith.core.settings.values import words
from kernsmith.toolchain.base import Toolchain
from kernsmith.toolchain.python.interpreter import Torch

_TORCH_LIBRARIES = ["c10", "c10_cuda", "torch_cpu", "torch_cuda", "torch"]
_NO_IMPLICIT = ("HALF_OPERATORS", "HALF_CONVERSIONS", "BFLOAT16_CONVERSIONS", "HALF2_OPERATORS")
TORCH_DEVICE_DEFINES = [f"__CUDA_NO_{what}__" for what in _NO_IMPLICIT]
_ALLOWS_UNDEFINED = re.compile(r"-z[, ]undefs|unresolved-symbols=ignore|allow-shlib-undefined")
_VARIABLES = {"c": "CFLAGS", "cxx": "CXXFLAGS", "cuda": "CUDAFLAGS", "link": "LDFLAGS"}


@dataclass(frozen=True)
class TorchUse:
    """What building against one torch takes."""

    torch: Torch
    defines: Sequence[str]
    includes: Sequence[Path]  # Python's too.


def relative_to_root(path: Path, root: Path) -> str:
    """Spell a path from the root where possible, so that another checkout has the same commands."""
    relative = str(path).removeprefix(f"{root}/") if path != root else "."
    return f"./{relative}" if relative.startswith(("-", "@")) else relative


def built_file(work: Path, target: Target) -> Path:
    """Return where a target's file lies until it is published."""
    return work.joinpath("out", target.name, os.path.basename(target.output))


@dataclass(frozen=True)
class TargetCommands:
    """The commands of one target."""

    target: Target
    dependencies: Sequence[Target]  # Direct or not, each before those that it needs.
    toolchain: Toolchain
    torch: TorchUse | None
    root: Path
    work: Path
    output_dir: Path
    supplied: Sequence[SuppliedPackage] = ()  # For it and its dependencies, by the workaround.

    def spell(self, path: Path) -> str:
        """Write a path as its commands have it."""
        return relative_to_root(path, self.root)

    @cached_property
    def built(self) -> Path:
        """Where its file lies until it is published."""
        return built_file(self.work, self.target)

    @property
    def includes(self) -> list[Path]:
        """Its own include folders, and those of its dependencies."""
        targets = (self.target, *self.dependencies)
        return list(dict.fromkeys(folder for target in targets for folder in target.includes))

    @property
    def provided(self) -> list[str]:
        """What its host supplies. A flag that allows undefined symbols says "anything"."""
        in_order = [item.word for item in self.target.libraries if isinstance(item, LinkFlag)]
        if _ALLOWS_UNDEFINED.search(" ".join([*in_order, *self._users_flags("link")])):
            return [*self.target.provided, "*"]
        return list(self.target.provided)

    def _users_flags(self, stage: str) -> list[str]:
        """Return the flags from the target and the environment. They come last, so they win."""
        declared = self.target.flags.get(self.toolchain.kind if stage == "cuda" else stage, ())
        return [*declared, *words(os.environ.get(_VARIABLES[stage], ""))]

    def compile(self, source: Path) -> Command:
        """Return the command for a source, up to its input and its outputs."""
        language = self.target.sources[source]
        is_device = language == "cuda"
        command = self._compiler(source)[[f"-I{self.spell(folder)}" for folder in self.includes]]
        for folder in self.torch.includes if self.torch else ():
            command = command["-isystem", self.spell(folder)]
        if self.target.uses_gpu_toolchain:
            for_torch = bool(self.torch)
            flags = self.toolchain.header_flags(
                self.spell, is_device=is_device, for_torch=for_torch
            )
            command = command[flags]
        for package in self.supplied:
            command = command["-isystem", package.include]

        define = self.toolchain.device_define if is_device else "-D{}".format
        users = [*map(define, self.target.defines), *self._users_flags(language)]
        if not self.torch:
            return command[users]
        torch = self.torch.torch
        if language != "c" and raise_standard(users, torch.standard)[1]:
            raise SettingError(
                f"{self.target.name} sets a C++ standard below {torch.standard}, which {torch} needs",
                "Remove the -std= flag, or build against an older torch with --torch.",
            )
        defines = [f"TORCH_EXTENSION_NAME={self.target.name}", "TORCH_API_INCLUDE_EXTENSION_H"]
        defines += self.torch.defines
        if is_device:
            defines += TORCH_DEVICE_DEFINES
        # Only torch's own ABI can link with torch.
        users = [flag for flag in users if "_GLIBCXX_USE_CXX11_ABI" not in flag]
        return command[[*map(define, defines)], users]

    def _compiler(self, source: Path) -> Command:
        tools = self.toolchain
        language = self.target.sources[source]
        level = "-O3" if self.target.kind == CUDA_LIBRARY else "-O2"
        standard = f"-std=c++{self.torch.torch.standard if self.torch else 17}"
        if language == "c":
            return process.program(tools.cc.path)[level, "-fPIC"]
        if language == "cxx":
            cxx = process.program(tools.cxx.path)[standard, level, "-fPIC"]
            return cxx["-x", "c++"] if source.suffix in (".cu", ".c") else cxx
        command = tools.device_compiler([standard, level], for_torch=bool(self.torch))
        return command["-rdc=true"] if self.target.rdc else command

    def device_link(self, objects: Sequence[str]) -> Command:
        """Return the command that joins relocatable device code, up to its output."""
        archives = [self.spell(path) for path in self.target.library_files if path.suffix == ".a"]
        return self.toolchain.device_link()[objects, archives]

    def link(self, objects: Sequence[str], more_provided: Sequence[str]) -> Command:
        """Return the link's command, up to its output."""
        folders, libraries = self._folders_and_libraries()
        # A shared library goes by its name, so that the loader takes no path of the build's.
        files = [*(built_file(self.work, target) for target in self.dependencies), *libraries]
        holders = [
            file.parent for file in files if isinstance(file, Path) and ".so" in file.suffixes
        ]
        command = self._linker(allows_undefined=bool(self.provided or more_provided))[objects]
        command = command[
            [f"-L{self.spell(folder)}" for folder in dict.fromkeys(holders + folders)]
        ]
        command = command[[self._library_flag(file) for file in files]]
        for package in self.supplied:
            command = command[package.link_flags]
        for entry in self._runpath(folders):
            command = command["-Xlinker", f"-rpath={entry}"]
        return command[self._users_flags("link")]

    def _linker(self, *, allows_undefined: bool) -> Command:
        tools = self.toolchain
        kind_flags = [] if self.target.kind == EXECUTABLE else ["-shared"]
        if not self.target.uses_gpu_toolchain:
            compiler = tools.cc if self.target.languages == {"c"} else tools.cxx
            return process.program(compiler.path)[kind_flags]
        users = (flag for stage in _VARIABLES for flag in self._users_flags(stage))
        flags = tools.link_flags(
            is_strict=not (self.torch or allows_undefined),
            keeps_symbols=any(flag.startswith(("-g", "-G")) for flag in users),
        )
        return process.program(tools.linker(for_torch=bool(self.torch)))[kind_flags, flags]

    def _folders_and_libraries(self) -> tuple[list[Path], list[str | Path | LinkFlag]]:
        folders = list(self.target.library_dirs)
        libraries = list(self.target.libraries)
        if not self.target.uses_gpu_toolchain:
            return folders, libraries
        runtime_folders, runtime = self.toolchain.runtime(for_torch=bool(self.torch))
        folders += runtime_folders
        if self.torch:
            folders.append(self.torch.torch.folder / "lib")
            libraries += _TORCH_LIBRARIES
        if self.target.kind == TORCH_EXTENSION:
            libraries.append("torch_python")
        if self.target.rdc:
            libraries.append("cudadevrt")
        return folders, [*libraries, *runtime]

    def _library_flag(self, library: str | Path | LinkFlag) -> str:
        if isinstance(library, LinkFlag):
            return library.word
        if isinstance(library, str):
            return f"-l{library}"
        return f"-l:{library.name}" if ".so" in library.suffixes else self.spell(library)

    def _shared_libraries(self, folders: Sequence[Path]) -> Iterator[Path]:
        """Yield the shared libraries that the user has named, where the linker will find them."""
        flags = self._users_flags("link")
        more = [flag[2:] for flag in flags if flag.startswith("-L")]
        more += os.environ.get("LIBRARY_PATH", "").split(":")
        search = [*folders, *(self.root / folder for folder in more if folder)]
        in_flags = [flag[2:] for flag in flags if flag.startswith("-l")]
        for library in _dynamically_linked([*self.target.libraries, *in_flags]):
            path = library if isinstance(library, Path) else _find_library(library, search)
            if path and path.is_relative_to(self.work):  # A link in the private toolkit.
                path = path.resolve()
            if path and path.exists() and ".so" in path.suffixes and path.parent.name != "stubs":
                yield path

    def _runpath(self, folders: Sequence[Path]) -> list[str]:
        """Name each folder within the tree from $ORIGIN, so that the tree can move."""
        home = os.path.realpath((self.output_dir / self.target.output).parent)
        dependencies = [self.output_dir / target.output for target in self.dependencies]
        # Supplied libraries are published beside the file that needs them.
        entries = ["$ORIGIN" for package in self.supplied if package.libraries]
        for library in (*dependencies, *self._shared_libraries(folders)):
            folder = library.parent
            if folder.is_relative_to(self.root) or folder.is_relative_to(self.output_dir):
                way = os.path.relpath(os.path.realpath(folder), home)
                entries.append(f"$ORIGIN/{way}".removesuffix("/."))
            else:
                entries.append(str(folder))
        return list(dict.fromkeys(entries))


def _dynamically_linked(libraries: Sequence[str | Path | LinkFlag]) -> Iterator[str | Path]:
    """Yield the libraries, but for the names between -Bstatic and -Bdynamic."""
    is_static = False
    for library in libraries:
        if isinstance(library, LinkFlag):
            modes = re.findall(r"-B(static|dynamic)\b", library.word)
            is_static = modes[-1] == "static" if modes else is_static
        elif isinstance(library, Path) or not is_static:
            yield library


def _find_library(name: str, folders: Sequence[Path]) -> Path | None:
    files = [name[1:]] if name.startswith(":") else [f"lib{name}.so", f"lib{name}.a"]
    return next(filter(Path.exists, (folder / file for folder in folders for file in files)), None)
