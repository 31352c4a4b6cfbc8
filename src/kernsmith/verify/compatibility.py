"""Whether a library, a wheel or an installed package will load in a Python. None of it is run."""

import os
import platform
import re
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from kernsmith.arch import Arch, Version
from kernsmith.binaries import binary, contents, loader, wheelfile
from kernsmith.binaries import elf as elves
from kernsmith.binaries.binary import Binary
from kernsmith.binaries.loader import Gaps, Loader
from kernsmith.errors import CheckError
from kernsmith.python.clean_site import files_of
from kernsmith.python.interpreter import Python
from kernsmith.python.requirements import pinned_torch
from kernsmith.runtime import machine
from kernsmith.verify import causes
from kernsmith.verify.causes import Fault

_SHARED = re.compile(r"\.so(\.[\d.]+)?$")


@dataclass
class Package:
    name: str
    version: str = ""
    torch: str = ""  # The minor release that it is pinned to.
    faults: list[tuple[str, Fault]] = field(default_factory=list)  # With the file that has each.
    unused: list[str] = field(default_factory=list)  # Plugins whose libraries aren't here.


class Judge:
    def __init__(self, python: Python) -> None:
        self.python, self.gpus = python, machine.gpus()
        self.paper: Loader = loader.inside(python)

    def file(self, path: Path) -> list[Package]:
        if path.is_dir() and (wheels := sorted(path.rglob("*.whl"))):
            return [self.wheel(each) for each in wheels]
        if path.suffix == ".whl":
            return [self.wheel(path)]
        libraries = [
            each for each in contents.inspect(path.absolute()) if each.elf.kind == "ET_DYN"
        ]
        if not libraries:
            raise CheckError(f"{path} holds no shared library", "Name a .so or a wheel.")
        return [self._judge(Package(path.name), libraries, is_strict=len(libraries) == 1)]

    def wheel(self, path: Path) -> Package:
        wheel = wheelfile.read(path)
        faults = [(path.name, each) for each in self._tags(wheel)]
        package = Package(wheel.name, wheel.version, pinned_torch(wheel.requires), faults)
        with tempfile.TemporaryDirectory() as scratch:
            site = Path(scratch)
            names = [name for name in contents.unpack_binaries(path, site) if _SHARED.search(name)]
            # As if it were installed there, so that each RUNPATH finds its neighbours.
            for entry in (e for folder in self.python.sites for e in Path(folder).glob("*")):
                if not os.path.lexists(site / entry.name):
                    (site / entry.name).symlink_to(entry)
            return self._judge(package, [binary.read(site / name, name) for name in names])

    def installed(self) -> Iterator[Package]:
        from importlib.metadata import distributions

        for each in distributions(path=self.python.sites):
            names = filter(_SHARED.search, files_of(each))
            paths = {name: Path(str(each.locate_file(name))) for name in names}
            paths = {name: p for name, p in paths.items() if p.is_file() and elves.is_elf(p)}
            libraries = [Binary(name, elves.read(path)) for name, path in paths.items()]
            if libraries and self.gpus and each.name != "torch":
                libraries = [
                    binary.read(e.elf.path, e.name) if e.elf.links_torch else e for e in libraries
                ]
            if libraries:
                package = Package(each.name, each.version, pinned_torch(each.requires or ()))
                yield self._judge(package, libraries)

    def _tags(self, wheel: wheelfile.Wheel) -> Iterator[Fault]:
        from packaging import specifiers, tags

        version, here = self.python.version, list(tags.platform_tags())
        name = f"cp{version.major}{version.minor}"
        taken = {
            *tags.cpython_tags(version, [name], here),
            *tags.compatible_tags(version, name, here),
        }
        if not taken & wheel.tags:
            tag = min(wheel.tags, key=str)
            if tag.platform in (*here, "any"):
                yield Fault(
                    "python", f"built for another Python: its tag is {tag}, and this is {version}"
                )
            else:
                yield Fault(
                    "platform", f"built for another platform: {tag.platform}, not {here[0]}"
                )
        for pythons in wheel.field("Requires-Python"):
            if f"{version}.99" not in specifiers.SpecifierSet(pythons):
                yield Fault("python", f"it needs Python {pythons}, and this is {version}")

    def _judge(
        self, package: Package, libraries: Sequence[Binary], is_strict: bool = False
    ) -> Package:
        """A package loads its modules and what links to torch. The rest may be optional."""
        libraries = [each for each in libraries if each.elf.kind == "ET_DYN"]
        entries = [each for each in libraries if _is_entry(each)] or libraries
        gaps = {each.name: self._gaps(each, libraries, is_strict) for each in entries}
        needed = {name for each in libraries for name in each.elf.needed}
        some_load = not all(gaps.values())
        for each in entries:
            faults = causes.explain(gaps[each.name], self.python.torch)
            if _is_entry(each):
                absent = gaps[each.name].libraries
                lacks_others = any(not n.startswith(("libc10", "libtorch")) for n in absent)
                is_optional = (some_load and lacks_others) or Path(each.name).name in needed
                is_optional &= all(fault.kind != "cuda" for fault in faults)
            else:
                is_plugin = some_load or not (is_strict or each.codes)
                is_optional = is_plugin or Path(each.name).name in needed
            if faults and is_optional:
                package.unused.append(each.name)
            elif faults or is_strict or _is_entry(each):
                package.faults += [(each.name, fault) for fault in (*self._build_of(each), *faults)]
        package.faults += [(package.name, fault) for fault in self._gpu(entries)]
        if not package.faults and any(each.elf.calls_torch for each in entries):
            package.faults += [(package.name, fault) for fault in self._pin(package.torch)]
        return package

    def _gaps(self, library: Binary, others: Sequence[Binary], is_strict: bool) -> Gaps:
        """Many packages load their own libraries, and NVIDIA's, by hand before they need them."""
        paper, sites = self.paper, [Path(each) for each in self.python.sites]
        paper.last_resort = ()
        gaps = paper.open(library.elf)
        if gaps.libraries and not is_strict:
            own = dict.fromkeys(each.elf.path.parent for each in others)
            patterns = ("nvidia/*/lib", "*/lib", "*/lib64", "*.libs")
            paper.last_resort = [
                *own,
                *(f for site in sites for p in patterns for f in site.glob(p)),
            ]
            gaps = paper.open(library.elf)
        if gaps.symbols and not is_strict and not library.elf.links_torch:
            lent = [e.elf.exports for e in others if not e.is_module]
            gaps = gaps.without(lambda name: any(name in exports for exports in lent))
        return gaps if self.gpus else gaps.without(loader.matching(*loader.DRIVER))

    def _build_of(self, library: Binary) -> Iterator[Fault]:
        """What the loader wouldn't notice."""
        torch, version, program = self.python.torch, self.python.version, self.paper.program
        if program and library.elf.machine != program.machine:
            yield Fault("platform", f"built for another processor: {library.elf.machine}")
        tag = re.search(r"\.cpython-3(\d+)", library.name)
        if tag and int(tag[1]) != version.minor and library.is_module:
            yield Fault("python", f"built for another Python: 3.{tag[1]}, and this is {version}")
        major = _cuda_major(library) if library.elf.links_torch else None
        if torch and torch.cuda and major not in (None, torch.cuda.major):
            yield Fault("cuda", f"built for CUDA {major}, but this is {torch}")
        if library.elf.has_executable_stack and Version.parse(platform.libc_ver()[1]) >= (2, 41):
            yield Fault("stack", "it asks for an executable stack, which this glibc refuses")

    def _pin(self, pinned: str) -> Iterator[Fault]:
        """Every symbol may resolve, though the classes behind them have another layout."""
        if (torch := self.python.torch) and pinned not in ("", str(torch.release)):
            yield Fault("torch", f"built for another torch: {pinned}, and this is {torch}")

    def _gpu(self, libraries: Sequence[Binary]) -> Iterator[Fault]:
        with_code = [each for each in libraries if each.units]
        for gpu in {each.capability: each for each in self.gpus if with_code}.values():
            problems = [gpu_problem(each, gpu) for each in with_code]
            if all(problems):
                yield Fault("gpu", problems[0])


