"""Ask a compiler where it looks for headers when no flag tells it to.

nvcc finds its headers from where it lies, and gcc from its prefix or its sysroot. So two compilers
can take one command line and read different files, and a cache that sees only the command line
takes one's object for the other's.
"""

import os
import re
from collections.abc import Sequence

from kernsmith.launcher import spawn

# Flags that move the implicit folders, with their value attached or as the next word.
_MOVING_FLAGS = re.compile(
    r"--?(sysroot|isysroot|nostdinc|B|m32|m64|stdlib|target|gcc-|specs|resource-dir|cuda-path"
    r"|rocm-path|ccbin|compiler-bindir|Xcompiler|compiler-options|forward-unknown-to-host)"
)
_SEPARATE_VALUE = {
    *("--sysroot", "-isysroot", "-B", "-target", "-specs", "-resource-dir"),
    *("-ccbin", "--compiler-bindir", "-Xcompiler", "--compiler-options"),
}


def question(argv: Sequence[str], language: str) -> list[str]:
    """Return the command that makes the compiler of `argv` print its search path."""
    flags = []
    for previous, word in zip(argv, argv[1:], strict=False):  # noqa: RUF007 - spares an import
        if previous in _SEPARATE_VALUE or _MOVING_FLAGS.match(word):
            flags.append(word)
    if os.path.basename(argv[0]) == "nvcc":
        # As C++, so that it doesn't read cuda_runtime.h. It still passes on its own folders.
        return [argv[0], *flags, "-E", "-Xcompiler=-v", "-x", "c++", os.devnull]
    return [argv[0], *flags, "-E", "-v", "-x", language, os.devnull]


def parse(output: str) -> list[str]:
    """Return the folders in what gcc or clang prints for `-E -v`, in the order of the search."""
    listing = output.partition("search starts here:")[2].partition("End of search list.")[0]
    return [line[1:] for line in listing.splitlines() if line.startswith(" ")]


def ask(command: Sequence[str], answer_file: str) -> list[str]:
    """Run a `question`, unless `answer_file` holds its answer already."""
    if not os.path.exists(answer_file):
        partial = f"{answer_file}.{os.getpid()}"
        spawn.spawn(list(command), {"LC_ALL": "C"}, partial)
        os.replace(partial, answer_file)
    return parse(os.fsdecode(spawn.read(answer_file)))


def portable(folders: Sequence[str], base: str) -> list[str]:
    """Spell the folders under `base` from there, so that another checkout has the same list."""
    prefix = os.path.realpath(base) + "/"
    return [os.path.realpath(folder).removeprefix(prefix) for folder in folders]
