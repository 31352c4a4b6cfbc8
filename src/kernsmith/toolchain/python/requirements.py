"""Requirement strings, through `packaging`, which is imported only when one is needed."""

import re
from collections.abc import Iterable, Sequence
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING

from kernsmith.core import limits
from kernsmith.core.errors import SettingError
from kernsmith.core.settings.projects import normal_name

if TYPE_CHECKING:
    from importlib.metadata import Distribution

    from packaging.requirements import Requirement


@lru_cache(maxsize=4096)
def parse(text: str) -> "Requirement":
    """Parse a requirement, or say what is wrong with it. Callers share the result."""
    from packaging.requirements import InvalidRequirement, Requirement

    try:
        return Requirement(text)
    except RecursionError:
        raise limits.too_deep(f"the requirement {text[:40]}...") from None
    except InvalidRequirement as error:
        problem = f"{text!r} is not a requirement: {str(error).splitlines()[0]}"
        raise SettingError(problem, "Write it as for pip, such as six==1.16.") from None


def name_of(requirement: str) -> str:
    """Return the normal name of the project that a requirement asks for."""
    return normal_name(re.split(r"[^\w.-]", requirement.strip())[0])


def applies(requirement: "Requirement", python_version: str, extra: str = "") -> bool:
    """Tell whether a requirement's marker holds for a Python of this full version."""
    markers = {
        "python_version": ".".join(python_version.split(".")[:2]),
        "python_full_version": python_version,
        "extra": extra,
    }
    return not requirement.marker or requirement.marker.evaluate(markers)


def allows_python(requires_python: str, python_version: str) -> bool:
    """Judge Requires-Python as pip does, which passes over one that it can't parse."""
    from packaging.specifiers import InvalidSpecifier, SpecifierSet

    try:
        return SpecifierSet(requires_python).contains(python_version, prereleases=True)
    except InvalidSpecifier:
        return True


def read(path: Path) -> list[str]:
    """Return the requirements in a project's file and in those that it includes, but no options."""
    needs = []
    for line in path.read_text().splitlines():
        text = re.sub(r"(^|\s)#.*", "", line).strip()
        if included := re.fullmatch(r"(?:-r|--requirement)[ =]*(.+)", text):
            needs += read(path.parent / included[1])
        elif text and not text.startswith("-"):
            needs.append(text)
    return needs


def is_torch(requirement: str) -> bool:
    """Tell whether a requirement asks for torch itself."""
    return name_of(requirement) == "torch"


def without_torch(requirements: Iterable[str]) -> list[str]:
    """Leave out torch, which kernsmith chooses itself."""
    return [text for text in requirements if not is_torch(text)]


def torch_bounds(requirements: Iterable[str], python_version: str) -> str:
    """Return all that these requirements say of torch's version, such as ">=2.4,<2.9"."""
    parsed = [parse(text) for text in requirements if is_torch(text)]
    specifiers = [str(need.specifier) for need in parsed if applies(need, python_version)]
    return ",".join(dict.fromkeys(filter(None, specifiers)))


def pinned_torch(requirements: Iterable[str]) -> str:
    """Return the minor release that these requirements pin torch to, or ""."""
    for need in (parse(text) for text in requirements if is_torch(text)):
        for specifier in need.specifier:
            if specifier.operator == "==" and not need.marker:
                return ".".join(specifier.version.split(".")[:2])
    return ""


def installed_copies(name: str, sites: Sequence[str | Path]) -> Iterable["Distribution"]:
    """Return each copy of a package in these folders, in their order."""
    from importlib.metadata import distributions

    return distributions(name=name, path=[str(site) for site in sites])


def allows(need: "Requirement", version: str) -> bool:
    """Tell whether a requirement allows an installed version, which may be a prerelease."""
    return need.specifier.contains(version, prereleases=True)


def find_installed(need: "Requirement", sites: Sequence[str | Path]) -> "Distribution | None":
    """Return the first package in these folders that meets a requirement."""
    for package in installed_copies(need.name, sites):
        if allows(need, package.version):
            return package
    return None
