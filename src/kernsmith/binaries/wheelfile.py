"""A wheel's name and metadata."""

import os
import re
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from kernsmith.arch import Version
from kernsmith.binaries import contents
from kernsmith.errors import CheckError
from kernsmith.python import requirements
from kernsmith.runtime import process, storage
from kernsmith.runtime.runner import Runner

if TYPE_CHECKING:
    from packaging.tags import Tag


@dataclass(frozen=True)
class Wheel:
    path: Path
    name: str
    version: str
    tags: "frozenset[Tag]"
    metadata: bytes
    files: list[str]

    def field(self, name: str) -> list[str]:
        from email.parser import BytesHeaderParser

        return [*map(str, BytesHeaderParser().parsebytes(self.metadata).get_all(name, []))]

    @property
    def requires(self) -> list[str]:
        return [
            each for each in self.field("Requires-Dist") if not re.search(r";.*\bextra\b", each)
        ]

    @property
    def oldest_abi3(self) -> tuple[int, int] | None:
        return min(
            ((3, int(t.interpreter[3:])) for t in self.tags if t.abi == "abi3"), default=None
        )


def read(path: Path) -> Wheel:
    from packaging.utils import InvalidWheelFilename, parse_wheel_filename

    try:
        name, version, _, tags = parse_wheel_filename(path.name)
    except InvalidWheelFilename as error:
        raise CheckError(
            f"{path} is not named like a wheel: {error}", "Restore its name."
        ) from None
    with contents.open_wheel(path) as wheel:
        files = wheel.namelist()
        if not (found := [f for f in files if re.fullmatch(r"[^/]+\.dist-info/METADATA", f)]):
            raise CheckError(f"{path} has no METADATA", "Build or download it again.")
        return Wheel(path, name, str(version), tags, wheel.read(found[0]), files)


def amended(metadata: str, version: str, torch: Version | None, more: list[str]) -> str:
    """With this version, `more` requirements, and `torch` in place of any other torch."""
    head, gap, body = metadata.replace("\r\n", "\n").partition("\n\n")
    lines = []
    for line in head.rstrip("\n").split("\n"):
        key, _, value = line.partition(":")
        is_torch = key == "Requires-Dist" and requirements.is_torch(value) and "extra" not in value
        if not (torch and is_torch):
            lines.append(f"Version: {version}" if key == "Version" else line)
    lines += [f"Requires-Dist: {each}" for each in [*more, *[f"torch=={torch}.*"] * bool(torch)]]
    return "\n".join(lines) + (gap or "\n") + body


def amend(
    runner: Runner, wheel: Wheel, folder: Path, version: str, torch: Version | None, more: list[str]
) -> Path:
    """A copy in `folder` with amended metadata."""
    tool = process.program(sys.executable)["-m", "wheel"]
    with runner.stage(f"Amend the metadata of {wheel.path.name}"):
        runner.run("Unpack", tool["unpack", "--dest", storage.emptied(folder), wheel.path])
        [info] = folder.glob("*/*.dist-info")
        text = amended(wheel.metadata.decode(errors="surrogateescape"), version, torch, more)
        storage.write(info / "METADATA", text)
        for each in (*info.parent.glob("*.data"), info):
            each.rename(each.with_name(f"{each.name.partition('-')[0]}-{version}{each.suffix}"))
        runner.run(
            "Pack", tool["pack", "--dest-dir", folder, info.parent].with_env(**steady_time())
        )
        storage.remove(info.parent)
    return next(folder.glob("*.whl"))


def steady_time() -> dict[str, str]:
    """Under this, a wheel's files have no time stamp of their own."""
    return {"SOURCE_DATE_EPOCH": os.environ.get("SOURCE_DATE_EPOCH") or "315532800"}
