"""Try wheels as their user will: alone with their declared dependencies, far from the build."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from kernsmith import probes
from kernsmith.binaries import contents, loader
from kernsmith.binaries.binary import Binary
from kernsmith.binaries.wheelfile import Wheel
from kernsmith.environment import Environment
from kernsmith.errors import CheckError
from kernsmith.python import clean_site, interpreter, requirements, torches, virtualenv
from kernsmith.python.interpreter import Python
from kernsmith.runtime import machine, process, storage
from kernsmith.runtime.diagnose import CommandError, Findings
from kernsmith.tools.uv import uv
from kernsmith.verify import causes, checks
from kernsmith.verify.checks import Promise, Verdict

_NEEDS_GPU = re.compile(
    r"active drivers|NVIDIA driver|CUDA driver|libcuda\.so|libnvidia-|No (CUDA|HIP) GPUs|NVML"
    r"|no CUDA-capable|CUDA (is )?not available|(Cuda|CUDA) ?(Runtime)?Error|stub library",
    re.I,
)
_SYSTEM = re.compile(r"/(usr/)?lib(64)?/([\w-]+-linux-gnu/)?[^/]+")


@dataclass(frozen=True)
class Trial:
    environment: Environment
    python: Python
    site: Path
    binaries: Sequence[Binary]
    lacking: list[str]  # Dependencies that can't be had.


def set_up(environment: Environment, python: Python, wheels: Sequence[Wheel]) -> Trial:
    runner, site = environment.runner, storage.emptied(environment.work / "trial")
    install = uv(True)["pip", "install", "--no-deps", "--no-cache", "--python", python.executable]
    runner.run(
        "Install the wheels alone", install["--target", site, [each.path for each in wheels]]
    )
    binaries = [each for each in contents.inspect(site) if each.elf.kind in ("ET_DYN", "ET_EXEC")]

    needs, wanted = [need for each in wheels for need in each.requires], environment.options.torch
    sites = [site, *environment.sites, *map(Path, python.sites)]
    if python.torch and wanted not in (None, python.torch.release):
        python, sites = replace(python, torch=None), [site]
    if absent := clean_site.link_requirements(needs, python, sites, None):
        python = _download(environment, python, absent)
        sites.append(python.packages)
    lacking = clean_site.link_requirements(needs, python, sites, site)
    if python.torch and any(map(requirements.is_torch, needs)):
        # The wrong torch tells more than none.
        clean_site.link_requirements(["torch"], python, sites, site)
        clean_site.link(python.torch.folder, site / "torch")
    python = python if (site / "torch").exists() else replace(python, torch=None)
    return Trial(environment, python, site, binaries, lacking)


def _download(environment: Environment, python: Python, needs: list[str]) -> Python:
    """A Python whose own packages are those of `needs` that can be had. A torch at hand stays."""
    options, cuda = environment.options, environment.toolchain.cuda
    venv = virtualenv.choose(environment.work / "dependencies", None, python, options.offline)
    if python.torch:
        needs = requirements.without_torch(needs)
    elif any(map(requirements.is_torch, needs)):
        release = options.torch or (cuda and torches.best(cuda, python.version))
        needs += [f"torch=={release}.*"] * bool(release)
    virtualenv.fill(
        environment.runner, venv, python, [], None, needs, keeps_torch=bool(python.torch)
    )
    torch = python.torch or (None if options.offline else interpreter.describe(venv.python).torch)
    return replace(python, packages=venv.packages, torch=torch)


def check(trial: Trial, wheels: Sequence[Wheel], promise: Promise, verdict: Verdict) -> None:
    """Every module and package imports, and every other library resolves."""
    verdict.unchecked += [f"{need} can't be had here" for need in trial.lacking]
    for library in trial.binaries:
        inits = library.elf.module_inits
        if inits and not library.is_module and not Path(library.name).name.startswith("lib"):
            raise CheckError(
                f"Python can't import {library.name}: it exports {inits[0]} instead",
                "Make the module's name in its source agree with its file's.",
            )
    modules = [each.module_name for each in trial.binaries if each.is_module]
    packages = [name for wheel in wheels for name in _packages(wheel, trial.binaries)]
    results = _import(trial, list(dict.fromkeys([*packages, *modules])))
    mapped = {path for name in packages for path in results[name]["mapped"]}
    needs_runtime = _resolve(trial, mapped, promise, verdict)
    for name, result in results.items():
        if not (error := result["error"].strip()):
            verdict.checks.append(f"import {name}")
        elif excuse := _excuse(trial, result, promise, needs_runtime):
            verdict.unchecked.append(f"import {name}: {excuse}; its symbols were resolved instead")
        else:
            findings = Findings()
            findings.feed(error.splitlines()[-1] + "\n")
            failure = CommandError(
                f"`import {name}` fails with only the wheel's dependencies", findings
            )
            failure.details = error
            if absent := result["absent"]:
                failure.fix = (
                    f"Declare what has {absent} as a dependency, or pass --provided {absent}."
                )
            raise failure


def _packages(wheel: Wheel, binaries: Sequence[Binary]) -> list[str]:
    """Its own: not the tests or the examples that a careless setup.py packs too."""
    tops = [
        name.partition("/")[0] for name in wheel.files if re.fullmatch(r"\w+/__init__\.py", name)
    ]
    native = {each.name.partition("/")[0] for each in binaries}
    project = wheel.name.replace("-", "_")
    return [top for top in tops if top in native or project.startswith(top.lower())] or tops[:1]


def _import(trial: Trial, names: list[str]) -> dict[str, Any]:
    answer = trial.environment.work / "imports.json"
    script = process.program(trial.python.executable)["-IS", probes.path("try_imports.py")]
    has_torch = trial.python.torch and any(each.elf.links_torch for each in trial.binaries)
    command = script[trial.site, answer, "torch" if has_torch else "-", names]
    env = trial.environment.toolchain.loader_env()
    trial.environment.runner.run("Import", command.with_env(**env).with_cwd(answer.parent))
    return storage.read_json(answer)


def _resolve(trial: Trial, mapped: set[str], promise: Promise, verdict: Verdict) -> list[str]:
    """Returns the toolkit's libraries that the wheels need and don't bring."""
    paper, torch = loader.inside(trial.python), trial.python.torch
    homes = [trial.site.resolve(), *(each.resolve().parent for each in trial.site.iterdir())]
    brought = set(paper.loaded.values())

    def is_ours(path: Path) -> bool:
        return any(map(path.resolve().is_relative_to, homes))

    # What the package loads by hand counts, unless the build machine lent it.
    paper.folders, paper.trusts_absolute_paths = (), False
    own = {str(each.elf.path.resolve()) for each in trial.binaries}
    for path in map(Path, sorted(filter(os.path.isfile, mapped))):
        if is_ours(path) and not path.name.startswith(("libtorch", "libc10")):
            paper.preload(path, is_global=True, is_trusted=str(path) not in own)
    gaps_of = {each.name: paper.open(each.elf) for each in trial.binaries}
    runtime: list[str] = []
    for library in trial.binaries:
        gaps = gaps_of[library.name]
        users = (g for name, g in gaps_of.items() if name != library.name and not g)
        if gaps and any(library.elf.path.samefile(e.path) for g in users for e in g.loaded):
            continue  # It loads with the library that needs it.
        foreign = (e for e in gaps.loaded if e not in brought and not is_ours(e.path))
        lent = [each for each in foreign if not _SYSTEM.fullmatch(str(each.path))]
        outside = [e.soname for e in lent if not loader.matching(*loader.DRIVER)(e.soname)]
        outside += [name for name in gaps.libraries if re.match(causes.RUNTIME, name)]
        for name in (name for name in outside if not loader.matching(*promise.provided)(name)):
            runtime.append(name)
            if not trial.lacking:
                verdict.warnings.append(
                    f"{library.name} needs {name}, which the wheel neither holds nor requires"
                )
        is_unknowable = gaps.libraries and (trial.lacking or set(gaps.libraries) <= {*outside})
        if is_unknowable or (gaps and trial.lacking and not torch and library.elf.calls_torch):
            verdict.unchecked.append(f"the symbols of {library.name}")
        else:
            checks.require_loading(library.name, gaps, promise.provided, torch)
    verdict.checks += ["symbols"] * bool(trial.binaries)
    return runtime


def _excuse(trial: Trial, result: dict[str, Any], promise: Promise, runtime: list[str]) -> str:
    """Why a failed import says nothing against the wheel, if it doesn't."""
    sought = re.search(r"undefined symbol: (\w+)|(\S+): cannot open shared", result["error"])
    name = (result["absent"] or "").partition(".")[0] or (sought[1] or sought[2] if sought else "")
    if name and loader.matching(*promise.provided, *runtime)(name):
        return f"it needs {name} from its host"
    if name and trial.lacking and not (sought and sought[1]):
        return f"it needs {name}"
    return "it needs a GPU" if _NEEDS_GPU.search(result["error"]) and not machine.gpus() else ""
