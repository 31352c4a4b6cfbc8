"""kernsmith inspect: what GPU code a file holds, and where it will run."""

import json
import re
from argparse import Namespace
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from kernsmith import arch
from kernsmith.arch import Arch
from kernsmith.binaries import contents
from kernsmith.binaries.binary import Binary
from kernsmith.binaries.elf import Elf, newest
from kernsmith.cli import against
from kernsmith.errors import CheckError, SettingError
from kernsmith.runtime import machine
from kernsmith.runtime.console import Console
from kernsmith.verify import compatibility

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
_LISTED_FILES = 20


def _describe(library: Binary, elves: Sequence[Elf]) -> dict[str, Any]:
    abis = {each.cxx11_abi for each in elves} - {None}
    floors = {
        f: newest([v for each in elves if (v := each.floor(f.upper()))])
        for f in ("glibc", "glibcxx")
    }
    ptx_cuda = max((unit.ptx_cuda for unit in library.units if unit.ptx_cuda), default=None)
    return {
        "name": library.name,
        "cubin": [each.dotted for each in library.archs if each.cubin],
        "ptx": [each.dotted for each in library.archs if each.ptx],
        "ptx_cuda": ptx_cuda and str(ptx_cuda),
        "rocm": library.rocm,
        "has_unread_code": library.has_unread_device_code,
        "needs": sorted(
            {name for each in elves for name in each.needed if _GPU_LIBRARY.match(name)}
        ),
        "cxx11_abi": abis.pop() if len(abis) == 1 else None,
        **floors,
    }


def _whole(libraries: Sequence[Binary], name: str) -> Binary:
    """All the libraries as if they were one."""
    units = [unit for each in libraries for unit in each.units]
    rocm = sorted({target for each in libraries for target in each.rocm})
    return Binary(
        name, Elf(Path(name)), units, rocm, any(each.has_unread_device_code for each in libraries)
    )


def _serves(library: Binary, wanted: Arch) -> bool:
    if not all(
        code in library.codes for code in wanted.codes() if wanted.suffix or "compute" in code
    ):
        return False
    return library.runs_on(wanted.number) != "no"


def _unmet(
    libraries: Sequence[Binary], whole: Binary, flags: Namespace
) -> Iterator[tuple[str, str]]:
    """Each required arch that isn't served, with the library that lacks it."""
    with_code = [each for each in libraries if each.codes]
    for library in [whole] if flags.allow_partial or not with_code else with_code:
        if "gfx" in flags.require_arch.lower():
            held = {*library.rocm, *(target.partition(":")[0] for target in library.rocm)}
            missing = [name for name in arch.parse_rocm(flags.require_arch) if name not in held]
        else:
            missing = [
                str(each) for each in arch.parse(flags.require_arch) if not _serves(library, each)
            ]
        yield from ((name, library.name) for name in missing)


def _lines(facts: dict[str, Any], whole: Binary) -> Iterator[str]:
    abi = {True: "C++11 (1)", False: "pre-C++11 (0)", None: "not visible in its symbols"}
    yield f"{facts['name']}: {len(facts['files'])} binary file(s)"
    for key in ("cubin", "ptx", "rocm", "needs"):
        if facts[key] or key != "rocm":
            yield f"  {key:8}{' '.join(facts[key]) or 'none'}"
    yield f"  C++ ABI {abi[facts['cxx11_abi']]}"
    yield f"  glibc   {facts['glibc'] + ' or newer' if facts['glibc'] else 'any'}"
    if facts["glibcxx"]:
        yield f"  C++ lib GLIBCXX_{facts['glibcxx']} or newer"
    if not whole.codes and not whole.has_unread_device_code:
        yield "It has no GPU code."
    if 1 < len(facts["files"]) <= _LISTED_FILES:
        for file in facts["files"]:
            codes = [*file["cubin"], *(f"PTX {name}" for name in file["ptx"]), *file["rocm"]]
            codes += ["compressed HIP code"] * file["has_unread_code"]
            yield f"  {file['name']}: {', '.join(codes) or 'no GPU code'}"
    if whole.units:
        yield "Will it run?"
        for number, cards in GPUS.items():
            name = Arch(number).dotted
            verdict = {
                "yes": "yes",
                "partly": "partly: some of its sources are for other GPUs only",
                "no": f"no: add {name} to the arch list",
            }[facts["runs_on"][name]]
            if facts["runs_on"][name] != whole.runs_on(number):
                verdict = f"no: {facts['driver_problems'][0]}"
            elif cuda := compatibility.ptx_needs(whole, number):
                verdict = verdict.replace("yes", f"yes, from PTX, with {machine.driver_for(cuda)}")
            yield f"  {name:>5} {cards:13}{verdict}"


def main(flags: Namespace) -> None:
    if not flags.file and not flags.against:
        raise SettingError("nothing to inspect is named", "Name a file, or pass --against PYTHON.")
    if not flags.file:
        return against.main(flags)
    libraries = contents.inspect(flags.file)
    whole = _whole(libraries, flags.file.name or str(flags.file))
    facts = _describe(whole, [each.elf for each in libraries])
    facts["runs_on"] = {Arch(number).dotted: whole.runs_on(number) for number in GPUS}
    facts["files"] = [_describe(library, [library.elf]) for library in libraries]
    facts |= against.judge(flags) if flags.against else {}
    # Where the driver at hand can't compile the PTX, that GPU is not served.
    too_old = {
        gpu.capability: problem
        for gpu in machine.gpus()
        if (problem := compatibility.gpu_problem(whole, gpu))
        and whole.runs_on(gpu.capability) != "no"
    }
    facts["runs_on"] |= {Arch(number).dotted: "no" for number in too_old}
    facts["driver_problems"] = list(too_old.values())
    unmet = list(_unmet(libraries, whole, flags)) if flags.require_arch is not None else []
    facts["unmet"] = [{"arch": name, "file": file} for name, file in unmet]
    console = Console()
    if flags.json:
        print(json.dumps(facts, indent=2))
    elif not flags.against:
        console.say("\n".join(_lines(facts, whole)))
    if whole.has_unread_device_code:
        console.warn("some HIP code is compressed, and its archs can't be read")
    if unmet and not whole.codes:
        fix = "It was built for the CPU. `kernsmith wheel` builds for a GPU, or says why not."
        raise CheckError(f"{whole.name} has no GPU code that can be read", fix)
    is_cuda_gate = flags.require_arch and "gfx" not in flags.require_arch.lower()
    for each in arch.parse(flags.require_arch) if is_cuda_gate else ():
        if each.number in too_old:
            raise CheckError(
                f"{whole.name} won't run here: {too_old[each.number]}",
                f"Update the driver, or add {each} to the arch list.",
            )
    if unmet:
        missing = ";".join(dict.fromkeys(name for name, _ in unmet))
        partial = " If some libraries are for certain GPUs only, pass --allow-partial."
        raise CheckError(
            f"{whole.name} won't run on {missing}",
            f"Add {missing} to the arch list, and rebuild.{partial if len(libraries) > 1 else ''}",
            details="\n".join(
                f"{file} has nothing for {name}" for name, file in unmet[:_LISTED_FILES]
            ),
        )
    if flags.against:
        against.conclude(facts, flags.json)
