"""Requirement strings and files."""

import re
from collections.abc import Iterable
from pathlib import Path


def read(path: Path) -> list[str]:
    """The requirements in a file and in those that it includes. Its index options don't apply."""
    needs = []
    for line in path.read_text().splitlines():
        line = re.sub(r"(^|\s)#.*", "", line).strip()
        if included := re.fullmatch(r"(?:-r|--requirement)[ =]*(.+)", line):
            needs += read(path.parent / included[1])
        elif line and not line.startswith("-"):
            needs.append(line)
    return needs


def is_torch(requirement: str) -> bool:
    return bool(re.match(r"torch(?![\w.-])", requirement.strip(), re.I))


def pinned_torch(requirements: Iterable[str]) -> str:
    """The minor release that they pin torch to, if any."""
    return next(
        iter(re.findall(r"(?m)^torch *\(?== *(\d+\.\d+)[^;\n]*$", "\n".join(requirements))), ""
    )


def without_torch(requirements: list[str]) -> list[str]:
    """kernsmith chooses torch itself."""
    return [each for each in requirements if not is_torch(each)]


def is_met(requirement: str, sites: list[str]) -> bool:
    from importlib.metadata import distributions

    from packaging.requirements import Requirement

    need = Requirement(requirement)
    installed = distributions(name=need.name, path=sites)
    return any(need.specifier.contains(each.version, prereleases=True) for each in installed)
