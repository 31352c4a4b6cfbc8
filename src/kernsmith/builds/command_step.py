"""`Build.run`: any command, as a step of a build."""

from collections.abc import Collection
from pathlib import Path

from plumbum.commands.base import BaseCommand

from kernsmith.builds import tool
from kernsmith.builds.context import BuildContext
from kernsmith.builds.toolbox import Toolbox
from kernsmith.compile import user_command
from kernsmith.core.errors import SettingError
from kernsmith.core.runtime import process
from kernsmith.core.runtime.process import Command
from kernsmith.toolchain.cuda import toolkits
from kernsmith.toolchain.environment import BuildEnvironment
from kernsmith.toolchain.python import virtualenv


def run(
    context: BuildContext,
    toolbox: Toolbox,
    command: Command,
    name: str,
    changed: Collection[str],
    folder: Path | None,
) -> None:
    """Run a command. The `changed` variables are the session's latest word, and reach it as they are.

    `folder` is where it runs unless it has a folder of its own.
    """
    if not isinstance(command, BaseCommand):
        raise SettingError(
            f"build.run takes a plumbum command, not {command!r}",
            'Write one as in build.command("make")["-C", "src"].',
        )
    program = Path(process.argv_of(command)[0])
    name = name or program.name
    if folder and not process.has_own_folder(command):
        command = command.with_cwd(folder)
    # git compiles nothing, and often comes first: no toolkit is chosen or downloaded for it.
    environment = None if program.name == "git" else toolbox.for_commands()
    if environment:
        if not tool.tool_of(command):
            _refuse_another_toolkit(environment, program)
        user_command.run(environment, name, command, set(changed) - {"PATH"})
        return
    session = context.workspace.session
    if session and "PATH" not in process.variables_set_by(command):
        command = command.with_env(**virtualenv.activated([session / "bin"]))
    context.runner.run(name, command)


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
