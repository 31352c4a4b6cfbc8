"""A build's own virtualenv, the torch in it, and installing the result elsewhere."""

from __future__ import annotations

import os
import re
import shutil
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from kernsmith import python, run, storage, torches
from kernsmith.arch import Version
from kernsmith.build import Build
from kernsmith.errors import SettingError
from kernsmith.python import Python, Torch


@dataclass(frozen=True)
class Venv:
    path: Path

    @property
    def python(self) -> Path:
        return self.path / "bin/python"

    def tool(self, name: str) -> str:
        """A program from this virtualenv or, offline, the machine's."""
        own = self.path / "bin" / name
        return str(own) if own.exists() else run.own_tool(name)

    def env(self, *first: Path) -> dict[str, str]:
        """Variables that activate it, with the folders `first` ahead on PATH."""
        own = Path(sys.executable).parent
        folders = [*first, self.path / "bin", os.environ.get("PATH", os.defpath), own]
        return {"VIRTUAL_ENV": str(self.path), "PATH": os.pathsep.join(map(str, folders))}


def uv(build: Build, *arguments: str | Path) -> list[str | Path]:
    return [run.own_tool("uv"), *(["--offline"] if build.options.offline else []), *arguments]


def read_requirements(path: Path) -> list[str]:
    """The requirements in a file and in those that it includes. Its index options don't apply."""
    found = []
    for line in path.read_text().splitlines():
        line = re.sub(r"(^|\s)#.*", "", line).strip()
        if included := re.fullmatch(r"(?:-r|--requirement)[ =]*(.+)", line):
            found += read_requirements(path.parent / included[1])
        elif line and not line.startswith("-"):
            found.append(line)
    return found


def is_torch(requirement: str) -> bool:
    return bool(re.match(r"torch(?![\w.-])", requirement.strip()))


def choose_torch(
    build: Build, target: Python, cuda: Version, *, bound: bool, below: Version | None = None
) -> Torch | str:
    """The target's torch if it fits the toolkit, else a requirement for one that does.

    A `bound` result has to import in the target Python, so there a misfit is an error.
    """
    wanted, own = build.options.torch, target.torch
    if own and wanted in (None, own.release):
        if not (misfit := _misfit(own, cuda, below)):
            if own.cuda != cuda:
                build.warn(f"{own} and the CUDA {cuda} toolkit differ in their minor version")
            return own
        problem, fix = f"{target} has {own}, {misfit[0]}", misfit[1]
        if bound or build.options.from_flag("python") or build.options.offline:
            build.lacks(problem, fix)
            return own
        build.warn(f"{problem}; building against another torch")
    if build.options.offline:
        build.lacks(
            f"{target} has no torch{f' {wanted}' if wanted else ''}, and --offline downloads none",
            "Name a Python that has it with --python.",
        )
    if wanted:
        source = build.options.sources["torch"]
        if conflict := torches.conflict(wanted, cuda, target.version):
            raise SettingError(f"{source}: {conflict}", "Change it, --cuda-version or --python.")
        if below and wanted >= below:
            raise SettingError(f"{source}: this source needs a torch below {below}", "Lower it.")
    elif wanted := torches.best(cuda, target.version, below):
        build.settle("torch", wanted, f"detected: fits CUDA {cuda}")
    else:
        build.lacks(
            f"PyPI has no torch for CUDA {cuda} and Python {target.version}",
            "Install a torch that fits, and name its Python with --python.",
        )
        return "torch"
    build.say(f"Building against torch {wanted} from PyPI.")
    return f"torch=={wanted}.*"


def check_torch(build: Build, target: Python, cuda: Version) -> None:
    """Refuse a result that is bound for the target Python but would be built for another torch."""
    if not (own := target.torch):
        return
    if misfit := _misfit(own, cuda, None):
        build.lacks(f"{target} has {own}, {misfit[0]}", misfit[1])
    if build.options.torch not in (None, own.release):
        raise SettingError(
            f"{target} has {own}, so it can't import a build for torch {build.options.torch}",
            "Drop --torch, or pass --no-install.",
        )


def _misfit(torch: Torch, cuda: Version, below: Version | None) -> tuple[str, str] | None:
    other = "name another Python with --python, or another torch with --torch."
    if torch.cuda is None:
        return "which has no CUDA support", f"Install a CUDA build of torch, {other}"
    if torch.cuda.major != cuda.major:
        return f"but the toolkit is CUDA {cuda}", f"Pass --cuda-version {torch.cuda}, {other}"
    if below and torch.release >= below:
        return f"but this source needs a torch below {below}", f"Build a newer source, {other}"
    return None


