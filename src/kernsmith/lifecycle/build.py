"""One build in progress, as a recipe or a user's own session sees it."""

import os
import shutil
from collections.abc import Iterator, Sequence
from functools import cached_property, partial
from pathlib import Path

from kernsmith import arch
from kernsmith import environment as pipeline
from kernsmith.binaries import contents
from kernsmith.environment import Environment, Needs, Plan
from kernsmith.publish import finishing
from kernsmith.publish.ledger import Ledger
from kernsmith.python import interpreter, virtualenv
from kernsmith.runtime import process, storage
from kernsmith.runtime.process import Command
from kernsmith.runtime.report import Artifact
from kernsmith.runtime.runner import Runner
from kernsmith.settings.options import Options, absolute
from kernsmith.toolchain import base, corex, host
from kernsmith.toolchain.cuda import nvcc
from kernsmith.verify import publishing
from kernsmith.verify.checks import Promise


class Prepared(Exception):
    """Ends a build that was only to be prepared."""


class Build:
    """Each tool is a plumbum command, which is found or provisioned when it is first used."""

    def __init__(
        self,
        runner: Runner,
        options: Options,
        work: Path,
        session: Path | None,
        only_prepares: bool = False,
    ) -> None:
        self.runner, self.options, self.report = runner, options, runner.report
        self.work = work  # kernsmith's own, and locked for this build. A dry run doesn't make it.
        self.output_dir = options.output_dir or options.root / "build"
        self.ledger, self.session = Ledger(work, options.root), session
        self.notices: list[str] = []  # Warnings about the next file to be published.
        self._only_prepares = only_prepares
        self._environment: Environment | None = None

    def run(self, command: Command, name: str = "") -> None:
        """Run any plumbum command as a step of the build. A dry run only prints it."""
        argv, own = process.describe(command)
        if self.session and "PATH" not in own:
            path = os.pathsep.join([str(self.session / "bin"), os.environ.get("PATH", "")])
            command = command.with_env(PATH=path, VIRTUAL_ENV=str(self.session))
        self.runner.run(name or Path(argv[0]).name, command)

    def publish(
        self,
        file: str | Path,
        *,
        name: str = "",
        exports: Sequence[str] = (),
        provided: Sequence[str] = (),
        codes: Sequence[str] | None = None,
        check: publishing.Check | None = None,
        beside: Sequence[Path] = (),
        local_version: str = "",
        manylinux: bool = False,
    ) -> Path:
        """Check a library, a program or a wheel, and return its copy in the output folder.

        docs/api.md describes the keywords. A dry run checks and copies nothing.
        """
        built = absolute(Path(file), Path.cwd())
        # One that another tool has compiled must hold the archs that were asked for, too.
        asks_archs = self.options.arch and not self._environment and built.is_file()
        is_for_gpus = asks_archs and contents.codes(contents.inspect(built))
        environment = self._cuda if is_for_gpus else self.environment
        python, usual = environment.python, self.output_dir / (name or built.name)
        wanted = environment.toolchain.codes if codes is None else codes
        promise = Promise(wanted, bool(codes), exports, [*provided, *self.options.provided])
        key = storage.digest(promise, python and python.executable)

        def check_and_copy() -> Iterator[tuple[Artifact, list[str]]]:
            if built.suffix == ".whl" and python:
                finish = partial(finishing.finish, environment, local_version, manylinux)
                wheels = [*map(finish, (built, *beside))]
                checked = publishing.check_wheels(environment, python, wheels, promise, check)
            else:
                checked = publishing.check_library(environment, built, usual, promise, check)
            for path, (held, verdict) in checked.items():
                verdict.warnings += self.notices
                place = self.output_dir / (name or path.name)
                yield self.ledger.publish(path, place, held, verdict, key)

        def record() -> Path:
            standing = self.ledger.standing(built, usual, key)
            results = [standing] if standing else [*check_and_copy()]
            for artifact, warnings in results:
                self.report.artifacts.append(artifact)
                for warning in warnings:
                    self.runner.warn(warning)
            return Path(results[0][0].path)

        return self.runner.do(record) or usual

    def plan(self, needs: Needs) -> Plan:
        """Make every choice and check for a built-in build, and download nothing."""
        self.output_dir = self.options.output_dir or needs.output_dir or self.output_dir
        self.runner.note_setting("output_dir", self.output_dir, self.options.sources["output_dir"])
        return pipeline.plan(self.runner, self.options, self.work, needs)

    def prepare(
        self,
        plan: Plan,
        needs: Sequence[str] = (),
        wishes: Sequence[str] = (),
        complete: bool = False,
    ) -> Environment:
        """Download what `plan` chose, with these requirements, and the `wishes` that can be had."""
        environment = plan.prepare(self.work, self.session, needs, wishes)
        if self._only_prepares:
            raise Prepared
        self._environment = environment.completed() if complete else environment
        return self._environment

    @property
    def environment(self) -> Environment:
        """The one that was prepared last, or else one with the host's compilers alone."""
        needs = Needs(lambda _: base.host_only(*self._host), self.output_dir, disk_gib=0.05)
        return self._environment or self.prepare(self.plan(needs))

    @cached_property
    def _cuda(self) -> Environment:
        choose = partial(nvcc.choose, self.runner, self.options)
        return self.prepare(self.plan(Needs(choose, self.output_dir, disk_gib=0.05)))

    @property
    def nvcc(self) -> Command:
        """With the host compiler that fits it."""
        toolchain = self._cuda.toolchain
        return process.program(toolchain.program)["-ccbin", toolchain.cxx.path]

    @property
    def arch_flags(self) -> list[str]:
        """nvcc's flags for the build's archs."""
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
        return process.program(self._host[0].path)

    @property
    def gxx(self) -> Command:
        return process.program(self._host[1].path)

    @property
    def git(self) -> Command:
        self.runner.require_program("git")
        return process.program("git")

    @property
    def ninja(self) -> Command:
        return process.own_program("ninja")

    @cached_property
    def cmake(self) -> Command:
        """The session's or the machine's, else one from PyPI."""
        venv = virtualenv.choose(self.work, self.session, None, self.options.offline)
        if not shutil.which(str(venv.program("cmake"))):
            virtualenv.fill(self.runner, venv, None, ["cmake"])
        return venv.program("cmake")

    @cached_property
    def python(self) -> Command:
        """The Python that the build is for. Under nox, that is the session's."""
        return process.program(interpreter.find(self.runner, self.options).executable)