def _is_entry(library: Binary) -> bool:
    return library.is_module or library.elf.links_torch


def _cuda_major(library: Binary) -> int | None:
    majors = (re.match(r"libcudart\b.*\.so\.(\d+)", name) for name in library.elf.needed)
    return next((int(each[1]) for each in majors if each), None)


def ptx_needs(library: Binary, gpu: int) -> Version | None:
    """The CUDA version that the driver must have, where that GPU gets PTX and no cubin."""
    versions = []
    for unit in library.units:
        has_cubin = any(a.cubin and Arch(a.number, a.suffix).runs_on(gpu) for a in unit.archs)
        if unit.ptx_cuda and not has_cubin and any(each.runs_on(gpu) for each in unit.archs):
            versions.append(unit.ptx_cuda)
    return max(versions, default=None)


def gpu_problem(library: Binary, gpu: machine.Gpu) -> str:
    """Why it won't run there; empty if it will."""
    if library.runs_on(gpu.capability) == "no":
        codes = " ".join(library.codes)
        return f"it has no code for the {gpu.name} ({Arch(gpu.capability)}): only {codes}"
    needed = max(
        ptx_needs(library, gpu.capability) or Version(0, 0), Version(_cuda_major(library) or 0, 0)
    )
    if gpu.newest_cuda() < needed:
        return f"on the {gpu.name} it needs {machine.driver_for(needed)}, and this is {gpu.driver}"
    return ""
