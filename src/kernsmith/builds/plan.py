"""From settings to a ready toolkit, torch and virtualenv. Every build, and doctor, comes this way.

`make_plan` makes every choice and every check, and downloads nothing. `Plan.prepare` downloads.
"""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from kernsmith.core import arch, limits
from kernsmith.core.arch import Version
from kernsmith.core.errors import MachineError, SettingError
from kernsmith.core.runtime import machine, storage
from kernsmith.core.runtime.runner import Runner
from kernsmith.core.settings.options import Options, detected
from kernsmith.toolchain import cache as caches
from kernsmith.toolchain.base import Toolchain
from kernsmith.toolchain.cache import CompilerCache
from kernsmith.toolchain.cuda import host_check, toolkits
from kernsmith.toolchain.environment import BuildEnvironment
from kernsmith.toolchain.python import (
    installing,
    interpreter,
    requirements,
    target_versions,
    torch_choice,
    torch_releases,
    virtualenv,
)
from kernsmith.toolchain.python.interpreter import Python, Torch
from kernsmith.toolchain.python.torch_choice import TorchConstraints
from kernsmith.toolchain.python.virtualenv import Venv, VenvContents
from kernsmith.toolchain.tools.uv import Uv


class PreparedOnly(Exception):
    """Ends a build that was only to be prepared, as under nox's --install-only."""


@dataclass(frozen=True)
class Workspace:
    """The folders of one build."""

    folder: Path  # kernsmith's own, and locked for this build. A dry run doesn't make it.
    output_dir: Path
    session: Path | None = None  # The virtualenv of the nox session, if there is one.
    only_prepares: bool = False
    slots: Path | None = None  # Where builds that run side by side keep their one budget.


@dataclass(frozen=True, kw_only=True)
class Needs:
    """What a build asks of the machine. `make_plan` checks that, and chooses the tools to match."""

    # Chooses the compilers. It is called again if the plan changes to another CUDA.
    toolchain: Callable[[Options, Python | None], Toolchain]
    disk_gib: float = 0.05  # The least that a first build takes.
    uses_python: bool = True
    python: Python | None = None  # The one to use, if the caller has found it already.
    torch: bool = False
    torch_in_place: bool = False  # It needs only torch's headers and libraries, where they lie.
    install: bool = False
    cache: bool = False  # It is long enough to be worth downloading a compiler cache.


