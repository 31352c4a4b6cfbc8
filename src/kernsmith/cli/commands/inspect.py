"""kernsmith inspect: what GPU code a file holds, and where it will run."""

import json
import re
from argparse import Namespace
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from kernsmith.artifacts.binaries import contents
from kernsmith.artifacts.binaries.binary import Binary
from kernsmith.artifacts.binaries.elf import Elf, newest
from kernsmith.artifacts.verify import gpu
from kernsmith.cli.commands import kernels
from kernsmith.cli.commands.against import AgainstResult
from kernsmith.core import arch
from kernsmith.core.arch import Arch
from kernsmith.core.errors import CheckError, SettingError
from kernsmith.core.runtime import machine
from kernsmith.core.runtime.console import Console

GPUS = {
    70: "V100",
    75: "T4",
    80: "A100",
    86: "A10, RTX 30",
    89: "L40, RTX 40",
    90: "H100, H200",
    100: "B200",
    103: "B300",
    110: "Thor",
    120: "RTX 50",
    121: "GB10",
}
_GPU_LIBRARY = re.compile(r"lib(cu(?!rl|ps)|nv|nccl|torch|c10|amdhip|hip|roc)")
_ABI_NAMES = {True: "C++11 (1)", False: "pre-C++11 (0)", None: "not visible in its symbols"}
_LISTED_FILES = 20


def main(flags: Namespace) -> None:
    """Describe the file, and fail if it doesn't meet --require-arch or --against."""
    if not flags.file and not flags.against:
        raise SettingError("nothing to inspect is named", "Name a file, or pass --against PYTHON.")
    outcome = AgainstResult.judge(flags) if flags.against else None
    facts = outcome.as_json() if outcome else {}
    inspection = None
    # A file that --against has refused may not even be a binary.
    if flags.file and (
        not outcome or facts["loads"] or flags.require_arch or _is_readable(flags.file)
    ):
        inspection = Inspection(flags.file)
        unmet = inspection.unmet(flags.require_arch, allow_partial=flags.allow_partial)
        facts = inspection.as_json() | facts
        facts["unmet"] = [{"arch": name, "file": file} for name, file in unmet]

    found = kernels.listed(flags) if flags.kernels else []
    if flags.kernels:
        facts["kernels"] = [asdict(kernel) for kernel in found]

    console = Console(quiet=flags.json)
    if flags.json:
        print(json.dumps(facts, indent=2))
    if inspection:
        if flags.kernels:
            console.say("\n".join(kernels.lines(found)))
        elif not outcome:
            console.say("\n".join(inspection.lines()))
        if inspection.whole.has_unread_device_code:
            Console().warn("some HIP code is compressed, and its archs can't be read")
        inspection.require(flags.require_arch, unmet)
    if outcome:
        outcome.conclude(console)


def _is_readable(path: Path) -> bool:
    try:
        contents.inspect(path)
    except CheckError:
        return False
    return True


def _describe(library: Binary, elves: Sequence[Elf]) -> dict[str, Any]:
    abis = {elf.cxx11_abi for elf in elves} - {None}
    ptx_cuda = max((unit.ptx_cuda for unit in library.units if unit.ptx_cuda), default=None)
    return {
        "name": library.name,
        "cubin": [held.dotted for held in library.archs if held.cubin],
        "ptx": [held.dotted for held in library.archs if held.ptx],
        "ptx_cuda": ptx_cuda and str(ptx_cuda),
        "rocm": library.rocm,
        "has_unread_code": library.has_unread_device_code,
        "needs": sorted({name for elf in elves for name in elf.needed if _GPU_LIBRARY.match(name)}),
        "cxx11_abi": abis.pop() if len(abis) == 1 else None,
        "glibc": newest(filter(None, (elf.floor("GLIBC") for elf in elves))),
        "glibcxx": newest(filter(None, (elf.floor("GLIBCXX") for elf in elves))),
    }


def _serves(library: Binary, wanted: Arch) -> bool:
    """Tell whether it runs on that GPU. A suffix or PTX must be there exactly as asked."""
    exact = [code for code in wanted.codes() if wanted.suffix or code.startswith("compute")]
    return set(exact) <= set(library.codes) and library.runs_on(wanted.number) != "no"


