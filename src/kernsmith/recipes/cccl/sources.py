"""What is compiled against a candidate CCCL: PyTorch's CUDA sources, or our three small ones."""

import fnmatch
import os
import re
import zlib
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from kernsmith import arch
from kernsmith.compile.launching import Launcher
from kernsmith.environment import Environment
from kernsmith.errors import CheckError, SettingError
from kernsmith.launcher import step
from kernsmith.python import interpreter, requirements
from kernsmith.recipes.cccl import QUICK_SOURCES
from kernsmith.recipes.cccl.verdict import Compiles, Trial
from kernsmith.runtime import storage
from kernsmith.targets.flags import TORCH_DEVICE_DEFINES
from kernsmith.toolchain.base import Toolchain
from kernsmith.tools import cmake

_LIBRARY = "lib/libtorch_cuda.so"
_MATH_LIBRARIES = "cublas,cufft,cufile,curand,cusolver,cusparse,nvjitlink,nvrtc,nvtx"


class Shard(NamedTuple):
    number: int
    total: int

    @classmethod
    def parse(cls, text: str) -> "Shard":
        match = re.fullmatch(r"(\d{1,9})/(\d{1,9})", text.strip(), re.ASCII)
        if not match or not 1 <= int(match[1]) <= int(match[2]):
            raise SettingError(f"{text!r} is not a shard", "Write I/N, with I from 1 to N.")
        return cls(int(match[1]), int(match[2]))

    def holds(self, target: str) -> bool:
        """By name alone, so that jobs agree even if PyTorch gains a file between their clones."""
        return zlib.crc32(target.encode()) % self.total == self.number - 1

    def __str__(self) -> str:
        return f"{self.number}/{self.total}"


def share(targets: list[str], patterns: Sequence[str], shard: Shard) -> list[str]:
    """A pattern may match any part of a target's path."""
    matches = {pattern: fnmatch.filter(targets, f"*{pattern}*") for pattern in patterns or "*"}
    for pattern in (each for each, found in matches.items() if targets and not found):
        raise SettingError(
            f"--target {pattern} matches no target", f"Match one such as {targets[0]}."
        )
    return [
        each
        for each in targets
        if shard.holds(each) and any(each in found for found in matches.values())
    ]


def requirements_of(pytorch: Path, toolchain: Toolchain) -> list[str]:
    listings = [pytorch / name for name in ("requirements-build.txt", "requirements.txt")]
    needs = next((requirements.read(each) for each in listings if each.exists()), [])
    # torch's own wheel brings these too.
    if not toolchain.has_math_libraries and not any(map(requirements.is_torch, needs)):
        needs.append(f"cuda-toolkit[{_MATH_LIBRARIES}]=={toolchain.cuda}.*")
    return ["cmake", "ninja", *needs]


def configure(environment: Environment, cmake_args: Sequence[str], commit: str | None) -> Trial:
    source, folder = environment.work / "pytorch", environment.work / "build"
    paths = filter(None, [source, source / "tools", os.environ.get("PYTHONPATH")])
    env = environment.variables() | {"PYTHONPATH": os.pathsep.join(map(str, paths))}
    ours = {"USE_NCCL": "OFF", "TORCH_CUDA_ARCH_LIST": arch.spell(environment.toolchain.archs)}
    arguments = cmake.combine(ours | Launcher(environment).cmake_defines(), cmake_args)
    tools = storage.digest(environment.identity, environment.venv.path, step.variables())
    flags = [os.environ.get(f"{name}FLAGS") for name in ("C", "CXX", "CUDA", "LD")]
    environment.runner.do(cmake.keep_folder, folder, tools, [arguments, flags, commit])
    environment.runner.do(Launcher(environment).configure, environment.work)
    command = environment.venv.program("cmake")[
        "-S", source, "-B", folder, "-G", "Ninja", arguments
    ]
    environment.runner.run(
        "Configure PyTorch", command.with_env(**env, SCCACHE_NO_DIST_COMPILE="1")
    )
    return Trial(environment, folder, env)


def cuda_targets(trial: Trial, output_dir: Path, at_least: int) -> Compiles:
    """The CUDA objects of libtorch_cuda, once CMake is known to have taken the private toolkit."""
    cache, home = cmake.read_cache(trial.folder), trial.environment.work / "cuda"
    for name, path in (
        ("CUDA_TOOLKIT_ROOT_DIR", home),
        ("CUDA_NVCC_EXECUTABLE", home / "bin/nvcc"),
    ):
        if name not in cache or Path(cache[name]).resolve() != path.resolve():
            raise CheckError(
                f"CMake's {name} is {cache.get(name, 'unset')}, not the private {path}",
                "Remove whatever points CMake at another toolkit: a variable, or --cmake-args.",
            )
    inputs, listing = trial.ask("-t", "query", _LIBRARY), output_dir / "cuda_targets.txt"
    targets = sorted(set(re.findall(r"^ +(.*torch_cuda\.dir/.*\.cu\.o)$", inputs, re.M)))
    storage.write(listing, "".join(f"{target}\n" for target in targets))
    trial.environment.runner.say(
        f"{_LIBRARY} has {len(targets)} CUDA targets, listed in {listing}."
    )
    if len(targets) < at_least:
        raise CheckError(
            f"ninja lists {len(targets)} CUDA targets, fewer than {at_least}",
            "If that is all of them, lower --min-targets.",
            cause="PyTorch may have moved its objects out of torch_cuda.dir, or left CUDA out.",
        )
    return trial.cmakes_compiles(targets)


def quick(environment: Environment) -> tuple[Trial, Compiles]:
    """Our small sources, with PyTorch's flags."""
    python, torch, tools = environment.python, environment.torch, environment.toolchain
    assert python and torch
    abi = interpreter.abi_defines(environment.runner, python, torch, environment.work)
    private = replace(tools, program=environment.work / "cuda/bin/nvcc")
    nvcc = private.device_compiler([f"-std=c++{torch.standard}"], for_torch=True)
    defines = [*TORCH_DEVICE_DEFINES, "CUB_WRAPPED_NAMESPACE=at_cuda_detail", *abi[:1]]
    nvcc = nvcc[[f"-D{each}" for each in defines], [f"-isystem={each}" for each in torch.includes]]
    compiles = {f"{s.name}.o": (nvcc, str(s)) for s in sorted(QUICK_SOURCES.glob("*.cu"))}
    trial = Trial(environment, environment.work / "quick", environment.variables())
    trial.write(compiles, trial.folder / "build.ninja")
    return trial, compiles
