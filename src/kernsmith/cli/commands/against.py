"""kernsmith inspect --against: will it load in that Python?"""

import shlex
from argparse import Namespace
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from kernsmith.artifacts.verify.packages import PackageChecker, PackageResult
from kernsmith.core.errors import CheckError
from kernsmith.core.runtime.console import Console
from kernsmith.core.runtime.runner import quiet_runner
from kernsmith.core.settings.options import Options, SettingSource
from kernsmith.core.settings.values import absolute, program
from kernsmith.toolchain.cuda import toolkits
from kernsmith.toolchain.python import interpreter
from kernsmith.toolchain.python.interpreter import Python

_SHOWN_FAULTS = 5


@dataclass(frozen=True)
class AgainstResult:
    """The verdicts on some packages in one Python."""

    python: Python
    packages: list[PackageResult]

    @classmethod
    def judge(cls, flags: Namespace) -> "AgainstResult":
        """Judge the file that is named, or else every installed package."""
        wanted = program(flags.against)
        options = Options(
            python=absolute(wanted, Path.cwd()) if isinstance(wanted, Path) else wanted,
            origins={"python": SettingSource("flag", "--against")},
            started_in=Path.cwd(),
        )
        target = PackageChecker(interpreter.find(quiet_runner(), options))
        return cls(
            target.python, target.check_path(flags.file) if flags.file else target.check_installed()
        )

    @cached_property
    def _toolkit_flags(self) -> list[str]:
        """The flag for torch's CUDA, unless the toolkit that a build would take fits it anyway."""
        cuda = self.python.torch and self.python.torch.cuda
        toolkit = next(toolkits.installed(), None) if cuda else None
        if cuda and toolkit and toolkit.version.major != cuda.major:
            return ["--cuda-version", str(cuda)]
        return []

    def _fix(self, package: PackageResult) -> str:
        python = self.python
        if own := [fault.fix for _, fault in package.faults if fault.fix]:
            return own[0]
        if not python.torch and any(fault.kind == "torch" for _, fault in package.faults):
            return f"Install torch into {python.executable} first."
        release = package.version.partition("+")[0]
        source = f"{package.name}=={release}" if release else "SOURCE"
        flags = ["--python", str(python.executable), *self._toolkit_flags, "--install"]
        return shlex.join(["kernsmith", "wheel", source, *flags])

    def as_json(self) -> dict[str, Any]:
        """Return what --json prints."""
        packages = [
            {
                "name": package.name,
                "version": package.version,
                "faults": [
                    {"file": file, "kind": fault.kind, "problem": fault.problem}
                    for file, fault in dict.fromkeys(package.faults)
                ],
                "fix": self._fix(package) if package.faults else None,
                "optional_files": list(package.unchecked),
                "unchecked": package.unchecked,
                "remarks": package.remarks,
            }
            for package in self.packages
        ]
        return {
            "python": str(self.python),
            "torch": self.python.torch and str(self.python.torch),
            "loads": not any(package.faults for package in self.packages),
            "all_checked": not any(package.unchecked for package in self.packages),
            "packages": packages,
        }

    def conclude(self, console: Console) -> None:
        """Print the verdict, and raise an error if any package won't load."""
        where = f"{self.python}, with {self.python.torch}" if self.python.torch else self.python
        for package in self.packages:
            for file, reason in package.unchecked.items():
                console.say(f"not checked: {file}: {reason}")
            for remark in package.remarks:
                console.warn(f"{package.name}: {remark}")
        if broken := [package for package in self.packages if package.faults]:
            faults = [fault for package in broken for fault in package.faults[:_SHOWN_FAULTS]]
            raise CheckError(
                f"{', '.join(package.name for package in broken)} won't load in {where}",
                "\n       ".join(dict.fromkeys(map(self._fix, broken))),
                details="\n".join(f"{file}: {fault.problem}" for file, fault in faults),
            )
        doubtful = [package.name for package in self.packages if package.unchecked]
        count = len(self.packages)
        what = self.packages[0].name if count == 1 else f"All {count} packages with native code"
        if doubtful:
            console.say(
                f"No fault is certain in {where}, but the files above of {', '.join(doubtful)} "
                "load only as each line says."
            )
        else:
            console.success(f"{what} will load in {where}.")
