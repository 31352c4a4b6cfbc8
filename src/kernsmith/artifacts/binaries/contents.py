"""Find the binaries inside a file, a wheel or a folder."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from kernsmith.artifacts.binaries import binary
from kernsmith.artifacts.binaries.binary import Binary
from kernsmith.core.errors import CheckError
from kernsmith.core.runtime import archives


def inspect(path: Path) -> list[Binary]:
    """Read every binary in a file, a wheel or a folder."""
    if path.is_dir():
        binaries = []
        for file in sorted(path.rglob("*")):
            if file.is_file() and not file.is_symlink():
                binaries += _inspect_file(file, str(file.relative_to(path)))
        return binaries
    if not path.is_file():
        raise CheckError(f"{path} is not a file or a folder", "Name a .so, a wheel or a folder.")
    binaries = _inspect_file(path, "")
    if not binaries and path.suffix != ".whl":
        raise CheckError(f"{path} is neither a binary nor a wheel", "Name a .so, .a, .o or .whl.")
    return binaries


def _inspect_file(path: Path, name: str) -> list[Binary]:
    if path.suffix != ".whl":
        with path.open("rb") as file:
            return [binary.read(path, name)] if binary.is_binary(file.read(8)) else []
    import tempfile

    inside = []
    with tempfile.TemporaryDirectory() as scratch:
        for member in unpack_binaries(path, Path(scratch)):
            inside.append(binary.read(Path(scratch, member), f"{name}/{member}".lstrip("/")))
            Path(scratch, member).unlink()
    return inside


def unpack_binaries(path: Path, folder: Path) -> Iterator[str]:
    """Put a wheel's binaries in `folder`, one by one, and yield the name of each."""
    with archives.open_zip(path) as wheel:
        for member in wheel.infolist():
            with wheel.open(member) as packed:
                is_binary = binary.is_binary(packed.read(8))
            if is_binary:
                wheel.extract(member, folder)
                yield member.filename


def codes(binaries: Sequence[Binary]) -> list[str]:
    """Return the codes of all their kernels or, with no kernel, what they were compiled for."""
    held = [code for library in binaries for code in library.codes]
    held = held or [code for library in binaries for code in library.compiled_for]
    return list(dict.fromkeys(held))