def prepare(
    build: Build, base: Python | None, requirements: Sequence[str], torch: Torch | str | None = None
) -> Venv:
    """The build's virtualenv, made again only when what it should hold changes."""
    venv = Venv(build.session_venv or build.work / "venv")
    wanted = torch.pypi_requirement if isinstance(torch, Torch) else torch
    borrowed: list[str] = []
    if base and (build.options.offline or (torch and not wanted)):
        beside_torch = [str(base.torch.folder.parent)] if base.torch else []
        borrowed = list(dict.fromkeys([*base.sites, *beside_torch]))
    needs = sorted({*requirements, *([wanted] if wanted and not borrowed else [])})
    interpreter = base.executable if base else Path(sys.executable)
    key = storage.digest(interpreter.resolve(), needs, borrowed, build.options.offline, venv.path)
    if storage.is_stamped(venv.path, key) and venv.python.exists():
        return venv

    with build.stage("Prepare the virtualenv"):
        if not build.dry_run:
            _clear(venv.path)
        create = uv(build, "venv", "--no-project", "--allow-existing", "--python", interpreter)
        build.run("Create the virtualenv", [*create, venv.path])
        if build.options.offline:
            needs = [need for need in needs if not _is_present(need, borrowed)]
        if borrowed and not build.dry_run:
            lines = (f"import site; site.addsitedir({folder!a})\n" for folder in borrowed)
            packages = next(venv.path.glob("lib/python*/site-packages"))
            storage.write(packages / "kernsmith-borrowed.pth", "".join(lines))
        if needs:
            keep_torch = _leave_torch(build) if borrowed else []
            command = uv(build, "pip", "install", "--python", venv.python, *keep_torch)
            build.run("Install the build requirements", [*command, "--", *needs])
        if not build.dry_run:
            storage.stamp(venv.path, key)
    return venv


def _clear(folder: Path) -> None:
    """Empty a folder in place, the stamp first. nox's is locked by its own inode."""
    folder.mkdir(exist_ok=True)
    for entry in sorted(folder.iterdir(), key=lambda entry: entry.name != ".kernsmith-stamp"):
        storage.remove(entry)


def _is_present(requirement: str, sites: list[str]) -> bool:
    from importlib.metadata import distributions

    from packaging.requirements import Requirement

    need = Requirement(requirement)
    if need.name in ("ninja", "cmake") and shutil.which(run.own_tool(need.name)):
        return True
    found = distributions(name=need.name, path=sites)
    return any(need.specifier.contains(each.version, prereleases=True) for each in found)


def _leave_torch(build: Build) -> list[str]:
    """uv arguments under which no dependency brings or replaces a torch."""
    excludes = build.work / "leave-torch.txt"
    if not build.dry_run:
        storage.write(excludes, "torch\n")
    return ["--excludes", excludes.as_uri()]  # uv splits a plain path at spaces.


def torch_in(build: Build, venv: Venv) -> tuple[str, list[Path]]:
    """The identity of the virtualenv's torch, and the folders that may hold NVIDIA's wheels."""
    if build.dry_run:
        return "", []
    inside = python.describe(venv.python)
    if not (torch := inside.torch):
        return "", [inside.packages]
    build.report.toolchain["torch"] = torch.version
    return torch.identity, list(dict.fromkeys([torch.folder.parent, inside.packages]))


def build_wheel(build: Build, venv: Venv, project: Path, dist: Path) -> list[str | Path]:
    """The command that builds a project's wheel with what the virtualenv holds."""
    isolation = ["--no-build-isolation", "--python", str(venv.python)]
    return uv(build, "build", "--wheel", *isolation, "--out-dir", dist, project)


def unpack(build: Build, venv: Venv, wheels: Sequence[Path]) -> Path:
    """Install wheels alone into a scratch folder, to try them from there."""
    site = storage.emptied(build.work / "trial")
    command = uv(build, "pip", "install", "--no-deps", "--no-cache", "--python", venv.python)
    build.run("Unpack the wheels", [*command, "--target", site, *wheels])
    return site


def install(
    build: Build, target: Python, wheels: Sequence[Path], torch: Torch | str | None
) -> None:
    """Install wheels into the target Python. A torch that is there stays as it is."""
    command = uv(build, "pip", "install", "--python", target.executable)
    for wheel in wheels:
        command += ["--reinstall-package", wheel.name.partition("-")[0]]
    if build.options.offline:
        command.append("--no-deps")
    elif target.torch:
        command += _leave_torch(build)
    elif isinstance(torch, str):
        command.append(torch)
    build.run(f"Install into {target.executable}", [*command, *wheels])
