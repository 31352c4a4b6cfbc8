"""Ask a compiler where it looks for headers when no flag tells it to.

nvcc finds its headers from where it lies, and gcc from its prefix or its sysroot. So two compilers
can take one command line and read different files, and a cache that sees only the command line
takes one's object for the other's.
"""

import os
from collections.abc import Sequence

from kernsmith.compile.launcher import spawn
from kernsmith.compile.launcher.command import CompilerCommand
from kernsmith.core import fingerprint
from kernsmith.core.compilers import compiler_variables, parse_search_path

# The options that move the implicit folders.
_MOVING_OPTIONS = (
    *("--sysroot", "-isysroot", "-nostdinc", "-nostdinc++", "-B", "-m32", "-stdlib", "-specs"),
    *("-target", "--target", "--gcc-toolchain", "--gcc-install-dir", "-resource-dir"),
    *("--cuda-path", "--rocm-path", "-ccbin", "-Xcompiler"),
)


def of(command: CompilerCommand, answers: str) -> list[str]:
    """Return the implicit folders of a compile. Each answer is kept in the folder `answers`."""
    question = [command.program]
    for argument in command.arguments:
        if argument.name in _MOVING_OPTIONS:
            question += argument.words
    # CUDA is asked about as C++: nvcc still adds its own folders, but reads no cuda_runtime.h.
    question += ["-E", "-Xcompiler=-v" if command.is_nvcc else "-v"]
    question += ["-x", "c" if command.is_c else "c++", os.devnull]

    answer = f"{answers}/{fingerprint.digest(question, compiler_variables())}"
    if not os.path.exists(answer):
        partial = f"{answer}.{os.getpid()}"
        spawn.spawn(question, {"LC_ALL": "C"}, partial)
        os.replace(partial, answer)
    return parse_search_path(os.fsdecode(spawn.read(answer)))


def portable(folders: Sequence[str], base: str) -> list[str]:
    """Spell the folders under `base` from there, so that another checkout has the same list."""
    prefix = os.path.realpath(base) + "/"
    return [os.path.realpath(folder).removeprefix(prefix) for folder in folders]
