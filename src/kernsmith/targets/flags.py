"""The compile and link commands of declared targets."""

import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from kernsmith.errors import SettingError
from kernsmith.launcher.rewrite import raise_standard
from kernsmith.python.interpreter import Torch
from kernsmith.runtime import process
from kernsmith.runtime.process import Command
from kernsmith.settings.options import words
from kernsmith.settings.targets import CUDA_LIBRARY, EXECUTABLE, TORCH_EXTENSION, Target
from kernsmith.toolchain.base import Toolchain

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
        targets = (self.target, *self.dependencies)
        return list(dict.fromkeys(folder for each in targets for folder in each.includes))

    @property
    def provided(self) -> list[str]:
        """Asking the linker to allow undefined symbols says the same."""
        allows = _ALLOWS_UNDEFINED.search(" ".join(self._own("link")))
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
        general = [f"-std=c++{torch.torch.standard if torch else 17}", level]
        if is_device:
            command = tools.device_compiler(general, for_torch=bool(torch))
            command = command[["-rdc=true"] * target.rdc]
        elif language == "cxx":
            as_cxx = ["-x", "c++"] * (source.suffix in (".cu", ".c"))
            command = process.program(tools.cxx.path)[general, "-fPIC", as_cxx]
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
        if language != "c" and raise_standard(own, standard := torch.torch.standard)[1]:
            raise SettingError(
                f"{target.name} sets a C++ standard below {standard}, which {torch.torch} needs",
                "Remove the -std= flag, or build against an older torch with --torch.",
            )
        torchs = [f"TORCH_EXTENSION_NAME={target.name}", "TORCH_API_INCLUDE_EXTENSION_H"]
        torchs += [*torch.defines, *TORCH_DEVICE_DEFINES * is_device]
        own = [flag for flag in own if "_GLIBCXX_USE_CXX11_ABI" not in flag]  # Only torch's links.
        return command[[*map(define, torchs)], own]

    def device_link(self, objects: Sequence[str]) -> Command:
        archives = [self.near(each) for each in self.target.library_files if each.suffix == ".a"]
        return self.toolchain.device_link()[objects, archives]

    def link(self, objects: Sequence[str], more_provided: Sequence[str]) -> Command:
        """The command up to its output."""
        target, torch, tools = self.target, self.torch, self.toolchain
        folders, libraries, flags = list(target.library_dirs), list(target.libraries), list[str]()
        linker = tools.cc.path if target.languages == {"c"} else tools.cxx.path
        if target.uses_gpu_toolchain:
            own = (flag for stage in _VARIABLES for flag in self._own(stage))
            is_debug = any(flag.startswith(("-g", "-G")) for flag in own)
            is_strict = not (torch or self.provided or more_provided)
            linker, flags = tools.linker(bool(torch)), tools.link_flags(is_strict, is_debug)
            runtime_folders, runtime = tools.runtime(for_torch=bool(torch))
            folders += [*runtime_folders, *([torch.torch.folder / "lib"] if torch else [])]
            libraries += _TORCH_LIBRARIES * bool(torch)
            libraries += ["torch_python"] * (target.kind == TORCH_EXTENSION)
            libraries += [*["cudadevrt"] * target.rdc, *runtime]
        # By its name alone, so that the loader looks for it and takes no path of the build's.
        files = [*(built_file(self.work, each) for each in self.dependencies), *libraries]
        holders = [f.parent for f in files if isinstance(f, Path) and ".so" in f.suffixes]
        searched = [f"-L{self.near(each)}" for each in dict.fromkeys([*holders, *folders])]
        named = [self._library_flag(each) for each in files]
        runpath = [w for each in self._runpath(folders) for w in ("-Xlinker", f"-rpath={each}")]
        start = process.program(linker)[["-shared"] * (target.kind != EXECUTABLE), flags, objects]
        return start[searched, named, runpath, self._own("link")]

    def _library_flag(self, library: str | Path) -> str:
        if isinstance(library, str):
            return f"-l{library}"
        return f"-l:{library.name}" if ".so" in library.suffixes else self.near(library)

    def _shared_libraries(self, folders: Sequence[Path]) -> Iterator[Path]:
        """Those that the user named, where the linker will find them."""
        own, variable = self._own("link"), os.environ.get("LIBRARY_PATH", "")
        more = [*(flag[2:] for flag in own if flag.startswith("-L")), *variable.split(":")]
        search = [*folders, *(self.root / each for each in more if each)]
        for library in (*self.target.libraries, *(f[2:] for f in own if f.startswith("-l"))):
            name = str(library)
            names = [name[1:]] if name.startswith(":") else [f"lib{name}.so", f"lib{name}.a"]
            places = [folder / each for folder in search for each in names]
            places = [library] if isinstance(library, Path) else places
            path = next(filter(Path.exists, places), None)
            path = path.resolve() if path and path.is_relative_to(self.work) else path
            if path and ".so" in path.suffixes and path.parent.name != "stubs":
                yield path

    def _runpath(self, folders: Sequence[Path]) -> list[str]:
        """A folder within the tree is named from $ORIGIN, so that the tree can move."""
        home = os.path.realpath((self.output_dir / self.target.output).parent)
        dependencies = [self.output_dir / each.output for each in self.dependencies]
        entries = []
        for place in (each.parent for each in (*dependencies, *self._shared_libraries(folders))):
            is_ours = place.is_relative_to(self.root) or place.is_relative_to(self.output_dir)
            way = os.path.relpath(os.path.realpath(place), home)
            entries.append(f"$ORIGIN/{way}".removesuffix("/.") if is_ours else str(place))
        return list(dict.fromkeys(entries))
