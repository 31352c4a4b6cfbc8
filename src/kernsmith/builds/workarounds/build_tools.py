"""The workarounds for a project that is older than today's setuptools, Cython or CMake."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from kernsmith.builds.workarounds.base import AttemptSetup, Failure, Workaround
from kernsmith.builds.workarounds.known_modules import PACKAGE_FOR_MODULE
from kernsmith.toolchain.python import interpreter, requirements

LAST_WITH_PKG_RESOURCES = "setuptools<81"
_BUILD_TOOLS = ("setuptools", "wheel", "packaging", "numpy", "cmake", "ninja")


@dataclass(frozen=True)
class OlderSetuptools(Workaround):
    name = "older-setuptools"
    imported: str
    requirement: str

    @classmethod
    def matches(cls, failure: Failure) -> Iterator[Workaround]:
        if "No module named 'pkg_resources'" in failure.error:
            yield cls("pkg_resources", LAST_WITH_PKG_RESOURCES)
        elif re.search(r"No module named '(distutils\.\w+|numpy\.distutils)", failure.error):
            yield cls("parts of distutils", "setuptools<74")
        elif (
            "use_2to3 is invalid" in failure.all_errors
            and failure.python
            and failure.python.version < (3, 12)
        ):
            yield cls("use_2to3", "setuptools<58")

    def apply(self, setup: AttemptSetup) -> None:
        setup.requirements.append(self.requirement)

    def sentence(self) -> str:
        return (
            f"setup.py needs {self.imported}, which today's setuptools lacks, "
            f"so it gets {self.requirement}."
        )


@dataclass(frozen=True)
class ToolCaps(Workaround):
    name = "tool-caps"
    capped: tuple[str, ...]

    @classmethod
    def matches(cls, failure: Failure) -> Iterator[Workaround]:
        capped = tuple(
            text
            for text in failure.build_requires
            if requirements.name_of(text) in _BUILD_TOOLS and re.search("<|==|~=", text)
        )
        _, is_unsolvable, reasons = failure.all_errors.partition("No solution found")
        if capped and is_unsolvable and re.search(r"\btorch\b", reasons):
            yield cls(capped)

    def apply(self, setup: AttemptSetup) -> None:
        setup.requirements = [
            requirements.name_of(text) if text in self.capped else text
            for text in setup.requirements
        ]

    def sentence(self) -> str:
        capped = ", ".join(self.capped)
        return f"This torch can't be installed beside {capped}, so that cap is dropped."


@dataclass(frozen=True)
class TargetPackages(Workaround):
    name = "target-packages"
    module: str

    @classmethod
    def matches(cls, failure: Failure) -> Iterator[Workaround]:
        module = missing_module(failure.error)
        if (
            module not in ("", "pip")
            and failure.python
            and interpreter.can_import(failure.python, module)
        ):
            yield cls(module)

    def apply(self, setup: AttemptSetup) -> None:
        setup.lends_target_packages = True

    def sentence(self) -> str:
        return (
            f"The build imports {self.module} undeclared, "
            "so it may use the target Python's packages."
        )


@dataclass(frozen=True)
class UndeclaredPackage(Workaround):
    name = "undeclared-packages"
    package: str

    @classmethod
    def matches(cls, failure: Failure) -> Iterator[Workaround]:
        package = PACKAGE_FOR_MODULE.get(missing_module(failure.error))
        if package and not any(TargetPackages.matches(failure)):
            yield cls(package)

    def apply(self, setup: AttemptSetup) -> None:
        setup.requirements.append(self.package)

    def sentence(self) -> str:
        return f"The build imports {self.package} undeclared, so it gets that."


@dataclass(frozen=True)
class OwnPip(Workaround):
    name = "own-pip"

    @classmethod
    def matches(cls, failure: Failure) -> Iterator[Workaround]:
        if "wants-pip" in failure.notes:
            yield cls()

    def apply(self, setup: AttemptSetup) -> None:
        setup.requirements.append("pip")

    def sentence(self) -> str:
        return "The build runs pip, so it gets one, which changes only the build's own virtualenv."


@dataclass(frozen=True)
class OlderCython(Workaround):
    name = "older-cython"
    is_guess = True
    requirement: str

    @classmethod
    def matches(cls, failure: Failure) -> Iterator[Workaround]:
        if re.search(r"\.(pyx|pxd|pxi):\d+:\d+: ", failure.error):
            # Before 3.0, Cython writes C that Python 3.13 doesn't compile.
            is_new_python = failure.python and failure.python.version >= (3, 13)
            yield cls("cython<3.1" if is_new_python else "cython<3")

    def apply(self, setup: AttemptSetup) -> None:
        setup.requirements.append(self.requirement)

    def sentence(self) -> str:
        return f"Today's Cython refuses a source, so the build is tried with {self.requirement}."


@dataclass(frozen=True)
class StaleCythonOutput(Workaround):
    name = "stale-cython-output"
    files: tuple[str, ...]

    @classmethod
    def matches(cls, failure: Failure) -> Iterator[Workaround]:
        tree = failure.tree
        if not (tree and failure.compile_failed):
            return
        beside = (pyx.with_suffix(end) for pyx in tree.rglob("*.pyx") for end in (".c", ".cpp"))
        generated = sorted(filter(_is_from_older_cython, beside))
        if any(f"{path.name}:" in failure.error for path in generated):
            yield cls(tuple(str(path.relative_to(tree)) for path in generated))

    def apply(self, setup: AttemptSetup) -> None:
        setup.requirements.append("cython")
        setup.regenerated += self.files

    def sentence(self) -> str:
        return f"An old Cython wrote {', '.join(self.files)}, so that is generated again."


def _is_from_older_cython(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return bool(re.match(rb"/\* Generated by Cython (0\.(?!29\.3[7-9])|3\.0)", file.read(64)))


@dataclass(frozen=True)
class OlderCMake(Workaround):
    name = "older-cmake"
    needs_cmake_3: bool

    @classmethod
    def matches(cls, failure: Failure) -> Iterator[Workaround]:
        if re.search(r"Compatibility with CMake < [\d.]+ has been removed", failure.all_errors):
            yield cls(needs_cmake_3=False)
        elif re.search(r"Policy CMP\d+ may not be set to OLD", failure.all_errors):
            yield cls(needs_cmake_3=True)

    def apply(self, setup: AttemptSetup) -> None:
        # A variable reaches every run of CMake: a setup.py's own, and an external project's.
        setup.more_variables["CMAKE_POLICY_VERSION_MINIMUM"] = "3.5"
        if self.needs_cmake_3:
            setup.requirements.append("cmake<4")

    def sentence(self) -> str:
        if self.needs_cmake_3:
            return "The project sets a policy that CMake 4 has dropped, so it gets CMake 3."
        return (
            "The project asks for a CMake older than CMake 4 can imitate, so it gets 3.5's rules."
        )


def missing_module(error: str) -> str:
    """Return the top-level module that an error says can't be imported, or ""."""
    missing = re.search(r"No module named '(\w+)", error)
    return missing[1] if missing else ""
