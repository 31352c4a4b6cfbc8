"""Does a CCCL change break PyTorch's CUDA sources, and where?"""

from __future__ import annotations

import os
import re
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from kernsmith import arch, cmake, environment, payload, python, source, storage, toolchain
from kernsmith.build import Build
from kernsmith.environment import Venv
from kernsmith.errors import CheckError, SettingError
from kernsmith.native.flags import TORCH_DEVICE_DEFINES, TORCH_NVCC, torch_includes
from kernsmith.native.graph import Graph
from kernsmith.options import Options, count, git_ref, location, option, switch, words
from kernsmith.python import Python
from kernsmith.recipes import cccl_candidate, cccl_verdict
from kernsmith.recipes.cccl_verdict import Trial
from kernsmith.recipes.recipe import Recipe
from kernsmith.toolchain import Toolchain, cuda, overlay

_REPO = "https://github.com/pytorch/pytorch.git"
_LIBRARY = "lib/libtorch_cuda.so"
_MATH_LIBRARIES = "cublas,cufft,cufile,curand,cusolver,cusparse,nvjitlink,nvrtc,nvtx"


class Shard(NamedTuple):
    number: int
    total: int

    @classmethod
    def parse(cls, text: str) -> Shard:
        match = re.fullmatch(r"(\d{1,9})/(\d{1,9})", text.strip(), re.ASCII)
        if not match or not 1 <= int(match[1]) <= int(match[2]):
            raise SettingError(f"{text!r} is not a shard", "Write I/N, with I from 1 to N.")
        return cls(int(match[1]), int(match[2]))

    def holds(self, target: str) -> bool:
        """By name alone, so that jobs agree even if PyTorch gains a file between their clones."""
        return zlib.crc32(target.encode()) % self.total == self.number - 1

    def __str__(self) -> str:
        return f"{self.number}/{self.total}"


def infix(text: str) -> str:
    if Path(text).is_absolute() or ".." in Path(text).parts:
        raise SettingError(f"{text!r} leads out of build/", "Use a plain folder name.")
    return text


@dataclass(frozen=True)
class CcclOptions(Options):
    cccl: str | Path | None = option(
        "PLACE", "A CCCL checkout, git URL or include tree (default: the root)", location
    )
    cccl_tag: str | None = option("REF", "The CCCL to test, not HEAD", git_ref, env=("CCCL_TAG",))
    build_infix: str = option(
        "NAME", "Work in build/NAME/pytorch", infix, "", env=("CCCL_BUILD_INFIX",)
    )
    pytorch_repo: str | Path = option("URL", "PyTorch's repository", location, _REPO)
    pytorch_ref: str = option("REF", "Its branch, tag or commit", git_ref, "main")
    cmake_args: tuple[str, ...] = option(
        "ARGS", "More arguments for CMake", words, (), repeats=True
    )
    min_targets: int = option("N", "Fail if fewer CUDA targets are found", count, 100)
    shard: Shard = option("I/N", "Compile only this share of them", Shard.parse, Shard(1, 1))
    quick: bool = switch("The narrower check: torch's headers only, with no PyTorch clone")


def _usual_folder(options: CcclOptions) -> Path:
    return options.root / "build" / options.build_infix / "pytorch"


def prepare(build: Build, options: CcclOptions) -> tuple[Toolchain, Python]:
    toolchain.check_path(build.work, cmake.UNSAFE, "CMake")
    toolchain.check_disk(build, 2 if options.quick else 15)
    build.require_tool("git")
    target = python.target(build)
    toolkit = cuda.choose(build)
    archs = toolchain.choose_archs(build, toolkit, toolchain.release_archs(arch.PYTORCH, toolkit))
    return toolchain.with_nvcc(build, toolkit, archs), target


def run(build: Build, options: CcclOptions, setup: tuple[Toolchain, Python]) -> None:
    found, target = setup
    toolkit, cccl = found.toolkit, options.cccl or options.root
    assert toolkit
    cccl_candidate.check(
        cccl, options.cccl_tag, options.sources["cccl"] if options.cccl else "the root"
    )
    if options.quick:
        build.say(
            "--quick is the narrower check: it covers torch's headers, not PyTorch's sources."
        )
        torch = environment.choose_torch(build, target, toolkit.version, bound=False)
        venv = environment.prepare(build, target, ["cmake", "ninja"], torch)
    else:
        source.checkout(
            build, "PyTorch", options.pytorch_repo, options.pytorch_ref, build.work / "pytorch"
        )
        venv = environment.prepare(build, target, _requirements(build, toolkit))
    torch_identity, sites = environment.torch_in(build, venv)

    headers = cccl_candidate.install(
        build, cccl, options.cccl_tag, {**venv.env(), **found.env(toolkit.home)}
    )
    home = overlay.complete(build, toolkit, found.cc.path, sites, cccl=False)
    version = "VERSION"
    if not build.dry_run:
        version = cccl_candidate.version(headers)
        changed = cccl_candidate.overlay(headers, toolkit, home)
        build.say(f"Testing CCCL {version}; {changed} header(s) differ from the last run.")
    build.report.results |= {"cccl_version": version, "quick": options.quick}

    folder = build.work / ("quick" if options.quick else "build")
    env = {**venv.env(home / "bin"), **found.env(home)}
    if not options.quick:
        paths = [build.work / "pytorch", build.work / "pytorch/tools", os.environ.get("PYTHONPATH")]
        env["PYTHONPATH"] = os.pathsep.join(str(path) for path in paths if path)
    trial = Trial(build, found, venv.tool("ninja"), folder, home, env)
    tools = storage.digest(found.identity, torch_identity, venv.path)
    targets = (
        _write_quick(trial, venv, tools)
        if options.quick
        else _configure(trial, options, venv, tools)
    )
    if build.dry_run:
        trial.compile("Compile the CUDA targets", targets)
        return
    cccl_candidate.prove(build, trial.commands()[targets[0]], folder, home, env)
    build.report.results["targets"] = share = list(filter(options.shard.holds, targets))
    if not share:
        build.warn(f"shard {options.shard} holds none of the {len(targets)} targets")
        return
    cccl_verdict.judge(
        trial,
        share,
        version,
        lambda: overlay.complete(build, toolkit, found.cc.path, sites, "cuda-baseline"),
    )


