"""Keep the wheels of a static package index, and the manifest that its pages are written from."""

import hashlib
import html
import os
import re
import shutil
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

from kernsmith.artifacts.binaries import contents, wheelfile
from kernsmith.artifacts.binaries.wheelfile import Wheel
from kernsmith.artifacts.record import BuildRecord
from kernsmith.core.errors import CheckError, SettingError
from kernsmith.core.runtime import storage
from kernsmith.toolchain.python import requirements

MARKER = ".kernsmith-index"
_MANIFEST = "manifest.json"
_FORMAT = 2  # Format 1 had no manifest: its wheels were its only record.


class Variant(NamedTuple):
    """The CUDA and the torch that a wheel is for. An empty half fits any."""

    gpu: str = ""  # Such as cu130.
    torch: str = ""

    @classmethod
    def parse(cls, text: str) -> "Variant":
        """Read a local version or a folder's name. kernsmith's part comes last, so the last wins."""
        gpus = re.findall(r"cu\d{2,3}|rocm\d+\.\d+", text)
        torches = re.findall(r"torch(\d+\.\d+)", text)
        return cls(gpus[-1] if gpus else "", torches[-1] if torches else "")

    def __str__(self) -> str:
        return "-".join(filter(None, [self.gpu, self.torch and f"torch{self.torch}"])) or "any"

    def takes(self, other: "Variant") -> bool:
        """Tell whether a wheel for `other` works with this stack."""
        return other.gpu in ("", self.gpu) and other.torch in ("", self.torch)


@dataclass(frozen=True)
class IndexedWheel:
    """All that the pages say of one wheel."""

    path: str  # From the index's folder.
    stack: str
    project: str
    version: str
    archs: str  # Such as sm89_sm90a.
    sha256: str
    metadata_sha256: str
    requires_python: str

    @property
    def file_name(self) -> str:
        """The name that an installer sees."""
        return os.path.basename(self.path)


@dataclass
class IndexManifest:
    """The wheels that an index folder holds, as its manifest.json lists them."""

    folder: Path
    base_url: str = ""
    wheels: list[IndexedWheel] = field(default_factory=list)

    @classmethod
    def open(cls, folder: Path) -> "IndexManifest":
        """Read an index's manifest. Without one, make it from the wheels that are there."""
        if any(folder.iterdir()) and not (folder / MARKER).exists():
            problem = f"{folder} holds files that are no index of kernsmith's"
            raise SettingError(problem, "Name an empty folder.")
        stored = storage.read_json(folder / _MANIFEST)
        if stored.get("format", _FORMAT) > _FORMAT:
            raise SettingError(f"{folder} was written by a newer kernsmith", "Update kernsmith.")
        wheels = [IndexedWheel(**entry) for entry in stored.get("wheels", [])]
        wheels = [wheel for wheel in wheels if (folder / wheel.path).is_file()]
        known = {folder / wheel.path for wheel in wheels}
        for path in sorted(set(folder.glob("files/*/**/*.whl")) - known):
            place = path.relative_to(folder)
            wheel = wheelfile.read(path)
            wheels.append(_describe(wheel, Variant.parse(place.parts[1]), str(place)))
        return cls(folder, stored.get("base_url") or _url_on_front_page(folder), wheels)

    def save(self) -> None:
        wheels = [asdict(wheel) for wheel in self.wheels]
        stored = {"format": _FORMAT, "base_url": self.base_url, "wheels": wheels}
        storage.write_json(self.folder / _MANIFEST, stored)

    def add(self, paths: Sequence[Path]) -> list[IndexedWheel]:
        """Copy wheels in, or none of them if any is damaged or clashes. Return the new ones."""
        origins = [_NewWheel.of(wheelfile.read(path)) for path in paths]
        new: dict[IndexedWheel, _NewWheel] = {}
        # Each Python of a matrix builds the same abi3 wheel. The oldest one's serves them all.
        for origin in sorted(origins, key=lambda origin: origin.python):
            entry = self._place(origin, new)
            if entry:
                origin.wheel.check_whole()
                new[entry] = origin
        storage.write(self.folder / MARKER, "")
        for entry, origin in new.items():
            place = self.folder / entry.path
            with storage.replacing(place) as partial:
                shutil.copyfile(origin.wheel.path, partial)
            place.with_name(f"{place.name}.metadata").write_bytes(origin.wheel.metadata.text)
        self.wheels += new
        return list(new)

    def _place(
        self, origin: "_NewWheel", new: dict[IndexedWheel, "_NewWheel"]
    ) -> IndexedWheel | None:
        """Return the entry for a wheel, or None if the index has it already."""
        wheel = origin.wheel
        namesakes = [
            other
            for other in (*self.wheels, *new)
            if (other.stack, other.file_name) == (str(origin.stack), wheel.path.name)
        ]
        if namesakes and storage.sha256(wheel.path) in (other.sha256 for other in namesakes):
            return None
        entry = _describe(wheel, origin.stack, f"files/{origin.stack}/{wheel.path.name}")
        for other in namesakes:
            if other.archs != entry.archs:
                continue
            if other in new and new[other].python != origin.python:
                return None
            earlier = new[other].wheel.path if other in new else self.folder / other.path
            raise CheckError(
                f"{wheel.path} has the name and the archs of {earlier}, but other bytes",
                "Give it a new version: those who have installed the other would never get it.",
            )
        if namesakes:
            return replace(entry, path=f"files/{origin.stack}/{entry.archs}/{wheel.path.name}")
        return entry


