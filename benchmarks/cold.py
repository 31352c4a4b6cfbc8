"""A first build of real projects, for one arch and with no cache, beside plain `pip wheel`."""

import argparse
import hashlib
import io
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
import zipfile
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from elftools.elf.elffile import ELFFile

from kernsmith.binaries import binary

sys.path.append(str(Path(__file__).parents[1] / "tests"))
import support
import upstreams

PROJECTS = {
    "torchsort": "0.1.10",
    "spatial-correlation-sampler": "0.5.0",
    "torch-linear-assignment": "0.1.0",
    "torch-scatter": "2.1.2",
    "gsplat": "1.5.3",
}
TARGETED = list(PROJECTS)[:4]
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


@dataclass(frozen=True)
class Built:
    cpu: float
    wall: float
    site: Path  # Its wheel, unpacked.
    report: dict


def build(name: str, tool: str, scratch: Path, flags: argparse.Namespace) -> Built:
    """Build one project with pip, or with kernsmith's lean or full headers."""
    folder = scratch / f"{name}-{tool}"
    source = shutil.copytree(upstreams.sdist(name, PROJECTS[name]), folder / name)
    env = support.clean_env() | {"TORCH_CUDA_ARCH_LIST": flags.arch, "FORCE_CUDA": "1"}
    env |= {"TLA_BUILD_LEGACY_CUDA": "1", "KERNSMITH_WORK_DIR": str(folder / "work")}
    if tool == "pip":
        # pip needs a toolkit with the headers of the math libraries, which torch's wheels bring.
        headers = [str(path) for site in sys.path for path in Path(site).glob("nvidia/*/include")]

        env["CPLUS_INCLUDE_PATH"] = ":".join(headers)
        command = [sys.executable, "-m", "pip", "wheel", "--no-build-isolation", "--no-deps"]
        command += ["--no-cache-dir", "--no-index", "-w", "dist"]
    else:
        command = [*support.KERNSMITH, "wheel", f"--headers={tool}", f"--python={sys.executable}"]
        command += ["--report=report.json", "--output-dir=dist", *flags.offline]
    began = time.monotonic()
    with (folder / "output.txt").open("w") as output:
        process = subprocess.Popen(
            [*command, source], cwd=folder, env=env, stdout=output, stderr=output
        )
        _, status, usage = os.wait4(process.pid, 0)
    wall = time.monotonic() - began
    assert not status, (folder / "output.txt").read_text()[-3000:]
    zipfile.ZipFile(next(folder.glob("dist/*.whl"))).extractall(folder / "site")
    report = json.loads((folder / "report.json").read_text()) if tool != "pip" else {}
    print(
        f"{name}, {tool}: {usage.ru_utime + usage.ru_stime:.0f} s of CPU, {wall:.0f} s",
        file=sys.stderr,
    )
    return Built(usage.ru_utime + usage.ru_stime, wall, folder / "site", report)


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


def rows(
    names: Sequence[str], scratch: Path, flags: argparse.Namespace
) -> Iterator[tuple[str, str, str]]:
    tools = ("pip", "full", "lean")
    with ThreadPoolExecutor(flags.at_once) as pool:
        jobs = {
            (name, tool): pool.submit(build, name, tool, scratch, flags)
            for tool in tools
            for name in names
        }
        ratios = {}
        for name in names:
            pip, full, lean = (jobs[name, tool].result() for tool in tools)
            ratios[name] = pip.cpu / lean.cpu
            same_code = gpu_code(lean.site) == gpu_code(full.site)
            same_offers = offers(lean.site) == offers(full.site)
            yield (
                f"{name}, cold, {lean.report['headers']}",
                f"{lean.cpu:.0f} s of CPU",
                f"{ratios[name]:.1f}x less than pip ({pip.cpu:.0f} s); full headers {full.cpu:.0f} s; "
                f"same GPU code: {same_code}; same functions and ops: {same_offers}",
            )
    if set(TARGETED) <= ratios.keys():
        yield "Geometric mean", "", f"{statistics.geometric_mean(map(ratios.get, TARGETED)):.1f}x"


def parser() -> argparse.ArgumentParser:
    arguments = argparse.ArgumentParser(description=__doc__)
    arguments.add_argument("names", nargs="*", default=list(PROJECTS))
    arguments.add_argument("--arch", default="9.0")
    arguments.add_argument("--at-once", type=int, default=1, help="Builds side by side")
    arguments.add_argument("--offline", action="append_const", const="--offline", default=[])
    arguments.add_argument("--keep", type=Path, help="Keep the builds in this folder")
    return arguments


def main() -> None:
    flags = parser().parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        for row in rows(flags.names, flags.keep or Path(scratch), flags):
            print("|", " | ".join(row), "|", flush=True)


if __name__ == "__main__":
    main()