@dataclass(frozen=True)
class Plan:
    """The choices of one build, checked against each other and against the machine."""

    runner: Runner
    options: Options
    workspace: Workspace
    needs: Needs
    toolchain: Toolchain
    cache: CompilerCache
    python: Python | None
    torch: Torch | Version | None = None  # The Python's own, or a release to install.
    torch_bounds: str = ""

    @property
    def target_python(self) -> Python:
        """The Python of a build that has asked for one."""
        assert self.python
        return self.python

    @property
    def torch_requirement(self) -> str | None:
        """What installs the chosen torch. None for no torch, and for one that PyPI lacks."""
        if isinstance(self.torch, Torch):
            return self.torch.pypi_requirement
        if not self.torch:
            return None
        if self.torch_bounds and torch_releases.allows_release(self.torch_bounds, self.torch):
            return f"torch=={self.torch}.*,{self.torch_bounds}"
        return f"torch=={self.torch}.*"

    def with_torch(self, *, below: Version | None = None, bounds: str = "") -> "Plan":
        """Choose a torch: one `below` a release, and within a project's `bounds` if it may."""
        python = self.target_python
        wanted = self.options.torch
        if self.needs.install and python.torch and not python.torch.is_the_one(wanted):
            raise SettingError(
                f"{python} has {python.torch}, so it can't import a build for torch {wanted}",
                "Drop --torch, or pass --no-install.",
            )
        plan = self.with_toolkit_for_torch(bounds)
        constraints = TorchConstraints(
            self.needs.torch_in_place or self.needs.install, below, bounds
        )
        torch = plan.toolchain.choose_torch(self.runner, plan.options, python, constraints)
        return replace(plan, torch=torch, torch_bounds=bounds)

    def with_toolkit_for_torch(self, bounds: str) -> "Plan":
        """Change a toolkit that nobody has named, if it doesn't suit the torch that the build must have."""
        python = self.target_python
        cuda = self.toolchain.cuda
        torch, wanted = self._users_torch()
        is_own = bool(python.torch and python.torch.release == torch)
        if not cuda or (is_own and self.options.cuda_home):
            return self
        if not (torch or self.options.offline or torch_releases.best(cuda, python.version, bounds)):
            torch = torch_releases.best(None, python.version, bounds) if bounds else None
            wanted = torch_releases.RELEASES[torch].cuda if torch else None
        version = self._obtainable(wanted) if wanted and wanted.major != cuda.major else None
        if not version:
            return self
        self.runner.say_once(
            f"CUDA {cuda} doesn't suit torch {torch}, so this build takes CUDA {version}."
        )
        return self.with_cuda(version, f"fits torch {torch}")

    def _users_torch(self) -> tuple[Version | None, Version | None]:
        """Return the torch that the user has named or installed, and the CUDA that it is built for."""
        own = self.target_python.torch
        named = self.options.torch
        if own and own.is_the_one(named):
            return own.release, own.cuda
        release = torch_releases.RELEASES.get(named) if named else None
        return named, release.cuda if release else None

    def _obtainable(self, wanted: Version) -> Version | None:
        """Return a CUDA of that major version which can be had, unless the user has named a toolkit."""
        if self._names_toolkit:
            return None
        versions = [
            each.version for each in toolkits.installed() if each.version.major == wanted.major
        ]
        versions.sort(key=lambda version: version != wanted)
        if not self.options.offline and wanted.major >= 12:
            # 12.8 is the first for Blackwell.
            versions += [wanted, Version(12, 8)] if wanted.major == 12 else [wanted]
        return next(filter(self.has_archs_in, versions), None)

    @property
    def _names_toolkit(self) -> bool:
        return self.options.from_flag("cuda_home") or self.options.is_given("cuda_version")

    def has_archs_in(self, cuda: Version) -> bool:
        """Tell whether a CUDA compiles for these archs. A default list is chosen anew for any."""
        tools = self.toolchain
        names = {each.name for each in tools.archs}
        return tools.arch_source.kind == "default" or names <= arch.available_in(cuda)

    def allows_cuda(self, cuda: Version, *, uses_torch: bool) -> bool:
        """Tell whether the user's toolkit, archs and torch leave room for another CUDA."""
        torch, its_cuda = self._users_torch()
        suits_torch = not (uses_torch and torch) or (its_cuda and its_cuda.major == cuda.major)
        return bool(suits_torch) and not self._names_toolkit and self.has_archs_in(cuda)

    def other_cuda(self, wanted: Version) -> Version | None:
        """Return a CUDA like this one that the build may change to, and that can be had."""
        python = self.target_python.version
        has_torch = self._users_torch()[0] or torch_releases.best(wanted, python, self.torch_bounds)
        is_possible = wanted >= host_check.oldest_cuda(self.toolchain.cxx.glibc)
        is_allowed = self.allows_cuda(wanted, uses_torch=bool(self.torch))
        if is_possible and is_allowed and (has_torch or not self.torch):
            return self._obtainable(wanted)
        return None

    def with_cuda(self, version: Version, reason: str) -> "Plan":
        """Choose the toolchain again, for another version of CUDA."""
        origins = {**self.options.origins, "cuda_version": detected(reason)}
        options = replace(self.options, cuda_version=version, cuda_home=None, origins=origins)
        self.runner.note_setting("cuda_version", version, detected(reason))
        toolchain = self.needs.toolchain(options, self.python)
        toolchain.check_available(self.runner, Uv.of(options))
        return replace(self, options=options, toolchain=toolchain)

    def prepare(
        self,
        needs: Sequence[str] = (),
        optional: Sequence[str] = (),
        *,
        lends_packages: bool = False,
    ) -> BuildEnvironment:
        """Download what was chosen, these requirements, and the `optional` that can be had.

        With `lends_packages`, the build can also import whatever the target Python has.
        """
        runner = self.runner
        toolchain, cache = self._provide()
        contents = replace(self._contents(needs, optional), pins=self.pins([*needs, *optional]))
        if lends_packages:
            sites = [*contents.borrowed_sites, *self.target_python.sites]
            contents = replace(contents, borrowed_sites=list(dict.fromkeys(sites)))
        venv = self.venv_for(contents)
        contents = replace(contents, releases=runner.do(venv.resolve, contents) or {})
        if isinstance(self.torch, Version):
            runner.say(f"Building against torch {self.torch} from PyPI.")
        for unmet in venv.fill(runner, contents):
            runner.say(f"Going on without {unmet}, which can't be had and compiling may not need.")
        runner.report.toolchain["python"] = venv.version
        python, torch = self._python_and_torch(venv)
        if self.workspace.only_prepares:
            raise PreparedOnly
        work = self.workspace.folder
        return BuildEnvironment(
            runner,
            self.options,
            work,
            toolchain,
            cache,
            venv,
            contents,
            python,
            torch,
            target_sites=self.target_python.sites if self.options.target_is_complete else (),
            slots=self.workspace.slots,
        )

    def pins(self, needs: Sequence[str]) -> list[str]:
        """Return the target's own versions of these build requirements, if the build is to be installed."""
        return (
            target_versions.pins(needs, self.target_python.sites)
            if self.options.target_is_complete
            else []
        )

    def venv_for(self, contents: VenvContents) -> Venv:
        """Return the session's virtualenv if it can hold these contents, or else our own."""
        uv = Uv.of(self.options)
        venv = Venv.choose(self.workspace.folder, uv, self.python, self.workspace.session)
        if not venv.is_ours and not venv.is_base and contents.leaves_torch:
            # What the session holds would hide what is borrowed.
            return Venv.choose(self.workspace.folder, uv, self.python)
        return venv

    def prepare_in_place(self) -> BuildEnvironment:
        """Download what was chosen, for commands that run the target Python and fill no virtualenv."""
        assert not isinstance(self.torch, Version)
        toolchain, cache = self._provide()
        python = self.target_python
        work = self.workspace.folder
        session = self.workspace.session
        folders = [virtualenv.programs_of(self.runner, python, work / "python")]
        if session:
            folders.append(session / "bin")
        self.runner.report.toolchain["python"] = python.version
        if self.torch:
            self.runner.report.toolchain["torch"] = self.torch.version
        return BuildEnvironment(
            runner=self.runner,
            options=self.options,
            work=work,
            slots=self.workspace.slots,
            toolchain=toolchain,
            cache=cache,
            venv=Venv.choose(work, Uv.of(self.options), python, session),
            contents=VenvContents(),
            python=python,
            torch=self.torch,
            program_folders=list(dict.fromkeys(folders)),
        )

    def _provide(self) -> tuple[Toolchain, CompilerCache]:
        runner = self.runner
        toolchain = self.toolchain.provide(runner, Uv.of(self.options))
        cache = caches.provide(runner, self.options, self.cache) if self.needs.cache else self.cache
        _announce(runner, toolchain)
        return toolchain, cache

    def _contents(self, needs: Sequence[str], optional: Sequence[str]) -> VenvContents:
        """Decide how the virtualenv gets its torch: installed, by links, or with whole folders."""
        own = self.torch if isinstance(self.torch, Torch) else None
        if own and self.needs.torch_in_place and not self.options.offline:
            return VenvContents(needs, optional, leaves_torch=True)
        # A vendor's torch may need anything beside it, and offline nothing else can be had.
        if self.python and (self.options.offline or (own and not own.pypi_requirement)):
            sites = list(self.python.sites)
            if self.python.torch:
                sites.append(str(self.python.torch.folder.parent))
            return VenvContents(needs, optional, list(dict.fromkeys(sites)), leaves_torch=True)
        if own:
            return VenvContents(needs, optional, borrows_torch=True, leaves_torch=True)
        if self.torch_requirement:
            needs = [*requirements.without_torch(needs), self.torch_requirement]
        return VenvContents(needs, optional)

    def _python_and_torch(self, venv: Venv) -> tuple[Python | None, Torch | None]:
        """Return the torch as the build will see it, and a Python that imports it."""
        python = self.python
        torch = self.torch
        is_in_place = self.needs.torch_in_place and isinstance(torch, Torch)
        if torch and not is_in_place:
            inside = self.runner.do(interpreter.describe, venv.python)
            if inside and self.toolchain.cuda and isinstance(torch, Version):
                torch_choice.check_installed(inside.torch, self.toolchain.cuda)
            if inside:
                python = inside
                torch = inside.torch
        if isinstance(torch, Version):
            return python, Torch.expected(torch, venv.packages)
        if torch:
            self.runner.report.toolchain["torch"] = torch.version
            self.runner.say_once(f"Using {torch} at {torch.folder.resolve()}.")
        return python, torch


