"""Flags that let an old source compile with today's toolchain.

A file gets one only after it has failed with the matching error, so no code that compiles changes.
"""

import os
import re

from kernsmith.compile.launcher.protocol import OWN_LERP, STANDARD_HEADERS, TYPE_DISPATCH

_INCLUDE = os.path.join(os.path.dirname(__file__), "include")

_UNDECLARED = (
    r"is undefined|has no member|not declared|not been declared|not name a|is not a member"
)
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


def for_errors(output: bytes) -> dict[str, list[str]]:
    """Return the flags of each fix that fits a failed compile's output.

    The keys are a workaround's name, with any detail after a colon.
    """
    text = output.decode(errors="replace")
    fixes = {}
    if re.search(r"error.*DeprecatedTypeProperties.*ScalarType", text):
        fixes[TYPE_DISPATCH] = ["-include", f"{_INCLUDE}/type_dispatch.h"]
    if re.search(r"error.* lerp\(.*conflicts with a previous declaration", text):
        fixes[OWN_LERP] = [f"-I{_INCLUDE}/own_lerp"]
    undeclared = "\n".join(re.findall(rf"error.*(?:{_UNDECLARED}).*", text))
    for header, names in _HEADER_FOR_NAMES.items():
        if re.search(rf"""[\u2018'"](std::)?({names})[\u2019'"]""", undeclared):
            fixes[f"{STANDARD_HEADERS}:{header}"] = ["-include", header]
    return fixes
