"""Answer a build's questions about the GPU from --arch, whatever this machine has.

probes/backend_site answers for torch.cuda, and probes/nvidia_smi.py for nvidia-smi. Both act only
in the backend's processes, so neither reaches the import check or the wheel.
"""

import shlex
import sys
from collections.abc import Mapping
from pathlib import Path

from kernsmith import probes
from kernsmith.builds.workarounds.base import announce
from kernsmith.core.runtime import machine, storage
from kernsmith.toolchain.environment import BuildEnvironment


def variables(environment: BuildEnvironment, others: Mapping[str, str]) -> dict[str, str]:
    """Return the variables under which a build sees one GPU for each arch."""
    tools = environment.toolchain
    if not tools.cuda:
        return {}
    folder = environment.work / "gpu-answers"
    command = shlex.join([sys.executable, "-IS", str(probes.path("nvidia_smi.py"))])
    environment.runner.do(
        storage.write, folder / "nvidia-smi", f'#!/bin/sh\nexec {command} "$@"\n', 0o755
    )
    driver = machine.DRIVER_FOR_CUDA.get(tools.cuda, max(machine.DRIVER_FOR_CUDA.values()))
    return {
        "KERNSMITH_GPUS": " ".join(dict.fromkeys(str(target.number) for target in tools.archs)),
        "KERNSMITH_DRIVER": f"{driver}.00 {tools.cuda}",
        "PATH": f"{folder}:{others['PATH']}",
    }


def report(environment: BuildEnvironment, notes: Path) -> None:
    """Tell of the answers, if the build has asked."""
    if (notes / "asked-about-gpu").exists():
        archs = ";".join(environment.toolchain.arch_names)
        reason = f"The build asks which GPU there is, and is told of one for {archs}."
        announce(environment.runner, "gpu-answers", reason)
