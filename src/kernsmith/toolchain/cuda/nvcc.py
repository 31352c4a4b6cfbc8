"""NVIDIA's nvcc, with a toolkit that is installed or can be downloaded."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from kernsmith.core import arch
from kernsmith.core.arch import Arch, Version
from kernsmith.core.errors import SettingError
from kernsmith.core.runtime import machine, process, storage
from kernsmith.core.runtime.process import Command
from kernsmith.core.runtime.runner import Runner
from kernsmith.core.settings.options import Options
from kernsmith.toolchain import host
from kernsmith.toolchain.base import PathFormatter, Toolchain
from kernsmith.toolchain.cuda import archs, download, host_check, overlay, toolkits
from kernsmith.toolchain.cuda.archs import ArchPolicy
from kernsmith.toolchain.cuda.toolkits import Toolkit
from kernsmith.toolchain.python import torch_choice
from kernsmith.toolchain.python.interpreter import Python, Torch
from kernsmith.toolchain.python.torch_choice import TorchConstraints
from kernsmith.toolchain.tools.uv import Uv

# nvcc passes paths to a shell in double quotes, and splits its own arguments at commas.
UNSAFE = "\"'$`,\n"


@dataclass(frozen=True, kw_only=True)
class Nvcc(Toolchain):
    """A CUDA toolkit's nvcc, with host compilers that it accepts."""

    toolkit: Toolkit
    compresses: bool = False
    cmake_archs: Sequence[Arch] = ()  # The user's own list for CMake, if shorter than torch's.

    kind = "nvcc"

    @property
    def codes(self) -> list[str]:
        """The images that a binary must hold, such as sm_90a and compute_120."""
        return [code for target in self.cmake_archs or self.archs for code in target.codes()]

    def own_flags(self) -> list[str]:
        """Return the flag for --compress."""
        return ["--compress-mode=size"] if self.compresses else []

    def compilers_to_wrap(self, folder: Path) -> dict[Path, Path]:
        """Add the private toolkit's nvcc, which builds find through CUDA_HOME and on PATH."""
        wrappers = super().compilers_to_wrap(folder)
        if self.private:
            wrappers[self.private / "bin/nvcc"] = self.private / overlay.REAL_TOOLS / "nvcc"
        return wrappers

    def device_link(self) -> Command:
        return self.device_compiler()["-dlink"]

    def check_available(self, runner: Runner, uv: Uv) -> None:
        """Refuse a toolkit that can't be had, or that can't compile with the host compiler."""
        download.check_possible(runner, uv, self.toolkit)
        if problem := host_check.problem(runner, self.toolkit, self.cxx):
            runner.missing(problem.message, problem.fix)

    def provide(self, runner: Runner, uv: Uv) -> "Nvcc":
        """Download the toolkit and the host compiler, as far as they aren't installed."""
        toolkit = download.provide(runner, uv, self.toolkit)
        cc, cxx = host.provide(runner, uv, self.cc, self.cxx)
        provided = replace(self, cc=cc, cxx=cxx, toolkit=toolkit, version=toolkit.label)
        if provided != self:
            provided.check_available(runner, uv)
        return provided

    def completed(self, runner: Runner, home: Path, sites: Sequence[Path]) -> "Nvcc":
        """Return it with a private toolkit in `home`, filled up from NVIDIA's wheels in `sites`."""
        overlay.complete(runner, self.toolkit, home, self.cc.path, sites)
        return replace(self, private=home)

    def restricted_to(self, archs: Sequence[Arch]) -> "Nvcc":
        return replace(self, archs=archs)

    def choose_torch(
        self, runner: Runner, options: Options, python: Python, constraints: TorchConstraints
    ) -> Torch | Version | None:
        """Return a torch for this toolkit's major version."""
        return torch_choice.for_cuda(runner, options, python, self.toolkit.version, constraints)

    def device_compiler(self, flags: Sequence[str] = (), *, for_torch: bool = False) -> Command:
        """Return nvcc with its host compiler and the archs."""
        nvcc = process.program(self.program)["-ccbin", self.cxx.path, arch.nvcc_flags(self.archs)]
        nvcc = nvcc[flags, "-Xcompiler=-fPIC"]
        if for_torch:
            nvcc = nvcc["--expt-relaxed-constexpr"]
        return nvcc[self.own_flags()]

    def device_define(self, define: str) -> str:
        """Escape a define twice: for the shell that nvcc starts, and for its own lists."""
        for_its_shell = re.sub(r"([\\$`])", r"\\\1", define)
        return "-D" + re.sub(r"([\\,])", r"\\\1", for_its_shell)

    def check_path(self, path: str, *, is_absolute: bool = False) -> None:
        """Refuse what nvcc's shell would misread. In an absolute path, that is only a backtick."""
        storage.check_path(path, "`" if is_absolute else UNSAFE, "nvcc")

    def header_flags(self, spell: PathFormatter, *, is_device: bool, for_torch: bool) -> list[str]:
        """Return -isystem flags. nvcc needs them only beside torch's own folders."""
        folders = []
        if for_torch or not is_device:
            folders += [self.toolkit.include, self.toolkit.cccl]
        if for_torch and self.private:
            folders.append(self.private / "include")
        return [word for folder in dict.fromkeys(folders) for word in ("-isystem", spell(folder))]

    def link_flags(self, *, is_strict: bool, keeps_symbols: bool) -> list[str]:
        """Return the flags for a link. Local symbols go, as nvcc puts its process id in one."""
        flags = []
        if is_strict:
            flags.append("-Wl,-z,defs")
        if not keeps_symbols:
            flags.append("-Wl,--discard-all")
        return flags

    def runtime(self, *, for_torch: bool) -> tuple[list[Path], list[str]]:
        """Link as nvcc does, but let an extension share the runtime that torch has loaded."""
        folders = [self.toolkit.lib, self.toolkit.lib / "stubs"]
        if self.private:
            folders += [self.private / "lib64", self.private / "lib64/stubs"]
        return folders, ["cudart"] if for_torch else ["cudart_static", "rt", "pthread", "dl"]

    def env(self) -> dict[str, str]:
        """Return the variables that torch, CMake and hand-written builds read."""
        home = self.private or self.home
        variables = super().env() | {
            "CUDA_HOME": str(home),
            "CUDA_PATH": str(home),
            "CUDACXX": str(home / "bin/nvcc"),
            "CUDAHOSTCXX": str(self.cxx.path),
            "TORCH_CUDA_ARCH_LIST": arch.spell(self.archs),
            "CUDAARCHS": arch.spell(self.cmake_archs or self.archs, "cmake"),
        }
        if "PYTORCH_NVCC" in os.environ:  # It would lead torch past the launcher.
            variables["PYTORCH_NVCC"] = variables["CUDACXX"]
        return variables

    def cmake_defines(self) -> dict[str, str]:
        return {
            "GPU_BACKEND": "CUDA",
            "CMAKE_CUDA_ARCHITECTURES": arch.spell(self.archs, "cmake"),
            "CUDAToolkit_ROOT": str(self.private or self.home),
        }

    def library_path(self) -> list[Path]:
        """Return the folder with a stub of the driver, on a machine that has no GPU."""
        return [self.private / "no-driver"] if self.private and not machine.gpus() else []


