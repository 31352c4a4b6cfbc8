"""kernsmith's side of the launcher: put it in front of the compilers, and read its journal."""

import json
import shlex
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kernsmith.builders.pipeline import Environment
from kernsmith.launcher import launch, step
from kernsmith.launcher.inputs import Disk
from kernsmith.runtime import process, storage
from kernsmith.runtime.process import Command
from kernsmith.toolchain.overlay import REAL_TOOLS

Entry = dict[str, Any]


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
        self.environment.runner.do(
            storage.write, path, f'#!/bin/sh\n{nested}\nexec {line} "$@"\n', 0o755
        )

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

    def configure(self, base: Path) -> None:
        """A copy of the tree `base` should hit the cache."""
        environment, cache = self.environment, self.environment.cache
        (self.folder / "steps").mkdir(parents=True, exist_ok=True)
        (self.folder / "journal").write_text("")
        aliases = {str(script): str(compiler) for script, compiler in self._wrappers().items()}
        # nox's virtualenv lies in the checkout. Under one name, any checkout hits the cache.
        storage.remove(link := self.folder / "packages")
        link.symlink_to(environment.venv.packages)
        for spelled in (environment.venv.packages, environment.venv.packages.resolve()):
            aliases[f"{spelled}/"] = f"{link}/"
        settings = {"aliases": aliases, "cxx": str(environment.toolchain.cxx.path)}
        settings |= {"cache": [cache.path] * bool(cache.path), "cache_kind": cache.kind}
        step.save(str(self.folder / "settings"), {**settings, "cache_env": cache.env(base)})

    def journal(self) -> list[Entry]:
        """Each compile and link since `configure`."""
        lines = (self.folder / "journal").read_bytes().split(b"\n")[:-1]
        return [json.loads(line) for line in lines]

    def drop_stale_outputs(self) -> None:
        """For a ninja folder that is kept: ninja itself goes by time stamps alone."""
        disk = Disk()
        for record in map(str, self.folder.glob("steps/*.record")):
            output = Path(step.load(record).get("output", "/"))
            if output.is_relative_to(self.environment.work) and not step.holds(record, disk):
                output.unlink(missing_ok=True)
