"""What a Python and its torch are, asked of that Python. kernsmith never imports torch itself."""

from __future__ import annotations

import json
import re
import shutil
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kernsmith import payload, run, storage, torches
from kernsmith.arch import Version
from kernsmith.build import Build
from kernsmith.errors import MachineError, SettingError


@dataclass(frozen=True)
class Torch:
    folder: Path
    version: str
    commit: str | None
    cuda: Version | None
    hip: str | None

    @property
    def release(self) -> Version:
        return Version(*map(int, re.findall(r"\d+", self.version)[:2]))

    @property
    def identity(self) -> str:
        """The same for the same build of torch, wherever it is installed."""
        return f"torch {self.version} {self.commit} {self.cuda} {self.hip}"

    @property
    def pypi_requirement(self) -> str | None:
        """What installs this very torch from PyPI. None for a vendor's or a nightly build."""
        match = re.fullmatch(r"([\d.]+)(\+cu\d+)?", self.version)
        known = torches.RELEASES.get(self.release)
        return f"torch=={match[1]}" if match and known and known.cuda == self.cuda else None

    def __str__(self) -> str:
        backend = f"ROCm {self.hip}" if self.hip else f"CUDA {self.cuda}" if self.cuda else "CPU"
        return f"torch {self.version} ({backend})"


@dataclass(frozen=True)
class Python:
    executable: Path
    version: Version
    include: Path
    packages: Path
    sites: list[str]
    managed: bool  # The OS forbids installing into it (PEP 668).
    writable: bool
    torch: Torch | None

    def __str__(self) -> str:
        return f"Python {self.version} at {self.executable}"


def parse_answer(output: str) -> dict[str, Any] | None:
    """The probe's own line, whatever else a Python prints around it."""
    for line in reversed(re.findall(r"^kernsmith-answer (\{.*)$", output, re.M)):
        try:
            return dict(json.loads(line))
        except ValueError:
            continue
    return None


def ask(executable: Path, question: str) -> dict[str, Any]:
    result = run.capture([executable, "-B", payload.path("describe_python.py"), question])
    if (answer := parse_answer(result.out)) is None:
        raise MachineError(
            f"{executable} gave no answer about its {question.lstrip('-')}",
            "Repair that Python or its torch, or choose another with --python.",
            details="\n".join((result.out + result.err).strip().splitlines()[-5:]),
        )
    return answer


def describe(executable: Path) -> Python:
    facts = ask(executable, "--python")
    if torch := facts["torch"]:
        cuda = Version.parse(torch["cuda"]) if torch["cuda"] else None
        facts["torch"] = Torch(**{**torch, "folder": Path(torch["folder"]), "cuda": cuda})
    paths = {name: Path(facts[name]) for name in ("executable", "include", "packages")}
    return Python(**{**facts, **paths, "version": Version(*facts["version"])})


def target(build: Build) -> Python:
    """The Python that will import the result."""
    wanted = build.options.python
    if wanted is None:
        found = shutil.which("python3") or sys.executable
    elif isinstance(wanted, Path):
        found = shutil.which(wanted / "bin/python" if wanted.is_dir() else wanted) or ""
    elif re.fullmatch(r"3\.[\d.]+", wanted):
        lookup = [run.own_tool("uv"), "python", "find", "--system", "--no-project", wanted]
        found = run.capture(lookup).out.strip()
    else:
        found = (
            shutil.which(wanted)
            or shutil.which(build.options.started_in / wanted / "bin/python")
            or ""
        )
    if not found:
        problem = f"no Python {wanted} was found, from {build.options.sources['python']}"
        if isinstance(wanted, Path):
            raise SettingError(problem, "Name a Python, a virtualenv or a version.")
        build.lacks(problem, "Install it, or name another with --python.")
    python = describe(Path(found or sys.executable))
    build.settle("python", python.executable, "" if wanted else "detected: PATH")
    return python


def abi(build: Build, python: Python, torch: Torch) -> tuple[str, list[str]]:
    """The C++ standard and the defines that code built against `torch` must use."""
    record = build.work / "torch-abi.json"
    key = storage.digest(
        torch.identity, torch.folder, storage.signature(torch.folder / "version.py")
    )
    if (facts := storage.read_json(record)).get("key") != key:
        facts = {**ask(python.executable, "--abi"), "key": key}
        if not build.dry_run:
            storage.write_json(record, facts)
    return facts["standard"], facts["defines"]


def import_command(executable: Path, *modules: Path) -> run.Argv:
    """The command that tries extension modules in that Python."""
    return [executable, "-B", payload.path("import_module.py"), *modules]


def check_installable(build: Build, python: Python) -> None:
    if python.managed or not python.writable:
        reason = "the OS manages its packages" if python.managed else "it is read-only"
        build.lacks(
            f"can't install into {python}: {reason}",
            "Name a virtualenv with --python, or pass --no-install.",
        )
