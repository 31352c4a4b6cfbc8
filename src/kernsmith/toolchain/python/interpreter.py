"""What a Python and its torch are, asked of that Python."""

import json
import re
import shutil
import sys
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from kernsmith import probes
from kernsmith.core.arch import Version
from kernsmith.core.errors import MachineError, SettingError
from kernsmith.core.fingerprint import Inputs, Memo
from kernsmith.core.runtime import process
from kernsmith.core.runtime.process import Command
from kernsmith.core.runtime.runner import Runner
from kernsmith.core.settings.options import Options, detected
from kernsmith.toolchain.python import torch_releases
from kernsmith.toolchain.tools.uv import Uv

if TYPE_CHECKING:
    from packaging.tags import Tag

_OLDEST = Version(3, 8)  # That of uv too.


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
        """Describe a torch that a dry run leaves uninstalled."""
        standard = "20" if release >= torch_releases.FIRST_CXX20 else "17"
        return cls(packages / "torch", str(release), None, None, None, standard)

    @property
    def includes(self) -> list[Path]:
        return [self.folder / "include", self.folder / "include/torch/csrc/api/include"]

    @property
    def release(self) -> Version:
        """Its minor release, within which its C++ interface stays the same."""
        return Version(*map(int, re.findall(r"\d+", self.version)[:2]))

    def is_the_one(self, named: Version | None) -> bool:
        """Tell whether it is the torch that the user has named, if any. A patch number counts."""
        numbers = re.findall(r"\d+", self.version)
        wanted = str(named).split(".") if named else []
        return numbers[: len(wanted)] == wanted

    @property
    def identity(self) -> str:
        """Text that is the same for the same build of torch, wherever it is installed."""
        return f"torch {self.version} {self.commit} {self.cuda} {self.hip}"

    @property
    def pypi_requirement(self) -> str | None:
        """What installs this very torch from PyPI. None for a vendor's or a nightly build."""
        match = re.fullmatch(r"([\d.]+)(\+cu\d+)?", self.version)
        known = torch_releases.RELEASES.get(self.release)
        return f"torch=={match[1]}" if match and known and known.cuda == self.cuda else None

    def __str__(self) -> str:
        if self.hip:
            return f"torch {self.version} (ROCm {self.hip})"
        if self.cuda:
            return f"torch {self.version} (CUDA {self.cuda})"
        return f"torch {self.version} (CPU)"


@dataclass(frozen=True)
class Python:
    """A Python, as it describes itself."""

    executable: Path
    version: Version
    full_version: str
    suffixes: list[str]  # Those under which it imports an extension module.
    compile_flags: list[str]  # Those that setuptools gives each extension.
    include: Path
    packages: Path
    sites: list[str]
    managed: bool  # The OS forbids installing into it (PEP 668).
    writable: bool
    free_threaded: bool
    torch: Torch | None

    def __str__(self) -> str:
        return f"Python {self.version} at {self.executable}"

    def tags(self) -> list["Tag"]:
        """Return the tags of the wheels that it can install, the best first."""
        return tags_of(self.version)


@cache
def tags_of(version: Version) -> list["Tag"]:
    """Return the tags of the wheels that a Python of this version can install, the best first."""
    from packaging import tags

    name = f"cp{version.major}{version.minor}"
    return [*tags.cpython_tags(version, [name]), *tags.compatible_tags(version, name)]


def parse_answer(output: str) -> dict[str, Any] | None:
    """Find the probe's own line, whatever else a Python prints around it."""
    for line in reversed(re.findall(r"^kernsmith-answer (\{.*)$", output, re.M)):
        try:
            return dict(json.loads(line))
        except ValueError:
            continue
    return None


def script(executable: Path, name: str) -> Command:
    """Return the command that runs one of kernsmith's probes in that Python."""
    return process.program(executable)["-B", probes.path(name)]


def ask(executable: Path, question: str) -> dict[str, Any]:
    """Put one of describe_python.py's questions to a Python."""
    result = process.capture(script(executable, "describe_python.py")[question])
    if (answer := parse_answer(result.out)) is None:
        _require_supported(executable)
        raise MachineError(
            f"{executable} gave no answer about its {question.lstrip('-')}",
            "Repair that Python or its torch, or choose another with --python.",
            details="\n".join((result.out + result.err).strip().splitlines()[-5:]),
        )
    return answer


def _require_supported(executable: Path) -> None:
    banner = process.capture(process.program(executable)["--version"])
    stated = re.search(r"Python (\d+\.\d+)", banner.out + banner.err)
    if stated and Version.parse(stated[1]) < _OLDEST:
        problem = f"{executable} is Python {stated[1]}, and kernsmith builds for {_OLDEST} or later"
        raise SettingError(
            problem, "Make a virtualenv of a newer Python, and name it with --python."
        )


def describe(executable: Path) -> Python:
    """Ask a Python about itself and its torch."""
    facts = ask(executable, "--python")
    facts["version"] = Version(*facts["version"])
    for name in ("executable", "include", "packages"):
        facts[name] = Path(facts[name])
    if torch := facts["torch"]:
        torch["folder"] = Path(torch["folder"])
        torch["cuda"] = Version.parse(torch["cuda"]) if torch["cuda"] else None
        facts["torch"] = Torch(**torch)
    return Python(**facts)


def _locate(wanted: str | Path, cwd: Path) -> str | None:
    if isinstance(wanted, Path):
        return shutil.which(str(wanted / "bin/python" if wanted.is_dir() else wanted))
    if re.fullmatch(r"3\.[\d.]+t?", wanted):
        question = Uv(cwd).command["python", "find", "--system", "--no-project", wanted]
        return process.capture(question).out.rstrip("\n")
    return shutil.which(wanted) or shutil.which(str(cwd / wanted / "bin/python"))


def find(runner: Runner, options: Options) -> Python:
    """Return the Python that will import the result."""
    wanted = options.python
    source = options.origins["python"] if wanted else detected("PATH")
    path = _locate(wanted, options.started_in) if wanted else shutil.which("python3")
    if wanted and not path:
        problem = f"no Python {wanted} was found, from {source}"
        if isinstance(wanted, Path):
            raise SettingError(problem, "Name a Python, a virtualenv or a version.")
        runner.missing(problem, "Install it, or name another with --python.")
    python = describe(Path(path or sys.executable))
    if python.free_threaded:
        problem = f"{python} is a free-threaded build, which kernsmith can't build for"
        raise SettingError(problem, "Name a Python that has the GIL with --python.")
    runner.note_setting("python", python.executable, source)
    return python


def abi_defines(runner: Runner, python: Python, torch: Torch, work: Path) -> list[str]:
    """Return the defines that code must be compiled with to link against that torch."""
    if not torch.folder.exists():
        return []
    memo = Memo(work / "torch-abi.memo", torch.identity, torch.folder)
    if remembered := memo.recall():
        return list(remembered.result["defines"])
    defines = list(ask(python.executable, "--abi")["defines"])
    runner.do(memo.remember, Inputs([torch.folder / "version.py"]), defines=defines)
    return defines


def can_import(python: Python, module: str) -> bool:
    """Tell whether a Python has a top-level module, without running that module."""
    code = "import importlib.util, sys; sys.exit(not importlib.util.find_spec(sys.argv[1]))"
    return not process.capture(process.program(python.executable)["-I", "-c", code, module]).status
