"""The compile and link commands of declared targets."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from kernsmith.errors import SettingError
from kernsmith.launcher.rewrite import raise_standard
from kernsmith.python.interpreter import Abi, Torch
from kernsmith.runtime import process
from kernsmith.runtime.process import Command
from kernsmith.settings.options import words
from kernsmith.settings.targets import CUDA_LIBRARY, EXECUTABLE, TORCH_EXTENSION, Target
from kernsmith.toolchain.base import Toolchain

_TORCH_LIBRARIES = ["c10", "c10_cuda", "torch_cpu", "torch_cuda", "torch"]
_NO_IMPLICIT = ("HALF_OPERATORS", "HALF_CONVERSIONS", "BFLOAT16_CONVERSIONS", "HALF2_OPERATORS")
TORCH_DEVICE_DEFINES = [f"__CUDA_NO_{what}__" for what in _NO_IMPLICIT]
_VARIABLES = {"c": "CFLAGS", "cxx": "CXXFLAGS", "cuda": "CUDAFLAGS", "link": "LDFLAGS"}


@dataclass(frozen=True)
class TorchUse:
    """What building against one torch takes."""

    torch: Torch
    abi: Abi
    includes: Sequence[Path]  # Python's too.


def near(path: Path, root: Path) -> str:
    """Relative to the root where possible: then another checkout has the same commands."""
    relative = str(path).removeprefix(f"{root}/") if path != root else "."
    return f"./{relative}" if relative.startswith(("-", "@")) else relative


def built_file(work: Path, target: Target) -> Path:
    return work / "out" / target.name / Path(target.output).name


@dataclass(frozen=True)
class Flags:
    target: Target
    dependencies: Sequence[Target]  # Direct or not, each before those that it needs.
    toolchain: Toolchain
    torch: TorchUse | None
    root: Path
    work: Path
    output_dir: Path

    def near(self, path: Path) -> str:
        return near(path, self.root)

    @property
    def includes(self) -> list[Path]:
        return list(
            dict.fromkeys(f for each in (self.target, *self.dependencies) for f in each.includes)
        )

    @property
    def provided(self) -> list[str]:
        """Asking the linker to allow undefined symbols says the same."""
        allows = re.search(
            r"-z[, ]undefs|unresolved-symbols=ignore|allow-shlib-undefined",
            " ".join(self._own("link")),
        )
        return [*self.target.provided, *["*"] * bool(allows)]

    def _own(self, stage: str) -> list[str]:
        """The user's flags. They come last, so they win."""
        declared = self.target.flags.get(self.toolchain.kind if stage == "cuda" else stage, ())
        return [*declared, *words(os.environ.get(_VARIABLES[stage], ""))]

    def compile(self, source: Path) -> Command:
        """The command up to its input and outputs."""
        target, torch, tools = self.target, self.torch, self.toolchain
        language = target.sources[source]
        is_device, level = language == "cuda", "-O3" if target.kind == CUDA_LIBRARY else "-O2"
        general = [f"-std=c++{torch.abi.standard if torch else 17}", level]
        if is_device:
            command = tools.device_compiler(general, for_torch=bool(torch))[
                ["-rdc=true"] * target.rdc
            ]
        elif language == "cxx":
            command = process.program(tools.cxx.path)[
                general, "-fPIC", ["-x", "c++"] * (source.suffix in (".cu", ".c"))
            ]
        else:
            command = process.program(tools.cc.path)[level, "-fPIC"]

        command = command[[f"-I{self.near(folder)}" for folder in self.includes]]
        for folder in torch.includes if torch else ():
            command = command["-isystem", self.near(folder)]
        if target.uses_gpu_toolchain:
            command = command[tools.header_flags(self.near, is_device, for_torch=bool(torch))]
        define = tools.device_define if is_device else "-D{}".format
        own = [*map(define, target.defines), *self._own(language)]
        if not torch:
            return command[own]
        if language != "c" and raise_standard(own, torch.abi.standard)[1]:
            problem = f"{target.name} sets a C++ standard below {torch.abi.standard}, "
            problem += f"which {torch.torch} needs"
            raise SettingError(
                problem, "Remove the -std= flag, or build against an older torch with --torch."
            )
        torchs = [f"TORCH_EXTENSION_NAME={target.name}", "TORCH_API_INCLUDE_EXTENSION_H"]
        torchs += [*torch.abi.defines, *TORCH_DEVICE_DEFINES * is_device]
        # Only torch's own ABI can link against it.
        return command[
            [*map(define, torchs)], [f for f in own if "_GLIBCXX_USE_CXX11_ABI" not in f]
        ]

    def device_link(self, objects: Sequence[str]) -> Command:
        archives = [
            self.near(each)
            for each in self.target.libraries
            if isinstance(each, Path) and each.suffix == ".a"
        ]
        return self.toolchain.device_link()[objects, archives]

    def link(self, objects: Sequence[str], more_provided: Sequence[str]) -> Command:
        """The command up to its output."""
        target, torch, tools = self.target, self.torch, self.toolchain
        folders, libraries, flags = list(target.library_dirs), list(target.libraries), list[str]()
        linker = tools.cc.path if target.languages == {"c"} else tools.cxx.path
        if target.uses_gpu_toolchain:
            is_debug = any(
                f.startswith(("-g", "-G")) for stage in _VARIABLES for f in self._own(stage)
            )
            is_strict = not (torch or self.provided or more_provided)
            linker, flags = tools.linker(bool(torch)), tools.link_flags(is_strict, is_debug)
            runtime_folders, runtime = tools.runtime(for_torch=bool(torch))
            folders += [*runtime_folders, *([torch.torch.folder / "lib"] if torch else [])]
            libraries += _TORCH_LIBRARIES * bool(torch) + ["torch_python"] * (
                target.kind == TORCH_EXTENSION
            )
            libraries += [*["cudadevrt"] * target.rdc, *runtime]
        # By its name alone, so that the loader looks for it and takes no path of the build's.
        files = [*(built_file(self.work, each) for each in self.dependencies), *libraries]
        shared = [f for f in files if isinstance(f, Path) and ".so" in f.suffixes]
        searched = [
            f"-L{self.near(each)}"
            for each in dict.fromkeys([*(f.parent for f in shared), *folders])
        ]
        named = [self._library_flag(each) for each in files]
        runpath = [
            word for each in self._runpath(folders) for word in ("-Xlinker", f"-rpath={each}")
        ]
        start = process.program(linker)[["-shared"] * (target.kind != EXECUTABLE), flags, objects]
        return start[searched, named, runpath, self._own("link")]

    def _library_flag(self, library: str | Path) -> str:
        if isinstance(library, str):
            return f"-l{library}"
        return f"-l:{library.name}" if ".so" in library.suffixes else self.near(library)

    def _runpath(self, folders: Sequence[Path]) -> list[str]:
        """The folders of the shared libraries that the user named, and of its dependencies."""
        own = self._own("link")
        search = [*folders, *(self.root / flag[2:] for flag in own if flag.startswith("-L"))]
        search += [
            self.root / each for each in os.environ.get("LIBRARY_PATH", "").split(":") if each
        ]
        places = [(self.output_dir / each.output).parent for each in self.dependencies]
        for library in (
            *self.target.libraries,
            *(flag[2:] for flag in own if flag.startswith("-l")),
        ):
            name = str(library)
            names = [name[1:]] if name.startswith(":") else [f"lib{name}.so", f"lib{name}.a"]
            paths = (
                [library] if isinstance(library, Path) else [f / n for f in search for n in names]
            )
            path = next((each for each in paths if each.exists()), Path())
            path = path.resolve() if path.is_relative_to(self.work) else path
            places += [path.parent] * (".so" in path.suffixes and path.parent.name != "stubs")
        home = os.path.realpath((self.output_dir / self.target.output).parent)
        is_ours = [
            place.is_relative_to(self.root) or place.is_relative_to(self.output_dir)
            for place in places
        ]
        spelled = (
            f"$ORIGIN/{os.path.relpath(os.path.realpath(p), home)}" if ours else str(p)
            for p, ours in zip(places, is_ours, strict=True)
        )
        return list(dict.fromkeys(each.removesuffix("/.") for each in spelled))
