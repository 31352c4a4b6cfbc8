"""Parse a command of gcc, clang, hipcc or nvcc into its mode, its inputs and its outputs.

Everything that the launcher knows of a command comes from here. A form that isn't understood gets
the mode OTHER: it runs as it is, and is never reused.
"""

import os
import re
from collections.abc import Iterator, Sequence

OBJECT = "object"  # One source into one object.
HEADER = "header"  # A precompiled header.
LINK = "link"  # A library or a program, perhaps straight from sources.
BATCH = "batch"  # Several objects at once, or a fat binary.
OTHER = "other"

_SOURCE_SUFFIXES = tuple(".c .cc .cp .cpp .cxx .c++ .C .cu .hip .S .s .m .mm".split())
# The options that take a value. nvcc's have a long name too, which stands for the short one.
_GCC_OPTIONS = """
    -o -I -L -l -D -U -x -B -T -u -z -e -MF -MT -MQ -include -imacros -isystem -iquote -idirafter
    -iprefix -iwithprefix -iwithprefixbefore -isysroot --sysroot -include-pch -target -arch -specs
    -resource-dir -Xlinker -Xassembler -Xpreprocessor -Xclang -Xarch_host -Xarch_device
    -Xcuda-ptxas -mllvm --param -aux-info -dumpbase -dumpdir -wrapper
"""
_NVCC_OPTIONS = """
    output-file:o pre-include:include library:l define-macro:D undefine-macro:U include-path:I
    system-include:isystem library-path:L output-directory:odir compiler-bindir:ccbin
    archiver-binary:arbin cudart:cudart cudadevrt:cudadevrt libdevice-directory:ldir
    target-directory:target-dir optimization-info:opt-info optimize:O dopt:dopt x:x std:std
    ftemplate-backtrace-limit:ftemplate-backtrace-limit ftemplate-depth:ftemplate-depth machine:m
    compiler-options:Xcompiler linker-options:Xlinker archive-options:Xarchive
    ptxas-options:Xptxas nvlink-options:Xnvlink fatbin-options:Xfatbin cudafe-options:Xcudafe
    cicc-options:Xcicc threads:t split-compile:split-compile keep-dir:keep-dir time:time
    run-args:run-args dependency-output:MF dependency-target-name:MT gpu-architecture:arch
    gpu-code:code generate-code:gencode relocatable-device-code:rdc entries:e ftz:ftz fmad:fmad
    maxrregcount:maxrregcount prec-div:prec-div prec-sqrt:prec-sqrt default-stream:default-stream
    diag-error:diag-error diag-suppress:diag-suppress diag-warn:diag-warn Werror:Werror
    fdevice-time-trace:fdevice-time-trace options-file:optf
    compress-mode:compress-mode frandom-seed:frandom-seed
    static-global-template-stub:static-global-template-stub
    device-entity-has-hidden-visibility:device-entity-has-hidden-visibility
    Ofast-compile:Ofc apply-controls:apply-controls brief-diagnostics:brief-diag drive-prefix:dp
    dependency-drive-prefix:ddp input-drive-prefix:idp device-stack-protector:device-stack-protector
    fdevice-sanitize:fdevice-sanitize fmax-errors:fmax-errors host-linker-script:hls stdlib:stdlib
    fdevice-time-trace-granularity:fdevice-time-trace-granularity jump-table-density:jtd
    nvprune-options:Xnvprune split-compile-extended:split-compile-extended version-ident:dQ
    sanitize:sanitize tile-preview:tile-preview tileiras-options:Xtileiras
"""
_NVCC_SWITCHES = """
    compile:c device-c:dc device-w:dw device-link:dlink dlink-time-opt:dlto lto:dlto fatbin:fatbin
    ptx:ptx cubin:cubin cuda:cuda optix-ir:optix-ir ltoir:ltoir preprocess:E run:run keep:keep
    save-temps:save-temps dryrun:dryrun generate-dependencies:M generate-nonsystem-dependencies:MM
    generate-dependencies-with-compile:MD generate-nonsystem-dependencies-with-compile:MMD
"""
_MAKES_OBJECTS = {"-c", "-dc", "-dw"}
_MAKES_SOMETHING_ELSE = {
    *("-E", "-S", "-M", "-MM", "-###", "-fsyntax-only", "--genco", "--cuda-device-only"),
    *("-ptx", "-cubin", "-cuda", "-optix-ir", "-ltoir", "-run", "-dryrun"),
}
# With these, a compile writes more than its object, so a kept object can't stand in for it.
_SIDE_OUTPUTS = """
    -keep -save-temps -gsplit-dwarf --coverage -ftest-coverage -fdevice-time-trace -ftime-trace -time
    -fstack-usage -fcallgraph-info -fsave-optimization-record -aux-info
""".split()
ARCH_OPTIONS = ("-gencode", "-arch", "-code")


