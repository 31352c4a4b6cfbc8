"""kernsmith doctor: what this machine has, and which builds can run on it."""

import json
import os
import shutil
from argparse import Namespace
from pathlib import Path
from typing import Any

from kernsmith.arch import Arch
from kernsmith.compile import compiling
from kernsmith.errors import KernsmithError
from kernsmith.lifecycle import execution as lifecycle
from kernsmith.lifecycle.execution import RECIPES, Recipe
from kernsmith.python import interpreter
from kernsmith.runtime import machine
from kernsmith.runtime.console import Console
from kernsmith.runtime.report import Report
from kernsmith.runtime.runner import DryRunner
from kernsmith.settings.options import Options, Request, resolve
from kernsmith.toolchain import cache, corex, host, rocm
from kernsmith.toolchain.cuda import toolkits


def _verdict(recipe: Recipe, request: Request) -> dict[str, Any]:
    """From a dry run of the whole build."""
    runner = DryRunner(Console(quiet=True), Report(recipe.name))
    try:
        options = resolve(recipe.name, recipe.options, request, lifecycle.all_options())
        build = lifecycle.new_build(recipe, options, runner, request)
        with runner.working_in(build.work):
            recipe.run(build, options)
    except KernsmithError as error:
        runner.problems.append(error)
    steps = (step.name for step in runner.report.steps if step.name.startswith("Download "))
    return {
        "can_run": not runner.problems,
        "problems": [{"message": each.message, "fix": each.fix} for each in runner.problems],
        "downloads": [name.removeprefix("Download ") for name in steps],
    }


def _python(request: Request) -> dict[str, Any]:
    try:
        options = resolve("xllm_kernels", Options, request, lifecycle.all_options())
        python = interpreter.find(DryRunner(Console(quiet=True), Report("")), options)
    except KernsmithError as error:
        return {"python": error.message, "torch": None}
    return {"python": str(python), "torch": str(python.torch) if python.torch else None}


def _facts(flags: Namespace) -> dict[str, Any]:
    given = Request({"root": flags.root, "dry_run": True}, Path.cwd())
    named = os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH")
    cudas = [toolkits.probe(Path(named, "bin/nvcc")) if named else None, *toolkits.installed()]
    clang = corex.find(Path(os.environ.get("COREX_ROOT") or corex.ROOT))
    resources = machine.resources()
    return {
        "toolkits": [
            {"version": each.release, "home": str(each.home), "newest_gcc": each.newest_gcc}
            for each in {toolkit.home: toolkit for toolkit in cudas if toolkit}.values()
        ],
        "host_compilers": list({c.version: str(c) for c in reversed([*host.installed()])}.values()),
        "corex": str(clang) if clang else None,
        "rocm": str(hipcc) if (hipcc := rocm.find()) else None,
        "gpus": [
            {"name": gpu.name, "arch": Arch(gpu.capability).dotted, "driver": gpu.driver}
            for gpu in machine.gpus()
        ],
        **_python(given),
        "caches": {name: path for name in ("ccache", "sccache") if (path := shutil.which(name))},
        "cores": resources.cores,
        "memory_bytes": resources.memory,
        "disk_bytes": machine.free_disk(given.root),
        "jobs": resources.compilers(compiling.PLAIN_GIB),
        "jobs_for_templates": resources.compilers(compiling.TEMPLATE_GIB),
        "builds": {name: _verdict(recipe, given) for name, recipe in RECIPES.items()},
    }


def _lines(facts: dict[str, Any]) -> list[str]:
    gib = {name: f"{facts[f'{name}_bytes'] / machine.GIB:.0f} GiB" for name in ("memory", "disk")}
    rows = {
        "CUDA": [
            "{version} at {home}, up to gcc {newest_gcc}".format(**t) for t in facts["toolkits"]
        ],
        "Host": facts["host_compilers"],
        "CoreX": [facts["corex"]],
        "ROCm": [facts["rocm"]],
        "GPUs": [
            *dict.fromkeys("{name} ({arch}), driver {driver}".format(**g) for g in facts["gpus"])
        ],
        "Python": [facts["python"]],
        "torch": [facts["torch"]],
        "Cache": [*facts["caches"].values()] or [f"none. {cache.HOW_TO_GET}"],
        "Jobs": [
            f"{facts['jobs']}, or {facts['jobs_for_templates']} for heavy templates: "
            f"{facts['cores']} cores, {gib['memory']} of memory, {gib['disk']} of disk"
        ],
    }
    lines = [
        f"{'' if index else label:8}{value or 'none'}"
        for label, values in rows.items()
        for index, value in enumerate(values or [None])
    ]
    lines.append("")
    for name, verdict in facts["builds"].items():
        after = "".join(f", after downloading {what}" for what in verdict["downloads"])
        lines.append(f"{name:18}{f'can run{after}' if verdict['can_run'] else 'blocked'}")
        lines += ["  {message}\n    fix: {fix}".format(**each) for each in verdict["problems"]]
    return lines


def main(flags: Namespace) -> None:
    facts = _facts(flags)
    print(json.dumps(facts, indent=2) if flags.json else "\n".join(_lines(facts)))
