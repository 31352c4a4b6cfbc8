"""A plumbum command for a program that is found, or downloaded, only when the command is used."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

from plumbum import local
from plumbum.commands.base import BaseCommand, BoundCommand, BoundEnvCommand


class Tool(BaseCommand):
    """One of a build's tools. Giving it arguments costs nothing; running or printing it finds it."""

    def __init__(self, name: str, find: Callable[[], BaseCommand]) -> None:
        self.name = name
        self.cwd = None
        self.env = None
        self.custom_encoding = None
        self._find = find

    @cached_property
    def _found(self) -> Any:
        return self._find()

    @property
    def executable(self) -> Any:
        """The program's path, as plumbum's own commands have it."""
        return local.path(self.formulate()[0])

    @property
    def machine(self) -> Any:
        return local

    def formulate(self, level: int = 0, args: Sequence[Any] = ()) -> list[str]:
        """Return its words. plumbum quotes them once for each `level` above 1."""
        found = self._found
        if isinstance(found, BoundCommand):  # Which would count as one more level.
            return list(found.cmd.formulate(level, [*found.args, *args]))
        return list(found.formulate(level, args))

    def popen(self, args: Any = (), **kwargs: Any) -> Any:
        return self._found.popen(args, **kwargs)

    def _get_encoding(self) -> Any:
        return local.custom_encoding

    def __repr__(self) -> str:
        return f"build.{self.name}"


def tool_of(command: Any) -> str:
    """Return the name of the build's tool that a command runs, or "" if it runs something else."""
    while isinstance(command, BoundCommand | BoundEnvCommand):
        command = command.cmd
    return command.name if isinstance(command, Tool) else ""


def arguments_of(command: Any) -> list[str] | None:
    """Return a tool's arguments without finding it, or None if it also has a folder or variables."""
    arguments: list[Any] = []
    while isinstance(command, BoundCommand):
        arguments = [*command.args, *arguments]
        command = command.cmd
    return _flattened(arguments) if isinstance(command, Tool) else None


def _flattened(arguments: Sequence[Any]) -> list[str]:
    words = []
    for argument in arguments:
        if isinstance(argument, list | tuple):
            words += _flattened(argument)
        elif argument is not None:
            words.append(str(argument))
    return words
