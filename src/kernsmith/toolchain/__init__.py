"""The compilers of one build, and the checks that run before any of them does."""

from __future__ import annotations

import os
import re
import shutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from kernsmith import arch, machine, run, storage
from kernsmith.arch import Arch
from kernsmith.build import Build
from kernsmith.errors import SettingError
from kernsmith.toolchain import cache as caches
from kernsmith.toolchain import host, provision
from kernsmith.toolchain.cache import Cache
from kernsmith.toolchain.cuda import Toolkit
from kernsmith.toolchain.host import Compiler

COREX_ROOT = Path("/usr/local/corex")
# nvcc passes paths to a shell in double quotes, and splits its own arguments at commas.
NVCC_UNSAFE = "\"'$`,\n"


@dataclass(frozen=True)
class Toolchain:
    kind: str  # nvcc, corex or hipcc
    compiler: Path
    version: str
    home: Path
    cc: Compiler
    cxx: Compiler
    cache: Cache
    toolkit: Toolkit | None = None
    archs: Sequence[Arch] = ()
    vendor_archs: Sequence[str] = ()  # CoreX's or ROCm's, in place of `archs`.

    @cached_property
    def identity(self) -> str:
        """All that shapes an object file but shows on no command line. It holds no path."""
        compilers = (host.file_identity(self.compiler), self.cc.identity, self.cxx.identity)
        searched = [os.environ.get(name) for name in ("CPATH", "CPLUS_INCLUDE_PATH")]
        return storage.digest(self.version, compilers, host.nvcc_variables(), searched)

    @property
    def codes(self) -> list[str]:
        return [code for each in self.archs for code in each.codes()] + list(self.vendor_archs)

    def env(self, cuda_home: Path) -> dict[str, str]:
        """The variables that lead someone else's build to these compilers."""
        homes = dict.fromkeys(("CUDA_HOME", "CUDA_PATH"), cuda_home)
        tools = {"CUDACXX": cuda_home / "bin/nvcc", "CUDAHOSTCXX": self.cxx.path}
        found = {"CC": self.cc.path, "CXX": self.cxx.path}
        if self.kind == "nvcc":
            found |= homes | tools
        return {name: str(path) for name, path in found.items()}


def check_path(path: str | Path, unsafe: str = NVCC_UNSAFE, tool: str = "nvcc") -> None:
    if found := next((letter for letter in unsafe if letter in str(path)), None):
        raise SettingError(
            f"{tool} can't take a path with {found!r} in it: {path}",
            "Rename that folder or, for a work folder, pass --work-dir.",
        )


def check_disk(build: Build, gib: float) -> None:
    """`gib` is the least that a first build takes. A rerun has most of that behind it."""
    needed = gib / 10 if (build.work / "build.previous.log").exists() and gib > 1 else gib
    if (free := machine.free_disk(build.work) / machine.GIB) < needed:
        build.lacks(
            f"{build.work} has {free:.2f} GiB free, and this build needs at least {needed:g}",
            "Free some disk space, or pass --work-dir.",
        )


def check_writable(build: Build, folder: Path) -> None:
    existing = storage.nearest_existing(folder)
    if not existing.is_dir():
        raise SettingError(f"{existing} is not a folder", "Pass another --output-dir.")
    if not os.access(existing, os.W_OK | os.X_OK):
        build.lacks(f"{existing} is read-only", "Make it writable, or pass another --output-dir.")


def visible_archs() -> list[Arch]:
    return arch.merge(arch.for_gpu(gpu.capability) for gpu in machine.gpus())


def parse_archs(text: str, source: str, toolkit: Toolkit, cmake: bool = False) -> list[Arch]:
    try:
        return arch.parse(text, toolkit.available, native=visible_archs, cmake=cmake)
    except SettingError as error:
        raise SettingError(f"{source}: {error.message}", error.fix) from None


def choose_archs(
    build: Build, toolkit: Toolkit, default: Callable[[], tuple[list[Arch], str]]
) -> list[Arch]:
    """The explicit list, or else `default`'s with its source."""
    if text := build.options.arch:
        source = build.options.sources["arch"]
        return check_archs(build, toolkit, parse_archs(text, source, toolkit), source)
    return check_archs(build, toolkit, *default())


