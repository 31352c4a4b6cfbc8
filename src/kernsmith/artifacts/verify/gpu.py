"""Tell whether a library's GPU code runs on a GPU with its driver."""

from kernsmith.artifacts.binaries.binary import Binary
from kernsmith.core.arch import Arch, Version
from kernsmith.core.runtime import machine


def cuda_for_ptx(library: Binary, gpu: int) -> Version | None:
    """Return the CUDA version that the driver must have, if that GPU gets PTX and no cubin."""
    versions = []
    for unit in library.units:
        has_cubin = any(arch.cubin_runs_on(gpu) for arch in unit.archs)
        if unit.ptx_cuda and not has_cubin and any(arch.runs_on(gpu) for arch in unit.archs):
            versions.append(unit.ptx_cuda)
    return max(versions, default=None)


def problem(library: Binary, gpu: machine.Gpu) -> str:
    """Say why the library won't run there, or return ""."""
    if library.runs_on(gpu.capability) == "no":
        codes = " ".join(library.codes)
        return f"it has no code for the {gpu.name} ({Arch(gpu.capability)}): only {codes}"
    for_runtime = Version(library.cuda_major or 0, 0)
    needed = max(cuda_for_ptx(library, gpu.capability) or for_runtime, for_runtime)
    if gpu.newest_cuda() < needed:
        return f"on the {gpu.name} it needs {machine.driver_for(needed)}, and this is {gpu.driver}"
    return ""
