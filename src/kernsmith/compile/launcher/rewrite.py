"""Turn a command of someone else's build into the one that kernsmith wants run."""

import os
import re
from collections.abc import Sequence

from kernsmith.compile.launcher.command import ARCH_OPTIONS, LINK, CompilerCommand, raise_standard
from kernsmith.compile.launcher.protocol import TOOLKIT_FOLDER, LauncherSettings, RequestedArch

# -MMD leaves out system headers, and torch's and CUDA's count as such. ccache knows only the
# short names of nvcc's options.
_RESPELLED = {"-MMD": "-MD", "-MD": "-MD", "-MF": "-MF", "-o": "-o"}


def rewrite(
    command: CompilerCommand, settings: LauncherSettings
) -> tuple[CompilerCommand, list[str]]:
    """Return the new command, and a note on each change that shapes the result."""
    argv = _with_plain_python_flags(_respelled(command), settings.python_flags)
    if command.sources:
        first = settings.c_flags if command.is_c else settings.flags_first
        argv = [argv[0], *first, *argv[1:], *settings.flags_last]
    if settings.toolkit:
        argv = _with_our_toolkit_first(CompilerCommand(argv), settings.toolkit)
    notes: list[str] = []
    # CMake's install looks for the RUNPATH that it asked for, so such a link keeps its paths.
    if command.mode != LINK or not any("-rpath" in word for word in argv):
        argv = _aliased(argv, settings.aliases)
    if settings.torch_standard and any(
        "/torch/include" in path for path in command.include_folders()
    ):
        argv, notes = raise_standard(argv, settings.torch_standard)
    if not command.is_nvcc:
        return CompilerCommand(argv), notes

    argv = CompilerCommand(argv).without("-t")  # The thread count comes from the job budget.
    host = command.value("-ccbin")
    if host and settings.archs and not _exists(host):
        notes.append(f"{host}, which isn't installed, became {os.path.basename(settings.cxx)}")
        argv = CompilerCommand(argv).without("-ccbin")
        host = ""
    if not host:
        argv += ["-ccbin", settings.cxx]
    if settings.archs:
        wanted = settings.archs[:1] if command.lists_headers else settings.archs
        argv, arch_notes = set_archs(CompilerCommand(argv), wanted)
        notes += arch_notes
    return CompilerCommand(argv + settings.nvcc_flags), notes


def _exists(program: str) -> bool:
    folders = [""] if "/" in program else ["", *os.environ.get("PATH", os.defpath).split(":")]
    return any(os.path.exists(os.path.join(folder, program)) for folder in folders)


def _with_our_toolkit_first(command: CompilerCommand, ours: str) -> list[str]:
    """Put our folder before each of another toolkit's, whose headers and runtime may not match nvcc.

    Theirs stays, since it may also hold what no toolkit has, such as cuDNN.
    """
    argv = [command.program]
    for argument in command.arguments:
        if argument.name in ("-I", "-isystem", "-L") and "cuda" in argument.value:
            theirs = re.fullmatch(
                rf"(?:{TOOLKIT_FOLDER})/+(?:targets/[\w-]+/)?(include|lib(64)?)/?", argument.value
            )
            if theirs and not argument.value.startswith(f"{ours}/"):
                argv += [argument.name, f"{ours}/{theirs[1]}"]
        argv += argument.words
    return argv


def _respelled(command: CompilerCommand) -> list[str]:
    argv = [command.program]
    for argument in command.arguments:
        if argument.name in _RESPELLED:
            argv += filter(None, [_RESPELLED[argument.name], argument.value])
        else:
            argv += argument.words
    return argv


def _with_plain_python_flags(argv: list[str], flags: Sequence[str]) -> list[str]:
    """Take -g out of the flags that Python adds, and what else differs between Pythons for nothing.

    They come in one run of words, so a -g that the project or the user asks for stays.
    """
    starts = range(len(argv) - len(flags) + 1) if flags else ()
    start = next((at for at in starts if argv[at : at + len(flags)] == list(flags)), None)
    if start is None:
        return argv
    kept = [flag for flag in flags if not re.fullmatch(r"-g\d?|-W(?![lpa],).*", flag)]
    # Python 3.12 has replaced the one by the other, which implies it.
    kept = ["-fno-strict-overflow" if flag == "-fwrapv" else flag for flag in kept]
    kept = sorted(dict.fromkeys(kept), key=lambda flag: flag == "-fno-strict-overflow")
    return argv[:start] + kept + _with_plain_python_flags(argv[start + len(flags) :], flags)