def check_archs(build: Build, toolkit: Toolkit, archs: list[Arch], source: str) -> list[Arch]:
    """Settle on a list that the toolkit compiles for, and check the driver against that toolkit."""
    build.settle("arch", arch.spell(archs), source)
    try:
        arch.check(archs, toolkit.version, toolkit.available, source)
    except SettingError as error:
        if toolkit.release or build.options.cuda_version:
            raise
        build.lacks(error.message, error.fix)  # Another machine's toolkit may well have them.

    for gpu in machine.gpus()[:1]:
        if gpu.newest_cuda_major < toolkit.version.major:
            problem = (
                f"driver {gpu.driver} runs CUDA {gpu.newest_cuda_major} at most, "
                f"but the toolkit is CUDA {toolkit.version}"
            )
            if source.startswith("detected"):
                build.lacks(problem, "Update the driver, or pass an older --cuda-version.")
            else:
                build.warn(f"{problem}: the result won't run on this machine")
    return archs


def release_archs(text: str, toolkit: Toolkit) -> Callable[[], tuple[list[Arch], str]]:
    return lambda: (arch.defaults(text, toolkit.available), "default")


def require_at_least(build: Build, archs: Sequence[Arch], oldest: Arch, project: str) -> None:
    if too_old := [each for each in archs if each.number < oldest.number]:
        source = build.report.settings["arch"]["source"]
        raise SettingError(
            f"{project} needs {oldest.dotted} or newer, but {source} holds {too_old[0].dotted}",
            "Pass --arch without it. (A container image often presets that variable.)",
        )


def with_nvcc(build: Build, toolkit: Toolkit, archs: Sequence[Arch]) -> Toolchain:
    """Call this after the cheap checks: it downloads the toolkit if need be."""
    check_path(toolkit.home)
    cache = caches.choose(build)
    toolkit = provision.toolkit(build, toolkit)
    named = build.options.cuda_home and build.options.cuda_home.resolve() == toolkit.home
    build.settle("cuda_home", toolkit.home, "" if named else "detected")
    build.settle("cuda_version", toolkit.version, "" if build.options.cuda_version else "detected")
    cc, cxx = host.choose(build, toolkit)
    version = toolkit.release or str(toolkit.version)
    found = Toolchain("nvcc", toolkit.nvcc, version, toolkit.home, cc, cxx, cache, toolkit, archs)
    return _announced(build, found)


def find_corex(root: Path) -> Path | None:
    return root / "bin/clang++" if shutil.which(root / "bin/clang++") else None


def with_corex(build: Build, root: Path) -> Toolchain:
    if not find_corex(root):
        build.lacks(
            f"CoreX is missing: {root} has no bin/clang++",
            "Set COREX_ROOT to its folder, or pass --nvcc.",
        )
    text, source = build.options.arch, build.options.sources["arch"]
    # CoreX images preset TORCH_CUDA_ARCH_LIST to NVIDIA numbers, which mean nothing there.
    if not text or ("ivcore" not in text.lower() and not build.options.from_flag("arch")):
        if text:
            build.warn(f"CoreX ignores the NVIDIA archs in {source}")
        text, source = "ivcore10", "default"
    names = arch.parse_corex(text)
    build.settle("arch", ";".join(names), source)
    return _with_vendor(build, "corex", root / "bin/clang++", root, names)


def find_hipcc() -> Path | None:
    root = os.environ.get("ROCM_PATH") or os.environ.get("ROCM_HOME")
    found = (root and shutil.which(f"{root}/bin/hipcc")) or shutil.which("hipcc")
    found = found or shutil.which("/opt/rocm/bin/hipcc")
    return Path(found) if found else None


def with_hipcc(build: Build, names: Sequence[str]) -> Toolchain:
    if not (hipcc := find_hipcc()):
        build.lacks("hipcc was not found", "Install ROCm, or set ROCM_PATH to it.")
    hipcc = hipcc or Path("/opt/rocm/bin/hipcc")
    return _with_vendor(build, "hipcc", hipcc, hipcc.parent.parent, names)


def _with_vendor(
    build: Build, kind: str, path: Path, home: Path, names: Sequence[str]
) -> Toolchain:
    banner = run.capture([path, "--version"], {"HIP_PLATFORM": "amd"}).out
    version = re.search(r"version:? (.+)", banner)
    cc, cxx = host.choose(build, None)
    found = Toolchain(
        kind, path, version[1] if version else "", home, cc, cxx, caches.choose(build)
    )
    return _announced(build, replace(found, vendor_archs=names))


def _announced(build: Build, found: Toolchain) -> Toolchain:
    build.report.toolchain |= {
        "kind": found.kind,
        "compiler": found.compiler,
        "version": found.version,
        "home": found.home,
        "cc": str(found.cc),
        "cxx": str(found.cxx),
    }
    archs = build.report.settings["arch"]
    build.say(
        f"Using {found.kind} {found.version} ({found.compiler}) for {archs['value']} "
        f"({archs['source']}), with {found.cxx.path.name} {found.cxx.version}."
    )
    return found
