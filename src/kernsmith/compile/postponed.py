"""Give a compile that a rehearsal put off the files and folders that it had then.

Many a setup.py runs CMake in a temporary folder, which is gone when the rehearsal ends. With it go the
folders for the objects, and the response files in which CMake keeps the include paths.
"""

import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

from kernsmith.compile.launcher.rehearsal import stamp
from kernsmith.core import fingerprint
from kernsmith.core.runtime import storage


class PostponedCompile:
    """What the launcher saved of one compile, and what of that the build has since deleted."""

    def __init__(self, path: str) -> None:
        saved = fingerprint.load(path)
        self._stamps: dict[str, tuple[int, ...]] = saved["read"]
        self.deleted_folders = [folder for folder in saved["folders"] if not os.path.exists(folder)]
        self.deleted_response_files: dict[str, bytes] = {
            file: content
            for file, content in saved["response_files"].items()
            if os.path.dirname(file) in self.deleted_folders
        }

    def can_resume(self, *, may_restore: bool) -> bool:
        """Tell whether it would still read what it read when it was put off.

        A build may generate a header for one compile, and then delete or rewrite it.
        """
        if self.deleted_folders and not may_restore:
            return False
        return all(
            file in self.deleted_response_files or stamp(file) == earlier
            for file, earlier in self._stamps.items()
        )


@contextmanager
def restored_folders(compiles: Sequence[PostponedCompile]) -> Iterator[None]:
    """Bring back, for a while, the deleted folders and response files of these compiles."""
    with ExitStack() as cleanup:
        for postponed in compiles:
            for folder in map(Path, postponed.deleted_folders):
                for path in [*reversed(folder.parents), folder]:
                    if not path.exists():
                        path.mkdir(mode=0o700)
                        cleanup.callback(storage.remove, path)
            for file, content in postponed.deleted_response_files.items():
                Path(file).write_bytes(content)
        yield
