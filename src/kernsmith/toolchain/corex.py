"""Iluvatar's CoreX: a clang++ that compiles CUDA."""

import shutil
from collections.abc import Sequence
from pathlib import Path

from kernsmith import arch
from kernsmith.runtime import process
from kernsmith.runtime.process import Command
from kernsmith.runtime.runner import Runner
from kernsmith.settings.options import DEFAULT, Options
from kernsmith.toolchain import host
from kernsmith.toolchain.base import Spell, Toolchain

ROOT = Path("/usr/local/corex")
_FLAGS = ["-D__ILUVATAR__", "-D__ILUVATAR_WORKAROUND__", "-D__ILUVATAR_DIAG__"]
_FLAGS += ["-cl-single-precision-constant", "-fPIC", "-mllvm", "--bonus-inst-threshold=0"]


class Corex(Toolchain):
    kind = "corex"

    def device_compiler(self, flags: Sequence[str] = (), for_torch: bool = False) -> Command:
        dialect = "cuda" if "ivcore10" in self.arch_names else "ivcore"
        archs = [f"--cuda-gpu-arch={name}" for name in self.arch_names]
        clang = process.program(self.program)
        return clang["-x", dialect, archs, f"--cuda-path={self.home}", flags, _FLAGS]

    def header_flags(self, spell: Spell, is_device: bool, for_torch: bool) -> list[str]:
        return [f"-I{self.home / 'include'}"]

    def linker(self, for_torch: bool) -> Path:
        return self.cxx.path if for_torch else self.program

    def library_path(self) -> list[Path]:
        return [self.home / "lib64"]  # CoreX's hosts have it on LD_LIBRARY_PATH.

    def runtime(self, for_torch: bool) -> tuple[list[Path], list[str]]:
        return [self.home / "lib64"], ["cudart"]


def find(root: Path) -> Path | None:
    return root / "bin/clang++" if shutil.which(root / "bin/clang++") else None


def choose(runner: Runner, options: Options, root: Path) -> Corex:
    if not find(root):
        runner.missing(
            f"CoreX is missing: {root} has no bin/clang++",
            "Set COREX_ROOT to its folder, or pass --nvcc.",
        )
    text, source = options.arch, options.sources["arch"]
    # CoreX images preset TORCH_CUDA_ARCH_LIST to NVIDIA numbers, which mean nothing there.
    if not text or ("ivcore" not in text.lower() and source.kind != "flag"):
        if text:
            runner.warn(f"CoreX ignores the NVIDIA archs in {source}")
        text, source = "ivcore10", DEFAULT
    names, clang = arch.parse_corex(text), root / "bin/clang++"
    cc, cxx = host.choose(runner, options)
    version = host.banner_version(process.program(clang))
    return Corex(
        cc=cc,
        cxx=cxx,
        program=clang,
        version=version,
        home=root,
        arch_names=names,
        arch_source=source,
    )
