"""Check on real projects that lean headers give the code that full ones do, and count what they save."""

import argparse
import hashlib
import io
import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Iterator
from pathlib import Path

from elftools.elf.elffile import ELFFile
from first_builds import Row, Trial, parser, sdist

from kernsmith.artifacts.binaries import binary

# Prints what each library offers Python: its functions with their signatures, and its ops.
OFFERS = """
import importlib.util, pathlib, sys, torch
for path in sorted(pathlib.Path(sys.argv[1]).rglob("*.so")):
    if "_cpu" in path.name and path.with_name(path.name.replace("_cpu", "_cuda")).exists():
        continue  # It registers the same ops as its twin.
    torch.ops.load_library(path)
    spec = importlib.util.spec_from_file_location(path.name.partition(".")[0], path)
    try:
        module = importlib.util.module_from_spec(spec)
        print([(name, value.__doc__) for name, value in vars(module).items() if callable(value)])
    except (ImportError, SystemError):
        pass
print(sorted(map(str, torch._C._jit_get_all_schemas())))
"""


def build(name: str, headers: str, scratch: Path, flags: argparse.Namespace) -> tuple[float, Path]:
    """Return the CPU time of a project's build, and its wheel unpacked."""
    trial = Trial.make(scratch, flags)
    taken = trial.kernsmith("wheel", f"--headers={headers}", sdist(name, scratch))
    zipfile.ZipFile(next(trial.folder.glob("dist/*.whl"))).extractall(trial.folder / "site")
    return taken.cpu, trial.folder / "site"


def gpu_code(site: Path) -> list[str]:
    """Return a hash of each kernel's instructions. Their names may hold a hash of the source's path."""
    hashes = []
    for path in site.rglob("*.so"):
        data = path.read_bytes()
        for image in (image for unit in binary.read(path, "").units for image in unit.images):
            for _, cubin in image.cubins(data):
                sections = ELFFile(io.BytesIO(cubin)).iter_sections()
                code = [section.data() for section in sections if section.name.startswith(".text.")]
                hashes += [hashlib.sha256(text).hexdigest() for text in code]
    assert hashes
    return sorted(hashes)


def offers(site: Path) -> bytes:
    return subprocess.check_output([sys.executable, "-c", OFFERS, site])


def rows(scratch: Path, flags: argparse.Namespace) -> Iterator[Row]:
    for name in flags.wheels:
        lean_cpu, lean = build(name, "lean", scratch, flags)
        full_cpu, full = build(name, "full", scratch, flags)
        remarks = [f"{full_cpu / lean_cpu:.1f}x less than with full ones ({full_cpu:.0f} s)"]
        remarks.append(f"same GPU code: {gpu_code(lean) == gpu_code(full)}")
        remarks.append(f"same functions and ops: {offers(lean) == offers(full)}")
        yield f"{name}, with lean headers", f"{lean_cpu:.0f} s of CPU", "; ".join(remarks)


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        for row in rows(Path(scratch), parser().parse_args()):
            print("|", " | ".join(row), "|", flush=True)


if __name__ == "__main__":
    main()