def choose(
    runner: Runner, options: Options, python: Python | None = None, policy: ArchPolicy | None = None
) -> Nvcc:
    """Choose a toolkit, its archs and its host compilers. Nothing is downloaded yet."""
    first_choice = host.preferred(runner, options)
    preferred_cxx = first_choice[0]

    def works(toolkit: Toolkit) -> bool:
        return not (preferred_cxx and host_check.problem(runner, toolkit, preferred_cxx))

    torch_cuda = python.torch.cuda if python and python.torch else None
    oldest = host_check.oldest_cuda(preferred_cxx.glibc if preferred_cxx else None)
    toolkit = toolkits.choose(runner, options, torch_cuda, oldest, works)
    storage.check_path(toolkit.home, UNSAFE, "nvcc")
    chosen = archs.choose(runner, options, toolkit, policy or ArchPolicy(), python)
    if options.compress and toolkit.version < (12, 8):
        problem = f"{options.origins['compress']} takes CUDA 12.8 or later, not {toolkit.version}"
        raise SettingError(problem, "Drop it, or pass a newer --cuda-version.")
    newest_gcc = toolkit.newest_gcc
    limit = host.GccLimit(newest_gcc, str(toolkit)) if newest_gcc else None
    cc, cxx = host.choose(runner, options, limit, first_choice)
    return Nvcc(
        cc=cc,
        cxx=cxx,
        program=toolkit.nvcc,
        version=toolkit.label,
        home=toolkit.home,
        archs=chosen.archs,
        arch_names=[str(target) for target in chosen.archs],
        arch_source=chosen.source,
        cuda=toolkit.version,
        toolkit=toolkit,
        compresses=options.compress,
        cmake_archs=chosen.cmake_archs,
    )
