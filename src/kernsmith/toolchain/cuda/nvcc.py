"""NVIDIA's nvcc, with a toolkit that is installed or can be downloaded."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from kernsmith import arch
from kernsmith.arch import Arch, Version
from kernsmith.errors import SettingError, origin
from kernsmith.python import choose_torch
from kernsmith.python.interpreter import Python, Torch
from kernsmith.runtime import machine, process, storage
from kernsmith.runtime.process import Command
from kernsmith.runtime.runner import Runner
from kernsmith.settings.options import DEFAULT, Options, Source, agreed, detected, variable
from kernsmith.toolchain import host, provision
from kernsmith.toolchain.base import Spell, Toolchain
from kernsmith.toolchain.cuda import overlay, proof, toolkits
from kernsmith.toolchain.cuda.toolkits import Toolkit

# nvcc passes paths to a shell in double quotes, and splits its own arguments at commas.
UNSAFE = "\"'$`,\n"
CMAKE_LISTS = ("CMAKE_CUDA_ARCHITECTURES", "TORCH_CUDA_ARCH_LIST")
ArchDefault = Callable[[Runner, Toolkit], tuple[list[Arch], Source]]


@dataclass(frozen=True, kw_only=True)
class Nvcc(Toolchain):
    toolkit: Toolkit
    compresses: bool = False
    cmake_archs: Sequence[Arch] = ()  # The user's own list for CMake, if shorter than torch's.

    kind = "nvcc"

    @property
    def codes(self) -> list[str]:
        return [code for each in self.cmake_archs or self.archs for code in each.codes()]

    @property
    def has_math_libraries(self) -> bool:
        return (self.toolkit.include / "cublas_v2.h").exists()

    def own_flags(self) -> list[str]:
        return ["--compress-mode=size"] * self.compresses

    def device_link(self) -> Command:
        return self.device_compiler()["-dlink"]

    def check_available(self, runner: Runner, offline: bool) -> None:
        provision.check_toolkit(runner, self.toolkit, offline)
        if problem := proof.problem(self.toolkit, self.cxx):
            runner.missing(problem.message, problem.fix)

    def provide(self, runner: Runner, offline: bool) -> "Nvcc":
        toolkit = provision.toolkit(runner, self.toolkit, offline)
        cc, cxx = host.provide(runner, self.cc, self.cxx)
        provided = replace(self, cc=cc, cxx=cxx, toolkit=toolkit, version=toolkit.label)
        if provided != self:
            provided.check_available(runner, offline)
        return provided

    def completed(self, runner: Runner, home: Path, sites: Sequence[Path], cccl: bool) -> "Nvcc":
        overlay.complete(runner, self.toolkit, home, self.cc.path, sites, cccl)
        return replace(self, private=home)

    def restricted_to(self, archs: Sequence[Arch]) -> "Nvcc":
        return replace(self, archs=archs)

    def choose_torch(
        self,
        runner: Runner,
        options: Options,
        python: Python,
        must_import: bool,
        below: Version | None,
    ) -> Torch | Version | None:
        cuda = self.toolkit.version
        return choose_torch.for_cuda(
            runner, options, python, cuda, must_import=must_import, below=below
        )

    def device_compiler(self, flags: Sequence[str] = (), for_torch: bool = False) -> Command:
        nvcc = process.program(self.program)["-ccbin", self.cxx.path, arch.nvcc_flags(self.archs)]
        return nvcc[
            flags, "-Xcompiler=-fPIC", ["--expt-relaxed-constexpr"] * for_torch, self.own_flags()
        ]

    def device_define(self, define: str) -> str:
        for_its_shell = re.sub(r"([\\$`])", r"\\\1", define)
        return "-D" + re.sub(r"([\\,])", r"\\\1", for_its_shell)

    def check_path(self, path: str, is_absolute: bool = False) -> None:
        # Of a source's absolute path, only a backtick reaches nvcc's shell with any effect.
        storage.check_path(path, "`" if is_absolute else UNSAFE, "nvcc")

    def header_flags(self, spell: Spell, is_device: bool, for_torch: bool) -> list[str]:
        folders = [self.toolkit.include, self.toolkit.cccl] * (for_torch or not is_device)
        folders += [self.private / "include"] if self.private and for_torch else []
        return [word for each in dict.fromkeys(folders) for word in ("-isystem", spell(each))]

    def link_flags(self, is_strict: bool, keeps_symbols: bool) -> list[str]:
        # nvcc puts its process id in a local symbol.
        return ["-Wl,-z,defs"] * is_strict + ["-Wl,--discard-all"] * (not keeps_symbols)

    def runtime(self, for_torch: bool) -> tuple[list[Path], list[str]]:
        """As nvcc links, but an extension shares the runtime that torch has loaded."""
        libs = [self.toolkit.lib, *([self.private / "lib64"] if self.private else [])]
        folders = [folder for lib in libs for folder in (lib, lib / "stubs")]
        return folders, ["cudart"] if for_torch else ["cudart_static", "rt", "pthread", "dl"]

    def env(self) -> dict[str, str]:
        home = self.private or self.home
        paths = {"CUDA_HOME": home, "CUDA_PATH": home, "CUDACXX": home / "bin/nvcc"}
        own = {name: str(path) for name, path in (paths | {"CUDAHOSTCXX": self.cxx.path}).items()}
        return super().env() | own | {"TORCH_CUDA_ARCH_LIST": arch.spell(self.archs)}

    def cmake_defines(self) -> dict[str, str]:
        archs, home = arch.spell(self.archs, "cmake"), str(self.private or self.home)
        return {"GPU_BACKEND": "CUDA", "CMAKE_CUDA_ARCHITECTURES": archs, "CUDAToolkit_ROOT": home}

    def library_path(self) -> list[Path]:
        return [self.private / "no-driver"] if self.private and not machine.gpus() else []


def visible_archs() -> list[Arch]:
    return arch.merge(arch.for_gpu(gpu.capability) for gpu in machine.gpus())


def visible_or_oldest(runner: Runner, toolkit: Toolkit) -> tuple[list[Arch], Source]:
    if visible := visible_archs():
        return visible, detected("the visible GPUs")
    numbers = [int(name) for name in toolkit.available if name.isdigit()]
    oldest = Arch(min((number for number in numbers if number >= 70), default=70), ptx=True)
    runner.say(f"No GPU is visible: building for {oldest}, which newer GPUs run too. See --arch.")
    return [oldest], DEFAULT


def as_far_as_known(archs: str) -> ArchDefault:
    return lambda _, toolkit: (arch.defaults(archs, toolkit.available), DEFAULT)


def choose(
    runner: Runner,
    options: Options,
    python: Python | None = None,
    default: ArchDefault = visible_or_oldest,
    adjust: Callable[[list[Arch]], list[Arch]] = list,
    stated: Mapping[Source, str] | None = None,
) -> Nvcc:
    """`stated` holds the arch lists in the user's CMake arguments, which are never adjusted."""
    first = host.preferred(runner, options)
    cxx, torch_cuda = first[0], python.torch.cuda if python and python.torch else None
    oldest = proof.oldest_cuda(cxx.glibc if cxx else None)
    toolkit = toolkits.choose(
        runner, options, torch_cuda, oldest, lambda t: not (cxx and proof.problem(t, cxx))
    )
    storage.check_path(toolkit.home, UNSAFE, "nvcc")
    lists = dict(stated or {})
    if options.arch and not (lists and options.sources["arch"].kind == "config"):
        lists[options.sources["arch"]] = options.arch
    parsed = {source: _parse(text, source, toolkit) for source, text in lists.items()}
    cmake_archs = _shorter_cmake_list(parsed)
    archs, source = agreed(parsed, arch.spell) or default(runner, toolkit)
    archs = archs if stated else adjust(archs)
    try:
        arch.check(archs, toolkit.version, toolkit.available, source)
    except SettingError as error:
        if toolkit.release or options.cuda_version:
            raise
        runner.missing(error.message, error.fix)  # Another machine's toolkit may well have them.
    if options.compress and toolkit.version < (12, 8):
        problem = f"{options.sources['compress']} takes CUDA 12.8 or later, not {toolkit.version}"
        raise SettingError(problem, "Drop it, or pass a newer --cuda-version.")
    _check_driver(runner, toolkit, archs, is_for_here=source.kind == "detected")
    cc, cxx = host.choose(runner, options, toolkit, first)
    return Nvcc(
        cc=cc,
        cxx=cxx,
        program=toolkit.nvcc,
        version=toolkit.label,
        home=toolkit.home,
        archs=archs,
        arch_names=[*map(str, archs)],
        arch_source=source,
        cuda=toolkit.version,
        toolkit=toolkit,
        compresses=options.compress,
        cmake_archs=cmake_archs,
    )