def _url_on_front_page(folder: Path) -> str:
    page = folder / "index.html"
    text = page.read_text(errors="replace") if page.exists() else ""
    stated = re.search(r"--extra-index-url (\S+)/[^/\s]+/ ", text)
    return html.unescape(stated[1]) if stated else ""


def _describe(wheel: Wheel, stack: Variant, path: str) -> IndexedWheel:
    codes = contents.codes(contents.inspect(wheel.path))
    names = [re.sub(r"[^a-z0-9]", "", code.replace("compute", "ptx")) for code in codes]
    return IndexedWheel(
        path=path,
        stack=str(stack),
        project=wheel.name,
        version=wheel.version,
        archs="_".join(names) or "cpu",
        sha256=storage.sha256(wheel.path),
        metadata_sha256=hashlib.sha256(wheel.metadata.text).hexdigest(),
        requires_python=wheel.metadata.get("Requires-Python"),
    )


@dataclass(frozen=True)
class _NewWheel:
    """A wheel to add, with what it was built for."""

    wheel: Wheel
    stack: Variant
    python: tuple[int, ...] = ()  # The one that built it, if a report says.

    @classmethod
    def of(cls, wheel: Wheel) -> "_NewWheel":
        """Go by its record, else by the report beside it, else by its version and its pin."""
        record = BuildRecord.of(wheel) or BuildRecord()
        reported, python = _from_report(wheel.path)
        stated = Variant.parse(wheel.version.partition("+")[2])
        pinned = requirements.pinned_torch(wheel.metadata.requires)
        gpu = record.gpu or reported.gpu or stated.gpu
        torch = stated.torch or pinned or reported.torch
        # The stack names a folder, and these texts are anybody's.
        return cls(
            wheel, Variant(Variant.parse(gpu).gpu, Variant.parse(f"torch{torch}").torch), python
        )


def _from_report(wheel: Path) -> tuple[Variant, tuple[int, ...]]:
    """Return the stack and the Python in kernsmith's report on this wheel, if one lies beside it."""
    report = storage.read_json(wheel.with_name("report.json"))
    try:
        if all(Path(artifact["path"]).name != wheel.name for artifact in report["artifacts"]):
            return Variant(), ()
        settings = report["settings"]
        gpu = torch = ""
        if report["toolchain"]["kind"] == "nvcc":
            gpu = "cu" + settings["cuda_version"]["value"].replace(".", "")
        if settings["torch"]["source"].startswith("--"):
            torch = settings["torch"]["value"]
        python = re.findall(r"\d+", report["toolchain"].get("python", ""))
    except (KeyError, TypeError, AttributeError):  # It is another tool's.
        return Variant(), ()
    return Variant(gpu, torch), tuple(map(int, python))
