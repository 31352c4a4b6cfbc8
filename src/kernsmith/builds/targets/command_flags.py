"""Sort the flags of a script's one command by the stage of a target's build that takes each.

A compiler's driver passes each flag to the stages that need it. A target is compiled file by file
and then linked, so that is done here.
"""

import re
from dataclasses import dataclass, field
from pathlib import Path

from kernsmith.builds.targets.target import LinkFlag
from kernsmith.compile.launcher.command import ARCH_OPTIONS, Argument, CompilerCommand
from kernsmith.core import arch
from kernsmith.core.arch import Arch
from kernsmith.core.errors import SettingError
from kernsmith.core.settings.values import absolute

DEVICE_COMPILERS = ("nvcc", "corex")
LINK_INPUT = re.compile(r".*\.(o|a|so(\.\d+)*)")
_HEADER_FLAGS = ("-isystem", "-iquote", "-include", "-idirafter", "-imacros")
_OURS = "Drop it: kernsmith names each step's mode and output itself."
_IN_A_FILE = "Write those flags in the command, so that each reaches its stage."
_REFUSED = {
    **dict.fromkeys(("-o", "-c", "-E", "-S", "-M", "-MD", "-MMD", "-MF", "-dlink", "-lib"), _OURS),
    **dict.fromkeys(("-ptx", "-cubin", "-fatbin"), "Run such a command with build.run."),
    "-dc": "Write -rdc=true.",
    "-x": "A file's ending gives its language. cxx_sources= compiles any file as C++.",
    "-ccbin": "Name the host compiler with CXX, so that every file gets the same one.",
    "-optf": _IN_A_FILE,
}
_FORWARDS = "Drop it, and write the host compiler's flags after -Xcompiler."


@dataclass
class SortedFlags:
    """One command's flags. Relative paths in them start in the current folder."""

    compiler: str  # The name of the build's tool.
    includes: list[Path] = field(default_factory=list)
    library_dirs: list[Path] = field(default_factory=list)
    libraries: list[str | Path | LinkFlag] = field(default_factory=list)  # In the command's order.
    by_stage: dict[str, list[str]] = field(default_factory=dict)  # As a target's `flags`.
    archs: list[Arch] = field(default_factory=list)
    rdc: bool = False

    @classmethod
    def of(cls, compiler: str, arguments: list[str]) -> "SortedFlags":
        """Sort a tool's arguments. Raises SettingError for one that a target can't take."""
        flags = cls(compiler)
        command = CompilerCommand([compiler, *arguments])
        for argument in command.arguments:
            fix = _FORWARDS if "-forward-unknown" in argument.name else _REFUSED.get(argument.name)
            if fix:
                raise SettingError(f"its command has {' '.join(argument.words)}", fix)
            if command.is_nvcc and argument.name in ARCH_OPTIONS:
                continue
            if not flags._take_path(argument) and not flags._take_for_the_link(argument):
                flags._take_for_the_compiles(argument)
        if command.is_nvcc:
            flags.archs = _archs_of(command)
        return flags

    def _add(self, words: list[str], *stages: str) -> None:
        for stage in stages:
            self.by_stage.setdefault(stage, []).extend(words)

    def _items(self, value: str) -> list[str]:
        """Split a value where nvcc would: at each comma that is neither escaped nor quoted."""
        if self.compiler != "nvcc" or Path(value).is_dir():
            return [value]
        items = re.findall(r"""(?:\\.|"[^"]*"|[^,])+""", value)
        return [item.replace("\\,", ",") for item in items]

    def _take_path(self, argument: Argument) -> bool:
        name = argument.name
        value = argument.value
        if name in ("-I", "-L"):
            folders = self.includes if name == "-I" else self.library_dirs
            folders += [absolute(Path(item), Path.cwd()) for item in self._items(value)]
        elif name == "-l":
            self.libraries += self._items(value)
        elif not name and LINK_INPUT.fullmatch(value):
            self.libraries.append(absolute(Path(value), Path.cwd()))
        elif not name:
            fix = _IN_A_FILE if value.startswith("@") else "List it among the sources."
            raise SettingError(f"its command names {value}", fix)
        return name in ("-I", "-L", "-l", "")

    def _take_for_the_link(self, argument: Argument) -> bool:
        name = argument.name
        value = argument.value
        if name == "-Xlinker" and self.compiler == "nvcc":
            self._link_with("-Wl," + ",".join(re.findall(r"[^,\s]+", value)))
        elif name == "-Xlinker" or name.startswith("-Wl,"):
            self._link_with(*argument.words)
        elif name == "-rdc":
            self.rdc = value == "true"
        elif name == "-cudart" and value == "shared":
            self.libraries.append("cudart")
        else:
            return name in ("-shared", "--shared")  # The kind of target says that.
        return True

    def _link_with(self, *words: str) -> None:
        """Add flags for the linker, with each file that they name spelled from anywhere."""

        def located(part: re.Match[str]) -> str:
            return str(absolute(Path(part[0]), Path.cwd())) if Path(part[0]).is_file() else part[0]

        self.libraries += [LinkFlag(re.sub(r"[^,=]+", located, word)) for word in words]

    def _take_for_the_compiles(self, argument: Argument) -> None:
        name = argument.name
        value = argument.value
        words = argument.words
        device = [self.compiler] if self.compiler in DEVICE_COMPILERS else []
        if name in _HEADER_FLAGS:
            path = absolute(Path(value), Path.cwd())
            self._add([name, str(path) if path.exists() else value], "c", "cxx", *device)
        elif name in ("-D", "-U"):
            self._add([name + value], *device)
            self._add([name + item for item in self._items(value)], "c", "cxx")
        elif name == "-std":
            self._add([f"-std={value}"], *(["cxx", *device] if "++" in value else ["c"]))
        elif not device:
            self._add(words, "c", "cxx", "link")  # Such as -fopenmp, which both stages need.
        elif re.fullmatch(r"-O.?|-g", name):
            self._add([name + value], "c", "cxx", *device)
        else:
            self._add(words, *device)
            self._pass_on_to_the_host(name, value)

    def _pass_on_to_the_host(self, name: str, value: str) -> None:
        """Give the C and C++ files what nvcc would give them for one of its own flags."""
        if name == "-Xcompiler":
            self._add(re.findall(r"(?:-Wl,\S+|[^,\s]+)", value), "c", "cxx", "link")
        elif name == "-default-stream" and value == "per-thread":
            self._add(["-DCUDA_API_PER_THREAD_DEFAULT_STREAM=1"], "c", "cxx")


def _archs_of(command: CompilerCommand) -> list[Arch]:
    """Return the code that nvcc's own arch flags ask for. -arch=native is kernsmith's default too."""
    wanted = [value.partition("code=")[2] for value in command.values("-gencode")]
    wanted += command.values("-code")
    lone = "" if command.has("-code") else command.value("-arch").removeprefix("native")
    if lone.startswith("all"):
        raise SettingError(f"its command has -arch={lone}", f'Pass arch="{lone}" to building().')
    wanted.append(lone)
    if re.fullmatch(r"sm_\d+", lone):
        wanted.append(lone.replace("sm_", "compute_"))
    codes = re.findall(r"(sm|lto|compute)_(\w+)", " ".join(wanted))
    names = [f"{name}-virtual" if kind == "compute" else name for kind, name in codes]
    return arch.parse(" ".join(names)) if names else []
