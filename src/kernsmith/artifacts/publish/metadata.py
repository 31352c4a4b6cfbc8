"""Make a wheel's name and metadata tell the truth about it."""

import os
import re
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from kernsmith.artifacts import record
from kernsmith.artifacts.binaries import contents, wheelfile
from kernsmith.artifacts.binaries.binary import Binary
from kernsmith.artifacts.record import BuildRecord
from kernsmith.core.arch import Version
from kernsmith.core.runtime import archives, process, storage
from kernsmith.toolchain.base import Toolchain
from kernsmith.toolchain.environment import BuildEnvironment
from kernsmith.toolchain.python import requirements


@dataclass(frozen=True)
class Amendments:
    """What to change in a wheel, beyond its requirement on torch."""

    local_version: str = ""
    requires: Sequence[str] = ()
    record: BuildRecord | None = None
    edit: Callable[[Path], None] | None = None  # Changes the files of the unpacked wheel.


def steady_time() -> dict[str, str]:
    """Return the variable under which a wheel's files have no time stamp of their own."""
    return {"SOURCE_DATE_EPOCH": os.environ.get("SOURCE_DATE_EPOCH") or "315532800"}


def gpu_label(tools: Toolchain) -> str:
    """Name a toolchain as indexes do, such as cu130 or rocm6.2."""
    if tools.cuda:
        return f"cu{tools.cuda.major}{tools.cuda.minor}"
    return "rocm" + ".".join(re.findall(r"\d+", tools.version)[:2])


def local_version(environment: BuildEnvironment) -> str:
    """Return the local part of a version, such as cu130torch2.16."""
    label = gpu_label(environment.toolchain)
    return f"{label}torch{environment.torch.release}" if environment.torch else label


def amended(metadata: str, version: str, torch: Version | None, more: Sequence[str]) -> str:
    """Return METADATA with this version, `more` requirements, and `torch` in place of any other."""
    head, gap, body = metadata.replace("\r\n", "\n").partition("\n\n")
    lines = []
    for line in head.rstrip("\n").split("\n"):
        key, _, value = line.partition(":")
        is_torch = key == "Requires-Dist" and requirements.is_torch(value) and "extra" not in value
        if key == "Version":
            lines.append(f"Version: {version}")
        elif not (torch and is_torch):
            lines.append(line)
    lines += [f"Requires-Dist: {requirement}" for requirement in more]
    if torch:
        lines.append(f"Requires-Dist: torch=={torch}.*")
    return "\n".join(lines) + (gap or "\n") + body


def amend(environment: BuildEnvironment, built: Path, amendments: Amendments) -> Path:
    """Return the wheel, or an amended copy. One that calls torch's C++ is pinned to this torch."""
    wheel = wheelfile.read(built)
    has_libraries = any(re.search(r"\.so(\.|$)", name) for name in wheel.files)
    libraries = contents.inspect(built) if has_libraries else []
    torch = environment.torch or (environment.python and environment.python.torch)
    calls_torch = any(library.elf.calls_torch for library in libraries)
    pin = torch.release if torch and calls_torch else None
    more = [*amendments.requires, *_undeclared(wheel, libraries, pin)]
    version = wheel.version
    if amendments.local_version not in version:
        version += ("." if "+" in version else "+") + amendments.local_version
    if not (pin or more or amendments.record or amendments.edit) and version == wheel.version:
        return built

    runner = environment.runner
    folder = storage.emptied(environment.work / "finished" / built.name)
    tool = process.program(sys.executable)["-m", "wheel"]
    with runner.section(f"Amend the metadata of {built.name}"), runner.console.mode(hushed=True):
        _unpack(built, folder / "unpacked")
        [info] = folder.glob("*/*.dist-info")
        text = wheel.metadata.text.decode(errors="surrogateescape")
        storage.write(info / "METADATA", amended(text, version, pin, more))
        if amendments.record:
            storage.write(info / record.FILE_NAME, amendments.record.dumps())
        if amendments.edit:
            amendments.edit(info.parent)
        for versioned in (*info.parent.glob("*.data"), info):
            name = versioned.name.partition("-")[0]
            versioned.rename(versioned.with_name(f"{name}-{version}{versioned.suffix}"))
        runner.run(
            "Pack", tool["pack", "--dest-dir", folder, info.parent].with_env(**steady_time())
        )
        storage.remove(info.parent)
    return next(folder.glob("*.whl"))


def _unpack(wheel: Path, folder: Path) -> None:
    """Unlike `wheel unpack`, this takes a RECORD without hashes, as installers do."""
    with archives.open_zip(wheel) as archive:
        for member in archive.infolist():
            path = archive.extract(member, folder)
            if mode := member.external_attr >> 16 & 0o777:
                os.chmod(path, mode)


def _undeclared(wheel: wheelfile.Wheel, libraries: list[Binary], pin: Version | None) -> list[str]:
    """Return what a wheel needs because of torch, and may not say."""
    if pin:
        # torch's extension builder imports setuptools, which not every torch requires.
        sources = wheel.python_sources().values()
        return (
            ["setuptools"] if any(b"torch.utils.cpp_extension" in text for text in sources) else []
        )
    links_torch = any(library.elf.links_torch for library in libraries)
    declares_torch = any(map(requirements.is_torch, wheel.metadata.requires))
    return ["torch"] if links_torch and not declares_torch else []
