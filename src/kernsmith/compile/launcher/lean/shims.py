"""Write lean umbrellas for one compile, and prove that they change no token of what is left."""

import os
import re
import shutil
from collections.abc import Sequence

from kernsmith.compile.launcher import spawn
from kernsmith.compile.launcher.command import CompilerCommand
from kernsmith.compile.launcher.lean.preprocessed import File, TranslationUnit, real_path
from kernsmith.compile.launcher.lean.selection import Roots, Selection
from kernsmith.core import fingerprint

# gcc spends a tenth of its time collecting garbage that a lean file has room for. This is in KiB.
_LARGE_HEAP = "--param=ggc-min-heapsize=1048576"
_INCLUDE_LINE = re.compile(r"^[ \t]*#[ \t]*(include\b|pragma once).*", re.M)


class LeanHeaders:
    """Umbrellas that have been proved safe for one source."""

    def __init__(self, folder: str, selection: Selection) -> None:
        self.folder = folder
        self.is_for_clang = "#define __clang__ " in selection.unit.text
        self.embeds_files = ".incbin" in selection.unit.text
        self.digest = ""  # Of the source as it is preprocessed with them.
        self._selection = selection

    def applied_to(self, argv: Sequence[str]) -> list[str]:
        """Return a compile's command with these umbrellas first on its include path."""
        lean = [argv[0], f"-I{self.folder}", *argv[1:]]
        if not self.is_for_clang:
            is_nvcc = CompilerCommand(argv).is_nvcc
            lean.append(f"-Xcompiler={_LARGE_HEAP}" if is_nvcc else _LARGE_HEAP)
        return lean

    def without_shims(self, paths: list[str]) -> list[str]:
        """Leave out the files that were written for this one compile."""
        folder = os.path.realpath(self.folder)
        return [path for path in paths if not real_path(path).startswith(folder)]

    def inputs(self, read: list[str]) -> list[str] | None:
        """Return what a compile that has `read` some files depends on, the dropped headers too.

        Python's own are left out when dropped, so that any Python can use the object. Return None
        if a pass for the device has read code of the user's that the selection never saw.
        """
        selection = self._selection
        roots = selection.roots
        read = self.without_shims(read)
        paths = set(map(real_path, read))
        unseen = paths - selection.unit.files.keys()
        if not all(path.startswith((roots.torch, *roots.system)) for path in unseen):
            return None
        dropped = [
            file.spelled
            for file in selection.unit.files.values()
            if file in selection.droppable and file.path not in paths and not roots.is_pythons(file)
        ]
        return read + dropped


def prepare(command: CompilerCommand, roots: Roots, folder: str) -> LeanHeaders | str:
    """Write the umbrellas for a compile into `folder`. When in doubt, return the reason instead."""
    shutil.rmtree(folder, ignore_errors=True)
    os.makedirs(folder)
    full = _preprocess(command.argv, f"{folder}/full.ii", ["-dD", "-dI"])
    if not full:
        return "it doesn't preprocess"
    if not any(map(roots.is_umbrella, full.files.values())):
        return ""
    selection = Selection(full, roots, is_cuda=command.is_cuda)
    if selection.droppable <= selection.reached:
        return "it uses all of them"
    _write_umbrellas(selection, folder)
    headers = LeanHeaders(folder, selection)
    lean = _preprocess(headers.applied_to(command.argv), f"{folder}/lean.ii", [])
    if not lean:
        return "it doesn't preprocess with lean headers"
    headers.digest = fingerprint.digest(lean.text.replace(folder, ""))
    return _difference(selection, lean, folder) or headers


def _preprocess(argv: list[str], output: str, flags: list[str]) -> TranslationUnit | None:
    command = CompilerCommand(argv)
    if command.is_nvcc:
        # nvcc -E shows a device's pass. Torch's interface is the host's.
        flags = [f"-Xcompiler={flag}" for flag in (*flags, "-U__CUDA_ARCH__")]
    argv = [*command.for_preprocessing(), "-E", *flags, "-o", output]
    status, _ = spawn.spawn(argv, {}, os.devnull)
    text = spawn.read(output).decode(errors="surrogateescape")
    spawn.remove(output)
    return None if status else TranslationUnit(text)


def _write_umbrellas(selection: Selection, folder: str) -> None:
    """Have each umbrella include the kept headers that it was the first to lead to, in order."""
    lines: dict[File, list[str]] = {file: [] for file in selection.umbrellas & selection.reached}
    for file in selection.unit.files.values():
        holder = file.parent
        while holder and holder not in selection.reached:
            holder = holder.parent
        if file in selection.reached and holder in lines and file.entered_by:
            lines[holder].append(f"#include <{file.entered_by.name}>")

    for number, (umbrella, includes) in enumerate(lines.items()):
        text = ["#pragma once"]
        if umbrella.is_system_header:
            text.append("#pragma GCC system_header")
        text += includes
        if umbrella in selection.kept:
            own_code = _INCLUDE_LINE.sub("", os.fsdecode(spawn.read(umbrella.path)))
            text += [f'#line 1 "{umbrella.spelled}"', own_code]
        spawn.write(f"{folder}/kernsmith-{number}.h", os.fsencode("\n".join(text) + "\n"))
        names = {name for name, file in selection.unit.by_name.items() if file is umbrella}
        names.add(
            umbrella.path.removeprefix(selection.roots.torch).removeprefix(
                "torch/csrc/api/include/"
            )
        )
        for name in names:
            os.makedirs(os.path.dirname(f"{folder}/{name}"), exist_ok=True)
            spawn.write(f"{folder}/{name}", f"#include <kernsmith-{number}.h>\n".encode())


def _difference(selection: Selection, lean: TranslationUnit, folder: str) -> str:
    """Name a file whose code isn't the same with the lean umbrellas, or return ""."""
    shims = os.path.realpath(folder)
    for path in lean.files.keys() - selection.unit.files.keys():
        if not path.startswith(shims) and not _has_twin(path, selection.unit):
            return f"{path} would be read too"
    for file in selection.unit.files.values():
        if file not in selection.kept or not os.path.isfile(file.path):
            continue
        other = lean.files.get(file.path)
        if "".join(file.code.split()) != "".join((other.code if other else "").split()):
            return f"{file.path} would be preprocessed differently"
    return ""


def _has_twin(path: str, unit: TranslationUnit) -> bool:
    """Tell whether `#pragma once` has passed a header over for a copy of it, as gcc's does."""
    name = os.path.basename(path)
    namesakes = (other for other in unit.files if os.path.basename(other) == name)
    return any(spawn.read(other) == spawn.read(path) for other in namesakes)
