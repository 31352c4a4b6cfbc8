"""One build in progress, as a recipe or a user's own session sees it."""

import os
import shutil
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from pathlib import Path

from kernsmith import arch
from kernsmith.artifacts import checks, contents
from kernsmith.artifacts.ledger import Ledger
from kernsmith.builders import pipeline
from kernsmith.builders.pipeline import Environment, Needs, Plan
from kernsmith.python import interpreter, virtualenv
from kernsmith.runtime import process, storage
from kernsmith.runtime.process import Command
from kernsmith.runtime.runner import Runner
from kernsmith.settings.options import Options, absolute
from kernsmith.toolchain import corex, host, nvcc
from kernsmith.toolchain.base import Toolchain


class Build:
    """Each tool is a plumbum command, which is found or provisioned when it is first used."""

    def __init__(self, runner: Runner, options: Options, work: Path, session: Path | None) -> None:
        self.runner, self.options, self.report = runner, options, runner.report
        self.work = (
            work  # kernsmith's own folder, locked for this build. A dry run doesn't make it.
        )
        self.output_dir = options.output_dir or options.root / "build"
        self.ledger = Ledger(work)
        self._session = session
        self._toolchain: Toolchain | None = None

    def run(self, command: Command, name: str = "") -> None:
        """Run any plumbum command as a step of the build. A dry run only prints it."""
        argv, own = process.describe(command)
        if self._session and "PATH" not in own:
            path = os.pathsep.join([str(self._session / "bin"), os.environ.get("PATH", "")])
            command = command.with_env(PATH=path, VIRTUAL_ENV=str(self._session))
        self.runner.run(name or Path(argv[0]).name, command)

    def publish(
        self,
        file: str | Path,
        *,
        exports: Sequence[str] = (),
        codes: Sequence[str] | None = None,
        check: Callable[[], None] | None = None,
    ) -> Path:
        """Check a library or a wheel, copy it to the output folder, and return that copy's path.

        `codes` names the device code that it must hold. By default a file with any must hold the
        build's archs. `check` is one more check, which may raise KernsmithError.
        """
        built = absolute(Path(file), Path.cwd())
        published = self.output_dir / built.name
        usual = self._toolchain.codes if self._toolchain else []
        key = storage.digest(usual if codes is None else codes, exports)

        def check_and_copy() -> None:
            if not (artifact := self.ledger.standing(built, published, key)):
                inside = contents.inspect(built)
                held = contents.codes(inside)
                checks.require_exports(built.name, inside, exports)
                if any(each.has_unread_device_code for each in inside):
                    self.runner.warn(
                        f"{built.name} has compressed HIP code: its archs are unchecked"
                    )
                else:
                    checks.require_codes(
                        built.name, inside, usual * bool(held) if codes is None else codes
                    )
                if check:
                    check()
                artifact = self.ledger.publish(built, published, held, key)
            self.report.artifacts.append(artifact)

        self.runner.do(check_and_copy)
        return published

    def plan(self, needs: Needs) -> Plan:
        """Make every choice and check for a built-in build, and download nothing."""
        self.output_dir = self.options.output_dir or needs.output_dir or self.output_dir
        self.runner.note_setting("output_dir", self.output_dir, self.options.sources["output_dir"])
        chosen = pipeline.plan(self.runner, self.options, self.work, needs)
        self._toolchain = chosen.toolchain
        return chosen

    def prepare(
        self, plan: Plan, needs: Sequence[str] = (), wishes: Sequence[str] = ()
    ) -> Environment:
        """Download what `plan` chose, with these requirements, and the `wishes` that can be had."""
        return plan.prepare(self.work, self._session, needs, wishes)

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
        return arch.nvcc_flags(self._cuda.toolchain.archs)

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
        venv = virtualenv.choose(self.work, self._session, None, self.options.offline)
        if not shutil.which(str(venv.program("cmake"))):
            virtualenv.fill(self.runner, venv, None, ["cmake"])
        return venv.program("cmake")

    @cached_property
    def python(self) -> Command:
        """The Python that the build is for. Under nox, that is the session's."""
        return process.program(interpreter.find(self.runner, self.options).executable)
