"""Flags that let an old source compile with today's toolchain.

A file gets one only after it has failed with the matching error, so no code that compiles changes.
These are the workarounds that need no new attempt: builds/workarounds/ describes the others.
"""

import os
import re
from collections.abc import Iterable

from kernsmith.compile.launcher import logs

_INCLUDE = os.path.join(os.path.dirname(__file__), "include")
_UNDECLARED = (
    "is undefined|has no member|not declared|not been declared|not name a|is not a member"
    "|undeclared identifier|declaration of .* must be available"
)
_MOST_ERRORS_READ = 300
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


# Each of these once came along with any other of Thrust's headers.
_THRUST_HEADER_FOR_NAMES = {
    "execution_policy": "device|host|seq",
    "binary_search": "(lower|upper)_bound|binary_search",
    "copy": "copy(_if|_n)?",
    "count": "count(_if)?",
    "device_ptr": "device_ptr|device_pointer_cast",
    "extrema": "(min|max|minmax)_element|min|max",
    "fill": "fill(_n)?",
    "for_each": "for_each(_n)?",
    "functional": "plus|minus|multiplies|greater|less|equal_to|m(ax|in)imum",
    "gather": "gather",
    "host_vector": "host_vector",
    "iterator/constant_iterator": "(make_)?constant_iterator",
    "iterator/counting_iterator": "(make_)?counting_iterator",
    "iterator/transform_iterator": "(make_)?transform_iterator",
    "iterator/zip_iterator": "(make_)?zip_iterator",
    "pair": "(make_)?pair",
    "reduce": "reduce(_by_key)?",
    "remove": "remove(_copy)?(_if)?",
    "scan": "(in|ex)clusive_scan(_by_key)?",
    "sequence": "sequence",
    "sort": "(stable_)?sort(_by_key)?",
    "transform": "transform",
    "tuple": "(make_)?tuple|get|tie",
    "unique": "unique(_by_key)?(_copy)?",
}
_TORCH_1_NAMES = (
    r"AT_(CHECK|WARN|INDEX_ERROR|DISPATCH_ALL_TYPES_AND_HALF)|THC(CeilDiv|RoundUp|State\w*)"
    r"|THCuda(Check|Malloc|Free)|TH(Error|Assert|ArgCheck)"
)
_GLOGS_CHECKS = [
    f"{prefix}CHECK_{test}" for prefix in ("", "D") for test in "EQ NE LE LT GE GT NOTNULL".split()
]
# CUDA 13 has removed these old names of functions that it still has.
_RENAMED_IN_CUDA = {
    "cudaThreadSynchronize": "cudaDeviceSynchronize",
    "cudaThreadExit": "cudaDeviceReset",
    **{
        f"cudaThread{rest}": f"cudaDevice{rest}"
        for rest in ("GetLimit", "SetLimit", "GetCacheConfig", "SetCacheConfig")
    },
}


class SourceFix:
    """The flags for a compile that has failed with one kind of error.

    The pattern `error` is searched in each line from the word "error" on, so it sees no file name.
    `with_torch` limits it to the builds that have torch, or to those that don't.
    """

    def __init__(
        self, error: str, flags: list[str], sentence: str, *, with_torch: bool | None = None
    ) -> None:
        self.error = error
        self.flags = flags
        self.sentence = sentence
        self.with_torch = with_torch


def _undeclared(names: str) -> str:
    """Return the pattern for an error on one of these names, from gcc, clang or nvcc."""
    return rf"""error(?=.*({_UNDECLARED})).*[\u2018'"](std::)?({names})[\u2019'"]"""


def _standard_header(header: str, names: str) -> SourceFix:
    return SourceFix(
        _undeclared(names),
        ["-include", header],
        f"The source uses <{header}> without including it, so that is included first.",
    )


def _thrust_header(header: str, names: str) -> SourceFix:
    return SourceFix(
        rf"(?=error.*\bthrust\b){_undeclared(names)}",
        ["-include", f"thrust/{header}.h"],
        f"The source uses <thrust/{header}.h> without including it, so that is included first.",
    )


# By the tag that a fixed compile gets: the workaround's name, with any detail after a colon.
FIXES = {
    "type-dispatch": SourceFix(
        r"error.*DeprecatedTypeProperties.*ScalarType",
        ["-include", f"{_INCLUDE}/type_dispatch.h"],
        "The source passes x.type() to a dispatch macro, so it gets an overload for that.",
    ),
    "torch-1-names": SourceFix(
        rf"\bTHC?/\w+\.\w+(: No such file|' file not found)|{_undeclared(_TORCH_1_NAMES)}",
        [f"-I{_INCLUDE}/torch_1", "-include", f"{_INCLUDE}/torch_1/names.h"],
        "The source uses names and headers of torch 1, so it gets those in today's terms.",
    ),
    "torch-1-names:checks": SourceFix(
        _undeclared("|".join(_GLOGS_CHECKS)),
        [f"-D{name}=TORCH_{name}" for name in _GLOGS_CHECKS],
        "The source uses CHECK_EQ or the like, so it gets torch's macros of today for those.",
        with_torch=True,
    ),
    "own-atomic-add": SourceFix(
        r'error.*"atomicAdd\(double \*, double\)" has already been defined',
        ["-include", f"{_INCLUDE}/own_atomic_add.h"],
        "The source has an atomicAdd for double, as GPUs before Pascal needed, so that is renamed.",
    ),
    "own-nvtx": SourceFix(
        r'error.*"nvtx3::\w+" is ambiguous',
        ["-DCCCL_DISABLE_NVTX"],
        "The source has a copy of NVTX's C++ header, so CUB is kept from including another.",
    ),
    "no-werror": SourceFix(
        r"error.*\[-Werror[]=,]",
        ["-w"],
        "The source's -Werror meets a warning that is new to it, so its warnings are turned off.",
    ),
    "cxx-standard:17": SourceFix(
        r"error.*requires at least C\+\+1[47]",
        ["-std=c++17"],
        "The source asks for an older C++ than this CUB and Thrust take, so it gets C++17.",
        with_torch=False,
    ),
    "cxx-standard:14": SourceFix(
        r"error.*ISO C\+\+17 does not allow",
        ["-std=c++14"],
        "The source uses what C++17 has removed, so it gets C++14.",
        with_torch=False,
    ),
    "renamed-cuda-calls": SourceFix(
        _undeclared("|".join(_RENAMED_IN_CUDA)),
        [f"-D{old}={new}" for old, new in _RENAMED_IN_CUDA.items()],
        "The source calls cudaThread functions, so it gets the cudaDevice ones that replaced them.",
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
    **{
        f"thrust-headers:{header}": _thrust_header(header, names)
        for header, names in _THRUST_HEADER_FOR_NAMES.items()
    },
}


def for_failure(log: str, *, has_torch: bool) -> dict[str, list[str]]:
    """Return the flags of each fix that fits a failed compile's output, by its tag."""
    errors = [line for line in logs.for_diagnosis(log).splitlines() if "error" in line]
    text = "\n".join(line[line.index("error") :] for line in errors[:_MOST_ERRORS_READ])
    return {
        tag: fix.flags
        for tag, fix in FIXES.items()
        if fix.with_torch in (None, has_torch) and re.search(fix.error, text)
    }


def sentences(tags: Iterable[str]) -> list[tuple[str, str]]:
    """Return the workaround's name and its sentence, for each of these tags that is a fix's."""
    return [(tag.partition(":")[0], FIXES[tag].sentence) for tag in sorted(FIXES.keys() & tags)]
