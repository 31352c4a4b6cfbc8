"""What each of torch's headers declares, kept so that a header is scanned once for all compiles.

An entry's key is the digest of the header's preprocessed text, so it is right for any flags.
"""

import fcntl
from collections.abc import Iterable

from kernsmith.compile.launcher.lean import declarations
from kernsmith.compile.launcher.lean.declarations import Declaration
from kernsmith.compile.launcher.lean.preprocessed import File
from kernsmith.core import fingerprint

_MOST_ENTRIES = 25_000  # A torch has 6,000 headers, and a few come in several forms.

_Plain = tuple[str, str, tuple[str, ...], str, bool]  # A declaration, as marshal can store it.


def declarations_of(files: Iterable[File], path: str) -> dict[File, list[Declaration]]:
    """Return what each file declares. The index at `path`, if that is given, answers and learns."""
    keys = {file: file.digest for file in files}
    known = _read(path)
    if not path:
        known = {key: _scan(file) for file, key in keys.items()}
    elif not known.keys() >= set(keys.values()):
        with open(f"{path}.lock", "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)  # Compiles that start together lack the same headers.
            known = _read(path)
            new = {key: _scan(file) for file, key in keys.items() if key not in known}
            if len(known) > _MOST_ENTRIES:
                known = {key: known[key] for key in keys.values() if key in known}
            known |= new
            if new:
                fingerprint.save(path, {"scanner": _scanner(), "headers": known})
    return {file: list(map(_declaration, known[key])) for file, key in keys.items()}


def _declaration(plain: _Plain) -> Declaration:
    kind, name, namespace, head, has_body = plain
    return Declaration(kind, name, namespace, head, has_body=has_body)


def _scanner() -> str:
    return fingerprint.read_and_digest(declarations.__file__)[1]


def _read(path: str) -> dict[str, list[_Plain]]:
    stored = fingerprint.load(path)
    return stored["headers"] if stored.get("scanner") == _scanner() else {}


def _scan(file: File) -> list[_Plain]:
    found = declarations.scan(file.code)
    return [(each.kind, each.name, each.namespace, each.head, each.has_body) for each in found]
