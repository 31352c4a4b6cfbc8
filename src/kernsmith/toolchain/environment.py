"""The tools, the virtualenv and the torch that every step of one build runs with."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from kernsmith.core.runtime import storage
from kernsmith.core.runtime.runner import Runner
from kernsmith.core.settings.options import Options
from kernsmith.toolchain.base import Toolchain
from kernsmith.toolchain.cache import CompilerCache
from kernsmith.toolchain.python import requirements, virtualenv
from kernsmith.toolchain.python.interpreter import Python, Torch
from kernsmith.toolchain.python.virtualenv import Venv, VenvContents


@dataclass(frozen=True)
class BuildEnvironment:
    """The tools of one build, downloaded and ready to run. `Plan.prepare` makes it."""

    runner: Runner
    options: Options
    work: Path
    toolchain: Toolchain
    cache: CompilerCache
    venv: Venv
    contents: VenvContents  # Of the virtualenv.
    python: Python | None  # One that has `torch`, and the version that the result is for.
    torch: Torch | None
    library_sites: Sequence[Path] = ()  # Folders with more of NVIDIA's wheels.
    # Those that take the place of the virtualenv's bin/ on PATH, if that isn't in use.
    program_folders: Sequence[Path] = ()
    target_sites: Sequence[str] = ()  # Those of the environment that the result will be put in.
    slots: Path | None = None  # Where builds that run side by side keep their one budget.

    @property
    def identity(self) -> str:
        """The identity of the compilers, the torch and what the launcher may change, as WHAT:WHERE."""
        torch = self.torch and (self.torch.identity, self.options.headers)
        return storage.digest(torch, self.options.workarounds) + self.toolchain.identity

    @property
    def sites(self) -> list[Path]:
        """The folders of packages that the build imports from. The first holds torch."""
        beside_torch = [self.torch.folder.parent] if self.torch else []
        return list(dict.fromkeys([*beside_torch, self.venv.packages]))

    def completed(self, folder: Path | None = None) -> "BuildEnvironment":
        """Return it with a private toolkit, which has all that torch and CMake look for."""
        sites = list(dict.fromkeys([*self.sites, *self.library_sites]))
        tools = self.toolchain.completed(self.runner, folder or self.work / "cuda", sites)
        return replace(self, toolchain=tools)

    def with_requirements(self, more: Sequence[str]) -> "BuildEnvironment":
        """Add build requirements that have come to light since the virtualenv was filled."""
        more = requirements.without_torch(more)
        if not more:
            return self
        contents = replace(self.contents, needs=[*self.contents.needs, *more])
        contents = replace(contents, releases=self.runner.do(self.venv.resolve, contents) or {})
        leaves_torch = contents.leaves_torch or bool(self.torch)
        added = replace(contents, needs=more, optional=(), pins=(), leaves_torch=leaves_torch)
        self.venv.add(self.runner, added)
        return replace(self, contents=contents)

    def variables(self) -> dict[str, str]:
        """Return the variables that lead someone else's build to these tools."""
        tools = (self.toolchain.private or self.toolchain.home) / "bin"
        folders = self.program_folders or [self.venv.path / "bin"]
        return virtualenv.activated(folders, tools) | self.toolchain.env()
