"""Answer a build's questions about the GPU from --arch, whatever this machine has.

probes/backend_site/_kernsmith_gpus.py answers for torch.cuda and for nvidia-smi. It acts only in the
backend's processes, so it reaches neither the import check nor the wheel.
"""

import shlex
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from kernsmith import probes
from kernsmith.builds.workarounds.base import AttemptSetup, Failure, Workaround, announce
from kernsmith.core.runtime import machine, storage
from kernsmith.toolchain.environment import BuildEnvironment


def variables(environment: BuildEnvironment, others: Mapping[str, str]) -> dict[str, str]:
    """Return the variables under which a build sees one GPU for each arch."""
    tools = environment.toolchain
    if not tools.cuda:
        return {}
    folder = environment.work / "gpu-answers"
    command = shlex.join(
        [sys.executable, "-IS", str(probes.path("backend_site/_kernsmith_gpus.py"))]
    )
    environment.runner.do(
        storage.write, folder / "nvidia-smi", f'#!/bin/sh\nexec {command} "$@"\n', 0o755
    )
    driver = machine.DRIVER_FOR_CUDA.get(tools.cuda, max(machine.DRIVER_FOR_CUDA.values()))
    return {
        "KERNSMITH_GPUS": " ".join(dict.fromkeys(str(target.number) for target in tools.archs)),
        "KERNSMITH_DRIVER": f"{driver}.65.06 {tools.cuda}",
        "PATH": f"{folder}:{others['PATH']}",
    }


def report(environment: BuildEnvironment, notes: Path) -> None:
    """Tell of the answers, if the build has asked."""
    if (notes / "asked-about-gpu").exists():
        archs = ";".join(environment.toolchain.arch_names)
        reason = f"The build asks which GPU there is, and is told of one for {archs}."
        announce(environment.runner, "gpu-answers", reason)


@dataclass(frozen=True)
class WithoutAnswers(Workaround):
    """Lets the build see the machine as it is, where our answers may be what has broken it."""

    name = "no-gpu-answers"
    is_guess = True

    @classmethod
    def matches(cls, failure: Failure) -> Iterator[Workaround]:
        """Yield one, unless a compile has failed that only true answers have gone into."""
        may_be_ours = "made-up-gpu" in failure.notes or not failure.compile_failed
        if "asked-about-gpu" in failure.notes and may_be_ours:
            yield cls()

    def apply(self, setup: AttemptSetup) -> None:
        setup.answers_for_gpus = False

    def sentence(self) -> str:
        return (
            "The build has failed after asking about the GPU, so it is tried without our answers."
        )
