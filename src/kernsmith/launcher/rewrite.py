"""Turn the command of someone else's build into the one that kernsmith wants run."""

import os
import re

from kernsmith.launcher.step import Record

_SAME_AS = {
    "-MMD": "-MD",  # It leaves out system headers, and torch's and CUDA's count as such.
    "--generate-dependencies-with-compile": "-MD",  # ccache knows only the short forms.
    "--generate-nonsystem-dependencies-with-compile": "-MD",
    "--dependency-output": "-MF",
    "--output-file": "-o",
}
_ARCH_FLAGS = ("-gencode", "--generate-code", "-arch", "--gpu-architecture", "-code", "--gpu-code")


def rewrite(argv: list[str], settings: Record) -> tuple[list[str], list[str]]:
    """The new command, and a note on each change that shapes the result."""
    # CMake's install looks for the RUNPATH that it asked for, so a link keeps its paths.
    is_link = "-c" not in argv and any("-rpath" in word for word in argv)
    aliases = {} if is_link else settings["aliases"]
    for path in sorted(aliases, key=len, reverse=True):
        argv = [f"{word}/".replace(f"{path}/", f"{aliases[path]}/")[:-1] for word in argv]
    argv, notes = [_SAME_AS.get(word, word) for word in argv], list[str]()
    if settings["standard"] and any("/torch/include" in word for word in argv):
        argv, notes = raise_standard(argv, settings["standard"])
    if os.path.basename(argv[0]) != "nvcc" or "-o" not in argv:
        return argv, notes
    argv = take(argv, ("--threads", "-t"))[0]  # The count comes from outside.
    if not take(argv, ("-ccbin", "--compiler-bindir"))[1]:
        argv += ["-ccbin", settings["cxx"]]
    if settings["arch_flags"]:
        argv, more = set_archs(argv, settings["arch_flags"])
        notes += more
    return argv + settings["nvcc_flags"], notes


def take(argv: list[str], flags: tuple[str, ...]) -> tuple[list[str], list[tuple[str, str]]]:
    """The command without these flags, and each of them with its value."""
    rest, taken, words = [], [], iter(argv)
    for word in words:
        flag, has_value, value = word.partition("=")
        if flag in flags:
            taken.append((flag, value if has_value else next(words, "")))
        else:
            rest.append(word)
            rest += [next(words, "")] if re.fullmatch(r"-X\w+|--\w+-options", word) else []
    return rest, taken


def raise_standard(argv: list[str], standard: str) -> tuple[list[str], list[str]]:
    raised, notes = [], []
    for before, word in zip(["", *argv], argv, strict=False):
        lead = "" if before in ("-std", "--std") else "--?std="
        own = re.fullmatch(rf"({lead}(?:c|gnu)\+\+)(\w\w)", word)
        if own and _year(own[2]) < int(standard):
            notes.append(f"C++{own[2]} became C++{standard}, which this torch needs")
            word = own[1] + standard
        raised.append(word)
    return raised, notes


def _year(name: str) -> int:
    drafts = {"98": 0, "0x": 11, "1y": 14, "1z": 17, "2a": 20}
    return drafts.get(name, int(name) if name.isdigit() else 99)


def set_archs(argv: list[str], ours: list[str]) -> tuple[list[str], list[str]]:
    """A file whose archs all have a suffix, as 90a, uses the instructions of those GPUs alone."""
    rest, taken = take(argv, _ARCH_FLAGS)
    own, wanted = _names([value for _, value in taken]), _names(ours)
    if own == wanted:
        return rest + ours, []
    special = {name[:-1]: name for name in own if name[-1] in "af"}
    if own and all(name[-1] in "af" for name in own):
        numbers = {name.rstrip("af") for name in wanted}
        kept = [name for number, name in special.items() if number in numbers] or own
        flags = [f"--generate-code=arch=compute_{name},code=sm_{name}" for name in kept]
        return rest + flags, [f"kept its own archs: {' '.join(kept)}"]
    for number in special.keys() - own:  # Its code for that GPU may need the suffix.
        ours = [re.sub(rf"_{number}\b", f"_{special[number]}", flag) for flag in ours]
    note = f"archs {' '.join(own) or 'none'} became {' '.join(_names(ours))}"
    return rest + ours, [note] if own != _names(ours) else []


def _names(flags: list[str]) -> list[str]:
    names = set(re.findall(r"(?:sm|compute)_(\d+[af]?)", " ".join(flags)))
    return sorted(names, key=lambda name: (int(name.rstrip("af")), name))
