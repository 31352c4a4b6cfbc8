"""Load one of the EX engine's factors as its registry does, and print what that says it is."""

import ctypes
import os
import sys


class Factor(ctypes.Structure):
    """ex_factor_t."""

    _fields_ = (
        ("factor_id", ctypes.c_int),
        ("name", ctypes.c_char_p),
        ("version", ctypes.c_char_p),
        ("tuning", ctypes.c_int * 6),
        ("kernel", ctypes.c_void_p),
        ("kernel_fallback", ctypes.c_void_p),
    )


def describe(path: str) -> str:
    """Return a word, and after it any detail."""
    try:
        get_factor = ctypes.CDLL(path).ex_get_factor
    except (OSError, AttributeError) as error:
        return f"unloadable {error}"
    get_factor.restype = ctypes.POINTER(Factor)
    # An ex_hardware_t that a factor can divide by: the engine's first GPU, the BI-V100.
    hardware = (ctypes.c_int * 64)(7, 0, 16, 2048, 48 << 10, 6 << 20, 4096)
    factor = get_factor(hardware)
    if not factor:
        return "null"
    if not (factor.contents.kernel or factor.contents.kernel_fallback):
        return "empty"
    return f"factor {factor.contents.factor_id}"


print(f"\n{describe(sys.argv[1])}", flush=True)
os._exit(0)  # What the library prints as it unloads would follow the answer.
