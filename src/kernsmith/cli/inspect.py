"""kernsmith inspect: what GPU code a file holds, and where it will run."""

import json
import re
from argparse import Namespace
from collections.abc import Iterator, Sequence
from typing import Any

from kernsmith import arch
from kernsmith.arch import Arch
from kernsmith.artifacts import contents
from kernsmith.artifacts.binary import Binary
from kernsmith.errors import CheckError
from kernsmith.runtime.console import Console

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


def _describe(library: Binary) -> dict[str, Any]:
    return {
        "name": library.name,
        "cubin": [each.dotted for each in library.archs if each.cubin],
        "ptx": [each.dotted for each in library.archs if each.ptx],
        "rocm": library.rocm,
        "has_unread_code": library.has_unread_device_code,
        "needs": [name for name in library.needed if _GPU_LIBRARY.match(name)],
        "cxx11_abi": library.cxx11_abi,
        "glibc": library.glibc,
    }


def _whole(libraries: Sequence[Binary], name: str) -> Binary:
    """All the libraries as if they were one."""
    abis = {each.cxx11_abi for each in libraries} - {None}
    floors = [each.glibc for each in libraries if each.glibc]
    return Binary(
        name,
        units=[unit for each in libraries for unit in each.units],
        rocm=sorted({target for each in libraries for target in each.rocm}),
        needed=sorted({needed for each in libraries for needed in each.needed}),
        has_unread_device_code=any(each.has_unread_device_code for each in libraries),
        cxx11_abi=abis.pop() if len(abis) == 1 else None,
        glibc=max(floors, key=lambda floor: [*map(int, floor.split("."))], default=None),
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
    yield f"{facts['name']}: {len(facts['files'])} ELF file(s)"
    for key in ("cubin", "ptx", "rocm", "needs"):
        if facts[key] or key != "rocm":
            yield f"  {key:8}{' '.join(facts[key]) or 'none'}"
    yield f"  C++ ABI {abi[facts['cxx11_abi']]}"
    yield f"  glibc   {facts['glibc'] + ' or newer' if facts['glibc'] else 'any'}"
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
            if not any(
                each.cubin and Arch(each.number, each.suffix).runs_on(number)
                for each in whole.archs
            ):
                verdict = verdict.replace("yes", "yes, once the driver has compiled its PTX")
            yield f"  {name:>5} {cards:13}{verdict}"


def main(flags: Namespace) -> None:
    libraries = contents.inspect(flags.file)
    whole = _whole(libraries, flags.file.name or str(flags.file))
    facts = _describe(whole)
    facts["runs_on"] = {Arch(number).dotted: whole.runs_on(number) for number in GPUS}
    facts["files"] = [_describe(library) for library in libraries]
    unmet = list(_unmet(libraries, whole, flags)) if flags.require_arch is not None else []
    facts["unmet"] = [{"arch": name, "file": file} for name, file in unmet]
    console = Console()
    if flags.json:
        print(json.dumps(facts, indent=2))
    else:
        console.say("\n".join(_lines(facts, whole)))
    if whole.has_unread_device_code:
        console.warn("some HIP code is compressed, and its archs can't be read")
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
