"""kernsmith's side of the launcher: put it in front of the compilers, and read its journal."""

import marshal
import shlex
import sys
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from kernsmith import arch
from kernsmith.environment import Environment
from kernsmith.launcher import launch, spawn, step
from kernsmith.launcher.inputs import Disk
from kernsmith.runtime import process, storage
from kernsmith.runtime.process import Command
from kernsmith.toolchain.cuda.overlay import REAL_TOOLS

Entry = step.Record


@dataclass(frozen=True)
class Launcher:
    environment: Environment

    @property
    def folder(self) -> Path:
        return self.environment.work / "launcher"

    def command(self, identity: str = "", target: str = "") -> Command:
        """Put a compiler's command after this. One with no `target` is someone else's."""
        main = Path(launch.__file__).with_name("__main__.py")
        identity = identity or self.environment.identity
        return process.program(sys.executable)["-IS", main, self.folder, identity, target]

    def _wrappers(self) -> dict[Path, Path]:
        """Each script, and the compiler that it stands for."""
        tools, folder = self.environment.toolchain, self.folder / "bin"
        names = {"cc": tools.cc, "c++": tools.cxx}
        names |= {"gcc": tools.cc, "g++": tools.cxx} if tools.cxx.gcc else {}
        wrappers = {folder / name: compiler.path for name, compiler in names.items()}
        if tools.private:
            wrappers[tools.private / "bin/nvcc"] = tools.private / REAL_TOOLS / "nvcc"
        return wrappers

    def _script(self, path: Path, *compiler: Path) -> None:
        line = shlex.join(process.describe(self.command()[compiler])[0])
        nested = f'[ -z "${launch.INSIDE}" ] || exec {shlex.join(map(str, compiler))} "$@"'
        text = f'#!/bin/sh\n{nested}\nexec {line} "$@"\n'
        self.environment.runner.do(storage.write, path, text, 0o755)

    def wrap_compilers(self) -> dict[str, str]:
        """The variables under which any build's compilers run through the launcher."""
        for script, compiler in self._wrappers().items():
            self._script(script, compiler)
        variables, folder = self.environment.variables(), self.folder / "bin"
        wrapped = {"CC": str(folder / "cc"), "CXX": str(folder / "c++")}
        return variables | wrapped | {"PATH": f"{folder}:{variables['PATH']}"}

    def cmake_defines(self) -> dict[str, str]:
        """These catch the compilers that a project names for itself."""
        self._script(script := self.folder / "launch")
        return {
            f"CMAKE_{each}_COMPILER_LAUNCHER": str(script) for each in ("C", "CXX", "CUDA", "HIP")
        }

    @cached_property
    def _links(self) -> dict[Path, Path]:
        """Under these names, a compile is the same for any virtualenv and any Python."""
        environment, links = self.environment, self.environment.work / "links"
        folders = {"site": environment.sites[0], "packages": environment.venv.packages}
        folders |= {"python": environment.python.include} if environment.python else {}
        folders |= {"venv": environment.venv.path}
        return {links / name: folder for name, folder in folders.items()}

    def aliased(self, path: Path) -> Path:
        for link, folder in self._links.items():
            if path.is_relative_to(folder):
                return link / path.relative_to(folder)
        return path

    def link_folders(self) -> None:
        for link, folder in self._links.items():
            if not link.is_symlink() or link.readlink() != folder:
                self.wait_for_background()
                link.parent.mkdir(exist_ok=True)
                link.unlink(missing_ok=True)
                link.symlink_to(folder)

    def wait_for_background(self) -> None:
        self.folder.mkdir(exist_ok=True)
        with self.environment.runner.lock(self.folder, "a precompiled header"):
            pass

    def configure(self, base: Path, sets_archs: bool = False, **budget: object) -> None:
        """A copy of the tree `base` should hit the cache."""
        environment = self.environment
        cache, tools, torch = environment.cache, environment.toolchain, environment.torch
        for name in ("failed", "deferred", "search-paths"):
            storage.emptied(self.folder / name)
        for name in ("steps", "slots"):
            (self.folder / name).mkdir(exist_ok=True)
        self.link_folders()
        aliases = {str(script): str(compiler) for script, compiler in self._wrappers().items()}
        for link, folder in self._links.items():
            for spelling in (folder, folder.resolve()):
                aliases.setdefault(str(spelling), str(link))
        settings = {
            "aliases": aliases,
            "cxx": str(tools.cxx.path),
            "standard": torch and torch.standard,
            "arch_flags": arch.nvcc_flags(tools.archs) * sets_archs,
            "nvcc_flags": tools.own_flags(),
            "cache": [cache.path] * bool(cache.path),
            "cache_kind": cache.kind,
            "cache_env": cache.env(base),
        }
        alone = {"peaks": {}, "usual_peak": 0, "jobs": 1, "memory": 0}
        step.save(str(self.folder / "settings"), settings | alone | budget)

    def clear_journal(self) -> None:
        storage.write(self.folder / "journal", "")

    def journal(self, start: int = 0) -> list[Entry]:
        """Each compile and link of this build."""
        lines = spawn.read(str(self.folder / "journal")).split(b"\n")[start:-1]
        return [marshal.loads(bytes.fromhex(line.decode())) for line in lines]

    def drop_stale_outputs(self) -> None:
        """For a ninja folder that is kept: ninja itself goes by time stamps alone."""
        disk = Disk()
        for record in map(str, self.folder.glob("steps/*.record")):
            output = Path(step.load(record).get("output", "/"))
            if output.is_relative_to(self.environment.work) and not step.holds(record, disk):
                output.unlink(missing_ok=True)
