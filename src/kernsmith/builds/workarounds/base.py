"""What a workaround is: the failure that calls for it, what it changes, and its sentence."""

import os
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import ClassVar

from kernsmith.builds.plan import Plan
from kernsmith.builds.workarounds.header_packages import SuppliedPackage
from kernsmith.compile.launcher.protocol import LauncherSettings
from kernsmith.core.arch import Version
from kernsmith.core.runtime.runner import Runner
from kernsmith.toolchain.environment import BuildEnvironment
from kernsmith.toolchain.python.interpreter import Python, Torch
from kernsmith.toolchain.tools.uv import Uv


@dataclass(frozen=True, kw_only=True)
class Failure:
    """What went wrong in one attempt at a wheel, or at one declared target."""

    # The few lines that `ErrorScanner` takes for the cause. It may pick an earlier error.
    error: str
    # Those, the end of the output, and all that each failed compile or link has printed, a trial
    # compile's too. Match this only for a message that can't be harmless.
    all_errors: str = ""
    target: str = ""
    python: Python | None = None
    cuda: Version | None = None
    build_requires: Sequence[str] = ()
    plan: Plan | None = None
    torch: Torch | None = None  # As the build has seen it.
    tree: Path | None = None  # The project's folder, if that is a copy of ours.
    notes: Collection[str] = ()  # What probes/backend_site has seen the build do.
    in_force: Sequence["Workaround"] = ()
    compile_failed: bool = False  # A compile or a link of the project's own has failed.
    has_compiled: bool = False  # A GPU source or, in a project that has none, any source.
    has_wheel: bool = False  # The backend has ended well, but left something out.


@dataclass
class AttemptSetup:
    """What the workarounds of one attempt may change."""

    runner: Runner
    uv: Uv
    requirements: list[str] = field(default_factory=list)
    lends_target_packages: bool = False
    answers_for_gpus: bool = True
    cuda: Version | None = None  # In place of the plan's.
    moved_toolkits: list[str] = field(default_factory=list)  # Folders that the build files name.
    # Cython's outputs to generate again, relative to the project's folder.
    regenerated: list[str] = field(default_factory=list)
    c_flags: list[str] = field(default_factory=list)
    more_variables: dict[str, str] = field(default_factory=dict)
    library_sites: list[Path] = field(default_factory=list)  # With more of NVIDIA's wheels.
    links_from_toolkit: bool = False
    supplied: list[SuppliedPackage] = field(default_factory=list)
    flags_first: list[str] = field(default_factory=list)
    nvcc_flags: list[str] = field(default_factory=list)

    def variables(self, environment: BuildEnvironment) -> dict[str, str]:
        """Return the workarounds' variables, with those that lead to the supplied libraries."""
        libraries = [str(package.lib) for package in self.supplied if package.libraries]
        searched = {
            "LIBRARY_PATH": list(libraries),
            "CMAKE_LIBRARY_PATH": libraries,
            "PKG_CONFIG_PATH": [f"{folder}/pkgconfig" for folder in libraries],
            "CMAKE_INCLUDE_PATH": [str(package.include) for package in self.supplied],
        }
        private = environment.toolchain.private
        if private and self.links_from_toolkit:
            searched["LIBRARY_PATH"] += [f"{private}/lib64", f"{private}/lib64/stubs"]
        variables = dict(self.more_variables)
        for name, folders in searched.items():
            if folders:
                variables[name] = os.pathsep.join(filter(None, [os.environ.get(name), *folders]))
        return variables

    def configure(self, settings: LauncherSettings) -> None:
        """Add the workarounds' flags to the launcher's settings."""
        settings.nvcc_flags = [*settings.nvcc_flags, *self.nvcc_flags]
        settings.flags_first = self.flags_first
        settings.c_flags = self.c_flags
        includes = [str(package.include) for package in self.supplied]
        settings.flags_last = [word for folder in includes for word in ("-isystem", folder)]


class Workaround(ABC):
    """One way around one failure. Each kind is a frozen dataclass, so equal ones count as one."""

    name: ClassVar[str]  # In the console and the report.
    # A guess is made only when nothing else fits. If it gets no further, the earlier error stands.
    is_guess: ClassVar[bool] = False
    starts_afresh: ClassVar[bool] = False  # It changes so much that the others may not be needed.

    @classmethod
    @abstractmethod
    def matches(cls, failure: Failure) -> Iterable["Workaround"]:
        """Yield those of this kind that the failure calls for."""

    @abstractmethod
    def apply(self, setup: AttemptSetup) -> None:
        """Download what it needs, and change the next attempt."""

    @abstractmethod
    def sentence(self) -> str:
        """Say what is wrong, and what is done about it."""


def announce(runner: Runner, name: str, sentence: str) -> None:
    """Print and report a workaround, once."""
    earlier = runner.report.workarounds.get(name, "")
    if sentence not in earlier:
        runner.report.workarounds[name] = f"{earlier} {sentence}".lstrip()
        runner.say(f"Workaround ({name}): {sentence}")
