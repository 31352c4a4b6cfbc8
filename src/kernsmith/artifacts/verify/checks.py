"""Check that a library holds what it was built to hold, whether alone or in a wheel."""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from kernsmith.artifacts.binaries import contents
from kernsmith.artifacts.binaries.binary import Binary
from kernsmith.core.errors import CheckError

# Given the library, or the folder that wheels are installed in, it returns what it has checked.
Check = Callable[[Path], Sequence[str]]


@dataclass(frozen=True)
class Expectations:
    """What a file must hold and export, and what it may leave for its host to supply."""

    codes: Sequence[str] = ()  # Its device code.
    needs_code: bool = False  # Otherwise `codes` hold only for a file that has any.
    exports: Sequence[str] = ()
    provided: Sequence[str] = ()  # Patterns of the symbols, libraries and modules of its host.


@dataclass
class CheckResult:
    """What is known of a file that has passed its checks."""

    codes: list[str] = field(default_factory=list)  # The device code that it holds.
    checks: list[str] = field(default_factory=list)
    unchecked: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    consulted: set[str] = field(default_factory=set)  # The other files that this rests on.

    def extend(self, other: "CheckResult") -> None:
        """Add what was found of several files together."""
        self.checks += other.checks
        self.unchecked += other.unchecked
        self.warnings += other.warnings
        self.consulted |= other.consulted


def require_codes(name: str, held: Sequence[str], wanted: Iterable[str]) -> None:
    """Refuse a file that lacks some of the wanted device code."""
    if missing := [code for code in wanted if code not in held]:
        raise CheckError(
            f"{name} lacks code for {', '.join(missing)}; it holds {', '.join(held) or 'none'}",
            "Look for a flag or a build file that overrides the arch list.",
        )


def check_contents(
    name: str, binaries: Sequence[Binary], expected: Expectations, verdict: CheckResult
) -> None:
    """Check all that needs no loader: the archs, the exports and the stack."""
    verdict.codes = contents.codes(binaries)
    with_code = [library for library in binaries if library.codes]
    if any(library.has_unread_device_code for library in binaries):
        verdict.warnings.append(f"{name} has compressed HIP code, so its archs are unchecked")
    elif expected.codes and (expected.needs_code or with_code):
        require_codes(name, verdict.codes, expected.codes)
        for library in with_code:
            _check_own_archs(library, expected.codes, verdict)
        verdict.checks.append("archs")
    if expected.exports:
        _require_exports(name, binaries, expected.exports)
        verdict.checks.append("exports")
    for library in binaries:
        if library.elf.has_executable_stack:
            verdict.warnings.append(
                f"{library.name} asks for an executable stack, which glibc 2.41 and later refuse "
                "to load. Link it with -Wl,-z,noexecstack"
            )


def _require_exports(name: str, binaries: Sequence[Binary], symbols: Sequence[str]) -> None:
    exported = set().union(*(library.elf.exports for library in binaries))
    if missing := [symbol for symbol in symbols if symbol not in exported]:
        fix = 'Define it with default visibility, and as extern "C" in C++ or CUDA.'
        raise CheckError(f"{name} doesn't export {', '.join(missing)}", fix)


def _check_own_archs(library: Binary, wanted: Sequence[str], verdict: CheckResult) -> None:
    missing = [code for code in wanted if code not in library.codes]
    if missing and library.archs and all(arch.suffix for arch in library.archs):
        verdict.unchecked.append(f"{library.name} is only for {', '.join(library.codes)}")
    elif len(missing) == len(wanted):
        require_codes(library.name, library.codes, wanted)
    elif missing:
        verdict.warnings.append(f"{library.name} lacks code for {', '.join(missing)}")


def require_true_abi3(library: Binary, oldest: tuple[int, int]) -> None:
    """Refuse a library that calls more of Python than its stable ABI, by abi3audit's table."""
    used = [name for name in library.elf.undefined if re.match("_?Py[A-Z_]", name)]
    if not used:
        return
    import abi3info

    stable = {
        symbol.name
        for symbol, entry in {**abi3info.FUNCTIONS, **abi3info.DATAS}.items()
        if (entry.added.major, entry.added.minor) <= oldest
    }
    if outside := [name for name in used if name not in stable]:
        raise CheckError(
            f"the abi3 tag is false: {library.name} calls {', '.join(outside[:5])}, which Python "
            f"{oldest[0]}.{oldest[1]}'s stable ABI lacks",
            "Compile with Py_LIMITED_API and use only what that declares, or drop the abi3 tag.",
        )