def _requirements(build: Build, toolkit: cuda.Toolkit) -> list[str]:
    needs = ["cmake", "ninja"]
    for name in ("requirements-build.txt", "requirements.txt"):
        if (listing := build.work / "pytorch" / name).exists():
            needs += environment.read_requirements(listing)
            break
    # torch's own wheel brings these too.
    if not (toolkit.include / "cublas_v2.h").exists() and not any(map(environment.is_torch, needs)):
        needs.append(f"cuda-toolkit[{_MATH_LIBRARIES}]=={toolkit.version}.*")
    return needs


def _configure(trial: Trial, options: CcclOptions, venv: Venv, tools: str) -> list[str]:
    """Configure PyTorch, and return the CUDA objects of libtorch_cuda."""
    build, found = trial.build, trial.toolchain
    ours = {"USE_NCCL": "OFF", "TORCH_CUDA_ARCH_LIST": arch.spell(found.archs)}
    arguments = cmake.combine(ours | found.cache.cmake_defines(), options.cmake_args)
    if not build.dry_run:
        cmake.keep_folder(trial.folder, tools, [arguments, os.environ.get("CUDAFLAGS")])
    command = [venv.tool("cmake"), "-S", str(build.work / "pytorch"), "-B", str(trial.folder)]
    command += ["-G", "Ninja"]
    build.run(
        "Configure PyTorch", [*command, *arguments], {**trial.env, "SCCACHE_NO_DIST_COMPILE": "1"}
    )
    if build.dry_run:
        return ["CUDA_TARGETS"]

    cache = cmake.read_cache(trial.folder)
    expected = {
        "CUDA_TOOLKIT_ROOT_DIR": trial.home,
        "CUDA_NVCC_EXECUTABLE": trial.home / "bin/nvcc",
    }
    for name, path in expected.items():
        if name not in cache or Path(cache[name]).resolve() != path.resolve():
            raise CheckError(
                f"CMake's {name} is {cache.get(name, 'unset')}, not the private {path}",
                "Remove whatever points CMake at another toolkit: a variable, or --cmake-args.",
            )
    with build.stage("Find the CUDA targets"):
        inputs = trial.ask("-t", "query", _LIBRARY)
        targets = sorted(set(re.findall(r"^ +(.*torch_cuda\.dir/.*\.cu\.o)$", inputs, re.M)))
        usual = trial.folder if options.work_dir else _usual_folder(options) / "build"
        listing = build.output_dir(usual) / "cuda_targets.txt"
        storage.write(listing, "".join(f"{target}\n" for target in targets))
        build.say(f"{_LIBRARY} has {len(targets)} CUDA targets, listed in {listing}.")
    if len(targets) < options.min_targets:
        raise CheckError(
            f"ninja lists {len(targets)} CUDA targets, fewer than {options.min_targets}",
            "If that is all of them, lower --min-targets.",
            cause="PyTorch may have moved its objects out of torch_cuda.dir, or left CUDA out.",
        )
    return targets


def _write_quick(trial: Trial, venv: Venv, tools: str) -> list[str]:
    """Write a ninja file for our small sources, with PyTorch's flags, and return its objects."""
    build, found = trial.build, trial.toolchain
    sources = sorted(payload.path("quick").glob("*.cu"))
    targets = [f"{path.name}.o" for path in sources]
    if build.dry_run:
        return targets
    inside = python.describe(venv.python)
    assert inside.torch
    standard, defines = python.abi(build, inside, inside.torch)
    nvcc = [*found.cache.launcher, str(trial.home / "bin/nvcc"), "-ccbin", str(found.cxx.path)]
    nvcc += [*arch.nvcc_flags(found.archs), f"-std=c++{standard}"]
    nvcc += [*TORCH_NVCC, *TORCH_DEVICE_DEFINES]
    nvcc += [f"-D{define}" for define in ("CUB_WRAPPED_NAMESPACE=at_cuda_detail", defines[0])]
    for include in torch_includes(inside.torch.folder):
        nvcc += ["-isystem", str(include)]
    graph = Graph(".")
    for path, target in zip(sources, targets, strict=True):
        graph.add(path.name, target, [*nvcc, "-c", str(path)], [str(path)], compiles=True)
    graph.write(storage.kept_for(trial.folder, tools) / "build.ninja")
    return targets


RECIPE = Recipe(
    "pytorch_cccl",
    "Check whether a CCCL change breaks PyTorch.",
    CcclOptions,
    prepare,
    run,
    own_work_folder=_usual_folder,
    runs_cmake=True,
)