def make_plan(runner: Runner, options: Options, workspace: Workspace, needs: Needs) -> Plan:
    """Make every choice and check of a build that needs no download."""
    _check_disk(runner, workspace.folder, needs.disk_gib)
    _check_writable(runner, workspace.output_dir)
    _check_temporary_folder()
    python = needs.python
    if needs.uses_python and not python:
        python = interpreter.find(runner, options)
    if python and needs.install:
        installing.check_installable(runner, python)
    cache = caches.choose(runner, options)
    toolchain = needs.toolchain(options, python)
    if toolchain.arch_names:
        runner.note_setting("arch", ";".join(toolchain.arch_names), toolchain.arch_source)
    plan = Plan(runner, options, workspace, needs, toolchain, cache, python)
    if needs.torch:
        plan = plan.with_torch()
    plan.toolchain.check_available(runner, Uv.of(options))
    return plan


def _check_disk(runner: Runner, work: Path, gib: float) -> None:
    is_rerun = (work / "build.previous.log").exists() or (work / "launcher").exists()
    needed = gib / 10 if is_rerun and gib > 1 else gib
    free = machine.free_disk(work) / limits.GIB
    if free < needed:
        runner.missing(
            f"{work} has {free:.2f} GiB free, and this build needs at least {needed:g}",
            "Free some disk space, or pass --work-dir.",
        )


