"""Iluvatar's CoreX: a clang++ that compiles CUDA."""

import shutil
from collections.abc import Sequence
from pathlib import Path

from kernsmith.core import arch
from kernsmith.core.runtime import process
from kernsmith.core.runtime.process import Command
from kernsmith.core.runtime.runner import Runner
from kernsmith.core.settings.options import DEFAULT, Options
from kernsmith.toolchain import host
from kernsmith.toolchain.base import PathFormatter, Toolchain

ROOT = Path("/usr/local/corex")
_FLAGS = ["-D__ILUVATAR__", "-D__ILUVATAR_WORKAROUND__", "-D__ILUVATAR_DIAG__"]
_FLAGS += ["-cl-single-precision-constant", "-fPIC", "-mllvm", "--bonus-inst-threshold=0"]


class Corex(Toolchain):
    """CoreX's clang++, with the host's compilers."""

    kind = "corex"

    def device_compiler(self, flags: Sequence[str] = (), *, for_torch: bool = False) -> Command:
        """Return clang++ with the flags that Iluvatar's own builds use."""
        dialect = "cuda" if "ivcore10" in self.arch_names else "ivcore"
        archs = [f"--cuda-gpu-arch={name}" for name in self.arch_names]
        clang = process.program(self.program)
        return clang["-x", dialect, archs, f"--cuda-path={self.home}", flags, _FLAGS]

    def header_flags(self, spell: PathFormatter, *, is_device: bool, for_torch: bool) -> list[str]:
        return [f"-I{self.home / 'include'}"]

    def linker(self, *, for_torch: bool) -> Path:
        """Return clang++, or for a torch extension the host's compiler, as CoreX's torch does."""
        return self.cxx.path if for_torch else self.program

    def library_path(self) -> list[Path]:
        """Return the SDK's libraries, which CoreX's hosts have on LD_LIBRARY_PATH."""
        return [self.home / "lib64"]

    def runtime(self, *, for_torch: bool) -> tuple[list[Path], list[str]]:
        return [self.home / "lib64"], ["cudart"]


def find(root: Path) -> Path | None:
    """Return CoreX's compiler, if it is in `root`."""
    return root / "bin/clang++" if shutil.which(root / "bin/clang++") else None


def choose(runner: Runner, options: Options, root: Path) -> Corex:
    """Return the CoreX toolchain in `root`, with the archs that the options name."""
    if not find(root):
        runner.missing(
            f"CoreX is missing: {root} has no bin/clang++",
            "Set COREX_ROOT to its folder, or pass --nvcc.",
        )
    text = options.arch
    source = options.origins["arch"]
    # CoreX images preset TORCH_CUDA_ARCH_LIST to NVIDIA numbers, which mean nothing there.
    if text and "ivcore" not in text.lower() and source.kind != "flag":
        runner.warn(f"CoreX ignores the NVIDIA archs in {source}")
        text = None
    clang = root / "bin/clang++"
    cc, cxx = host.choose(runner, options)
    return Corex(
        cc=cc,
        cxx=cxx,
        program=clang,
        version=host.banner_version(process.program(clang)),
        home=root,
        arch_names=arch.parse_corex(text or "ivcore10"),
        arch_source=source if text else DEFAULT,
    )
