"""Have a build use the versions that its wheel will be installed beside."""

from collections.abc import Sequence
from pathlib import Path

from kernsmith.toolchain.python import direct_url, requirements
from kernsmith.toolchain.python.installed import packages_in

# Nothing is built against these, and the copy that came with a virtualenv may be years old.
_NOT_PINNED = ("torch", "setuptools", "wheel", "packaging", "pip", "cmake", "ninja")


def pins(needs: Sequence[str], sites: Sequence[str]) -> list[str]:
    """Return a requirement for each package in `sites` that the build needs, and that suits it."""
    installed = packages_in(sites)
    parsed = [(requirements.name_of(text), requirements.parse(text)) for text in needs]
    found = []
    for name in sorted({name for name, _ in parsed} & installed.keys() - {*_NOT_PINNED}):
        package = installed[name]
        version = package.version.partition("+")[0]
        bounds = [need for other, need in parsed if other == name]
        if any(need.url or not requirements.allows(need, version) for need in bounds):
            continue
        wheel = Path(package.origin.get("wheel", ""))
        if wheel.is_file():
            found.append(f"{name} @ {wheel.as_uri()}")
        elif not package.stub_key and not direct_url.read(package.info)[0]:
            found.append(f"{name}=={version}")
    return found


def with_installed_numpy(needs: Sequence[str], sites: Sequence[str]) -> list[str]:
    """Replace oldest-supported-numpy, whose NumPy 1 makes modules that NumPy 2 won't import."""
    has_numpy = "numpy" in packages_in(sites)
    is_oldest = [requirements.name_of(text) == "oldest-supported-numpy" for text in needs]
    return [
        "numpy" if has_numpy and old else text for text, old in zip(needs, is_oldest, strict=True)
    ]
