"""Where a wheel's code came from. A backend exits 0 for a CPU build and for a download too."""

import re
from collections.abc import Collection, Sequence
from pathlib import Path

from kernsmith.binaries.binary import Binary
from kernsmith.compile.launching import Entry
from kernsmith.errors import CheckError
from kernsmith.wheels.project import Project


def _with_gpu_code(binaries: Sequence[Binary]) -> list[Path]:
    return [Path(each.name) for each in binaries if each.codes or each.has_unread_device_code]


def _how_to_turn_on(project: Project) -> str:
    table = f"[tool.kernsmith.projects.{project.name}]"
    reads = f" Its setup.py reads {', '.join(project.switches)}." if project.switches else ""
    return f'Set what turns its GPU build on, under {table} as env = {{ NAME = "1" }}.{reads}'


def require_gpu_code(wheel: Path, binaries: Sequence[Binary], project: Project) -> None:
    if not _with_gpu_code(binaries):
        cause = "The project fell back to a build for the CPU, or to pure Python."
        raise CheckError(f"{wheel.name} holds no GPU code", _how_to_turn_on(project), cause=cause)


def require_compiled_here(
    binaries: Sequence[Binary], journal: list[Entry], project: Project, provided: Collection[str]
) -> None:
    made = {Path(entry["output"]).name.partition(".")[0] for entry in journal}
    compiled_any = any(
        source.endswith((".cu", ".hip")) or "nvcc" in entry["argv"][0]
        for entry in journal
        for source in entry["sources"]
    )
    for path in _with_gpu_code(binaries):
        was_in_tree = path.name.partition(".")[0] not in made and (project.folder / path).exists()
        if (was_in_tree or not compiled_any) and path.name not in provided:
            raise CheckError(
                f"the GPU code of {path} was not compiled in this build",
                "Remove it from the tree, or pass --provided with its name. "
                f"Or: {_how_to_turn_on(project)}",
                cause="The project downloaded it, or found it in its tree, "
                "or ran a compiler of its own.",
            )


def native_code(wheel: Path, journal: list[Entry]) -> list[str]:
    """A warning, if any file was compiled for this very processor."""
    for entry in journal:
        if any(re.search(r"-m(arch|cpu)=native", word) for word in entry["argv"]):
            name = [*entry["sources"], entry["output"]][0]
            risk = f"{wheel.name} may crash on another processor"
            return [f"{name} is compiled with -march=native, so {risk}"]
    return []
