"""`Build.run`: any command, as a step of a build."""

import itertools
from collections.abc import Collection, Sequence
from pathlib import Path

from plumbum.commands.base import BaseCommand

from kernsmith.builds import tool
from kernsmith.builds.context import BuildContext
from kernsmith.builds.toolbox import Toolbox
from kernsmith.builds.workarounds.base import announce
from kernsmith.compile import reporting, user_command
from kernsmith.compile.launcher_setup import Launcher
from kernsmith.core.errors import SettingError
from kernsmith.core.runtime import process, storage
from kernsmith.core.runtime.process import Command
from kernsmith.core.settings.values import absolute
from kernsmith.toolchain.cuda import toolkits
from kernsmith.toolchain.environment import BuildEnvironment
from kernsmith.toolchain.python import virtualenv


def run(
    context: BuildContext,
    toolbox: Toolbox,
    command: Command,
    name: str,
    changed: Collection[str],
) -> None:
    """Run a command. The `changed` variables are the session's latest word, and reach it as they are."""
    if not isinstance(command, BaseCommand):
        raise SettingError(
            f"build.run takes a plumbum command, not {command!r}",
            'Write one as in build.command("make")["-C", "src"].',
        )
    argv = process.argv_of(command)
    program = Path(argv[0])
    name = name or program.name
    # git compiles nothing, and often comes first: no toolkit is chosen or downloaded for it.
    environment = None if program.name == "git" else toolbox.for_commands()
    if environment:
        if not tool.tool_of(command):
            _refuse_another_toolkit(environment, program)
        # Its arguments may change with the options, so it is known by its name and its turn.
        turn = sum(step.name == name for step in context.report.steps)
        products = user_command.CommandOutputs(environment, (name, turn))
        if products.are_stale and program.name == "cmake":
            context.runner.do(
                _forget_cmakes_choices, context.work, argv, process.folder_of(command)
            )
        user_command.run(environment, name, command, set(changed) - {"PATH"}, products)
        for workaround in reporting.source_fixes(
            context.runner.do(Launcher(environment).journal) or []
        ):
            announce(context.runner, *workaround)
        return
    session = context.workspace.session
    if session and "PATH" not in process.variables_set_by(command):
        command = command.with_env(**virtualenv.activated([session / "bin"]))
    context.runner.run(name, command)


def _forget_cmakes_choices(work: Path, argv: Sequence[str], cwd: Path) -> None:
    """Make a command that configures in the work folder start afresh: its cache has the old archs."""
    if {"--build", "--install", "-E", "-P"}.intersection(argv):
        return
    named = [word.removeprefix("-B") for word in argv if word.startswith("-B") and word != "-B"]
    named += [after for before, after in itertools.pairwise(argv) if before == "-B"]
    folder = absolute(Path(named[-1] if named else "."), cwd)
    if folder.is_relative_to(work):
        storage.remove(folder / "CMakeCache.txt")


def _refuse_another_toolkit(environment: BuildEnvironment, program: Path) -> None:
    """plumbum's local["nvcc"] is PATH's nvcc for good, whichever toolkit the user has asked for."""
    options = environment.options
    asked = [name for name in ("cuda_version", "cuda_home") if options.from_flag(name)]
    if not asked or program.name != "nvcc" or not program.is_absolute():
        return
    toolkit = toolkits.probe(program)
    tools = environment.toolchain
    if toolkit and toolkit.home not in (tools.home, tools.private):
        raise SettingError(
            f"the session runs {program}, but {options.origins[asked[0]]} asks for {tools.home}",
            "Run build.nvcc in its place.",
        )
