"""A private toolkit in NVIDIA's usual layout, made of links into a real one that never changes."""

import os
import re
import shutil
from collections.abc import Collection, Sequence
from pathlib import Path

from kernsmith.errors import MachineError
from kernsmith.runtime import process, storage
from kernsmith.runtime.runner import Runner
from kernsmith.toolchain.cuda.toolkits import TARGET, Toolkit

REAL_TOOLS = "real"  # Holds nvcc too, so that a wrapper can take its place in bin/.
CCCL_FOLDERS = ("cub", "thrust", "cuda", "nv")
_STUB_ERROR = 34  # CUDA_ERROR_STUB_LIBRARY


def _link_or_copy(source: str | Path, copy: str | Path) -> None:
    try:
        os.link(os.path.realpath(source), copy)
    except OSError:
        shutil.copy2(source, copy)


def _add_headers(source: Path, include: Path, skip: Collection[str]) -> None:
    # Hard links, not symbolic ones: gcc follows those, and then finds the neighbours over there.
    for entry in source.iterdir():
        copy = include / entry.name
        if entry.name in skip or copy.exists() or not entry.exists():
            continue
        if entry.is_dir():
            shutil.copytree(entry, copy, copy_function=_link_or_copy)
        else:
            _link_or_copy(entry, copy)


def _add_libraries(source: Path, lib: Path) -> None:
    for entry in sorted(source.glob("lib*")):
        for name in (entry.name, re.sub(r"\.so(\.\d+)+$", ".so", entry.name)):
            if not os.path.lexists(lib / name):
                (lib / name).symlink_to(entry)


def assemble(toolkit: Toolkit, home: Path, extras: Sequence[Path] = (), cccl: bool = True) -> None:
    """Lay `toolkit` out in `home`, fill its gaps from `extras`, and leave out CCCL if asked."""
    if toolkit.include.resolve() == Path("/usr/include"):
        raise MachineError(
            f"{toolkit} is spread over /usr, so no private copy of it can be made",
            "Pass --cuda-home with a toolkit in a folder of its own, or another --cuda-version.",
        )
    for folder in ("bin", "include", "lib64/stubs", f"targets/{TARGET}"):
        (home / folder).mkdir(parents=True)
    for tool in (toolkit.home / "bin").iterdir():
        if tool.name in ("nvcc", "nvcc.profile"):  # nvcc takes its toolkit from where it really is.
            _link_or_copy(tool, home / "bin" / tool.name)
        elif re.match(r"_*nv|cu|ptxas|fatbinary|bin2c|crt|tileiras", tool.name):
            (home / "bin" / tool.name).symlink_to(tool)
    shutil.copytree(home / "bin", home / REAL_TOOLS, symlinks=True, copy_function=_link_or_copy)
    (home / "nvvm").symlink_to(toolkit.home / "nvvm")
    (home / "lib").symlink_to("lib64")
    for name in ("include", "lib", "nvvm"):
        (home / "targets" / TARGET / name).symlink_to(f"../../{name}")

    all_cccl = ("cccl", *CCCL_FOLDERS)
    _add_headers(toolkit.include, home / "include", () if cccl else all_cccl)
    _add_libraries(toolkit.lib, home / "lib64")
    _add_libraries(toolkit.lib / "stubs", home / "lib64/stubs")
    for extra in extras:
        _add_headers(extra / "include", home / "include", (*all_cccl, "__init__.py", "__pycache__"))
        _add_libraries(extra / "lib", home / "lib64")


def complete(
    runner: Runner, toolkit: Toolkit, home: Path, cc: Path, sites: Sequence[Path], cccl: bool
) -> None:
    """Make `home` a toolkit with all that torch and CMake look for.

    NVIDIA's wheels in `sites`, which come with torch, bring what a small toolkit lacks.
    """
    extras = [each.parent for site in sites for each in sorted(site.glob("nvidia/*/include"))]
    other_cuda = re.compile(rf"cu(?!{toolkit.version.major})\d+")
    extras = [each for each in extras if not other_cuda.fullmatch(each.name)]
    stamps = [storage.signature(path) for path in (toolkit.nvcc, *(e / "include" for e in extras))]
    key = storage.digest(toolkit.home, toolkit.release, extras, stamps, REAL_TOOLS)

    def lay_out() -> None:
        with runner.stage(f"Lay out a private toolkit in {home}"):
            assemble(toolkit, storage.emptied(home), extras, cccl)
            stub = home / "lib64/stubs/libcuda.so"
            if not stub.exists():
                _build_driver_stub(runner, cc, home / "include/cuda.h", stub)
            (home / "no-driver").mkdir()
            (home / "no-driver/libcuda.so.1").symlink_to(stub)
        storage.stamp(home, key)

    if not storage.is_stamped(home, key):
        runner.do(lay_out)


def _build_driver_stub(runner: Runner, cc: Path, header: Path, stub: Path) -> None:
    """NVIDIA's wheels have no libcuda to link against, so make one from the header's names."""
    functions = sorted(set(re.findall(r"\bcu[A-Z]\w+", header.read_text(errors="replace"))))
    source = stub.with_suffix(".c")
    source.write_text("".join(f"int {name}() {{ return {_STUB_ERROR}; }}\n" for name in functions))
    link = process.program(cc)["-shared", "-fPIC", "-Wl,-soname,libcuda.so.1"]
    runner.run("Build a stub of libcuda", link[source, "-o", stub])
