"""Which torch release fits which CUDA and which Python."""

import platform
from typing import NamedTuple

from kernsmith.arch import Version


class Release(NamedTuple):
    cuda: Version  # Of the build on PyPI.
    oldest_python: Version
    newest_python: Version

    def has_python(self, python: Version) -> bool:
        return self.oldest_python <= python <= self.newest_python


FIRST_CXX20 = Version(2, 12)  # From here on, torch's headers refuse C++17.
_ROWS = [
    ("2.1", "12.1 3.8 3.11"),
    ("2.2 2.3 2.4", "12.1 3.8 3.12"),
    ("2.5 2.6", "12.4 3.9 3.13"),
    ("2.7", "12.6 3.9 3.13"),
    ("2.8", "12.8 3.9 3.13"),
    ("2.9 2.10", "12.8 3.10 3.14"),
    ("2.11 2.12 2.13 2.14", "13.0 3.10 3.14"),
    ("2.15 2.16", "13.2 3.11 3.15"),
]
_FIRST_ARM_CUDA = Version(2, 11)  # PyPI's earlier builds for aarch64 have no CUDA.


def releases(cpu: str = platform.machine()) -> dict[Version, Release]:
    """Those on PyPI that have CUDA."""
    rows = ((Version.parse(torch), facts) for torches, facts in _ROWS for torch in torches.split())
    return {
        torch: Release(*map(Version.parse, facts.split()))
        for torch, facts in rows
        if cpu != "aarch64" or torch >= _FIRST_ARM_CUDA
    }


RELEASES = releases()


def best(cuda: Version, python: Version, below: Version | None = None) -> Version | None:
    """The newest torch that needs no newer CUDA; else the oldest of the same major version."""
    usable = [
        torch
        for torch, release in RELEASES.items()
        if release.cuda.major == cuda.major
        and release.has_python(python)
        and (below is None or torch < below)
    ]
    no_newer = [torch for torch in usable if RELEASES[torch].cuda <= cuda]
    return max(no_newer) if no_newer else min(usable, default=None)


def conflict(torch: Version, cuda: Version | None, python: Version | None) -> str | None:
    """Why PyPI's build of `torch` can't be used, if it can't. Unknown releases pass."""
    release = RELEASES.get(torch)
    if not release and torch in releases("x86_64"):
        return f"PyPI's torch {torch} for this processor has no CUDA"
    if release and cuda and release.cuda.major != cuda.major:
        return f"PyPI's torch {torch} is built for CUDA {release.cuda}, but the toolkit is {cuda}"
    if release and python and not release.has_python(python):
        return f"torch {torch} has no build for Python {python}"
    return None
