"""What is compiled against a candidate CCCL: PyTorch's CUDA sources, or our three small ones."""

import fnmatch
import os
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from kernsmith.builds.build import Build
from kernsmith.builds.targets.commands import TORCH_DEVICE_DEFINES
from kernsmith.compile.launcher_setup import Launcher
from kernsmith.core.compilers import compiler_variables
from kernsmith.core.errors import CheckError, SettingError
from kernsmith.core.runtime import storage
from kernsmith.recipes.cccl import QUICK_SOURCES
from kernsmith.recipes.cccl.options import CcclOptions, Shard
from kernsmith.recipes.cccl.verdict import Compiles, NinjaFolder
from kernsmith.toolchain.cuda import overlay
from kernsmith.toolchain.cuda.nvcc import Nvcc
from kernsmith.toolchain.python import interpreter, requirements
from kernsmith.toolchain.tools import cmake, git

_LIBRARY = "lib/libtorch_cuda.so"
_MATH_LIBRARIES = "cublas,cufft,cufile,curand,cusolver,cusparse,nvjitlink,nvrtc,nvtx"


def share(targets: list[str], patterns: Sequence[str], shard: Shard) -> list[str]:
    """Return the targets of one shard that match. A pattern may match any part of a path."""
    matching = set() if patterns else set(targets)
    for pattern in patterns:
        found = fnmatch.filter(targets, f"*{pattern}*")
        if targets and not found:
            fix = f"Match one such as {targets[0]}."
            raise SettingError(f"--target {pattern} matches no target", fix)
        matching.update(found)
    return [target for target in targets if target in matching and shard.holds(target)]


def requirements_of(build: Build[CcclOptions], pytorch: Path) -> list[str]:
    """Return what configuring this PyTorch takes."""
    toolchain = build.toolbox.plan.toolchain
    listings = [pytorch / name for name in ("requirements-build.txt", "requirements.txt")]
    needs = next((requirements.read(path) for path in listings if path.exists()), [])
    has_cublas = (
        isinstance(toolchain, Nvcc) and (toolchain.toolkit.include / "cublas_v2.h").exists()
    )
    if not has_cublas and not any(map(requirements.is_torch, needs)):  # torch brings them too.
        needs.append(f"cuda-toolkit[{_MATH_LIBRARIES}]=={toolchain.cuda}.*")
    return needs


def build_folder(build: Build[CcclOptions], pytorch: Path) -> tuple[NinjaFolder, list[str]]:
    """Return the folder to configure PyTorch in, kept as far as is safe, and CMake's arguments."""
    environment = build.toolbox.as_it_is()
    launcher = Launcher(environment)
    folder = environment.work / "build"
    paths = filter(None, [pytorch, pytorch / "tools", os.environ.get("PYTHONPATH")])
    env = launcher.wrap_compilers() | {"PYTHONPATH": os.pathsep.join(map(str, paths))}
    ours = {"USE_NCCL": "OFF", "TORCH_CUDA_ARCH_LIST": ";".join(build.archs)}
    arguments = cmake.combine(ours | launcher.cmake_defines(), build.options.cmake_args)
    tools = (environment.identity, environment.venv.path, compiler_variables())
    flags = [os.environ.get(f"{name}FLAGS") for name in ("C", "CXX", "CUDA", "LD")]
    commit = git.query(pytorch, "rev-parse", "HEAD")
    environment.runner.do(cmake.keep_folder, folder, tools, [arguments, flags, commit])
    return NinjaFolder(environment, folder, env, commit), arguments


def cuda_targets(build: Build[CcclOptions], ninja: NinjaFolder) -> Compiles:
    """List the CUDA objects of libtorch_cuda, once CMake is known to have taken the private toolkit.

    A dry run has configured nothing, and gets none.
    """
    if build.options.dry_run:
        return {}
    at_least = build.options.min_targets
    cache = cmake.read_cache(ninja.folder)
    home = ninja.environment.work / "cuda"
    for name, path in (
        ("CUDA_TOOLKIT_ROOT_DIR", home),
        ("CUDA_NVCC_EXECUTABLE", home / "bin/nvcc"),
    ):
        if name not in cache or Path(cache[name]).resolve() != path.resolve():
            raise CheckError(
                f"CMake's {name} is {cache.get(name, 'unset')}, not the private {path}",
                "Remove whatever points CMake at another toolkit: a variable, or --cmake-args.",
            )
    # With HAVE_SOVERSION, as Debian has it, that name is only a link to the real library.
    inputs = ninja.ask("-t", "inputs", _LIBRARY)
    listing = build.output_dir / "cuda_targets.txt"
    targets = sorted(set(re.findall(r"^(.*torch_cuda\.dir/.*\.cu\.o)$", inputs, re.M)))
    storage.write(listing, "".join(f"{target}\n" for target in targets))
    ninja.environment.runner.say(
        f"{_LIBRARY} has {len(targets)} CUDA targets, listed in {listing}."
    )
    if len(targets) < at_least:
        raise CheckError(
            f"ninja lists {len(targets)} CUDA targets, fewer than {at_least}",
            "If that is all of them, lower --min-targets.",
            cause="PyTorch may have moved its objects out of torch_cuda.dir, or left CUDA out.",
        )
    return ninja.cmakes_compiles(targets)


def quick(build: Build[CcclOptions]) -> tuple[NinjaFolder, Compiles]:
    """Return our small sources, with PyTorch's flags."""
    environment = build.toolbox.as_it_is()
    python = environment.python
    torch = environment.torch
    assert python and torch
    abi = interpreter.abi_defines(environment.runner, python, torch, environment.work)
    real_nvcc = environment.work / "cuda" / overlay.REAL_TOOLS / "nvcc"
    private = replace(environment.toolchain, program=real_nvcc)
    nvcc = private.device_compiler([f"-std=c++{torch.standard}"], for_torch=True)
    defines = [*TORCH_DEVICE_DEFINES, "CUB_WRAPPED_NAMESPACE=at_cuda_detail", *abi[:1]]
    nvcc = nvcc[[f"-D{define}" for define in defines]]
    # Through the link, so that another virtualenv with this torch hits the cache.
    launcher = Launcher(environment)
    environment.runner.do(launcher.link_folders)
    nvcc = nvcc[[f"-isystem={launcher.aliased(folder)}" for folder in torch.includes]]
    compiles = {f"{path.name}.o": (nvcc, str(path)) for path in sorted(QUICK_SOURCES.glob("*.cu"))}
    ninja = NinjaFolder(environment, environment.work / "quick", environment.variables())
    ninja.write(compiles, ninja.folder / "build.ninja")
    return ninja, compiles
