"""Read a package's core metadata: a wheel's METADATA, or an sdist's PKG-INFO."""

import re
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from kernsmith.core import limits
from kernsmith.core.runtime import archives

if TYPE_CHECKING:
    from email.message import Message


@dataclass(frozen=True)
class Metadata:
    """A package's core metadata. A field that is absent reads as empty."""

    text: bytes

    @classmethod
    def of_wheel(cls, wheel: Path) -> "Metadata":
        """Read a wheel's METADATA. A damaged wheel gives one with no fields."""
        with suppress(archives.DamagedArchive), archives.open_zip(wheel) as archive:
            for name in archive.namelist():
                if re.fullmatch(r"[^/]+\.dist-info/METADATA", name):
                    return cls(archive.read(name))
        return cls(b"")

    @classmethod
    def of_sdist(cls, folder: Path) -> "Metadata":
        """Read an unpacked sdist's PKG-INFO. Any other folder gives one with no fields."""
        path = folder / "PKG-INFO"
        return cls(limits.read_metadata(path) if path.is_file() else b"")

    @cached_property
    def _fields(self) -> "Message":
        from email.parser import HeaderParser

        head = re.split(rb"\r?\n\r?\n", self.text, maxsplit=1)[0]  # The rest is a README.
        return HeaderParser().parsestr(head.decode(errors="replace"))

    def all(self, name: str) -> list[str]:
        """Return each value of a field."""
        return [str(value) for value in self._fields.get_all(name, [])]

    def get(self, name: str) -> str:
        """Return a field's value, or ""."""
        return str(self._fields.get(name, ""))

    @property
    def requires(self) -> list[str]:
        """The requirements that hold without any extra."""
        return [text for text in self.all("Requires-Dist") if not re.search(r";.*\bextra\b", text)]

    @property
    def repository(self) -> str:
        """The address that is most likely the project's source, or ""."""
        links = [*self.all("Project-URL"), *self.all("Home-page"), *self.all("Download-URL")]
        links.sort(key=lambda link: not re.search("source|repo|code|git", link, re.I))
        addresses = re.findall(r"https?://\S+", " ".join(links))
        return addresses[0] if addresses else ""
