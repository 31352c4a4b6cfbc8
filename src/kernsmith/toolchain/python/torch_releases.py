"""Which torch release fits which CUDA and which Python."""

import platform
from typing import NamedTuple

from kernsmith.core.arch import Version


class Release(NamedTuple):
    """What one minor release of torch on PyPI is built for."""

    cuda: Version  # Of the build on PyPI.
    oldest_python: Version
    newest_python: Version

    def has_python(self, python: Version) -> bool:
        """Tell whether it has a build for that Python."""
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
    """Return the releases on PyPI that have CUDA on this kind of processor."""
    table = {}
    for names, facts in _ROWS:
        for torch in map(Version.parse, names.split()):
            if cpu != "aarch64" or torch >= _FIRST_ARM_CUDA:
                table[torch] = Release(*map(Version.parse, facts.split()))
    return table


RELEASES = releases()


def allows(bounds: str, version: str) -> bool:
    """Tell whether a version of torch is within bounds such as ">=2.4,<2.9"."""
    if not bounds:
        return True
    from packaging.specifiers import SpecifierSet

    return SpecifierSet(bounds).contains(version, prereleases=True)


def allows_release(bounds: str, torch: Version) -> bool:
    """Tell whether any patch release of this minor release is within the bounds."""
    return any(allows(bounds, f"{torch}.{patch}") for patch in range(4))


def best(cuda: Version | None, python: Version, bounds: str = "") -> Version | None:
    """Return the newest torch that needs no newer CUDA; else the oldest of its major version."""
    usable = [
        torch
        for torch, release in RELEASES.items()
        if release.has_python(python) and allows_release(bounds, torch)
    ]
    if not cuda:
        return max(usable, default=None)
    usable = [torch for torch in usable if RELEASES[torch].cuda.major == cuda.major]
    no_newer = [torch for torch in usable if RELEASES[torch].cuda <= cuda]
    return max(no_newer) if no_newer else min(usable, default=None)


def conflict(torch: Version, cuda: Version | None, python: Version | None) -> str | None:
    """Say why PyPI's build of `torch` can't be used, or return None. Unknown releases pass."""
    release = RELEASES.get(torch)
    if not release and torch in releases("x86_64"):
        return f"PyPI's torch {torch} for this processor has no CUDA"
    if release and cuda and release.cuda.major != cuda.major:
        return f"PyPI's torch {torch} is built for CUDA {release.cuda}, but the toolkit is {cuda}"
    if release and python and not release.has_python(python):
        return f"torch {torch} has no build for Python {python}"
    return None