def _short_names(table: str) -> dict[str, str]:
    pairs = (entry.split(":") for entry in table.split())
    return {f"--{long}": f"-{short}" for long, short in pairs}


class Argument:
    """An option with its value, or an input, which has no name."""

    def __init__(self, name: str, value: str, words: Sequence[str]) -> None:
        self.name = name
        self.value = value
        self.words = list(words)  # As it was written.

    def response_files(self) -> list[str]:
        """Return the files of more arguments that it names."""
        if self.name == "-optf":
            return self.value.split(",")
        return [self.value[1:]] if not self.name and self.value.startswith("@") else []


def _split(words: Sequence[str], *, is_nvcc: bool) -> Iterator[Argument]:
    if is_nvcc:
        short_names = _short_names(_NVCC_OPTIONS + _NVCC_SWITCHES)
        takes_value = set(_short_names(_NVCC_OPTIONS).values())
        attached = ["-I", "-L", "-D", "-U", "-l"]
    else:
        short_names = {"--output": "-o", "--compile": "-c"}
        takes_value = set(_GCC_OPTIONS.split())
        attached = ["-I", "-L", "-D", "-U", "-l", "-o", "-x", "-B", "-MF", "-MT", "-isystem"]

    remaining = iter(words)
    for word in remaining:
        name, has_equals, value = word.partition("=")
        name = short_names.get(name, name)
        prefix = next((prefix for prefix in attached if word.startswith(prefix)), "")
        if word == "-" or not word.startswith("-"):
            yield Argument("", word, [word])
        elif name in takes_value and not has_equals:
            value = next(remaining, "")
            yield Argument(name, value, [word, value] if value else [word])
        elif name in takes_value and (is_nvcc or word.startswith("--")):
            yield Argument(name, value, [word])
        elif is_nvcc and word[:2] in ("-t", "-O", "-m") and word[2:].isdigit():
            yield Argument(word[:2], word[2:], [word])
        elif prefix and name not in short_names.values() and word not in ("-lineinfo", "-lib"):
            yield Argument(prefix, word.removeprefix(prefix), [word])
        else:
            yield Argument(name, value, [word])


