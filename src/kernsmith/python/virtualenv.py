"""Virtualenvs, which are added to and never wiped; and installing into a user's Python."""

import os
import re
import shutil
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from kernsmith.arch import Version
from kernsmith.python import requirements
from kernsmith.python.interpreter import Python, Torch
from kernsmith.runtime import process, storage
from kernsmith.runtime.process import Command
from kernsmith.runtime.runner import Runner
from kernsmith.tools.uv import uv

_OWN_VERSION = Version(*sys.version_info[:2])


@dataclass(frozen=True)
class Venv:
    path: Path
    version: Version
    offline: bool
    is_ours: bool = True  # A session's is not: nothing is ever taken out of that.

    @property
    def python(self) -> Path:
        return self.path / "bin/python"

    @property
    def packages(self) -> Path:
        usual = self.path / f"lib/python{self.version}/site-packages"
        return next(self.path.glob("lib/python*/site-packages"), usual)

    def program(self, name: str) -> Command:
        """From this virtualenv or, offline, from the machine."""
        own = self.path / "bin" / name
        return process.program(own) if own.exists() else process.own_program(name)

    def pip(self, verb: str) -> Command:
        return uv(self.offline)["pip", verb, "--python", self.python]

    def env(self, *first: Path) -> dict[str, str]:
        """Variables that activate it, with the folders `first` ahead on PATH."""
        folders = [*first, self.path / "bin", os.environ.get("PATH", os.defpath)]
        path = os.pathsep.join(map(str, [*folders, Path(sys.executable).parent]))
        return {"VIRTUAL_ENV": str(self.path), "PATH": path}

    def installed(self) -> set[str]:
        return {each.stem for each in self.packages.glob("*.dist-info")}


def version_of(path: Path) -> Version | None:
    config = path / "pyvenv.cfg"
    text = config.read_text(errors="replace") if config.exists() else ""
    stated = re.search(r"^version\w* *= *(\d+\.\d+)", text, re.M)
    return Version.parse(stated[1]) if stated else None


def choose(work: Path, session: Path | None, base: Python | None, offline: bool) -> Venv:
    """The session's virtualenv if it has the right Python. None ever changes its Python."""
    if session and (version := version_of(session)) and (not base or base.version == version):
        return Venv(session, version, offline, is_ours=False)
    existing = version_of(work / "venv")
    version = base.version if base else existing or _OWN_VERSION
    return Venv(
        work / ("venv" if existing in (None, version) else f"venv{version}"), version, offline
    )


def torch_requirement(torch: Torch | Version | None) -> str | None:
    """None for a torch that PyPI doesn't have."""
    return torch.pypi_requirement if isinstance(torch, Torch) else torch and f"torch=={torch}.*"


def borrowed_sites(base: Python | None, torch: Torch | Version | None, offline: bool) -> list[str]:
    """Folders of `base` to use where they lie, since what they hold can't be installed again."""
    if not base or not (offline or (torch and not torch_requirement(torch))):
        return []
    return list(
        dict.fromkeys([*base.sites, *([str(base.torch.folder.parent)] if base.torch else [])])
    )


def fill(
    runner: Runner,
    venv: Venv,
    base: Python | None,
    needs: Sequence[str],
    torch: Torch | Version | None = None,
    wishes: Sequence[str] = (),
    keeps_torch: bool = False,
) -> list[str]:
    """Have the virtualenv hold `needs`, `torch`, and those of `wishes` that can be had.

    Returns the wishes that can't.
    """
    borrowed = borrowed_sites(base, torch, venv.offline)
    is_base = bool(base and base.executable.is_relative_to(venv.path))
    wanted = (
        None if borrowed or (is_base and isinstance(torch, Torch)) else torch_requirement(torch)
    )
    needs = sorted({*needs, *filter(None, [wanted])})
    stamp = venv.path / ".kernsmith-stamp"
    earlier, key = storage.read_json(stamp), storage.digest(needs, wishes, borrowed, venv.offline)
    added = set(earlier.get("added", []))
    if earlier.get("key") == key and venv.python.exists() and added <= venv.installed():
        return list(earlier["unmet"])

    with runner.stage("Prepare the virtualenv"):
        runner.do(storage.write_json, stamp, {"added": sorted(added)})
        if venv.is_ours and not is_base:
            create = uv(venv.offline)["venv", "--no-project", "--allow-existing", "--python"]
            interpreter = base.executable if base else sys.executable
            if not venv.python.exists():
                runner.run("Create the virtualenv", create[interpreter, venv.path])
            if dropped := sorted(name.rpartition("-")[0] for name in added & venv.installed()):
                runner.run("Remove the earlier requirements", venv.pip("uninstall")[dropped])
        before = venv.installed()
        lines = (f"import site; site.addsitedir({each!a})\n" for each in borrowed * (not is_base))
        runner.do(storage.write, venv.packages / "kernsmith-borrowed.pth", "".join(lines))
        if venv.offline:
            needs, wishes = _absent(needs, borrowed), _absent(wishes, borrowed)
        keeps_torch = keeps_torch or bool(borrowed or (torch and not wanted))
        install = venv.pip("install")[_leave_torch() * keeps_torch]
        unmet = _install(runner, install, needs, wishes)
        added = (added & venv.installed()) | (venv.installed() - before)
        runner.do(storage.write_json, stamp, {"key": key, "added": sorted(added), "unmet": unmet})
    return unmet


def _install(
    runner: Runner, install: Command, needs: Sequence[str], wishes: Sequence[str]
) -> list[str]:
    def can_have(*more: str) -> bool:
        return not runner.do(lambda: process.ask(install["--dry-run", "--", needs, more]).status)

    granted = list(wishes)
    if wishes and not can_have(*wishes):
        granted = []
        for wish in wishes:
            granted += [wish] * can_have(*granted, wish)
    if needs or granted:
        runner.run("Install the build requirements", install["--", needs, granted])
    return [wish for wish in wishes if wish not in granted]


def _absent(needs: Sequence[str], sites: list[str]) -> list[str]:
    programs = [name for name in ("ninja", "cmake") if shutil.which(str(process.own_program(name)))]
    return [each for each in needs if each not in programs and not requirements.is_met(each, sites)]


def _leave_torch() -> list[str]:
    """uv arguments under which no dependency brings or replaces a torch."""
    excludes = Path(__file__).with_name("leave-torch.txt")
    return ["--excludes", excludes.as_uri()]  # uv splits a plain path at spaces.


def _may_break_system() -> bool:
    values = (os.environ.get(f"{tool}_BREAK_SYSTEM_PACKAGES", "") for tool in ("PIP", "UV"))
    return any(value.lower() in ("1", "true", "yes", "on") for value in values)


def check_installable(runner: Runner, python: Python) -> None:
    if (python.managed and not _may_break_system()) or not python.writable:
        reason = "the OS manages its packages" if python.writable else "it is read-only"
        runner.missing(
            f"can't install into {python}: {reason}",
            "Name a virtualenv with --python, or pass --no-install.",
        )


def install(
    runner: Runner,
    python: Python,
    wheels: Sequence[Path],
    torch: Torch | Version | None,
    offline: bool,
) -> None:
    """Install wheels into a user's Python. A torch that is there stays as it is."""
    command = uv(offline)["pip", "install", "--python", python.executable]
    command = command[["--break-system-packages"] * _may_break_system()]
    for wheel in wheels:
        command = command["--reinstall-package", wheel.name.partition("-")[0]]
    if offline:
        command = command["--no-deps"]
    else:
        command = command[_leave_torch() if python.torch else torch_requirement(torch)]
    runner.run(f"Install into {python.executable}", command[wheels])
