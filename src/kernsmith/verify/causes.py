"""Why a library won't load, in plain words."""

import re
from typing import NamedTuple

from kernsmith.binaries import elf as elves
from kernsmith.binaries.loader import Gaps
from kernsmith.python.interpreter import Torch
from kernsmith.runtime import process

# What a CUDA or ROCm toolkit brings.
RUNTIME = (
    r"lib(cudart|cublas|cusparse|cusolver|curand|cufft|cudnn|nvrtc|nvJitLink|nccl|amdhip|hip|roc)"
)


class Fault(NamedTuple):
    kind: str
    problem: str


def explain(gaps: Gaps, torch: Torch | None) -> list[Fault]:
    """A missing library explains its symbols, and so does a missing version."""
    faults = [_missing_library(name, torch) for name in gaps.libraries]
    for version, library in list(gaps.versions.items())[-1:]:
        if version.startswith(("GLIBCXX", "CXXABI")):
            cause = "built with a compiler that is newer than the libstdc++ that loads it"
        else:
            cause = f"built for a newer {'glibc' if 'GLIBC_' in version else library.name}"
        faults.append(Fault("version", f"{cause}: {library} has no {version}"))
    return faults or ([_missing_symbols(gaps, torch)] if gaps.symbols else [])


def _missing_library(name: str, torch: Torch | None) -> Fault:
    if name.startswith(("libc10", "libtorch")):
        lack = f"{torch} has none" if torch else "there is no torch"
        return Fault("torch", f"it needs {name}, and {lack}")
    major = re.fullmatch(r"lib(?:cudart|cublas|nvrtc)\w*\.so\.(\d+)[\d.]*", name)
    if major and torch and torch.cuda and torch.cuda.major != int(major[1]):
        return Fault("cuda", f"built for CUDA {major[1]}, but this is {torch}: it needs {name}")
    return Fault("library", f"it needs {name}, which the loader doesn't find")


def _missing_symbols(gaps: Gaps, torch: Torch | None) -> Fault:
    torchs = [n for n in gaps.symbols if elves.is_torch_symbol(n) or re.match("(aoti_)?torch_", n)]
    pythons = [name for name in gaps.symbols if re.match("_?Py", name)]
    example = (torchs or pythons or gaps.symbols)[0]
    shown = process.ask(process.program("c++filt")[example]).out.strip() or example
    count = f"{len(gaps.symbols)} symbols are missing, such as" if gaps.symbols[1:] else "missing"
    detail = f"{count} {shown[:200]} (undefined symbol)"
    if pythons and not torchs:
        return Fault("python", f"built for another Python: {detail}")
    if not torchs:
        return Fault("symbol", detail)
    core = [each for each in gaps.loaded if each.soname == "libc10.so"]
    abis = {each.cxx11_abi for each in (*gaps.loaded[:1], *core)}
    if abis == {True, False}:
        return Fault("abi", f"built with the other C++ ABI than this torch has: {detail}")
    return Fault("torch", f"{'built for another torch' if torch else 'it needs torch'}: {detail}")
