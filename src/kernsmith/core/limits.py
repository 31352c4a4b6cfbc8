"""The limits on what kernsmith reads. Each lies far above what real projects bring.

For scale: torch unpacks to under 2 GiB in some 12,000 files, at less than three times its wheel.
"""

from pathlib import Path

from kernsmith.core.errors import SettingError

MIB = 1 << 20
GIB = 1 << 30

UNPACKED_BYTES = 32 * GIB  # Of one wheel or sdist.
UNPACKED_FILES = 1_000_000
# Past ANY_RATIO_BYTES, an archive may grow only so many times. A tar has no table of contents,
# so without this, finding out that a small one is too large would take minutes.
UNPACKED_RATIO = 100
ANY_RATIO_BYTES = 2 * GIB
METADATA_BYTES = 32 * MIB  # Of one file that is read whole: METADATA, pyproject.toml and the like.
# Of an archive's folders, TOML's arrays and tables, `depends`, `extends`, and requirements files.
NESTING = 100


def size_in_words(size: int) -> str:
    """Write a number of bytes in GiB or MiB."""
    return f"{size / GIB:.3g} GiB" if size >= GIB else f"{size / MIB:.4g} MiB"


def check_metadata_size(name: object, size: int) -> None:
    """Refuse a file that is too large to be read whole."""
    if size > METADATA_BYTES:
        raise SettingError(
            f"{name} has {size_in_words(size)}; "
            f"the limit for such a file is {size_in_words(METADATA_BYTES)}",
            "Check that it is the file that you mean. No real one is that large.",
        )


def read_metadata(path: Path) -> bytes:
    """Return the bytes of a file of settings or metadata, unless it is too large."""
    check_metadata_size(path, path.stat().st_size)
    return path.read_bytes()


def too_deep(what: object) -> SettingError:
    """Return the error for something that is nested past the limit."""
    return SettingError(
        f"{what} is nested too deeply; the limit is {NESTING} levels", "Flatten it."
    )
