"""A static package index for each pair of CUDA and torch, as PEP 503 and PEP 658 lay it out."""

import hashlib
import re
import shutil
from collections.abc import Iterable, Sequence
from html import escape
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote

from kernsmith.binaries import wheelfile
from kernsmith.binaries.wheelfile import Wheel
from kernsmith.errors import CheckError, SettingError
from kernsmith.python.requirements import pinned_torch
from kernsmith.runtime import storage

MARKER = ".kernsmith-index"


class Pair(NamedTuple):
    """An empty half fits any."""

    gpu: str = ""  # Such as cu130.
    torch: str = ""

    @classmethod
    def parse(cls, text: str) -> "Pair":
        gpu, torch = re.search(r"cu\d{2,3}|rocm\d+\.\d+", text), re.search(r"torch(\d+\.\d+)", text)
        return cls(gpu[0] if gpu else "", torch[1] if torch else "")

    def __str__(self) -> str:
        return "-".join(filter(None, [self.gpu, self.torch and f"torch{self.torch}"])) or "any"

    def takes(self, other: "Pair") -> bool:
        return all(theirs in ("", ours) for ours, theirs in zip(self, other, strict=True))


def _build_of(wheel: Wheel) -> tuple[Pair, tuple[int, ...]]:
    """From its version, else the report beside it, else its pin. And the Python that built it."""
    stated = Pair.parse(wheel.version.partition("+")[2])
    gpu, torch, python = stated.gpu, stated.torch or pinned_torch(wheel.requires), ""
    report = storage.read_json(wheel.path.with_name("report.json"))
    if any(Path(each["path"]).name == wheel.path.name for each in report.get("artifacts", [])):
        settings, python = report["settings"], report["toolchain"].get("python", "")
        if report["toolchain"]["kind"] == "nvcc":
            gpu = gpu or "cu" + settings["cuda_version"]["value"].replace(".", "")
        if settings["torch"]["source"].startswith("--"):
            torch = torch or settings["torch"]["value"]
    return Pair(gpu, torch), tuple(map(int, re.findall(r"\d+", python)))


def add(folder: Path, paths: Sequence[Path]) -> list[Path]:
    """Copy wheels into the index, or none of them if any clashes. Returns the new ones."""
    if folder.exists() and any(folder.iterdir()) and not (folder / MARKER).exists():
        raise SettingError(
            f"{folder} holds files that are no index of kernsmith's", "Name an empty folder."
        )
    wheels = [(*_build_of(wheel), wheel) for wheel in map(wheelfile.read, paths)]
    wheels.sort(key=lambda each: each[1])
    new: dict[Path, tuple[Path, tuple[int, ...]]] = {}
    for pair, python, wheel in wheels:
        place = folder / "files" / str(pair) / wheel.path.name
        earlier, earlier_python = new.get(place, (place, python))
        # Each Python of a matrix builds the same abi3 wheel. The oldest one's serves them all.
        is_rival = earlier.exists() and earlier_python == python
        if is_rival and storage.sha256(earlier) != storage.sha256(wheel.path):
            raise CheckError(
                f"{wheel.path} has the name of {earlier}, but other bytes",
                "Give it a new version: those who have installed the other would never get it.",
            )
        new.setdefault(place, (wheel.path, python))
    storage.write(folder / MARKER, "")
    added = [place for place in new if not place.exists()]
    for place in added:
        with storage.replacing(place) as partial:
            shutil.copyfile(new[place][0], partial)
    return added


def _page(path: Path, title: str, lines: Iterable[str]) -> None:
    head = '<meta charset="utf-8"><meta name="pypi:repository-version" content="1.0">'
    head += f"<title>{escape(title)}</title>"
    page = ["<!DOCTYPE html>", f"<html><head>{head}</head><body>", *lines, "</body></html>\n"]
    storage.write(path / "index.html", "\n".join(page))


def _link(href: str, text: str, attributes: dict[str, str] | None = None) -> str:
    more = "".join(f' {name}="{escape(value)}"' for name, value in (attributes or {}).items())
    return f'<a href="{escape(href)}"{more}>{escape(text)}</a><br>'


def _wheel_link(wheel: Wheel) -> str:
    wheel.path.with_name(f"{wheel.path.name}.metadata").write_bytes(wheel.metadata)
    digest = f"sha256={hashlib.sha256(wheel.metadata).hexdigest()}"
    attributes = dict.fromkeys(("data-core-metadata", "data-dist-info-metadata"), digest)
    for pythons in wheel.field("Requires-Python"):
        attributes["data-requires-python"] = pythons
    href = f"../../files/{quote(wheel.path.parent.name)}/{quote(wheel.path.name)}"
    return _link(f"{href}#sha256={storage.sha256(wheel.path)}", wheel.path.name, attributes)


def write_pages(folder: Path, base_url: str) -> dict[str, str]:
    """From all the wheels that it holds. Returns the install line of each index."""
    from packaging.version import Version

    wheels = [wheelfile.read(path) for path in sorted(folder.glob("files/*/*.whl"))]
    links = {wheel.path: _wheel_link(wheel) for wheel in wheels}
    pairs = {wheel.path: Pair.parse(wheel.path.parent.name) for wheel in wheels}
    commands, front = {}, ["<h1>Wheels</h1>"]
    for pair in sorted(set(pairs.values())):
        # Of two wheels with one name, the one that was built for more of this pair comes last.
        fitting = [wheel for wheel in wheels if pair.takes(pairs[wheel.path])]
        projects: dict[str, dict[str, Wheel]] = {}
        for wheel in sorted(fitting, key=lambda each: (each.name, len(str(pairs[each.path])))):
            projects.setdefault(wheel.name, {})[wheel.path.name] = wheel
        for name, files in projects.items():
            _page(folder / str(pair) / name, name, (links[wheel.path] for wheel in files.values()))
        _page(folder / str(pair), str(pair), (_link(f"{quote(name)}/", name) for name in projects))
        newest = (
            f"{name}=={max(Version(w.version) for w in files.values())}"
            for name, files in projects.items()
        )
        line = f"pip install --extra-index-url {base_url.rstrip('/')}/{pair}/ {' '.join(newest)}"
        commands[str(pair)] = line
        front += [f"<h2>{_link(f'{pair}/', str(pair))}</h2>", f"<pre>{escape(line)}</pre>"]
    _page(folder, "Wheels", front)
    return commands
