"""kernsmith doctor: what this machine has, and which builds can run on it."""

from __future__ import annotations

import json
import os
import shutil
from argparse import Namespace
from pathlib import Path
from typing import Any

from kernsmith import compiling, machine, options, python, toolchain
from kernsmith.arch import Arch
from kernsmith.console import Console
from kernsmith.errors import KernsmithError
from kernsmith.execute import new_build
from kernsmith.recipes import RECIPES
from kernsmith.recipes.recipe import Recipe
from kernsmith.report import Report
from kernsmith.toolchain import cache, cuda, host


def _verdict(recipe: Recipe[Any, Any], flags: dict[str, Any]) -> dict[str, Any]:
    """The result of the build's own checks, run dry."""
    problems: list[KernsmithError] = []
    report = Report(recipe.name)
    try:
        build = new_build(recipe, flags, Path.cwd(), Console(quiet=True), report)
        problems = build.lacking
        recipe.prepare(build, build.options)
    except KernsmithError as error:
        problems.append(error)
    return {
        "can_run": not problems,
        "problems": [{"message": each.message, "fix": each.fix} for each in problems],
        "downloads": [step.name.removeprefix("Download ") for step in report.steps],
    }


def _python(flags: dict[str, Any]) -> dict[str, Any]:
    recipe = RECIPES["xllm_kernels"]
    try:
        found = python.target(new_build(recipe, flags, Path.cwd(), Console(quiet=True), Report("")))
    except KernsmithError as error:
        return {"python": error.message, "torch": None}
    return {"python": str(found), "torch": str(found.torch) if found.torch else None}


def _facts(flags: Namespace) -> dict[str, Any]:
    root, given = options.find_root(flags.root, Path.cwd()), {"root": flags.root, "dry_run": True}
    named = os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH")
    toolkits = [cuda.probe(Path(named, "bin/nvcc")) if named else None, *cuda.installed()]
    corex = toolchain.find_corex(Path(os.environ.get("COREX_ROOT") or toolchain.COREX_ROOT))
    resources = machine.resources()
    return {
        "toolkits": [
            {"version": each.release, "home": str(each.home), "newest_gcc": each.newest_gcc}
            for each in {toolkit.home: toolkit for toolkit in toolkits if toolkit}.values()
        ],
        "host_compilers": list({c.version: str(c) for c in reversed([*host.installed()])}.values()),
        "corex": str(corex) if corex else None,
        "rocm": str(hipcc) if (hipcc := toolchain.find_hipcc()) else None,
        "gpus": [
            {"name": gpu.name, "arch": Arch(gpu.capability).dotted, "driver": gpu.driver}
            for gpu in machine.gpus()
        ],
        **_python(given),
        "caches": {name: path for name in ("ccache", "sccache") if (path := shutil.which(name))},
        "cores": resources.cores,
        "memory_bytes": resources.memory,
        "disk_bytes": machine.free_disk(root),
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
