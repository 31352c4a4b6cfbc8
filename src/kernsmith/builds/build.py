"""One build in progress, as a recipe or a user's own session sees it."""

import os
import shutil
from collections.abc import Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import TypeVar

from kernsmith.artifacts.binaries import contents
from kernsmith.artifacts.publish.ledger import Ledger
from kernsmith.artifacts.publish.publisher import Publisher
from kernsmith.artifacts.verify.checks import Check, Promise
from kernsmith.builds.plan import Needs, Plan, Workspace, make_plan
from kernsmith.core import arch
from kernsmith.core.errors import SettingError
from kernsmith.core.runtime import process
from kernsmith.core.runtime.process import Command
from kernsmith.core.runtime.runner import Runner
from kernsmith.core.settings.options import Options
from kernsmith.core.settings.values import absolute
from kernsmith.toolchain import base, corex, host
from kernsmith.toolchain.cuda import nvcc
from kernsmith.toolchain.environment import BuildEnvironment
from kernsmith.toolchain.python import interpreter
from kernsmith.toolchain.python.virtualenv import Contents, Venv
from kernsmith.toolchain.tools.uv import Uv

T = TypeVar("T", str, Path)


class Build:
    """A running build. Each tool is a plumbum command, found or downloaded when first used."""

    def __init__(self, runner: Runner, options: Options, workspace: Workspace) -> None:
        self.runner = runner
        self.options = options
        self.report = runner.report
        self.workspace = workspace
        self.work = workspace.folder
        self.output_dir = options.output_dir or options.root / "build"
        self._environment: BuildEnvironment | None = None

    @cached_property
    def ledger(self) -> Ledger:
        """The record of what this work folder has published."""
        return Ledger(self.work, self.options.root)

    def publisher(self, environment: BuildEnvironment) -> Publisher:
        """Return what checks this environment's files, and copies them to the output folder."""
        return Publisher(environment, self.ledger, self.output_dir)

    def plan(self, needs: Needs) -> Plan:
        """Make every choice and check for a built-in build, and download nothing."""
        self.output_dir = self.options.output_dir or needs.output_dir
        self.runner.note_setting("output_dir", self.output_dir, self.options.sources["output_dir"])
        return make_plan(self.runner, self.options, self.workspace, needs)

    def run(self, command: Command, name: str = "") -> None:
        """Run any plumbum command as a step of the build. A dry run only prints it."""
        argv, own_variables = process.describe(command)
        session = self.workspace.session
        if session and "PATH" not in own_variables:
            path = os.pathsep.join([str(session / "bin"), os.environ.get("PATH", "")])
            command = command.with_env(PATH=path, VIRTUAL_ENV=str(session))
        self.runner.run(name or Path(argv[0]).name, command)

    def publish(
        self,
        file: str | Path,
        *,
        name: str = "",
        exports: Sequence[str] = (),
        provided: Sequence[str] = (),
        codes: Sequence[str] | None = None,
        check: Check | None = None,
        beside: Sequence[Path] = (),
        local_version: str = "",
        manylinux: bool = False,
    ) -> Path:
        """Check a library, a program or a wheel, and return its copy in the output folder.

        docs/api.md describes the keywords. A dry run checks and copies nothing.
        """
        built = absolute(Path(file), Path.cwd())
        others = [absolute(Path(path), Path.cwd()) for path in _as_list(beside)]
        if name and others and not name.endswith("/"):
            problem = f"name={name!r} can't name {len(others) + 1} wheels"
            raise SettingError(problem, 'Drop it, or name a subfolder, as in name="cu130/".')
        # A file that another tool has compiled must hold the archs that were asked for, too.
        asks_for_archs = self.options.arch and built.is_file()
        is_for_gpus = asks_for_archs and contents.codes(contents.inspect(built))
        environment = self._cuda if is_for_gpus else self.environment
        promise = Promise(
            codes=environment.toolchain.codes if codes is None else _as_list(codes),
            needs_code=bool(codes),
            exports=_as_list(exports),
            provided=[*_as_list(provided), *self.options.provided],
        )
        publisher = self.publisher(environment)
        if built.suffix == ".whl":
            from kernsmith.artifacts.publish.metadata import (
                Amendments,
            )  # Only a wheel pays for its imports.

            published = self.runner.do(
                publisher.publish_wheels,
                [built, *others],
                promise,
                Amendments(local_version),
                name=name,
                check=check,
                manylinux=manylinux,
            )
        else:
            published = self.runner.do(publisher.publish_library, built, promise, name, check)
        return published or publisher.place_for(built, name)

    @property
    def environment(self) -> BuildEnvironment:
        """The one with nvcc, once that is in use, or else one with the host's compilers alone."""
        if not self._environment:
            toolchain = base.host_only(*self._host)
            needs = Needs(toolchain=lambda *_: toolchain, output_dir=self.output_dir)
            self._environment = self.plan(needs).prepare()
        return self._environment

    @cached_property
    def _cuda(self) -> BuildEnvironment:
        needs = Needs(toolchain=partial(nvcc.choose, self.runner), output_dir=self.output_dir)
        self._environment = self.plan(needs).prepare()
        return self._environment

    @property
    def nvcc(self) -> Command:
        """The toolkit's nvcc, with the host compiler that fits it."""
        toolchain = self._cuda.toolchain
        return process.program(toolchain.program)["-ccbin", toolchain.cxx.path]

    @property
    def arch_flags(self) -> list[str]:
        """The flags that make nvcc compile for the build's archs."""
        return [*arch.nvcc_flags(self._cuda.toolchain.archs), *self._cuda.toolchain.own_flags()]

    @cached_property
    def corex(self) -> Command:
        """CoreX's clang++, from COREX_ROOT."""
        root = Path(os.environ.get("COREX_ROOT") or corex.ROOT)
        return process.program(corex.choose(self.runner, self.options, root).program)

    @cached_property
    def _host(self) -> tuple[host.Compiler, host.Compiler]:
        return host.choose(self.runner, self.options)

    @property
    def gcc(self) -> Command:
        """The host's C compiler."""
        return process.program(self._host[0].path)

    @property
    def gxx(self) -> Command:
        """The host's C++ compiler."""
        return process.program(self._host[1].path)

    @property
    def git(self) -> Command:
        """The machine's git."""
        self.runner.require_program("git")
        return process.program("git")

    @property
    def ninja(self) -> Command:
        """The ninja that is installed with kernsmith."""
        return process.own_program("ninja")

    @cached_property
    def cmake(self) -> Command:
        """The session's or the machine's CMake, or else one from PyPI."""
        venv = Venv.choose(self.work, Uv.of(self.options), None, self.workspace.session)
        if not shutil.which(str(venv.program("cmake"))):
            venv.fill(self.runner, Contents(["cmake"]))
        return venv.program("cmake")

    @cached_property
    def python(self) -> Command:
        """The Python that the build is for. Under nox, that is the session's."""
        return process.program(interpreter.find(self.runner, self.options).executable)


def _as_list(values: Sequence[T]) -> list[T]:
    """Take a lone string or path for a list of one, and not for a list of its letters."""
    if isinstance(values, str | Path):
        return [values] if values else []
    return list(values)
