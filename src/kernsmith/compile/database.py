"""Describe a build's compiles to clangd: the user's own files, the real compiler, the full headers."""

import os
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from pathlib import Path

from kernsmith.compile.launcher.command import CompilerCommand
from kernsmith.compile.launcher_setup import Launcher
from kernsmith.core.runtime.redact import redact
from kernsmith.toolchain.environment import BuildEnvironment
from kernsmith.toolchain.tools import compile_commands, git
from kernsmith.toolchain.tools.compile_commands import CompileCommand

CompileCall = tuple[Sequence[str], str]  # A command, and the folder that it runs in.

# These stand in for nvcc's own flags, which clangd refuses.
_CUDA_FOR_CLANGD = (
    "-nocudainc",
    "-nocudalib",
    "-include",
    str(Path(__file__).with_name("for_clangd.h")),
)


def journalled(environment: BuildEnvironment) -> list[CompileCall]:
    """Return the compiles that someone else's build has asked for."""
    journal = Launcher(environment).journal()
    return [(entry.argv, entry.cwd) for entry in journal if entry.verb == "compile"]


def write(
    environment: BuildEnvironment, folder: Path, compiles: Iterable[CompileCall]
) -> Path | None:
    """Write the database in `folder`, and return it if all of it is kernsmith's to delete.

    Where a new file would show in `git status`, it goes to the work folder instead.
    """
    launcher = Launcher(environment)
    entries = []
    for argv, cwd in compiles:
        locate = partial(_users_path, launcher, cwd)
        command = CompilerCommand(argv)
        arguments = [*_compiler(environment, command), *_parser_flags(command, locate)]
        for source in map(locate, command.sources):
            entries.append(CompileCommand(str(folder), source, [*arguments, "-c", source]))
    name = compile_commands.FILE_NAME
    if entries and not os.path.lexists(folder / name) and git.would_list(folder, name):
        instead = environment.work / "clangd"
        if not instead.exists():
            instead.mkdir()
            environment.runner.say(
                f"For clangd, add {name} to .gitignore. Until then it is in {instead}."
            )
        compile_commands.write(instead, entries)
        return None
    if not os.access(folder, os.W_OK):  # A read-only tree still builds.
        return None
    return compile_commands.write(folder, entries)


def _users_path(launcher: Launcher, cwd: str, path: str) -> str:
    return os.path.normpath(launcher.unaliased(os.path.join(cwd, path)))


def _parser_flags(command: CompilerCommand, locate: Callable[[str], str]) -> list[str]:
    """Return the flags that decide what a parser sees."""
    flags = []
    for flag in ("-I", "-isystem", "-iquote"):
        flags += [flag + locate(path) for path in command.values(flag)]
    for flag in ("-D", "-U"):
        flags += [redact(flag + value) for value in command.values(flag)]
    for header in command.values("-include"):
        flags += ["-include", locate(header) if os.path.exists(locate(header)) else header]
    if standard := command.value("-std"):
        flags.append(f"-std={standard}")
    return flags


def _compiler(environment: BuildEnvironment, command: CompilerCommand) -> list[str]:
    """Return the compiler, with what it would find and include by itself."""
    tools = environment.toolchain
    if not command.is_cuda:
        compiler = tools.cc if command.is_c else tools.cxx
        return [str(compiler.path), *(word for word in command.argv if word.startswith("-m"))]
    if not command.is_nvcc:
        return [str(tools.program)]
    include = (tools.private or tools.home) / "include"
    return [str(tools.program), f"-isystem{include}", f"-isystem{include}/cccl", *_CUDA_FOR_CLANGD]