def _check_writable(runner: Runner, folder: Path) -> None:
    existing = storage.nearest_existing(folder)
    if not existing.is_dir():
        raise SettingError(f"{existing} is not a folder", "Pass another --output-dir.")
    if not os.access(existing, os.W_OK | os.X_OK):
        fix = "Make it writable, or pass another --output-dir."
        runner.missing(f"{existing} is read-only", fix)


def _check_temporary_folder() -> None:
    """Refuse a TMPDIR that nvcc can't write in. Its own error doesn't say what is wrong."""
    folder = Path(os.environ.get("TMPDIR") or "/tmp")
    fix = "Set TMPDIR to a folder that exists and has room, or unset it."
    if not folder.is_dir() or not os.access(folder, os.W_OK):
        raise MachineError(f"TMPDIR is {folder}, which is no writable folder", fix)
    if machine.free_disk(folder) < 4 << 20:
        raise MachineError(f"the temporary folder {folder} (TMPDIR) is full", fix)


def _announce(runner: Runner, tools: Toolchain) -> None:
    runner.report.toolchain |= {
        "kind": tools.kind,
        "compiler": tools.program,
        "home": tools.home,
        "version": tools.version,
        "cc": str(tools.cc),
        "cxx": str(tools.cxx),
    }
    description = f"{tools.cxx.path.name} {tools.cxx.version}"
    if tools.arch_names:
        archs = f"{';'.join(tools.arch_names)} ({tools.arch_source})"
        device = f"{tools.kind} {tools.version} ({tools.program})"
        description = f"{device} for {archs}, with {description}"
    runner.say_once(f"Using {description}.")
