"""Which variables a build may have read.

The tracer sees each call of getenv, and each name that Python looks up. make, shells and the like
take the whole environment at their start, so there a variable counts if their scripts name it.
"""

import os
import re
from collections.abc import Sequence
from pathlib import Path

from kernsmith.builds.reuse.record import Input, InputKind
from kernsmith.compile.tracing import Program
from kernsmith.core.compilers import COMPILERS_READ, LINKERS_READ
from kernsmith.sources.tree_listing import is_within

_NO_INPUT = re.compile(
    # These say where things are. What they lead to is recorded in their place.
    r"HOME|PATH|(OLD)?PWD|TMP(DIR)?|TEMP(DIR)?|XDG_\w+|LD_LIBRARY_PATH|LD_PRELOAD|VIRTUAL_ENV"
    # kernsmith sets these for the backend, from what is in the key.
    r"|KERNSMITH_\w+|CC|CXX|CUDA_(HOME|PATH)|CUDA(CXX|HOSTCXX|ARCHS)|NVCC_CCBIN|PYTORCH_NVCC"
    r"|TORCH_CUDA_ARCH_LIST|PYTORCH_ROCM_ARCH|CMAKE_ARGS|CUDA_VISIBLE_DEVICES"
    # These change only how fast a build runs, or what it prints.
    r"|MAX_JOBS|CMAKE_BUILD_PARALLEL_LEVEL|NVCC_THREADS|OMP_NUM_THREADS|S?CCACHE_\w+"
    r"|_|SHELL|SHLVL|(COLOR)?TERM|TERM_\w+|COLUMNS|LINES|(NO|FORCE)_COLOR|CLICOLOR(_FORCE)?"
    r"|GCC_(COLORS|URLS)|LANG(UAGE)?|LC_[A-Z]+|SSH_\w+|TMUX\w*|WINDOWID"
    r"|GIT_(PAGER|EDITOR|ASKPASS|SSH\w*|TERMINAL_PROMPT|EXEC_PATH)"
)
_SCRIPT_READERS = re.compile(r"g?make|(ba|da|z|k)?sh|busybox|perl[\d.]*|[gm]?awk")
# Those of make's built-in rules.
_MAKES_OWN = """
    AR ARFLAGS AS ASFLAGS CFLAGS CPP CPPFLAGS CXXFLAGS FC FFLAGS LD LDFLAGS LDLIBS LEX LOADLIBES
    MAKEFILES MAKEFLAGS OUTPUT_OPTION TARGET_ARCH VPATH YACC
""".split()
_IN_A_SCRIPT = re.compile(
    rb"""(?:\$?ENV(?:IRON)?[\[{]["']?|\$[({][#!]?|\$|\b(?:ifn?def|origin|value|printenv|-v)\s+)"""
    rb"([A-Za-z_]\w*)"
)
_IN_ARITHMETIC = re.compile(rb"\(\((.*?)\)\)|\blet\s(.*)")
_IN_PYTHON = re.compile(rb"""["']([A-Z][A-Z0-9_]+)["'{]""")
_LARGEST_SCRIPT_BYTES = 4 << 20


def can_matter(name: str) -> bool:
    """Tell whether a variable can change a wheel in a way that no other input shows."""
    return not _NO_INPUT.fullmatch(name)


def value_of(name: str) -> str | None:
    """Return a variable's value, without what only sets the number of jobs."""
    value = os.environ.get(name)
    if value and name == "MAKEFLAGS":
        return re.sub(r"(-j|--jobs=?)\s*\d*", "", value).strip() or None
    return value


def is_python(program: Program) -> bool:
    return bool(re.fullmatch(r"python[\d.]*", program.name))


def read_by(programs: Sequence[Program], tree: str) -> set[Input]:
    """Return the variables of these programs, and the compilers'. The project's code is in `tree`."""
    names = {*COMPILERS_READ, *LINKERS_READ}
    scripts: set[str] = set()
    python_files: set[str] = set()
    quoted: set[str] = set()
    for program in programs:
        if is_python(program):
            names |= program.python_variables
            python_files |= _python_files_to_search(program, tree)
            if "-c" in program.arguments:
                quoted |= _found(_IN_PYTHON, os.fsencode(" ".join(program.arguments)))
        else:
            names |= program.variables
        if _SCRIPT_READERS.fullmatch(program.name):
            scripts |= program.read
            names |= _named_in_script(os.fsencode(" ".join(program.arguments)))
        if program.name.endswith("make") and program.name != "cmake":
            names.update(_MAKES_OWN)
    for path in scripts:
        names |= _named_in_script(text_of(path))
    for path in python_files:
        quoted |= _found(_IN_PYTHON, text_of(path))
    names |= quoted
    # Backends read this to format their output, and a store is often filled where it is set.
    if "CI" in names and not _is_named_in(tree, programs, "CI"):
        names.remove("CI")
    inputs = {Input(InputKind.VARIABLE, name) for name in names if can_matter(name)}
    prefixes = {name for name in quoted if name.endswith("_")}
    if any(map(_prints_every_variable, programs)):
        prefixes.add("")
    return inputs | {Input(InputKind.VARIABLE_PREFIX, prefix) for prefix in prefixes}


def _prints_every_variable(program: Program) -> bool:
    return program.name in ("env", "printenv") and program.arguments[1:] in ([], ["-0"])


def _named_in_script(text: bytes) -> set[str]:
    sums = b" ".join(b"".join(parts) for parts in _IN_ARITHMETIC.findall(text))
    return _found(_IN_A_SCRIPT, text) | _found(re.compile(rb"[A-Za-z_]\w*"), sums)


def _is_named_in(tree: str, programs: Sequence[Program], name: str) -> bool:
    own = {path for program in programs for path in program.read if is_within(path, tree)}
    pattern = re.compile(rb"""["'{($.]%s\b""" % name.encode())
    return any(pattern.search(text_of(path)) for path in own if not path.endswith((".md", ".rst")))


def _python_files_to_search(program: Program, tree: str) -> set[str]:
    """Return the files that may look a name up in a copy of the environment, which nothing sees."""
    files = set(program.lists_variables_in)
    own = {
        path
        for path in program.read | program.sought
        if is_within(path, tree) and path.endswith((".py", ".toml"))
    }
    is_unwatched = not program.python_variables  # As under `python -I`.
    if is_unwatched or any(is_within(path, tree) or not os.path.isfile(path) for path in files):
        imported = {re.sub(r"__pycache__/(.*?)\..*", r"\1.py", path) for path in program.read}
        files |= own & imported
    return files


def _found(pattern: re.Pattern[bytes], text: bytes) -> set[str]:
    return {name.decode() for name in pattern.findall(text)}


def text_of(path: str) -> bytes:
    """Return a script's content, or nothing for what is no script or is gone."""
    is_file = os.path.isfile(path) and not path.startswith(("/proc/", "/sys/"))
    if not is_file or not os.access(path, os.R_OK) or os.path.getsize(path) > _LARGEST_SCRIPT_BYTES:
        return b""
    content = Path(path).read_bytes()
    return b"" if b"\0" in content else content
