"""One compile or link: what its command line says, and the record of its last run."""

import marshal
import os
import re
from collections.abc import Iterator, Sequence

from kernsmith.launcher.inputs import Disk, Survey, digest

TYPE_CHECKING = False  # Importing typing would add a tenth to the launcher's time.
if TYPE_CHECKING:
    from typing import Any

Record = dict[str, "Any"]
# What compilers and linkers take from the environment.
_VARIABLES = """
    CPATH C_INCLUDE_PATH CPLUS_INCLUDE_PATH LIBRARY_PATH LD_RUN_PATH COMPILER_PATH GCC_EXEC_PREFIX
    SOURCE_DATE_EPOCH SDKROOT CCC_OVERRIDE_OPTIONS LDEMULATION GNUTARGET NVCC_PREPEND_FLAGS
    NVCC_APPEND_FLAGS NVCC_CCBIN INCLUDES SYSTEM_INCLUDES LIBRARIES CUDAFE_FLAGS NVVM_FLAGS
    PTXAS_FLAGS HIPCC_COMPILE_FLAGS_APPEND HIPCC_LINK_FLAGS_APPEND
"""
_COMPILES = {"-c", "--compile", "-dc", "--device-c", "-dw", "--device-w", "c++-header"}
_NAMES_NO_INPUT = {"-o", "-MF", "-MT", "-MQ", "-D", "-U", "-x", "-ccbin", "--compiler-bindir"}
_PATH_FLAG = r"^(@|-[ILBT]|-i(system|quote|dirafter|nclude|macros))"
PARTIAL = ".partial"


def variables() -> dict[str, str]:
    """Without nvcc's thread count, which changes no result."""
    names = filter(os.environ.get, _VARIABLES.split())
    values = {name: re.sub(r"\s*--threads=\d+", "", os.environ[name]) for name in names}
    return {name: value for name, value in values.items() if value}


def value_of(argv: Sequence[str], flag: str) -> str:
    return argv[argv.index(flag) + 1] if flag in argv[:-1] else ""


def parse_depfile(text: str, is_escaped: bool = True) -> list[str]:
    """The inputs of a Makefile's first rule. A linker writes one on each line, as it is."""
    rule = re.split(r":(?:\s|$)", re.split(r"(?<!\\)\n", text, maxsplit=1)[0], maxsplit=1)[-1]
    if not is_escaped:
        return [line.strip() for line in rule.split("\\\n") if line.strip()]
    words = re.findall(r"(?:\\[ #]|\S)+", rule.replace("\\\n", " "))
    return [re.sub(r"\\([ #])|\$(\$)", r"\1\2", word) for word in words]


def load(path: str) -> Record:
    """A missing or damaged record only means doing the work again."""
    try:
        with open(path, "rb") as file:
            return dict(marshal.loads(file.read()))
    except (OSError, EOFError, ValueError, TypeError):
        return {}


def save(path: str, record: Record) -> None:
    with open(partial := f"{path}.{os.getpid()}", "wb") as file:
        file.write(marshal.dumps(record))
    os.replace(partial, path)


def holds(path: str, disk: Disk) -> Record:
    """The record at `path`, if its inputs are as they were."""
    record = load(path)
    before = dict(record.get("files", {}))
    if not record or not disk.still_has(record["files"], record["folders"]):
        return {}
    if record["files"] != before:
        save(path, record)
    return record


class Step:
    def __init__(
        self,
        folder: str,
        identity: str,
        argv: Sequence[str],
        cwd: str,
        implicit: Sequence[str] = (),
    ) -> None:
        self.argv, self.cwd = list(argv), cwd
        self.implicit = list(implicit)  # The folders that the compiler searches by itself.
        self.arguments = folder, identity, self.argv, cwd, self.implicit
        # After the colon comes where the tools lie, which the cache must not see.
        self.identity = digest(identity.partition(":")[0], variables())
        self.key = digest(identity, self.identity, cwd, self.argv)
        self.compiles = not _COMPILES.isdisjoint(argv)
        self.written = value_of(argv, "-o")
        self.name = self.written.removesuffix(PARTIAL)
        self.makes_object = self.compiles and self.name.endswith(".o")
        self.makes_header = "c++-header" in argv
        self.output = os.path.join(cwd, self.name)
        self.stem = f"{folder}/steps/{digest(self.output)}"
        self.record = f"{self.stem}.record"
        self.depfile = value_of(argv, "-MF") or f"{self.stem}.d"

    @property
    def sources(self) -> list[str]:
        return [word for word in self.argv if re.search(r"^[^-].*\.(c|cc|cpp|cxx|cu|hip)$", word)]

    def last_run(self, disk: Disk) -> Record:
        """Its record, if running it again would give the same."""
        record = holds(self.record, disk)
        return record if record.get("key") == self.key else {}

    def is_done(self, disk: Disk) -> bool:
        return self.last_run(disk).get("made") == disk.signature(self.output)[:2]

    def survey(self) -> Survey:
        read = []
        if os.path.exists(self.depfile):
            with open(self.depfile, "rb") as file:
                read = parse_depfile(os.fsdecode(file.read()), self.compiles)
        words = list(_pieces([*self.argv[1:], *variables().values()], set()))
        names = [word[2:] for word in words if word.startswith("-l")]
        libraries = {f"lib{name}{end}" for name in names for end in (".so", ".a")}
        libraries |= {name[1:] for name in names if name.startswith(":")}
        paths = (re.sub(_PATH_FLAG, "", word) for word in words)
        named = [os.path.join(self.cwd, path) for path in paths if path and path[0] != "-"]
        read = [os.path.join(self.cwd, path) for path in read]
        return Survey(read, named + self.implicit, None if self.compiles else libraries)


def _pieces(words: Sequence[str], opened: set[str]) -> Iterator[str]:
    """Each word that may name an input, however it is wrapped, those in `@` files too."""
    for before, word in zip(["", *words], words, strict=False):
        if before in _NAMES_NO_INPUT or word.startswith(("-D", "--generate-code", "-gencode")):
            continue
        for piece in dict.fromkeys([word, word.partition("=")[2], *re.split(r"[,=:\s]", word)]):
            yield piece
            path = piece.removeprefix("@")
            is_listing = piece != path or before in ("--options-file", "-optf")
            if is_listing and path not in opened and os.path.isfile(path):
                import shlex

                opened.add(path)
                with open(path, "rb") as file:
                    yield from _pieces(shlex.split(os.fsdecode(file.read())), opened)
