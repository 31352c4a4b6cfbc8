"""Find the library on LD_LIBRARY_PATH that hides a newer one of a package's."""

from collections.abc import Collection, Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from kernsmith.artifacts.binaries import elf as elves
from kernsmith.artifacts.binaries import loader
from kernsmith.core.errors import CheckError


class ShadowedLibrary(NamedTuple):
    """Two files of one name. The loader takes the first, which lacks something that the second has."""

    taken: Path
    wanted: Path
    lacking: str

    @property
    def problem(self) -> str:
        """What is wrong, as a sentence without its full stop."""
        return f"LD_LIBRARY_PATH leads to {self.taken}, which lacks {self.lacking} and hides {self.wanted}"

    @property
    def fix(self) -> str:
        return f"Take {self.taken.parent} out of LD_LIBRARY_PATH."


def find(missing: Collection[str], sites: Iterable[str | Path]) -> ShadowedLibrary | None:
    """Explain a missing symbol or version, if the loader would have found it but for that variable.

    `sites` are the folders of packages, which hold NVIDIA's wheels and those that bundle a library.
    """
    ahead = loader.by_file_name(list(map(Path, loader.library_path())))
    if not ahead or not missing:
        return None
    patterns = ("nvidia/*/lib/*.so*", "*.libs/*.so*", "*/lib/*.so*", "*/*.so*")
    own = (path for site in sites for pattern in patterns for path in Path(site).glob(pattern))
    for wanted in own:
        taken = ahead.get(wanted.name)
        if taken and taken.is_file() and taken.resolve() != wanted.resolve():
            with suppress(CheckError):
                lacking = (_names_in(wanted) - _names_in(taken)).intersection(missing)
                if lacking:
                    return ShadowedLibrary(taken, wanted.resolve(), min(lacking))
    return None


def _names_in(path: Path) -> set[str]:
    library = elves.read(path)
    return library.exports | library.versions