def _aliased(argv: list[str], aliases: dict[str, str]) -> list[str]:
    for path in sorted(aliases, key=len, reverse=True):
        # The added slash makes a word that ends in the path match, and no longer name.
        argv = [f"{word}/".replace(f"{path}/", f"{aliases[path]}/")[:-1] for word in argv]
    return argv


def set_archs(
    command: CompilerCommand, wanted: Sequence[RequestedArch]
) -> tuple[list[str], list[str]]:
    """Replace nvcc's arch flags, so that it compiles for the wanted GPUs and no others."""
    flags = " ".join(command.values(*ARCH_OPTIONS))
    own = _names(flags)
    wants_lto = command.has("-dlto") or "lto_" in flags
    if wants_lto and command.mode == LINK and command.sources:
        return command.argv, []  # In one step, nvcc takes -dlto only with a single -arch.

    is_gpu_specific = bool(own) and all(_has_suffix(name) for name in own)
    if is_gpu_specific:
        # It uses the instructions of those GPUs, so it may not compile for any other.
        serving = [name for name in own if any(name in arch.served_by for arch in wanted)]
        codes = [f"sm_{name}" for name in serving or own]
        codes += _implied_ptx(command, wanted)
    else:
        codes = [code for arch in wanted for code in _codes_for(arch, own)]
    if wants_lto and command.mode != LINK:
        codes = [code.replace("sm_", "lto_") for code in codes]
    codes = _without_clashes(codes)

    argv = command.without(*ARCH_OPTIONS)
    if command.mode != LINK:
        argv = CompilerCommand(argv).without("-dlto")
    for code in codes:
        argv.append(f"--generate-code=arch=compute_{code.partition('_')[2]},code={code}")

    chosen = _names(" ".join(codes))
    if is_gpu_specific and chosen != [arch.name for arch in wanted]:
        return argv, [f"kept its own archs: {' '.join(chosen)}"]
    if not own:
        return argv, [f"got the archs {' '.join(chosen)}"]
    if chosen != own:
        return argv, [f"archs {' '.join(own)} became {' '.join(chosen)}"]
    return argv, []


def _implied_ptx(command: CompilerCommand, wanted: Sequence[RequestedArch]) -> list[str]:
    """Return the plain PTX that a lone -arch=sm_90a also makes, if a wanted GPU relies on it."""
    if command.has("-code"):
        return []
    codes = []
    for name in _names(" ".join(command.values("-arch"))):
        others = [arch for arch in wanted if name not in arch.served_by]
        if any(_number(arch.name) > _number(name) for arch in others):
            codes.append(f"compute_{_number(name)}")
    return codes


def _codes_for(arch: RequestedArch, own: list[str]) -> list[str]:
    """Return the images to make for one wanted arch, of a file that lists the archs `own`."""
    cubin = ptx = arch.name
    specific = [name for name in own if _has_suffix(name) and name in arch.served_by]
    if specific and not _has_suffix(arch.name) and arch.name not in own:
        # Its code for this GPU may need the suffix. But PTX with a suffix runs on no later GPU.
        cubin = specific[-1]
        older = [name for name in own if name.isdigit() and int(name) < int(arch.name)]
        ptx = older[-1] if older else arch.name
    codes = []
    if arch.cubin:
        codes.append(f"sm_{cubin}")
    if arch.ptx:
        codes.append(f"compute_{ptx}")
    return codes


def _without_clashes(codes: list[str]) -> list[str]:
    """Drop repeats, and sm_100 beside sm_100f: nvcc refuses the pair, and the second serves both."""
    unique = dict.fromkeys(codes)
    return [code for code in unique if code.startswith("compute") or f"{code}f" not in unique]


def _has_suffix(name: str) -> bool:
    return not name.isdigit()


def _names(flags: str) -> list[str]:
    names = set(re.findall(r"(?:sm|compute|lto)_(\d+[af]?)", flags))
    return sorted(names, key=lambda name: (_number(name), name))


def _number(name: str) -> int:
    return int(name.rstrip("af"))
