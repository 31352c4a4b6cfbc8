"""Pack FlashInfer's Python package and its compiled ops into wheels."""

import os
import re
import shutil
from pathlib import Path

from kernsmith.artifacts.binaries import wheelfile
from kernsmith.artifacts.publish.metadata import gpu_label, steady_time
from kernsmith.builds.wheels.backend import Backend
from kernsmith.builds.wheels.backend_run import build_wheel
from kernsmith.builds.wheels.project import Project
from kernsmith.compile.launcher.protocol import INSIDE
from kernsmith.core.runtime import process, storage
from kernsmith.recipes.flashinfer.aot import Aot, Op
from kernsmith.recipes.flashinfer.tree import stage_jit_cache
from kernsmith.sources import git_data
from kernsmith.sources.base import Source

_SHARED_FIELDS = ("Author", "License-Expression", "Project-URL", "Requires-Python")
_SHAPES_PYTHON_WHEEL = re.compile("FLASHINFER_|BUILD_N|SOURCE_DATE")  # Variables.


def make_wheels(aot: Aot, ops: list[Op], source: Source) -> list[Path]:
    """Return FlashInfer's own wheel and, from 0.4.0, that of flashinfer-jit-cache before it."""
    runner = aot.runner
    dist = aot.work / "dist"
    runner.do(storage.emptied, dist)
    if aot.tree.bundles_kernels:
        _copy_kernels(aot, ops, aot.tree.folder / "aot-ops")
        return [_build_python_wheel(aot)]
    python_wheel = runner.do(_shared_python_wheel, aot, source) or _build_python_wheel(aot)
    runner.do(_stage_kernels, aot, ops, python_wheel)
    pack = process.program(aot.environment.venv.python)["-m", "wheel", "pack"]
    command = pack["--dest-dir", dist, aot.work / "jit-cache"].with_env(**steady_time())
    runner.run("Build the flashinfer-jit-cache wheel", command)
    return [*dist.glob("flashinfer_jit_cache-*.whl"), python_wheel]


def _build_python_wheel(aot: Aot) -> Path:
    folder = aot.tree.folder
    project = aot.runner.do(Project.read, folder) or Project(folder, "build_backend")
    # The kernels are compiled by now. What its backend may try with a compiler is no part of them.
    backend = Backend(aot.environment, project, aot.env | {INSIDE: "1"})
    with aot.runner.console.mode(hushed=True):
        return build_wheel(backend)


def _shared_python_wheel(aot: Aot, source: Source) -> Path:
    """Build the Python wheel once for all work folders: it takes minutes, and holds no kernel."""
    variables = {
        name: value for name, value in os.environ.items() if _SHAPES_PYTHON_WHEEL.match(name)
    }
    backend = sorted(
        name for name in aot.environment.venv.installed() if name.startswith("setuptools")
    )
    content = source.content(aot.runner, aot.work)
    key = storage.digest(content.files, git_data.history(Path(content.top)), variables, backend)
    kept = storage.user_cache() / "wheels" / key
    if storage.is_complete(kept):
        return Path(shutil.copy(next(kept.glob("*.whl")), aot.work / "dist"))
    wheel = _build_python_wheel(aot)
    storage.claim(kept.parent)
    with aot.runner.lock(kept.parent, "another build"):
        if not storage.is_complete(kept):
            shutil.copy(wheel, storage.emptied(kept))
            storage.mark_complete(kept)
    return wheel


def _stage_kernels(aot: Aot, ops: list[Op], python_wheel: Path) -> None:
    python = wheelfile.read(python_wheel)
    version = python.version
    if "+" not in version:
        version += f"+{gpu_label(aot.environment.toolchain)}"
    archs = {op.name: [f"sm{held.name}" for held in op.archs] for op in ops}
    fields = {
        name: python.metadata.get(name) for name in _SHARED_FIELDS if python.metadata.get(name)
    }
    licence = aot.tree.folder / "LICENSE"
    _copy_kernels(
        aot, ops, stage_jit_cache(aot.work / "jit-cache", version, archs, fields, licence)
    )


def _copy_kernels(aot: Aot, ops: list[Op], folder: Path) -> None:
    for op in ops:
        shutil.copy(aot.library_of(op), storage.emptied(folder / op.name))
