"""The workaround for build files that name the folder of their author's CUDA toolkit."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from kernsmith.builds.workarounds.base import AttemptSetup, Failure, Workaround
from kernsmith.compile.launcher.protocol import TOOLKIT_FOLDER
from kernsmith.core import limits
from kernsmith.core.runtime import storage

_BUILD_FILE = re.compile(
    r"(GNU)?[Mm]akefile.*|.*\.(mk|make|cmake|sh)|CMakeLists\.txt|setup\.(py|cfg)|make\.inc"
)
# Such a folder as a whole absolute path. Its version may be in a variable.
_TOOLKIT = re.compile(
    r"(?:(?<=-[IL])|(?<![\w$)}./~-]))"
    rf"(?:{TOOLKIT_FOLDER}|/usr/local/cuda-\$[({{]?\w+[)}}]?)"
    r"""(?=/(?:bin|include|lib|targets|extras|nvvm|version)|/?(?:["'\s);:]|$))"""
)


@dataclass(frozen=True)
class OwnToolkitFolder(Workaround):
    """Puts our toolkit's folder in place of the author's, in our copy of the build files."""

    name = "toolkit-folder"
    folders: tuple[str, ...]

    @classmethod
    def matches(cls, failure: Failure) -> Iterator[Workaround]:
        """Yield one for the folders in the error. With none, for all if our nvcc has had no work.

        Any other stays as it is: a script may ask whether it exists, or ship it for run time.
        """
        folders = named_in(failure.tree) if failure.tree and failure.cuda else []
        blamed = named_by_error(folders, failure.error)
        is_about_cuda = failure.has_wheel or re.search("CUDA|nvcc", failure.error)
        if blamed or (folders and is_about_cuda and not failure.has_compiled):
            yield cls(tuple(blamed or folders))

    def apply(self, setup: AttemptSetup) -> None:
        setup.moved_toolkits += self.folders

    def sentence(self) -> str:
        return (
            f"The build files name {', '.join(self.folders)}, "
            "so our copy of them names this build's toolkit instead."
        )


def _build_files(tree: Path) -> Iterator[Path]:
    for parent, folders, names in os.walk(tree):
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        for path in (Path(parent, name) for name in sorted(names) if _BUILD_FILE.fullmatch(name)):
            if not path.is_symlink() and path.stat().st_size <= limits.MIB:
                yield path


def named_in(tree: Path) -> list[str]:
    """Return the toolkits' folders that a project's build files name."""
    texts = (os.fsdecode(path.read_bytes()) for path in _build_files(tree))
    return sorted({folder for text in texts for folder in _TOOLKIT.findall(text)})


def named_by_error(folders: Sequence[str], error: str) -> list[str]:
    """Return those of the folders that an error names, other than in the flags of a command."""
    text = re.sub(r"-[IL]\S+", "", error)
    found = set(_TOOLKIT.findall(text))
    stems = {folder: folder.partition("$")[0] for folder in folders if "$" in folder}
    return [
        folder
        for folder in folders
        if folder in found
        or (folder in stems and any(path.startswith(stems[folder]) for path in found))
    ]


def replace_in(tree: Path, folders: Sequence[str], toolkit: Path) -> dict[bytes, bytes]:
    """Have the build files of a copy name `toolkit` in place of these folders.

    Return the former content of each file that has changed, by its new content.
    """

    def replacement(found: re.Match[str]) -> str:
        return str(toolkit) if found[0] in folders else found[0]

    originals = {}
    for path in _build_files(tree):
        original = path.read_bytes()
        text = _TOOLKIT.sub(replacement, os.fsdecode(original))
        if os.fsencode(text) != original:
            originals[os.fsencode(text)] = original
            storage.write(path, text, path.stat().st_mode)
    return originals


def restore_in(unpacked: Path, originals: Mapping[bytes, bytes]) -> None:
    """Undo `replace_in` for the build files that a wheel ships."""
    for path in _build_files(unpacked):
        if original := originals.get(path.read_bytes()):
            path.write_bytes(original)
