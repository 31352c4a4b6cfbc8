"""AMD's ROCm, through hipcc."""

import os
import re
import shutil
from collections.abc import Mapping
from pathlib import Path

from kernsmith import arch
from kernsmith.arch import Version
from kernsmith.python.interpreter import Python, Torch
from kernsmith.runtime import process
from kernsmith.runtime.runner import Runner
from kernsmith.settings.options import Options, Source, agreed, detected, variable
from kernsmith.toolchain import host
from kernsmith.toolchain.base import Toolchain

CMAKE_LISTS = ("CMAKE_HIP_ARCHITECTURES", "GPU_TARGETS", "AMDGPU_TARGETS", "PYTORCH_ROCM_ARCH")
_USUAL = Path("/opt/rocm/bin/hipcc")


class Rocm(Toolchain):
    kind = "hipcc"

    @property
    def codes(self) -> list[str]:
        return list(self.arch_names)

    def choose_torch(
        self,
        runner: Runner,
        options: Options,
        python: Python,
        must_import: bool,
        below: Version | None,
    ) -> Torch | None:
        if not (python.torch and python.torch.hip):
            runner.missing(f"{python} has no torch for ROCm", "Name one that has, with --python.")
        return python.torch

    def env(self) -> dict[str, str]:
        return super().env() | {"PYTORCH_ROCM_ARCH": ";".join(self.codes), "HIP_PLATFORM": "amd"}

    def cmake_defines(self) -> dict[str, str]:
        return {"GPU_BACKEND": "ROCM", **dict.fromkeys(CMAKE_LISTS, ";".join(self.codes))}


def find() -> Path | None:
    root = os.environ.get("ROCM_PATH") or os.environ.get("ROCM_HOME")
    path = (root and shutil.which(f"{root}/bin/hipcc")) or shutil.which("hipcc")
    return Path(path) if (path := path or shutil.which(_USUAL)) else None


def choose(runner: Runner, options: Options, stated: Mapping[Source, str]) -> Rocm:
    """`stated` holds the arch lists in the user's CMake arguments."""
    lists = dict(stated)
    if options.arch and (options.from_flag("arch") or "gfx" in options.arch.lower()):
        lists[options.sources["arch"]] = options.arch
    elif text := os.environ.get("PYTORCH_ROCM_ARCH", "").strip():
        lists[variable("PYTORCH_ROCM_ARCH")] = text
    parsed = {source: arch.parse_rocm(text) for source, text in lists.items()}
    names, source = agreed(parsed, ";".join) or _visible(runner)
    if not (hipcc := find()):
        runner.missing("hipcc was not found", "Install ROCm, or set ROCM_PATH to it.")
    hipcc = hipcc or _USUAL
    cc, cxx = host.choose(runner, options)
    version = host.banner_version(process.program(hipcc).with_env(HIP_PLATFORM="amd"))
    home = hipcc.parent.parent
    return Rocm(
        cc=cc,
        cxx=cxx,
        program=hipcc,
        version=version,
        home=home,
        arch_names=names,
        arch_source=source,
    )


def _visible(runner: Runner) -> tuple[list[str], Source]:
    listing = process.ask(process.program("rocm_agent_enumerator")).out
    if not (names := sorted(set(re.findall(r"^gfx(?!000)\w+", listing, re.M)))):
        runner.missing("no AMD GPU is visible", "Pass --arch gfx90a, or set PYTORCH_ROCM_ARCH.")
    return names, detected("the visible GPUs")
