"""Run any command with a build's tools, and with its compiles going through the launcher."""

import os
import re
from collections.abc import Collection

from kernsmith.compile import jobs
from kernsmith.compile.launcher_setup import Launcher
from kernsmith.compile.run import Compilation, run_compilation
from kernsmith.core.runtime import process
from kernsmith.core.runtime.process import Command
from kernsmith.toolchain.environment import BuildEnvironment


def run(environment: BuildEnvironment, name: str, command: Command, kept: Collection[str]) -> None:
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
    run_compilation(environment, job)
