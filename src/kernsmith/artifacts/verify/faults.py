"""Say in plain words why a library won't load."""

import re
from pathlib import Path
from typing import NamedTuple

from kernsmith.artifacts.binaries import elf as elves
from kernsmith.artifacts.binaries.loader import Unresolved
from kernsmith.core.runtime import process
from kernsmith.toolchain.python.interpreter import Torch

# What a CUDA or ROCm toolkit brings.
RUNTIME = (
    r"lib(cudart|cublas|cusparse|cusolver|curand|cufft|cudnn|nvrtc|nvJitLink|nccl|amdhip|hip|roc)"
)


class Fault(NamedTuple):
    """One reason. Its kind is library, symbol, version, torch, cuda, abi, python, platform, stack,
    gpu or hidden.
    """

    kind: str
    problem: str
    fix: str = ""  # If the fault is the machine's, so that no rebuild would help.


def explain(unresolved: Unresolved, torch: Torch | None) -> list[Fault]:
    """Put gaps in words. A missing library explains its symbols, and so does a missing version."""
    faults = [_missing_library(name, torch) for name in unresolved.libraries]
    if unresolved.versions:
        faults.append(_missing_version(*list(unresolved.versions.items())[-1]))
    if unresolved.symbols and not faults:
        faults.append(_missing_symbols(unresolved, torch))
    return faults


def _missing_library(name: str, torch: Torch | None) -> Fault:
    if name.startswith(("libc10", "libtorch")):
        lack = f"{torch} has none" if torch else "there is no torch"
        return Fault("torch", f"it needs {name}, and {lack}")
    major = re.fullmatch(r"lib(?:cudart|cublas|nvrtc)\w*\.so\.(\d+)[\d.]*", name)
    if major and torch and torch.cuda and torch.cuda.major != int(major[1]):
        return Fault("cuda", f"built for CUDA {major[1]}, but this is {torch}: it needs {name}")
    return Fault("library", f"it needs {name}, which the loader doesn't find")


def _missing_version(version: str, library: Path) -> Fault:
    if version.startswith(("GLIBCXX", "CXXABI")):
        cause = "built with a compiler that is newer than the libstdc++ that loads it"
    else:
        cause = f"built for a newer {'glibc' if 'GLIBC_' in version else library.name}"
    return Fault("version", f"{cause}: {library} has no {version}")


def _missing_symbols(unresolved: Unresolved, torch: Torch | None) -> Fault:
    of_torch = [
        name
        for name in unresolved.symbols
        if elves.is_torch_symbol(name) or name.startswith(("aoti_torch_", "torch_"))
    ]
    of_python = [name for name in unresolved.symbols if name.startswith(("Py", "_Py"))]
    example = (of_torch or of_python or unresolved.symbols)[0]
    if example.startswith("_Z"):
        example = process.capture(process.program("c++filt")[example]).out.strip() or example
    count = (
        f"{len(unresolved.symbols)} symbols are missing, such as"
        if len(unresolved.symbols) > 1
        else "missing"
    )
    detail = f"{count} {example[:200]} (undefined symbol)"
    if not of_torch:
        if of_python:
            return Fault("python", f"built for another Python: {detail}")
        return Fault("symbol", detail)
    core = [library for library in unresolved.loaded if library.soname == "libc10.so"]
    if {library.cxx11_abi for library in (*unresolved.loaded[:1], *core)} == {True, False}:
        return Fault("abi", f"built with the other C++ ABI than this torch has: {detail}")
    return Fault("torch", f"{'built for another torch' if torch else 'it needs torch'}: {detail}")
