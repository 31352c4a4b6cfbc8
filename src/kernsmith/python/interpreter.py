"""What a Python and its torch are, asked of that Python."""

import json
import re
import shutil
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kernsmith import probes
from kernsmith.arch import Version
from kernsmith.errors import MachineError, SettingError
from kernsmith.python import torches
from kernsmith.runtime import process, storage
from kernsmith.runtime.process import Command
from kernsmith.runtime.runner import Runner
from kernsmith.settings.options import Options, detected
from kernsmith.tools.uv import uv


@dataclass(frozen=True)
class Torch:
    folder: Path
    version: str
    commit: str | None
    cuda: Version | None
    hip: str | None
    standard: str  # The C++ standard that its extensions are compiled with.

    @classmethod
    def expected(cls, release: Version, packages: Path) -> "Torch":
        """One that a dry run leaves uninstalled."""
        standard = "20" if release >= torches.FIRST_CXX20 else "17"
        return cls(packages / "torch", str(release), None, None, None, standard)

    @property
    def includes(self) -> list[Path]:
        return [self.folder / "include", self.folder / "include/torch/csrc/api/include"]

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
    free_threaded: bool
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


def script(executable: Path, name: str) -> Command:
    return process.program(executable)["-B", probes.path(name)]


def ask(executable: Path, question: str) -> dict[str, Any]:
    result = process.ask(script(executable, "describe_python.py")[question])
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


def find(runner: Runner, options: Options) -> Python:
    """The Python that will import the result."""
    wanted, source = options.python, options.sources["python"]
    if wanted is None:
        path, source = shutil.which("python3") or sys.executable, detected("PATH")
    elif isinstance(wanted, Path):
        path = shutil.which(wanted / "bin/python" if wanted.is_dir() else wanted) or ""
    elif re.fullmatch(r"3\.[\d.]+t?", wanted):
        path = process.ask(uv(False)["python", "find", "--system", "--no-project", wanted]).out
    else:
        in_venv = options.started_in / wanted / "bin/python"
        path = shutil.which(wanted) or shutil.which(in_venv) or ""
    if not path:
        problem = f"no Python {wanted} was found, from {source}"
        if isinstance(wanted, Path):
            raise SettingError(problem, "Name a Python, a virtualenv or a version.")
        runner.missing(problem, "Install it, or name another with --python.")
    python = describe(Path(str(path).rstrip("\n") or sys.executable))
    if python.free_threaded:
        problem = f"{python} is a free-threaded build, which kernsmith can't build for"
        raise SettingError(problem, "Name a Python that has the GIL with --python.")
    runner.note_setting("python", python.executable, source)
    return python


def abi_defines(runner: Runner, python: Python, torch: Torch, work: Path) -> list[str]:
    """What code must be compiled with to link against that torch."""
    if not torch.folder.exists():
        return []
    record = work / "torch-abi.json"
    stamp = storage.signature(torch.folder / "version.py")
    key = storage.digest(torch.identity, torch.folder, stamp)
    if (facts := storage.read_json(record)).get("key") != key:
        facts = {**ask(python.executable, "--abi"), "key": key}
        runner.do(storage.write_json, record, facts)
    return list(facts["defines"])
