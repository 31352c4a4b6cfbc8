"""kernsmith doctor: what this machine has, and which builds can run on it."""

import json
import os
import shutil
from argparse import Namespace
from pathlib import Path
from typing import Any

from kernsmith.builds.build import Build
from kernsmith.builds.caller import Caller
from kernsmith.builds.context import opened, work_folder
from kernsmith.builds.wheels import job, third_party
from kernsmith.builds.wheels.options import ThirdPartyOptions
from kernsmith.compile import jobs
from kernsmith.core import limits
from kernsmith.core.arch import Arch
from kernsmith.core.errors import KernsmithError
from kernsmith.core.runtime import machine
from kernsmith.core.runtime.console import Console
from kernsmith.core.runtime.report import Report
from kernsmith.core.runtime.runner import DryRunner
from kernsmith.core.settings.options import Options
from kernsmith.core.settings.resolving import Invocation, resolve
from kernsmith.recipes import OPTIONS_BY_NAME, RECIPES, Recipe
from kernsmith.toolchain import cache, corex, host, rocm
from kernsmith.toolchain.cuda import toolkits
from kernsmith.toolchain.python import interpreter


def _verdict(recipe: Recipe, request: Invocation) -> dict[str, Any]:
    """Tell whether a build can run, from a dry run of all of it."""
    runner = DryRunner(Console(quiet=True), Report(recipe.name))
    try:
        options = resolve(recipe.name, recipe.options, request, OPTIONS_BY_NAME)
        with opened(runner, options, work_folder(recipe.name, options)) as context:
            if isinstance(options, ThirdPartyOptions):  # Any project will do, so none is named.
                job.plan(context, options, third_party.default_archs()).prepare()
            else:
                recipe.run(Build(context, Caller()))
    except KernsmithError as error:
        runner.problems.append(error)
    steps = (step.name for step in runner.report.steps if step.name.startswith("Download "))
    return {
        "can_run": not runner.problems,
        "problems": [{"message": error.message, "fix": error.fix} for error in runner.problems],
        "downloads": [name.removeprefix("Download ") for name in steps],
    }


def _python(request: Invocation) -> dict[str, Any]:
    try:
        options = resolve("xllm_kernels", Options, request, OPTIONS_BY_NAME)
        python = interpreter.find(DryRunner(Console(quiet=True), Report("")), options)
    except KernsmithError as error:
        return {"python": error.message, "torch": None}
    return {"python": str(python), "torch": str(python.torch) if python.torch else None}


def _facts(flags: Namespace) -> dict[str, Any]:
    request = Invocation({"root": flags.root, "dry_run": True}, Path.cwd())
    named = os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH")
    found = [toolkits.probe(Path(named, "bin/nvcc")) if named else None, *toolkits.installed()]
    by_home = {toolkit.home: toolkit for toolkit in found if toolkit}
    by_version: dict[str, str] = {}
    for compiler in host.installed():
        by_version.setdefault(compiler.version, str(compiler))
    clang = corex.find(Path(os.environ.get("COREX_ROOT") or corex.ROOT))
    hipcc = rocm.find()
    caches = {name: shutil.which(name) for name in ("ccache", "sccache")}
    resources = machine.resources()
    return {
        "toolkits": [
            {"version": toolkit.release, "home": str(home), "newest_gcc": toolkit.newest_gcc}
            for home, toolkit in by_home.items()
        ],
        "host_compilers": list(by_version.values()),
        "corex": clang and str(clang),
        "rocm": hipcc and str(hipcc),
        "gpus": [
            {"name": gpu.name, "arch": Arch(gpu.capability).dotted, "driver": gpu.driver}
            for gpu in machine.gpus()
        ],
        **_python(request),
        "caches": {name: path for name, path in caches.items() if path},
        "cores": resources.cores,
        "memory_bytes": resources.memory,
        "disk_bytes": machine.free_disk(request.root),
        "jobs": resources.compilers(jobs.PLAIN_GIB),
        "jobs_for_templates": resources.compilers(jobs.TEMPLATE_GIB),
        "builds": {name: _verdict(recipe, request) for name, recipe in RECIPES.items()},
    }


def _lines(facts: dict[str, Any]) -> list[str]:
    memory = facts["memory_bytes"] / limits.GIB
    disk = facts["disk_bytes"] / limits.GIB
    cudas = [
        "{version} at {home}, up to gcc {newest_gcc}".format(**cuda) for cuda in facts["toolkits"]
    ]
    gpus = ["{name} ({arch}), driver {driver}".format(**gpu) for gpu in facts["gpus"]]
    rows = {
        "CUDA": cudas,
        "Host": facts["host_compilers"],
        "CoreX": [facts["corex"]],
        "ROCm": [facts["rocm"]],
        "GPUs": list(dict.fromkeys(gpus)),
        "Python": [facts["python"]],
        "torch": [facts["torch"]],
        "Cache": [*facts["caches"].values()] or [f"none. {cache.HOW_TO_GET}"],
        "Jobs": [
            f"{facts['jobs']}, or {facts['jobs_for_templates']} for heavy templates: "
            f"{facts['cores']} cores, {memory:.0f} GiB of memory, {disk:.0f} GiB of disk"
        ],
    }
    lines = []
    for label, values in rows.items():
        first, *others = values or [None]
        lines.append(f"{label:8}{first or 'none'}")
        lines += [f"{'':8}{value}" for value in others]
    lines.append("")
    for name, verdict in facts["builds"].items():
        after = "".join(f", after downloading {what}" for what in verdict["downloads"])
        lines.append(f"{name:18}can run{after}" if verdict["can_run"] else f"{name:18}blocked")
        lines += [
            "  {message}\n    fix: {fix}".format(**problem) for problem in verdict["problems"]
        ]
    return lines


def main(flags: Namespace) -> None:
    """Print what was found, for people or as JSON."""
    facts = _facts(flags)
    print(json.dumps(facts, indent=2) if flags.json else "\n".join(_lines(facts)))
