"""From settings to a ready toolkit, torch and virtualenv. Every build, and doctor, comes this way.

`plan` makes every choice and every check, and downloads nothing. `Plan.prepare` then downloads.
"""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from kernsmith.arch import Version
from kernsmith.errors import SettingError
from kernsmith.python import choose_torch, interpreter, virtualenv
from kernsmith.python.interpreter import Python, Torch
from kernsmith.python.virtualenv import Venv
from kernsmith.runtime import machine, storage
from kernsmith.runtime.runner import Runner
from kernsmith.settings.options import Options
from kernsmith.toolchain import cache as caches
from kernsmith.toolchain.base import Toolchain
from kernsmith.toolchain.cache import Cache


@dataclass(frozen=True)
class Needs:
    """What a build asks of the machine."""

    toolchain: Callable[[Python | None], Toolchain]
    output_dir: Path | None  # Its default; None if nothing is published.
    disk_gib: float  # The least that a first build takes.
    python: bool = True
    torch: bool = False
    must_import: bool = False  # The result is bound for the chosen Python, and for its torch.
    install: bool = False
    cache: bool = False  # It is long enough to be worth downloading a compiler cache.


@dataclass(frozen=True)
class Environment:
    """What every step of a build runs in."""

    runner: Runner
    options: Options
    work: Path
    toolchain: Toolchain
    cache: Cache
    venv: Venv
    python: Python | None  # One that has `torch`, and the version that the result is for.
    torch: Torch | None

    @property
    def identity(self) -> str:
        """Of all the compilers and the torch."""
        torch = storage.digest(self.torch and self.torch.identity)
        return f"{torch}{self.toolchain.identity}"

    @property
    def sites(self) -> list[Path]:
        """The folders that may hold NVIDIA's wheels."""
        beside_torch = [self.torch.folder.parent] if self.torch else []
        return list(dict.fromkeys([*beside_torch, self.venv.packages]))

    def completed(self, name: str = "cuda", cccl: bool = True) -> "Environment":
        """With a private toolkit, which has all that torch and CMake look for."""
        home = self.work / name
        return replace(
            self, toolchain=self.toolchain.completed(self.runner, home, self.sites, cccl)
        )

    def variables(self) -> dict[str, str]:
        """What leads someone else's build to these tools."""
        tools = (self.toolchain.private or self.toolchain.home) / "bin"
        return self.venv.env(tools) | self.toolchain.env()


@dataclass(frozen=True)
class Plan:
    runner: Runner
    options: Options
    needs: Needs
    toolchain: Toolchain
    cache: Cache
    python: Python | None
    torch: Torch | Version | None = None  # The Python's own, or a release to install.

    def with_torch(self, below: Version | None = None) -> "Plan":
        assert self.python
        own, wanted, needs = self.python.torch, self.options.torch, self.needs
        if needs.install and own and wanted not in (None, own.release):
            raise SettingError(
                f"{self.python} has {own}, so it can't import a build for torch {wanted}",
                "Drop --torch, or pass --no-install.",
            )
        bound = needs.must_import or needs.install
        torch = self.toolchain.choose_torch(self.runner, self.options, self.python, bound, below)
        return replace(self, torch=torch)

    def prepare(
        self, work: Path, session: Path | None, needs: Sequence[str], wishes: Sequence[str] = ()
    ) -> Environment:
        runner, offline, python = self.runner, self.options.offline, self.python
        toolchain = self.toolchain.provide(runner, offline)
        cache = caches.provide(runner, self.options, self.cache) if self.needs.cache else self.cache
        _announce(runner, toolchain)
        # An extension needs only a torch's headers and libraries, and uses them where they lie.
        is_in_place = self.needs.must_import and isinstance(self.torch, Torch)
        to_install = None if is_in_place else self.torch
        is_other = python and session and not python.executable.is_relative_to(session)
        if is_other and virtualenv.borrowed_sites(python, to_install, offline):
            session = None  # What it holds would hide what is borrowed.
        venv = virtualenv.choose(work, session, python, offline)
        if isinstance(to_install, Version):
            runner.say(f"Building against torch {to_install} from PyPI.")
        for wish in virtualenv.fill(runner, venv, python, needs, to_install, wishes, is_in_place):
            runner.say(f"Going on without {wish}, which can't be had and compiling may not need.")

        runner.report.toolchain["python"] = venv.version
        torch = self.torch
        if to_install and (inside := runner.do(interpreter.describe, venv.python)):
            python, torch = inside, inside.torch
            if toolchain.cuda and isinstance(to_install, Version):
                choose_torch.check_installed(torch, toolchain.cuda)
        if isinstance(torch, Version):
            torch = Torch.expected(torch, venv.packages)
        elif torch:
            runner.report.toolchain["torch"] = torch.version
            runner.say(f"Using {torch} at {torch.folder}.")
        return Environment(runner, self.options, work, toolchain, cache, venv, python, torch)


def plan(runner: Runner, options: Options, work: Path, needs: Needs) -> Plan:
    _check_disk(runner, work, needs.disk_gib)
    if needs.output_dir:
        _check_writable(runner, options.output_dir or needs.output_dir)
    python = interpreter.find(runner, options) if needs.python else None
    if python and needs.install:
        virtualenv.check_installable(runner, python)
    cache = caches.choose(runner, options)
    toolchain = needs.toolchain(python)
    if toolchain.arch_names:
        runner.note_setting("arch", ";".join(toolchain.arch_names), toolchain.arch_source)
    chosen = Plan(runner, options, needs, toolchain, cache, python)
    chosen = chosen.with_torch() if needs.torch else chosen
    toolchain.check_available(runner, options.offline)
    return chosen


def _check_disk(runner: Runner, work: Path, gib: float) -> None:
    is_rerun = (work / "build.previous.log").exists()
    needed = gib / 10 if is_rerun and gib > 1 else gib
    if (free := machine.free_disk(work) / machine.GIB) < needed:
        runner.missing(
            f"{work} has {free:.2f} GiB free, and this build needs at least {needed:g}",
            "Free some disk space, or pass --work-dir.",
        )


def _check_writable(runner: Runner, folder: Path) -> None:
    existing = storage.nearest_existing(folder)
    if not existing.is_dir():
        raise SettingError(f"{existing} is not a folder", "Pass another --output-dir.")
    if not os.access(existing, os.W_OK | os.X_OK):
        runner.missing(
            f"{existing} is read-only", "Make it writable, or pass another --output-dir."
        )


def _announce(runner: Runner, tools: Toolchain) -> None:
    runner.report.toolchain |= {"kind": tools.kind, "compiler": tools.program, "home": tools.home}
    runner.report.toolchain |= {
        "version": tools.version,
        "cc": str(tools.cc),
        "cxx": str(tools.cxx),
    }
    host = f"{tools.cxx.path.name} {tools.cxx.version}"
    if tools.arch_names:
        archs = f"{';'.join(tools.arch_names)} ({tools.arch_source})"
        host = f"{tools.kind} {tools.version} ({tools.program}) for {archs}, with {host}"
    runner.say(f"Using {host}.")
