"""The few things that kernsmith must know of a requirements file. uv reads all the rest.

Its indexes also serve the build requirements, and they replace pip's settings as they do for pip.
"""

import codecs
import os
import re
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import urljoin

from kernsmith.core import limits
from kernsmith.core.runtime import archives
from kernsmith.core.settings.indexes import as_url, local_path
from kernsmith.sources import archive
from kernsmith.toolchain.tools.uv import Uv

_LONG_NAMES = {"-r": "requirement", "-c": "constraint", "-i": "index-url", "-f": "find-links"}
_OPTION = re.compile(r"""\s*(?:(-[rcif])|--([a-z-]+))[\s=]*["']?(.*?)["']?\s*$""")
_LISTS = ("extra-index-url", "find-links")
_SWITCHES = ("no-index", "prefer-binary")
# As in tiny==1.0+cu130torch2.16, which pip freeze shows of a wheel that kernsmith has built.
_PIN_WITH_GPU = re.compile(r"\s*([\w.-]+)==([\w.]+)\+((?:cu|rocm)[\w.]+)")


@dataclass
class FileOptions:
    """What some files say, and those that they include."""

    settings: dict[str, str] = field(default_factory=dict)  # As pip's are named.
    # By package: its public version, and the local part.
    local_pins: dict[str, tuple[str, str]] = field(default_factory=dict)
    urls_with_logins: list[str] = field(default_factory=list)
    archives: list[str] = field(default_factory=list)  # The URLs of the named wheels and sdists.
    _seen: set[str] = field(default_factory=set)
    _depth: int = 0

    def read(self, uv: Uv, url: str) -> None:
        """Add a file. What is wrong with it is left for uv to say."""
        if url in self._seen or url.endswith(".toml"):
            return
        self._seen.add(url)
        if self._depth > limits.NESTING:
            raise limits.too_deep(url)
        self._depth += 1
        self.read_text(uv, url, _text_at(uv, url))
        self._depth -= 1

    def read_text(self, uv: Uv, url: str, text: str) -> None:
        """Add some lines, as if they were the file at that URL."""
        for line in logical_lines(text):
            self._note_requirement(line)
            if place := archive_in(line):
                self.archives.append(as_url(place, uv.folder))
            if found := _OPTION.match(line):
                self._add(uv, url, _LONG_NAMES.get(found[1]) or found[2], found[3])

    def _note_requirement(self, line: str) -> None:
        """Note a requirement's login, and its local version if that names a GPU toolkit."""
        self.urls_with_logins += re.findall(r"https?://[^/\s]+@\S+", line)
        if pin := _PIN_WITH_GPU.match(line):
            self.local_pins[pin[1]] = pin[2], pin[3]

    def _add(self, uv: Uv, url: str, name: str, value: str) -> None:
        if name in ("requirement", "constraint"):
            self.read(uv, _beside(url, value))
        elif name in _SWITCHES:
            self.settings[name] = "1"
        elif name in (*_LISTS, "index-url"):
            place = _beside(url, value)
            if place.startswith("file:") and not local_path(place).exists():
                place = as_url(value, uv.folder)
            earlier = self.settings.get(name, "") if name in _LISTS else ""
            self.settings[name] = f"{earlier} {place}".strip()


def archive_in(line: str) -> str:
    """Return the path or the URL of the wheel or the sdist that a line names, or ""."""
    place = re.sub(r"^[\w.-]+\s*(\[[^]]*\])?\s*@\s*", "", line.strip())
    place = re.split(r";\s|\s(?:;|--)|#|\[[^]/]*\](?=\s|$)", place)[0].strip()
    is_archive = place.partition("?")[0].endswith((".whl", *archives.SDIST_SUFFIXES))
    return place if is_archive and not place.startswith(("-", "git+")) else ""


def _beside(url: str, text: str) -> str:
    return as_url(text, local_path(url).parent) if url.startswith("file:") else urljoin(url, text)


def _text_at(uv: Uv, url: str) -> str:
    if url.startswith("file:"):
        path = local_path(url)
        content = limits.read_metadata(path) if path.is_file() else b""
    else:
        with tempfile.NamedTemporaryFile() as copy:
            archive.download(uv, url, Path(copy.name), limits.METADATA_BYTES)
            content = copy.read()
    is_powershells = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    return content.decode("utf-16" if is_powershells else "utf-8-sig", errors="replace")


def logical_lines(text: str) -> list[str]:
    """Return each line: continued, without its comment, with ${NAME} filled in."""
    text = re.sub(r"(?m)(^|[ \t])#.*", "", text.replace("\r\n", "\n")).replace("\\\n", "")
    text = re.sub(r"\$\{(\w+)\}", lambda name: os.environ.get(name[1], name[0]), text)
    return text.splitlines()
