"""Write lean umbrellas for one compile, and prove that they change no token of what is left."""

import os
import re
import shutil
from collections.abc import Sequence

from kernsmith.compile.launcher import spawn
from kernsmith.compile.launcher.command import CompilerCommand
from kernsmith.compile.launcher.lean.preprocessed import File, TranslationUnit, real_path
from kernsmith.compile.launcher.lean.selection import Headers, Roots, Selection, select
from kernsmith.core import fingerprint

# gcc spends a tenth of its time collecting garbage that a lean file has room for. This is in KiB.
_LARGE_HEAP = "--param=ggc-min-heapsize=1048576"
_DIGEST = "kernsmith-digest"
_FOR_CLANG = "kernsmith-for-clang"
_INCLUDE_LINE = re.compile(r"^[ \t]*#[ \t]*(include\b|pragma once).*", re.M)


def applied_to(argv: Sequence[str], folder: str) -> list[str]:
    """Return a compile's command with the umbrellas in `folder` first on its include path."""
    lean = [argv[0], f"-I{folder}", *argv[1:]]
    if not os.path.exists(f"{folder}/{_FOR_CLANG}"):
        is_nvcc = CompilerCommand(argv).is_nvcc
        lean.append(f"-Xcompiler={_LARGE_HEAP}" if is_nvcc else _LARGE_HEAP)
    return lean


def written_in(folder: str) -> str:
    """Return the digest of the umbrellas that lie whole in a folder, or ""."""
    return spawn.read(f"{folder}/{_DIGEST}").decode()


class LeanHeaders:
    """The umbrellas for one source. They are safe once `flaw` has found none."""

    def __init__(self, command: CompilerCommand, folder: str, selection: Selection) -> None:
        self.folder = folder
        self.is_for_clang = "#define __clang__ " in selection.headers.unit.text
        self.embeds_files = ".incbin" in selection.headers.unit.text
        self._command = command
        self._selection = selection
        self._files = _umbrellas(selection) | ({_FOR_CLANG: ""} if self.is_for_clang else {})
        self.digest = fingerprint.digest(sorted(self._files.items()))

    def code_digest(self) -> str:
        """Return a digest of all the code that is compiled with them."""
        selection = self._selection
        files = (file for file in selection.headers.unit.files.values() if file in selection.kept)
        parts = [
            (file.spelled, file.is_system_header, file.first_lines, file.digest)
            for file in files
            if not file.spelled.startswith("<")  # Such as <command-line>, which has the defines.
        ]
        return fingerprint.digest(self.digest, parts)

    def write(self) -> None:
        spawn.remove(f"{self.folder}/{_DIGEST}")
        shutil.rmtree(self.folder, ignore_errors=True)
        for name, text in (*self._files.items(), (_DIGEST, self.digest)):
            os.makedirs(os.path.dirname(f"{self.folder}/{name}"), exist_ok=True)
            spawn.write(f"{self.folder}/{name}", os.fsencode(text))

    def flaw(self) -> str:
        """Preprocess the source with them, and say how that changes what is left, or return ""."""
        lean = _preprocess(applied_to(self._command.argv, self.folder), f"{self.folder}.ii", [])
        if not lean:
            return "it doesn't preprocess with lean headers"
        return _difference(self._selection, lean, self.folder)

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
        roots = selection.headers.roots
        read = self.without_shims(read)
        paths = set(map(real_path, read))
        unseen = paths - selection.headers.unit.files.keys()
        if not all(path.startswith((roots.torch, *roots.system)) for path in unseen):
            return None
        dropped = [
            file.spelled
            for file in selection.headers.unit.files.values()
            if file in selection.headers.droppable
            and file.path not in paths
            and not roots.is_pythons(file)
        ]
        return read + dropped


class NeedsFullHeaders(Exception):
    """Says why a source gets no lean headers."""


def choose(
    command: CompilerCommand, roots: Roots, folder: str, index_file: str = ""
) -> LeanHeaders | None:
    """Choose the umbrellas for a compile, or return None if its source includes no umbrella."""
    full = _preprocess(command.argv, f"{folder}.ii", ["-dD", "-dI"])
    if not full:
        raise NeedsFullHeaders("it doesn't preprocess")
    if not any(map(roots.is_umbrella, full.files.values())):
        return None
    selection = select(Headers(full, roots, index_file), is_cuda=command.is_cuda)
    if selection.headers.droppable <= selection.reached:
        raise NeedsFullHeaders("it uses all of them")
    return LeanHeaders(command, folder, selection)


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


def _umbrellas(selection: Selection) -> dict[str, str]:
    """Return each new file's text. An umbrella includes the kept headers that it first led to."""
    reached = selection.headers.umbrellas & selection.reached
    lines: dict[File, list[str]] = {
        file: [] for file in selection.headers.unit.files.values() if file in reached
    }
    for file in selection.headers.unit.files.values():
        holder = file.parent
        while holder and holder not in selection.reached:
            holder = holder.parent
        if file in selection.reached and holder in lines and file.entered_by:
            lines[holder].append(f"#include <{file.entered_by.name}>")

    files = {}
    for number, (umbrella, includes) in enumerate(lines.items()):
        text = ["#pragma once"]
        if umbrella.is_system_header:
            text.append("#pragma GCC system_header")
        text += includes
        if umbrella in selection.kept:
            own_code = _INCLUDE_LINE.sub("", os.fsdecode(spawn.read(umbrella.path)))
            text += [f'#line 1 "{umbrella.spelled}"', own_code]
        files[f"kernsmith-{number}.h"] = "\n".join(text) + "\n"
        names = {name for name, file in selection.headers.unit.by_name.items() if file is umbrella}
        names.add(
            umbrella.path.removeprefix(selection.headers.roots.torch).removeprefix(
                "torch/csrc/api/include/"
            )
        )
        files |= dict.fromkeys(names, f"#include <kernsmith-{number}.h>\n")
    return files


def _difference(selection: Selection, lean: TranslationUnit, folder: str) -> str:
    """Name a file whose code isn't the same with the lean umbrellas, or return ""."""
    shims = os.path.realpath(folder)
    for path in lean.files.keys() - selection.headers.unit.files.keys():
        if not path.startswith(shims) and not _has_identical_copy(path, selection.headers.unit):
            return f"{path} would be read too"
    for file in selection.headers.unit.files.values():
        if file not in selection.kept or not os.path.isfile(file.path):
            continue
        other = lean.files.get(file.path)
        if "".join(file.code.split()) != "".join((other.code if other else "").split()):
            return f"{file.path} would be preprocessed differently"
    return ""


def _has_identical_copy(path: str, unit: TranslationUnit) -> bool:
    """Tell whether `#pragma once` has passed a header over for a copy of it, as gcc's does."""
    name = os.path.basename(path)
    namesakes = (other for other in unit.files if os.path.basename(other) == name)
    return any(spawn.read(other) == spawn.read(path) for other in namesakes)
