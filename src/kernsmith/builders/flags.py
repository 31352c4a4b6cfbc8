"""The compile and link commands of declared targets."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from kernsmith.python.interpreter import Abi, Torch
from kernsmith.runtime import process
from kernsmith.runtime.process import Command
from kernsmith.settings.options import words
from kernsmith.settings.targets import C_LIBRARY, CUDA_LIBRARY, LANGUAGES, Target
from kernsmith.toolchain.base import Toolchain

_TORCH_LIBRARIES = ["c10", "c10_cuda", "torch_cpu", "torch_cuda", "torch", "torch_python"]
_NO_IMPLICIT = ("HALF_OPERATORS", "HALF_CONVERSIONS", "BFLOAT16_CONVERSIONS", "HALF2_OPERATORS")
TORCH_DEVICE_DEFINES = [f"__CUDA_NO_{what}__" for what in _NO_IMPLICIT]
_VARIABLES = {"c": "CFLAGS", "cxx": "CXXFLAGS", "cuda": "CUDAFLAGS", "link": "LDFLAGS"}


@dataclass(frozen=True)
class TorchUse:
    """What building against one torch takes."""

    torch: Torch
    abi: Abi
    python_headers: Path


def near(path: Path, root: Path) -> str:
    """Relative to the root where possible: then another checkout has the same commands."""
    relative = str(path).removeprefix(f"{root}/") if path != root else "."
    return f"./{relative}" if relative.startswith(("-", "@")) else relative


@dataclass(frozen=True)
class Flags:
    target: Target
    toolchain: Toolchain
    root: Path
    torch: TorchUse | None

    def near(self, path: Path) -> str:
        return near(path, self.root)

    @property
    def system_includes(self) -> list[Path]:
        return [*self.torch.torch.includes, self.torch.python_headers] if self.torch else []

    def _own(self, stage: str) -> list[str]:
        """The user's flags. They come last, so they win."""
        declared = self.target.flags.get(self.toolchain.kind if stage == "cuda" else stage, ())
        return [*declared, *words(os.environ.get(_VARIABLES[stage], ""))]

    def compile(self, source: Path) -> Command:
        """The command up to its input and outputs."""
        target, torch, tools = self.target, self.torch, self.toolchain
        language = LANGUAGES[source.suffix]
        is_device, level = language == "cuda", "-O3" if target.kind == CUDA_LIBRARY else "-O2"
        general = [f"-std=c++{torch.abi.standard if torch else 17}", level]
        if is_device:
            command = tools.device_compiler(general, for_torch=bool(torch))
        elif language == "cxx":
            command = process.program(tools.cxx.path)[general, "-fPIC"]
        else:
            command = process.program(tools.cc.path)[level, "-fPIC"]

        command = command[[f"-I{self.near(folder)}" for folder in target.includes]]
        for folder in self.system_includes:
            command = command["-isystem", self.near(folder)]
        if target.kind != C_LIBRARY:
            command = command[tools.header_flags(self.near, is_device, for_torch=bool(torch))]
        define = tools.device_define if is_device else "-D{}".format
        own = [*map(define, target.defines), *self._own(language)]
        if not torch:
            return command[own]
        torchs = [f"TORCH_EXTENSION_NAME={target.name}", "TORCH_API_INCLUDE_EXTENSION_H"]
        torchs += [*torch.abi.defines, *TORCH_DEVICE_DEFINES * is_device]
        # Only torch's own ABI can link against it.
        return command[
            [*map(define, torchs)], [f for f in own if "_GLIBCXX_USE_CXX11_ABI" not in f]
        ]

    def link(self, objects: Sequence[str]) -> Command:
        """The command up to its output."""
        target, torch, tools = self.target, self.torch, self.toolchain
        folders, libraries = list(target.library_dirs), list(target.libraries)
        command: Command
        if target.kind == C_LIBRARY:
            linker = tools.cc if target.languages == {"c"} else tools.cxx
            command = process.program(linker.path)["-shared"]
        else:
            flags = [flag for stage in _VARIABLES for flag in self._own(stage)]
            command = tools.linker(bool(torch), any(f.startswith(("-g", "-G")) for f in flags))
            runtime_folders, runtime = tools.runtime(for_torch=bool(torch))
            folders += [*runtime_folders, *([torch.torch.folder / "lib"] if torch else [])]
            libraries += [*_TORCH_LIBRARIES * bool(torch), *runtime]
        searched = [f"-L{self.near(folder)}" for folder in folders]
        return command[objects, searched, [f"-l{name}" for name in libraries], self._own("link")]
