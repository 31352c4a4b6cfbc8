"""Delete the files in which a build's tools have left a secret, such as CMake's cache.

Each of them is written again by the next build that needs it.
"""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from kernsmith.compile.launcher import protocol
from kernsmith.core.runtime.redact import secrets_in
from kernsmith.core.runtime.report import Report

# What a work folder has of commands, of settings and of the source.
_SCRUBBED = (
    *("launcher", "cmake", "source", "metadata", "lookup", "build.ninja", "discovered.memo"),
    *("*.txt", "*/lib/*/site-packages/*.dist-info/direct_url.json"),
)
# What the user has had compiled in is in the result too, and deleting it would only slow a build.
_COMPILED = (b"\x7fELF", b"!<ar", b"gpch")
_LARGEST_BYTES = 64 << 20


def scrub(folders: Sequence[Path], report: Report, since_ns: int) -> None:
    """Go through what has been written since then in kernsmith's own work folders."""
    journals = [protocol.LauncherFolder(work / "launcher").read_journal() for work in folders]
    commands = [entry.argv for journal in journals for entry in journal]
    requirements = [path.read_text() for work in folders for path in work.glob("*.txt")]
    steps = [[step.argv, step.env] for step in report.steps]
    secrets = secrets_in([dict(os.environ), report.settings, steps, commands, requirements])
    if not secrets:
        return
    spellings = [os.fsencode(secret) for secret in secrets]
    spellings += [secret.hex().encode() for secret in spellings]  # As in the journal.
    tops = [top for work in folders for name in _SCRUBBED for top in work.glob(name)]
    for path in (path for top in tops for path in _files(top)):
        status = os.stat(path)
        if status.st_ctime_ns < since_ns or status.st_size > _LARGEST_BYTES:
            continue
        with open(path, "rb") as file:
            start = file.read(4)
            content = b"" if start in _COMPILED else start + file.read()
        if any(spelling in content for spelling in spellings):
            os.unlink(path)


def _files(top: Path) -> Iterator[str]:
    paths = [os.path.join(parent, name) for parent, _, names in os.walk(top) for name in names]
    for path in [str(top), *paths]:
        if os.path.isfile(path) and not os.path.islink(path) and os.access(path, os.R_OK):
            yield path
