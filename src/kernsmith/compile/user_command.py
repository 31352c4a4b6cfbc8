"""Run any command with a build's tools, and with its compiles going through the launcher."""

import os
import re
from collections.abc import Collection

from kernsmith.compile import jobs
from kernsmith.compile.launcher_setup import Launcher
from kernsmith.compile.run import Compilation, run_compilation
from kernsmith.core import fingerprint
from kernsmith.core.runtime import process, storage
from kernsmith.core.runtime.process import Command
from kernsmith.toolchain.environment import BuildEnvironment


class Products:
    """What one of a session's commands has compiled and linked in earlier runs, and with which tools.

    make and ninja go by time stamps and command lines. Neither shows another toolkit behind the same
    path, or the archs that the launcher puts in.
    """

    def __init__(self, environment: BuildEnvironment, command_key: object) -> None:
        self._environment = environment
        self._path = environment.work / "products" / f"{storage.digest(command_key)}.json"
        tools = environment.toolchain
        self._tools = storage.digest(
            environment.identity, tools.arch_names, bool(environment.options.arch)
        )
        stored = storage.read_json(self._path)
        self.are_stale = stored.get("tools", self._tools) != self._tools
        self._files: dict[str, list[int]] = stored.get("files", {})

    def drop_if_stale(self) -> None:
        """Delete those that were made with other tools, and that nobody has changed since."""
        if not self.are_stale:
            return
        for path, size_and_mtime in self._files.items():
            if list(fingerprint.signature(path)[:2]) == size_and_mtime:
                os.unlink(path)
        self._files = {}

    def record(self) -> None:
        """Add what the command has just made."""
        for entry in Launcher(self._environment).journal():
            path = os.path.join(entry.cwd, entry.output)
            if entry.verb != "run" and not entry.status and os.path.isfile(path):
                self._files[path] = list(fingerprint.signature(path)[:2])
        storage.write_json(self._path, {"tools": self._tools, "files": self._files})


def run(
    environment: BuildEnvironment,
    name: str,
    command: Command,
    kept: Collection[str],
    products: Products,
) -> None:
    """Run a command as a step. The variables in `kept`, and those that it sets, aren't replaced.

    If the user has named archs, each nvcc that it starts compiles for those.
    """
    options = environment.options
    launcher = Launcher(environment)
    variables = launcher.wrap_compilers()
    inherited = os.environ.get("MAKEFLAGS", "")
    # Not by default: many a Makefile is right only when it runs one command at a time.
    if options.jobs and not re.search(r"(^|\s)(-j|--jobs)", inherited):
        variables["MAKEFLAGS"] = f"{inherited} -j{options.jobs}".strip()
    kept = {*kept, *process.variables_set_by(command)}
    variables = {name: value for name, value in variables.items() if name not in kept}
    job = Compilation(
        name=name,
        command=lambda _: command.with_env(**variables),
        settings=launcher.settings(options.root, sets_archs=bool(options.arch)),
        gib_each=jobs.TORCH_GIB if environment.torch else jobs.PLAIN_GIB,
        is_users=True,
        kept_variables=kept,
    )
    environment.runner.do(products.drop_if_stale)
    try:
        run_compilation(environment, job)
    finally:
        environment.runner.do(products.record)
