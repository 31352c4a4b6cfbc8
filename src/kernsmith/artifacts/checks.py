"""What a built file must be before it is published."""

from collections.abc import Iterable, Sequence

from kernsmith.artifacts import contents
from kernsmith.artifacts.binary import Binary
from kernsmith.errors import CheckError


def require_codes(name: str, binaries: Sequence[Binary], wanted: Iterable[str]) -> None:
    """Fail unless the device code asked for is really there."""
    held = contents.codes(binaries)
    if missing := [code for code in wanted if code not in held]:
        raise CheckError(
            f"{name} lacks code for {', '.join(missing)}; it holds {', '.join(held) or 'none'}",
            "Look for a flag or a build file that overrides the arch list.",
        )


def require_exports(name: str, binaries: Sequence[Binary], symbols: Iterable[str]) -> None:
    if missing := [s for s in symbols if not any(s in each.exports for each in binaries)]:
        raise CheckError(
            f"{name} doesn't export {', '.join(missing)}",
            'Define it with default visibility, and as extern "C" in C++ or CUDA.',
        )