def _shorter_cmake_list(lists: dict[Source, list[Arch]]) -> list[Arch]:
    """Take CMake's list out of `lists` if it lies within torch's, which then covers the rest."""
    for source in [each for each in lists if "CMAKE_CUDA" in each.label]:
        names = [{each.name for each in archs} for archs in (lists[source], *lists.values())]
        if any(names[0] < other for other in names):
            return [replace(each, ptx=not each.cubin) for each in lists.pop(source)]
    return []


def _parse(text: str, source: Source, toolkit: Toolkit) -> list[Arch]:
    with origin(source):
        is_cmakes = "CMAKE_CUDA" in source.label or source == variable("CUDAARCHS")
        return arch.parse(text, toolkit.available, native=visible_archs, cmake=is_cmakes)


def _check_driver(runner: Runner, toolkit: Toolkit, archs: list[Arch], is_for_here: bool) -> None:
    for gpu in machine.gpus():
        newest, cuda = gpu.newest_cuda(toolkit.home), toolkit.version
        problem = f"driver {gpu.driver} runs CUDA {newest} at most, but the toolkit is CUDA {cuda}"
        has_cubin = any(replace(e, ptx=False).runs_on(gpu.capability) for e in archs if e.cubin)
        if newest.major < cuda.major and is_for_here:
            runner.missing(problem, "Update the driver, or pass an older --cuda-version.")
        elif newest.major < cuda.major:
            runner.warn(f"{problem}: the result won't run on this machine")
        elif newest < cuda and not has_cubin and any(e.runs_on(gpu.capability) for e in archs):
            runner.warn(
                f"{problem}: the {gpu.name} gets only PTX, which needs {machine.driver_for(cuda)}"
            )


def require_at_least(archs: Sequence[Arch], source: Source, oldest: Arch, project: str) -> None:
    if too_old := [each for each in archs if each.number < oldest.number]:
        raise SettingError(
            f"{project} needs {oldest.dotted} or newer, but {source} holds {too_old[0].dotted}",
            "Pass --arch without it. (A container image often presets that variable.)",
        )
