"""What a library must be before it is published, whether alone or in a wheel."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from kernsmith.binaries import contents
from kernsmith.binaries.binary import Binary
from kernsmith.binaries.loader import DRIVER, Gaps, matching
from kernsmith.errors import CheckError
from kernsmith.python.interpreter import Torch
from kernsmith.verify import causes


@dataclass(frozen=True)
class Promise:
    """What a file was built to be."""

    codes: Sequence[str] = ()  # Its device code.
    needs_code: bool = False  # Otherwise `codes` hold only for a file that has any.
    exports: Sequence[str] = ()
    provided: Sequence[str] = ()  # Patterns of the symbols, libraries and modules of its host.


@dataclass
class Verdict:
    """Of a file that passed."""

    checks: list[str] = field(default_factory=list)
    unchecked: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


def require_codes(name: str, held: Sequence[str], wanted: Iterable[str]) -> None:
    if missing := [code for code in wanted if code not in held]:
        raise CheckError(
            f"{name} lacks code for {', '.join(missing)}; it holds {', '.join(held) or 'none'}",
            "Look for a flag or a build file that overrides the arch list.",
        )


def check_contents(
    name: str, binaries: Sequence[Binary], promise: Promise, verdict: Verdict
) -> None:
    """All that needs no loader: archs, exports and the stack."""
    if any(each.has_unread_device_code for each in binaries):
        verdict.warnings.append(f"{name} has compressed HIP code, so its archs are unchecked")
    elif promise.codes and (promise.needs_code or any(each.codes for each in binaries)):
        require_codes(name, contents.codes(binaries), promise.codes)
        for library in (each for each in binaries if each.codes):
            _check_own_archs(library, promise.codes, verdict)
        verdict.checks.append("archs")
    exported = [each.elf.exports for each in binaries] if promise.exports else []
    if missing := [s for s in promise.exports if not any(s in each for each in exported)]:
        fix = 'Define it with default visibility, and as extern "C" in C++ or CUDA.'
        raise CheckError(f"{name} doesn't export {', '.join(missing)}", fix)
    verdict.checks += ["exports"] * bool(promise.exports)
    for library in (each for each in binaries if each.elf.has_executable_stack):
        verdict.warnings.append(
            f"{library.name} asks for an executable stack, which glibc 2.41 and later refuse to "
            "load. Link it with -Wl,-z,noexecstack"
        )


def _check_own_archs(library: Binary, wanted: Sequence[str], verdict: Verdict) -> None:
    missing = [code for code in wanted if code not in library.codes]
    if missing and library.archs and all(each.suffix for each in library.archs):
        verdict.unchecked.append(f"{library.name} is only for {', '.join(library.codes)}")
    elif len(missing) == len(wanted):
        require_codes(library.name, library.codes, wanted)
    elif missing:
        verdict.warnings.append(f"{library.name} lacks code for {', '.join(missing)}")


def require_loading(name: str, gaps: Gaps, provided: Sequence[str], torch: Torch | None) -> None:
    """The driver counts as there, since the machine that builds may have no GPU."""
    gaps = gaps.without(matching(*DRIVER, *provided))
    if not (faults := causes.explain(gaps, torch)):
        return
    (kind, problem), example = faults[0], next(iter(gaps.libraries), "NAME")
    fixes = {
        "symbol": "Add the source or the library that defines it.",
        "library": "Link it statically, or ship it with a RUNPATH that starts at $ORIGIN.",
        "version": "Set CXX to an older compiler, or give that Python a newer libstdc++.",
    }
    raise CheckError(
        f"{name} won't load: {problem}",
        f"{fixes.get(kind, 'Rebuild what it links against this torch and this Python.')} "
        f'If its host supplies that, say so: --provided {example}, or provided = ["{example}"].',
        cause="A symbol or a library is missing." if kind in ("symbol", "library") else "",
    )


def require_true_abi3(library: Binary, oldest: tuple[int, int]) -> None:
    """By abi3info, which is abi3audit's table of the stable ABI."""
    if not (used := [name for name in library.elf.undefined if re.match("_?Py[A-Z_]", name)]):
        return
    import abi3info

    stable = {**abi3info.FUNCTIONS, **abi3info.DATAS}
    since = {symbol.name: (each.added.major, each.added.minor) for symbol, each in stable.items()}
    if outside := [name for name in used if since.get(name, (99, 0)) > oldest]:
        raise CheckError(
            f"the abi3 tag is false: {library.name} calls {', '.join(outside[:5])}, which Python "
            f"{oldest[0]}.{oldest[1]}'s stable ABI lacks",
            "Compile with Py_LIMITED_API and use only what that declares, or drop the abi3 tag.",
        )