class CompilerCommand:
    """One command line of a compiler driver."""

    def __init__(self, argv: Sequence[str]) -> None:
        self.argv = list(argv)
        self.program = argv[0]
        self.is_nvcc = os.path.basename(self.program) == "nvcc"
        self.arguments = list(_split(argv[1:], is_nvcc=self.is_nvcc))
        self.inputs = self.values("")
        self.language = self.value("-x").removeprefix("none")
        self.sources = [path for path in self.inputs if self._is_source(path)]
        self.mode = self._mode()
        self.output = self.value("-o") or self._default_output()

    def values(self, *names: str) -> list[str]:
        """Return the value of each use of these options."""
        return [argument.value for argument in self.arguments if argument.name in names]

    def value(self, name: str) -> str:
        """Return the last value of an option, which is the one that counts, or ""."""
        values = self.values(name)
        return values[-1] if values else ""

    def has(self, *names: str) -> bool:
        """Tell whether any of these options is given."""
        return any(argument.name in names for argument in self.arguments)

    def without(self, *names: str) -> list[str]:
        """Return the command's words without these options. The name "" stands for the inputs."""
        kept = (argument for argument in self.arguments if argument.name not in names)
        return [self.program, *(word for argument in kept for word in argument.words)]

    def for_preprocessing(self) -> list[str]:
        """Return its words without its mode and its outputs, and for one arch, as -E and -M need."""
        argv = self.without(
            *_MAKES_OBJECTS, "-o", "-MD", "-MF", "-MT", "-MP", "-P", "-gencode", "-dlto"
        )
        if self.has("-gencode") and not self.has("-arch"):
            argv.append(f"-gencode={self.value('-gencode').replace('lto_', 'sm_')}")
        return argv

    @property
    def compiles(self) -> bool:
        """Whether it makes one file from one source, and can list what it read."""
        return self.mode in (OBJECT, HEADER)

    @property
    def lists_headers(self) -> bool:
        """Whether it only lists what its sources include, as CMake's FindCUDA has nvcc do first."""
        return self.is_nvcc and bool(self.sources) and self.has("-M", "-MM")

    @property
    def is_cuda(self) -> bool:
        """Whether it compiles a source as CUDA or HIP."""
        if self.language:
            return self.language in ("cu", "cuda", "hip", "ivcore")
        return any(source.endswith((".cu", ".hip")) for source in self.sources)

    @property
    def is_c(self) -> bool:
        """Whether it compiles C or assembly, and not C++."""
        if self.language:
            return self.language == "c"
        is_cxx_driver = "++" in os.path.basename(self.program)
        return not is_cxx_driver and all(path.endswith((".c", ".S")) for path in self.sources)

    @property
    def has_side_outputs(self) -> bool:
        """Whether it writes other files than its output and its depfile."""
        dumps = any(word.startswith("-fdump-") for word in self.argv)
        return dumps or self.has(*_SIDE_OUTPUTS)

    @property
    def depfile(self) -> str:
        """Where the command itself asks for the list of the headers that it reads, if it does."""
        if self.has("-MF") or not self.has("-MD", "-MMD"):
            return self.value("-MF")
        return os.path.splitext(self.output)[0] + ".d"

    def _is_source(self, path: str) -> bool:
        if path.startswith("@") or path.endswith((".o", ".a", ".so")):
            return False
        return bool(self.language) or path.endswith(_SOURCE_SUFFIXES)

    def _mode(self) -> str:
        # The launcher replaces an output by a new file, which only a plain file can bear.
        depfile = self.value("-MF")
        to_stream = _is_stream(self.value("-o")) or _is_stream(depfile) or os.path.islink(depfile)
        from_stream = {"-", "/dev/stdin", os.devnull} & set(self.inputs)
        lists_by_itself = any(word.startswith("-Wp,-M") for word in self.argv)
        if not self.inputs or to_stream or from_stream or lists_by_itself:
            return OTHER
        if self.has(*_MAKES_SOMETHING_ELSE) or any(map(self._is_decisive, self.response_files())):
            return OTHER
        if self.language.endswith("-header"):
            return HEADER
        if self.has("-fatbin"):
            return BATCH
        if not self.has(*_MAKES_OBJECTS):
            return LINK
        if not self.sources:
            return OTHER
        return OBJECT if len(self.sources) == 1 else BATCH

    def include_folders(self) -> list[str]:
        """Return the folders that its flags put on the include path, those in response files too."""
        arguments = list(self.arguments)
        for path in filter(os.path.isfile, self.response_files()):
            arguments += _split(read_response_file(path), is_nvcc=self.is_nvcc)
        return [argument.value for argument in arguments if argument.name in ("-I", "-isystem")]

    def response_files(self) -> list[str]:
        """Return the files that hold more of its arguments."""
        return [path for argument in self.arguments for path in argument.response_files()]

    def with_decisive_files_opened(self) -> "CompilerCommand":
        """Return it with the words of its response files, if those give its mode or its archs."""
        if not any(map(self._is_decisive, self.response_files())):
            return self
        argv = [self.program]
        for argument in self.arguments:
            paths = argument.response_files()
            if paths and all(map(os.path.isfile, paths)):
                argv += [word for path in paths for word in read_response_file(path)]
            else:
                argv += argument.words
        return CompilerCommand(argv)

    def _is_decisive(self, response_file: str) -> bool:
        if not os.path.isfile(response_file):
            return False
        inner = _split(read_response_file(response_file), is_nvcc=self.is_nvcc)
        decisive = {"-o", "-MF", *ARCH_OPTIONS, *_MAKES_OBJECTS, *_MAKES_SOMETHING_ELSE}
        return any(argument.name in decisive for argument in inner)

    def _default_output(self) -> str:
        if self.mode == OBJECT:
            stem = os.path.splitext(os.path.basename(self.sources[0]))[0]
            return os.path.join(self.value("-odir"), f"{stem}.o")
        if self.mode == HEADER:
            return f"{self.inputs[0]}.gch"
        if self.mode == LINK and not self.has("-lib"):
            return "a_dlink.o" if self.has("-dlink") else "a.out"
        return ""


def _is_stream(path: str) -> bool:
    """Tell whether an output's name stands for a descriptor, a device or a pipe."""
    if re.fullmatch(r"-|/dev/(fd/)?[^/]+|/proc/.*", path):
        return True
    return os.path.exists(path) and not os.path.isfile(path) and not os.path.isdir(path)


def read_response_file(path: str) -> list[str]:
    """Return the arguments in an `@` file, or in one of nvcc's options files."""
    import shlex

    with open(path, "rb") as file:
        return shlex.split(os.fsdecode(file.read()))


def raise_standard(argv: Sequence[str], standard: str) -> tuple[list[str], list[str]]:
    """Replace each C++ standard that is older than `standard`, with a note for each."""
    raised = []
    notes = []
    for previous, word in zip(["", *argv], argv, strict=False):
        flag = "" if previous in ("-std", "--std") else "--?std="
        stated = re.fullmatch(rf"({flag}(?:c|gnu)\+\+)(\w\w)", word)
        if stated and _year(stated[2]) < int(standard):
            notes.append(f"C++{stated[2]} became C++{standard}, which this torch needs")
            raised.append(stated[1] + standard)
        else:
            raised.append(word)
    return raised, notes


def _year(name: str) -> int:
    drafts = {"98": 0, "0x": 11, "1y": 14, "1z": 17, "2a": 20}
    return drafts.get(name, int(name) if name.isdigit() else 99)
