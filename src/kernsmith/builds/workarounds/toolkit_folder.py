"""The workaround for build files that name the folder of their author's CUDA toolkit."""

import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from kernsmith.builds.workarounds.base import Failure, Setup, Workaround
from kernsmith.core import limits
from kernsmith.core.runtime import storage

_BUILD_FILE = re.compile(
    r"(GNU)?[Mm]akefile.*|.*\.(mk|make|cmake|sh)|CMakeLists\.txt|setup\.(py|cfg)|make\.inc"
)
# An absolute path that is a usual place for a toolkit, or that ends in a toolkit's version.
_TOOLKIT = re.compile(
    r"(?:(?<=-[IL])|(?<![\w$)}./~-]))"
    r"(?:(?:/usr/local|/usr/lib|/opt)/cuda|(?:/[\w.+-]+){1,8}/cuda[-_/]?\d+(?:\.\d+)*)"
    r"""(?=/(?:bin|include|lib|targets|extras|nvvm)|/?(?:["'\s);:]|$))"""
)
# What a compile without the toolkit's folders, or by an nvcc that isn't ours, ends in.
_MAY_FOLLOW = re.compile(r"\bcu\w+\.h: No such file|cannot find -lcu|Unsupported gpu arch")


@dataclass(frozen=True)
class OwnToolkitFolder(Workaround):
    """Puts our toolkit's folder in place of the author's, in our copy of the build files."""

    name = "toolkit-folder"
    folders: tuple[str, ...]

    @classmethod
    def matches(cls, failure: Failure) -> Iterator[Workaround]:
        """Yield one if the build has stumbled over such a folder, or has compiled nothing with ours."""
        folders = named_in(failure.tree) if failure.tree and failure.cuda else []
        is_in_error = any(folder in failure.error for folder in folders)
        has_skipped_ours = not failure.has_compiled and (
            failure.has_wheel or "CUDA" in failure.error
        )
        if folders and (is_in_error or has_skipped_ours or _MAY_FOLLOW.search(failure.error)):
            yield cls(tuple(folders))

    def apply(self, setup: Setup) -> None:
        """Have each fresh copy edited."""
        setup.moved_toolkits += self.folders

    def sentence(self) -> str:
        """Name the folders."""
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


def replace_in(tree: Path, folders: Sequence[str], toolkit: Path) -> None:
    """Have the build files of a copy name `toolkit` in place of these folders."""

    def replacement(found: re.Match[str]) -> str:
        return str(toolkit) if found[0] in folders else found[0]

    for path in _build_files(tree):
        text = _TOOLKIT.sub(replacement, os.fsdecode(path.read_bytes()))
        storage.write(path, text, path.stat().st_mode)
