"""Flags that let an old source compile with today's toolchain.

A file gets one only after it has failed with the matching error, so no code that compiles changes.
"""

import os
import re

_INCLUDE = os.path.join(os.path.dirname(__file__), "include")
_UNDECLARED = "is undefined|has no member|not declared|not been declared|not name a|is not a member"
# Newer standard libraries no longer include these along with other headers.
_HEADER_FOR_NAMES = {
    "cstdint": r"u?int(8|16|32|64|ptr)_t|U?INT(8|16|32|64)_M(AX|IN)",
    "cfloat": r"(FLT|DBL)_(MAX|MIN|EPSILON)",
    "climits": r"U?(INT|LONG|LLONG)_M(AX|IN)|CHAR_BIT",
    "limits": "numeric_limits",
    "cstring": "mem(cpy|set|cmp|move)|str(len|cmp)",
    "cstdio": "f?printf|stderr",
    "cassert": "assert",
    "stdexcept": "runtime_error|invalid_argument|out_of_range|logic_error",
}


class SourceFix:
    """The flags for a compile that has a line which matches `error`."""

    def __init__(self, error: str, flags: list[str], sentence: str) -> None:
        self.error = error
        self.flags = flags
        self.sentence = sentence


def _standard_header(header: str, names: str) -> SourceFix:
    quoted = rf"""[\u2018'"](std::)?({names})[\u2019'"]"""
    return SourceFix(
        rf"error(?=.*({_UNDECLARED})).*{quoted}",
        ["-include", header],
        f"The source uses <{header}> without including it, so that is included first.",
    )


# By the tag that a fixed compile gets: the workaround's name, with any detail after a colon.
FIXES = {
    "type-dispatch": SourceFix(
        r"error.*DeprecatedTypeProperties.*ScalarType",
        ["-include", f"{_INCLUDE}/type_dispatch.h"],
        "The source passes x.type() to a dispatch macro, so it gets an overload for that.",
    ),
    "own-lerp": SourceFix(
        r"error.* lerp\(.*conflicts with a previous declaration",
        [f"-I{_INCLUDE}/own_lerp"],
        "The source has a lerp of its own, so C++20's is kept out of the global namespace.",
    ),
    **{
        f"standard-headers:{header}": _standard_header(header, names)
        for header, names in _HEADER_FOR_NAMES.items()
    },
}


def for_errors(output: bytes) -> dict[str, list[str]]:
    """Return the flags of each fix that fits a failed compile's output, by its tag."""
    text = output.decode(errors="replace")
    return {tag: fix.flags for tag, fix in FIXES.items() if re.search(fix.error, text)}
