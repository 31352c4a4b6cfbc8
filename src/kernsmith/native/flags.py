"""The compile and link commands of declared targets. Every compiler flag of ours is here."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from kernsmith import arch
from kernsmith.options import words
from kernsmith.targets import C_LIBRARY, CUDA_LIBRARY, LANGUAGES, TORCH_EXTENSION, Target
from kernsmith.toolchain import Toolchain

_COREX = ["-D__ILUVATAR__", "-D__ILUVATAR_WORKAROUND__", "-D__ILUVATAR_DIAG__"]
_COREX += ["-cl-single-precision-constant", "-fPIC", "-mllvm", "--bonus-inst-threshold=0"]
_TORCH_LIBRARIES = ["c10", "c10_cuda", "torch_cpu", "torch_cuda", "torch", "torch_python"]
TORCH_DEVICE_DEFINES = [
    f"-D__CUDA_NO_{what}__"
    for what in ("HALF_OPERATORS", "HALF_CONVERSIONS", "BFLOAT16_CONVERSIONS", "HALF2_OPERATORS")
]
TORCH_NVCC = ["--expt-relaxed-constexpr"]
_VARIABLES = {"c": "CFLAGS", "cxx": "CXXFLAGS", "cuda": "CUDAFLAGS", "link": "LDFLAGS"}


@dataclass(frozen=True)
class TorchFlags:
    """What building against one torch takes."""

    identity: str
    standard: str
    defines: Sequence[str]
    includes: Sequence[Path]
    lib: Path
    extra_toolkit: Path | None  # Holds the CUDA headers and libraries that the toolkit lacks.


def torch_includes(folder: Path) -> list[Path]:
    return [folder / "include", folder / "include/torch/csrc/api/include"]


@dataclass(frozen=True)
class Flags:
    toolchain: Toolchain
    root: Path
    torch: TorchFlags | None = None

    def near(self, path: Path) -> str:
        """Relative to the root where possible: then another checkout has the same commands."""
        if not path.is_relative_to(self.root):
            return str(path)
        relative = str(path.relative_to(self.root))
        return f"./{relative}" if relative.startswith(("-", "@")) else relative

    def _torch_for(self, target: Target) -> TorchFlags | None:
        return self.torch if target.kind == TORCH_EXTENSION else None

    def _own(self, target: Target, stage: str) -> list[str]:
        """The user's flags. They come last, so they win."""
        key = self.toolchain.kind if stage == "cuda" else stage
        return [*target.flags[key], *words(os.environ.get(_VARIABLES[stage], ""))]

    def compile(self, target: Target, source: Path) -> list[str]:
        """The command up to its input and outputs."""
        torch, toolchain = self._torch_for(target), self.toolchain
        language = LANGUAGES[source.suffix]
        level = "-O3" if target.kind == CUDA_LIBRARY else "-O2"
        common = [f"-std=c++{torch.standard if torch else 17}", level]
        if language == "c":
            command = [str(toolchain.cc.path), level, "-fPIC"]
        elif language == "cxx":
            command = [str(toolchain.cxx.path), *common, "-fPIC"]
        elif toolchain.kind == "corex":
            dialect = "cuda" if "ivcore10" in toolchain.vendor_archs else "ivcore"
            command = [str(toolchain.compiler), "-x", dialect]
            command += [f"--cuda-gpu-arch={name}" for name in toolchain.vendor_archs]
            command += [f"--cuda-path={toolchain.home}", *common, *_COREX]
        else:
            command = [str(toolchain.compiler), "-ccbin", str(toolchain.cxx.path)]
            command += arch.nvcc_flags(target.archs_within(toolchain.archs))
            command += [*common, "-Xcompiler=-fPIC", *(TORCH_NVCC if torch else [])]

        command += [f"-I{self.near(folder)}" for folder in target.includes]
        if toolchain.kind == "corex" and target.kind != C_LIBRARY:
            command.append(f"-I{toolchain.home / 'include'}")
        for folder in self._system_includes(target, language):
            command += ["-isystem", self.near(folder)]
        if torch:
            command += [f"-DTORCH_EXTENSION_NAME={target.name}", "-DTORCH_API_INCLUDE_EXTENSION_H"]
            command += [f"-D{define}" for define in torch.defines]
            command += TORCH_DEVICE_DEFINES if language == "cuda" else []
        defines = [f"-D{define}" for define in target.defines]
        if language == "cuda" and toolchain.kind == "nvcc":  # nvcc splits a value at its commas.
            defines = [define.replace(",", "\\,") for define in defines]
        own = [*defines, *self._own(target, language)]
        # Only torch's own ABI can link against it.
        return command + [flag for flag in own if not (torch and "_GLIBCXX_USE_CXX11_ABI" in flag)]

    def _system_includes(self, target: Target, language: str) -> list[Path]:
        torch, toolkit = self._torch_for(target), self.toolchain.toolkit
        folders = list(torch.includes) if torch else []
        if toolkit and target.kind != C_LIBRARY and (torch or language != "cuda"):
            folders += dict.fromkeys([toolkit.include, toolkit.cccl])
        if torch and torch.extra_toolkit:
            folders.append(torch.extra_toolkit / "include")
        return folders

    def link(self, target: Target, objects: Sequence[str]) -> list[str]:
        """The command up to its output."""
        torch, toolchain = self._torch_for(target), self.toolchain
        folders, libraries = list(target.library_dirs), list(target.libraries)
        options = ["-shared"]
        linker = toolchain.cxx.path
        if target.kind == C_LIBRARY:
            linker = toolchain.cc.path if target.languages == {"c"} else linker
        elif toolchain.toolkit:
            folders += [toolchain.toolkit.lib, toolchain.toolkit.lib / "stubs"]
            # As nvcc links, but an extension shares the runtime that torch has loaded.
            libraries += [] if torch else ["cudart_static", "rt", "pthread", "dl"]
            options += [] if torch else ["-Wl,-z,defs"]
            flags = [flag for stage in _VARIABLES for flag in self._own(target, stage)]
            if not any(flag.startswith(("-g", "-G")) for flag in flags):
                options.append("-Wl,--discard-all")  # nvcc puts its process id in a local symbol.
        else:
            linker = linker if torch else toolchain.compiler
            folders.append(toolchain.home / "lib64")
            libraries += [] if torch else ["cudart"]
        if torch:
            extra = torch.extra_toolkit
            folders += [torch.lib, *([extra / "lib64", extra / "lib64/stubs"] if extra else [])]
            libraries += [*_TORCH_LIBRARIES, "cudart"]
        return [
            str(linker),
            *options,
            *objects,
            *(f"-L{self.near(folder)}" for folder in folders),
            *(f"-l{library}" for library in libraries),
            *self._own(target, "link"),
        ]
