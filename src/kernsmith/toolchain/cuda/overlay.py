"""A private toolkit in NVIDIA's usual layout, made of links into a real one that never changes."""

import os
import re
import shutil
from collections.abc import Collection, Sequence
from pathlib import Path

from kernsmith.core import fingerprint
from kernsmith.core.errors import MachineError
from kernsmith.core.fingerprint import Memo
from kernsmith.core.runtime import process, storage
from kernsmith.core.runtime.runner import Runner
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
                (lib / name).symlink_to(source.resolve() / entry.name)


def assemble(toolkit: Toolkit, home: Path, extras: Sequence[Path] = ()) -> None:
    """Lay `toolkit` out in `home`, and fill its gaps from the include/ and lib/ of `extras`."""
    if not toolkit.has_own_folder:
        raise MachineError(
            f"{toolkit} is spread over /usr, so no private copy of it can be made",
            "Pass --cuda-home with a toolkit in a folder of its own, or another --cuda-version.",
        )
    for folder in ("bin", "include", "lib64/stubs", f"targets/{TARGET}"):
        (home / folder).mkdir(parents=True)
    _add_tools(toolkit, home)
    (home / "lib").symlink_to("lib64")
    (home / "version.txt").write_text(f"CUDA Version {toolkit.label}\n")  # As before CUDA 11.1.
    for name in ("include", "lib", "nvvm"):
        (home / "targets" / TARGET / name).symlink_to(f"../../{name}")

    all_cccl = ("cccl", *CCCL_FOLDERS)
    _add_headers(toolkit.include, home / "include", ())
    _add_libraries(toolkit.lib, home / "lib64")
    _add_libraries(toolkit.lib / "stubs", home / "lib64/stubs")
    for extra in extras:
        _add_headers(extra / "include", home / "include", (*all_cccl, "__init__.py", "__pycache__"))
        _add_libraries(extra / "lib", home / "lib64")


def _add_tools(toolkit: Toolkit, home: Path) -> None:
    for tool in (toolkit.home / "bin").iterdir():
        if tool.name in ("nvcc", "nvcc.profile"):  # nvcc takes its toolkit from where it really is.
            _link_or_copy(tool, home / "bin" / tool.name)
        elif re.match(r"_*nv|cu|ptxas|fatbinary|bin2c|crt|tileiras", tool.name):
            (home / "bin" / tool.name).symlink_to(tool)
    shutil.copytree(home / "bin", home / REAL_TOOLS, symlinks=True, copy_function=_link_or_copy)
    (home / "nvvm").symlink_to(toolkit.home / "nvvm")


def complete(
    runner: Runner,
    toolkit: Toolkit,
    home: Path,
    cc: Path,
    sites: Sequence[Path],
) -> None:
    """Make `home` a toolkit with all that torch and CMake look for.

    NVIDIA's wheels in `sites`, which come with torch, bring what a small toolkit lacks.
    """
    other_cuda = re.compile(rf"cu(?!{toolkit.version.major})\d+")
    includes = [include for site in sites for include in sorted(site.glob("nvidia/*/include"))]
    includes = [include for include in includes if not other_cuda.fullmatch(include.parent.name)]
    # A folder's mtime moves whenever an installer adds or replaces a header in it.
    versions = [
        fingerprint.signature(path)[:2] for path in (toolkit.nvcc, toolkit.include, *includes)
    ]
    memo = Memo(home / ".kernsmith-memo", toolkit.home, toolkit.release, includes, versions)
    if memo.recall() and (home / "version.txt").exists():
        return

    def lay_out() -> None:
        extras = [include.parent for include in includes]
        assemble(toolkit, storage.emptied(home), extras)
        stub = home / "lib64/stubs/libcuda.so"
        if not stub.exists():
            _build_driver_stub(runner, cc, home / "include/cuda.h", stub)
        (home / "no-driver").mkdir()
        (home / "no-driver/libcuda.so.1").symlink_to(stub)
        memo.remember()

    with runner.section(f"Lay out a private toolkit in {home}"):
        runner.do(lay_out)


def _build_driver_stub(runner: Runner, cc: Path, header: Path, stub: Path) -> None:
    """Make a libcuda to link against from the header's names: NVIDIA's wheels have none."""
    functions = sorted(set(re.findall(r"\bcu[A-Z]\w+", header.read_text(errors="replace"))))
    source = stub.with_suffix(".c")
    source.write_text("".join(f"int {name}() {{ return {_STUB_ERROR}; }}\n" for name in functions))
    link = process.program(cc)["-shared", "-fPIC", "-Wl,-soname,libcuda.so.1"]
    runner.run("Build a stub of libcuda", link[source, "-o", stub])
