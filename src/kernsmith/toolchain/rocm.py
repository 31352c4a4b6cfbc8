"""AMD's ROCm, through hipcc."""

import os
import re
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from kernsmith.core import arch
from kernsmith.core.runtime import process, storage
from kernsmith.core.runtime.runner import Runner
from kernsmith.core.settings.options import Options, SettingSource, agreed, detected, variable
from kernsmith.toolchain import host
from kernsmith.toolchain.base import Toolchain
from kernsmith.toolchain.python.interpreter import Python, Torch
from kernsmith.toolchain.python.torch_choice import TorchConstraints

CMAKE_LISTS = ("CMAKE_HIP_ARCHITECTURES", "GPU_TARGETS", "AMDGPU_TARGETS", "PYTORCH_ROCM_ARCH")
_USUAL = Path("/opt/rocm/bin/hipcc")


class Rocm(Toolchain):
    """hipcc, with the host's compilers."""

    kind = "hipcc"

    @property
    def codes(self) -> list[str]:
        """The AMD targets, such as gfx90a."""
        return list(self.arch_names)

    def compilers_to_wrap(self, folder: Path) -> dict[Path, Path]:
        """Add hipcc, both on PATH and where torch looks for it."""
        wrappers = super().compilers_to_wrap(folder) | {folder / "hipcc": self.program}
        if self.private:
            wrappers[self.private / "bin/hipcc"] = self.program
        return wrappers

    def completed(self, runner: Runner, home: Path, sites: Sequence[Path]) -> "Rocm":
        """Return it with a home made of links, in which a wrapper can take hipcc's place."""
        private = home.with_name("rocm")
        runner.do(_link_home, self.home, private)
        return replace(self, private=private)

    def choose_torch(
        self, runner: Runner, options: Options, python: Python, constraints: TorchConstraints
    ) -> Torch | None:
        """Return the Python's own torch, which must be a build for ROCm."""
        if not (python.torch and python.torch.hip):
            runner.missing(f"{python} has no torch for ROCm", "Name one that has, with --python.")
        return python.torch

    def env(self) -> dict[str, str]:
        """Return the variables that torch and hipcc read."""
        variables = super().env() | {
            "PYTORCH_ROCM_ARCH": ";".join(self.codes),
            "HCC_AMDGPU_TARGET": ",".join(self.codes),  # hipcc's default.
            "HIP_PLATFORM": "amd",
            "ROCM_HOME": str(self.private or self.home),
        }
        if "ROCM_PATH" in os.environ:
            variables["ROCM_PATH"] = variables["ROCM_HOME"]
        return variables

    def cmake_defines(self) -> dict[str, str]:
        """Return the arch list under each name that projects read."""
        return {"GPU_BACKEND": "ROCM", **dict.fromkeys(CMAKE_LISTS, ";".join(self.codes))}


def _link_home(home: Path, private: Path) -> None:
    (storage.emptied(private) / "bin").mkdir()
    for entry in home.iterdir():
        if entry.name != "bin":
            (private / entry.name).symlink_to(entry)
    for tool in (home / "bin").iterdir():
        # In Debian's layout, every program of the machine lies beside hipcc.
        if tool.name != "hipcc" and re.match(r"\.?(hip|roc|amd)", tool.name):
            (private / "bin" / tool.name).symlink_to(tool)


def find() -> Path | None:
    """Return hipcc from ROCM_PATH, from PATH, or from its usual place."""
    root = os.environ.get("ROCM_PATH") or os.environ.get("ROCM_HOME")
    candidates = ["hipcc", str(_USUAL)]
    if root:
        candidates.insert(0, f"{root}/bin/hipcc")
    return next((Path(path) for path in map(shutil.which, candidates) if path), None)


def choose(runner: Runner, options: Options, stated: Mapping[SettingSource, str]) -> Rocm:
    """Return the ROCm toolchain. `stated` holds the arch lists in the user's CMake arguments."""
    lists = dict(stated)
    if options.arch and (options.from_flag("arch") or "gfx" in options.arch.lower()):
        lists[options.origins["arch"]] = options.arch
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


def _visible(runner: Runner) -> tuple[list[str], SettingSource]:
    listing = process.capture(process.program("rocm_agent_enumerator")).out
    if not (names := sorted(set(re.findall(r"^gfx(?!000)\w+", listing, re.M)))):
        runner.missing("no AMD GPU is visible", "Pass --arch gfx90a, or set PYTORCH_ROCM_ARCH.")
    return names, detected("the visible GPUs")
