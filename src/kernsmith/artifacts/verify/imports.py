"""Import modules for real, each alone in a fresh Python, and read what went wrong."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from kernsmith import probes
from kernsmith.artifacts.verify import hidden_libraries
from kernsmith.core.runtime import process, storage
from kernsmith.core.runtime.diagnose import CommandError, Diagnosis
from kernsmith.core.runtime.runner import Runner
from kernsmith.toolchain.python.virtualenv import Venv

_NEEDS_GPU = re.compile(
    r"active drivers|NVIDIA driver|CUDA driver|libcuda\.so|libnvidia-|No (CUDA|HIP) GPUs|NVML"
    r"|no CUDA-capable|CUDA (is )?not available|(Cuda|CUDA) ?(Runtime)?Error|stub library",
    re.I,
)


@dataclass(frozen=True)
class ImportResult:
    """What try_imports.py says of one module."""

    error: str  # The end of the traceback; empty if the import worked.
    exception: str  # Its last line.
    missing_module: str
    mapped: list[str]  # The libraries that were loaded by then.

    @property
    def missing_library(self) -> str:
        """The library that the loader didn't find, if that was the error."""
        return next(iter(re.findall(r"(\S+): cannot open shared", self.exception)), "")

    @property
    def missing_symbol(self) -> str:
        """The symbol that the loader didn't find, if that was the error."""
        return next(iter(re.findall(r"undefined symbol: (\w+)", self.exception)), "")

    @property
    def needs_gpu(self) -> bool:
        """Whether the exception itself says that there is no GPU or no driver."""
        return bool(_NEEDS_GPU.search(self.exception))

    def as_error(self, message: str, sites: Sequence[str | Path]) -> CommandError:
        """Return the error to end a build with. `sites` are the folders that were imported from."""
        diagnosis = Diagnosis(self.exception + "\n")
        failure = CommandError(message, diagnosis)
        failure.details = self.error
        lacking = re.findall(r"(?:undefined symbol: |version [`'])([\w.]+)", self.exception)
        if hidden := hidden_libraries.find(lacking, sites):
            failure.cause = f"{hidden.problem}."
            failure.fix = hidden.fix
        elif self.missing_module and not self.missing_module.startswith("torch."):
            failure.cause = "The package imports a module that it neither holds nor declares."
            name = self.missing_module
            failure.fix = f"Declare what has {name} as a dependency, or pass --provided {name}."
        elif self.missing_library.startswith(("libc10", "libtorch")):
            failure.cause = (
                "The package imports its extension before torch, whose libraries that needs."
            )
            failure.fix = "Put `import torch` first in its __init__.py, or pass --patch."
        return failure


def excused(module: str, reason: str) -> str:
    """Return the entry of `unchecked` for an import that has failed for a reason outside the wheel."""
    return f"import {module}: {reason}; its symbols were resolved instead"


def excused_for_good(unchecked: Iterable[str]) -> list[str]:
    """Return the modules in these entries that wouldn't import in a whole environment either.

    That leaves out each one whose reason is only a dependency that was missing then.
    """
    return re.findall(r"import (\w+):(?! it needs [\w.]+;)", " ".join(unchecked))


def try_each(
    runner: Runner,
    venv: Venv,
    names: Sequence[str],
    *,
    after_torch: Sequence[str],
    env: Mapping[str, str],
) -> dict[str, ImportResult]:
    """Import each name in a virtualenv. Those in `after_torch` get a second try after torch."""
    request = venv.path / "imports.json"
    storage.write_json(request, {"names": names, "after_torch": after_torch})
    command = process.program(venv.python)["-I", probes.path("try_imports.py"), request]
    runner.run("Import", command.with_env(**env).with_cwd(venv.path))
    return {name: ImportResult(**result) for name, result in storage.read_json(request).items()}