class Inspection:
    """The binaries in one file, wheel or folder."""

    def __init__(self, path: Path) -> None:
        self.libraries = contents.inspect(path)
        self.whole = Binary(  # All of them, as if they were one.
            name=path.name or str(path),
            elf=Elf(path),
            all_units=[unit for library in self.libraries for unit in library.units],
            rocm=sorted({target for library in self.libraries for target in library.rocm}),
            has_unread_device_code=any(
                library.has_unread_device_code for library in self.libraries
            ),
            cuda_major=max((library.cuda_major or 0 for library in self.libraries), default=0),
        )
        # The visible GPUs that it has code for, but whose driver is too old for that code.
        self.driver_problems = {}
        for card in machine.gpus():
            problem = gpu.problem(self.whole, card)
            if problem and self.whole.runs_on(card.capability) != "no":
                self.driver_problems[card.capability] = problem

    def as_json(self) -> dict[str, Any]:
        """Return what --json prints."""
        facts = _describe(self.whole, [library.elf for library in self.libraries])
        facts["runs_on"] = {Arch(number).dotted: self.whole.runs_on(number) for number in GPUS}
        facts["runs_on"] |= {Arch(number).dotted: "no" for number in self.driver_problems}
        facts["files"] = [_describe(library, [library.elf]) for library in self.libraries]
        facts["driver_problems"] = list(self.driver_problems.values())
        return facts

    def lines(self) -> Iterator[str]:
        """Yield the description for people."""
        facts = self.as_json()
        yield f"{facts['name']}: {len(facts['files'])} binary file(s)"
        for key in ("cubin", "ptx", "rocm", "needs"):
            if facts[key] or key != "rocm":
                yield f"  {key:8}{' '.join(facts[key]) or 'none'}"
        yield f"  C++ ABI {_ABI_NAMES[facts['cxx11_abi']]}"
        yield f"  glibc   {facts['glibc']} or newer" if facts["glibc"] else "  glibc   any"
        if facts["glibcxx"]:
            yield f"  C++ lib GLIBCXX_{facts['glibcxx']} or newer"
        if not self.whole.codes and not self.whole.has_unread_device_code:
            yield "It has no GPU code."
        if 1 < len(facts["files"]) <= _LISTED_FILES:
            yield from map(_file_line, facts["files"])
        if self.whole.units:
            yield "Will it run?"
            for number, cards in GPUS.items():
                yield f"  {Arch(number).dotted:>5} {cards:13}{self._verdict(number)}"

    def _verdict(self, number: int) -> str:
        if number in self.driver_problems:
            return f"no: {self.driver_problems[number]}"
        runs = self.whole.runs_on(number)
        if runs == "no":
            return f"no: add {Arch(number).dotted} to the arch list"
        if runs == "partly":
            return "partly: some of its sources are for other GPUs only"
        cuda = gpu.cuda_for_ptx(self.whole, number)
        return f"yes, from PTX, with {machine.driver_for(cuda)}" if cuda else "yes"

    def unmet(self, required: str | None, *, allow_partial: bool) -> list[tuple[str, str]]:
        """Return each required arch that isn't served, with the library that lacks it."""
        if required is None:
            return []
        with_code = [library for library in self.libraries if library.codes]
        unmet = []
        for library in [self.whole] if allow_partial or not with_code else with_code:
            if "gfx" in required.lower():
                held = {*library.rocm, *(target.partition(":")[0] for target in library.rocm)}
                missing = [name for name in arch.parse_rocm(required) if name not in held]
            else:
                missing = [
                    str(wanted) for wanted in arch.parse(required) if not _serves(library, wanted)
                ]
            unmet += [(name, library.name) for name in missing]
        return unmet

    def require(self, required: str | None, unmet: list[tuple[str, str]]) -> None:
        """Raise an error unless it runs on each required arch, and on this machine's driver."""
        name = self.whole.name
        if unmet and not self.whole.codes:
            fix = "It was built for the CPU. `kernsmith wheel` builds for a GPU, or says why not."
            raise CheckError(f"{name} has no GPU code that can be read", fix)
        for wanted in arch.parse(required) if required and "gfx" not in required.lower() else ():
            if wanted.number in self.driver_problems:
                raise CheckError(
                    f"{name} won't run here: {self.driver_problems[wanted.number]}",
                    f"Update the driver, or add {wanted} to the arch list.",
                )
        if unmet:
            missing = ";".join(dict.fromkeys(wanted for wanted, _ in unmet))
            fix = f"Add {missing} to the arch list, and rebuild."
            if len(self.libraries) > 1:
                fix += " If some libraries are for certain GPUs only, pass --allow-partial."
            lines = (f"{file} has nothing for {wanted}" for wanted, file in unmet[:_LISTED_FILES])
            raise CheckError(f"{name} won't run on {missing}", fix, details="\n".join(lines))


def _file_line(file: dict[str, Any]) -> str:
    codes = [*file["cubin"], *(f"PTX {name}" for name in file["ptx"]), *file["rocm"]]
    if file["has_unread_code"]:
        codes.append("compressed HIP code")
    return f"  {file['name']}: {', '.join(codes) or 'no GPU code'}"
