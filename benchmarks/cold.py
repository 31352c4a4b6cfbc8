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
import zipfile
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from elftools.elf.elffile import ELFFile

from kernsmith.artifacts.binaries import binary
from kernsmith.compile.launcher.command import CompilerCommand
from kernsmith.compile.launcher.protocol import Folder
from kernsmith.toolchain.cuda import toolkits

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
    folder: Path
    report: dict

    @property
    def site(self) -> Path:
        """Its wheel, unpacked."""
        return self.folder / "site"


def cpu_seconds(command: Sequence[object], cwd: Path, env: dict[str, str], log: Path) -> float:
    with log.open("w") as output:
        process = subprocess.Popen(command, cwd=cwd, env=env, stdout=output, stderr=output)
        _, status, usage = os.wait4(process.pid, 0)
    assert not status, log.read_text()[-3000:]
    return usage.ru_utime + usage.ru_stime


def pip_variables() -> dict[str, str]:
    """Lead pip to the toolkit, and to the math libraries' headers that torch's wheels bring."""
    headers = [str(path) for site in sys.path for path in Path(site).glob("nvidia/*/include")]
    home = next(toolkits.installed()).home
    return {"CPLUS_INCLUDE_PATH": ":".join(headers), "CUDA_HOME": str(home)}


def build(name: str, tool: str, scratch: Path, flags: argparse.Namespace) -> Built:
    """Build one project with pip, or with kernsmith's lean or full headers."""
    folder = scratch / f"{name}-{tool}"
    source = shutil.copytree(upstreams.sdist(name, PROJECTS[name]), folder / name)
    env = support.uncached_env() | {"TORCH_CUDA_ARCH_LIST": flags.arch, "FORCE_CUDA": "1"}
    env |= {"TLA_BUILD_LEGACY_CUDA": "1", "KERNSMITH_WORK_DIR": str(folder / "work")}
    if tool == "pip":
        env |= pip_variables()
        command = [sys.executable, "-m", "pip", "wheel", "--no-build-isolation", "--no-deps"]
        command += ["--no-cache-dir", "--no-index", "-w", "dist"]
    else:
        command = [*support.KERNSMITH, "wheel", f"--headers={tool}", f"--python={sys.executable}"]
        command += ["--report=report.json", "--output-dir=dist", *flags.offline]
    cpu = cpu_seconds([*command, source], folder, env, folder / "output.txt")
    zipfile.ZipFile(next(folder.glob("dist/*.whl"))).extractall(folder / "site")
    report = json.loads((folder / "report.json").read_text()) if tool != "pip" else {}
    print(f"{name}, {tool}: {cpu:.0f} s of CPU", file=sys.stderr, flush=True)
    return Built(cpu, folder, report)


def floor(lean: Built) -> float:
    """Return the CPU time of compiling each .cu file for the device alone, with its lean headers."""
    commands = []
    for entry in Folder(lean.folder / "work/wheel/launcher").read_journal():
        command = CompilerCommand(entry.argv)
        if command.is_cuda:
            nvcc, *words = command.for_preprocessing()
            argv = [nvcc, f"-I{entry.stem}.lean", *words, "-cubin"]
            commands.append((argv, entry.cwd))

    def measure(number: int) -> float:
        argv, cwd = commands[number]
        stem = lean.folder / f"floor-{number}"
        return cpu_seconds(
            [*argv, "-o", stem], cwd, support.uncached_env(), stem.with_suffix(".txt")
        )

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        return sum(pool.map(measure, range(len(commands))))


def busy_share(report: dict) -> float:
    """Return how much of the job budget was in use while the files compiled."""
    steps = report["steps"]
    used = sum(step["seconds"] for step in steps if step["name"].startswith("compile "))
    wall = sum(step["seconds"] for step in steps if step["name"].startswith("Compile "))
    return used / (wall * report["settings"]["jobs"]["value"])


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
    tools = ["pip", "lean"] if flags.quick else ["pip", "full", "lean"]
    ratios = {}
    with ThreadPoolExecutor(flags.at_once) as pool:
        jobs = {
            (name, tool): pool.submit(build, name, tool, scratch, flags)
            for name in names
            for tool in tools
        }
        for name in names:
            pip = jobs[name, "pip"].result()
            lean = jobs[name, "lean"].result()
            ratios[name] = pip.cpu / lean.cpu
            remarks = [f"{ratios[name]:.1f}x less than pip ({pip.cpu:.0f} s)"]
            remarks.append(f"budget {busy_share(lean.report):.0%} busy")
            if not flags.quick:
                full = jobs[name, "full"].result()
                remarks.append(f"full headers {full.cpu:.0f} s")
                remarks.append(f"same GPU code: {gpu_code(lean.site) == gpu_code(full.site)}")
                remarks.append(f"same functions and ops: {offers(lean.site) == offers(full.site)}")
                remarks.append(f"device alone {floor(lean):.0f} s")
            case = f"{name}, cold, {lean.report['headers']}"
            yield case, f"{lean.cpu:.0f} s of CPU", "; ".join(remarks)
    if set(TARGETED) <= ratios.keys():
        yield "Geometric mean", "", f"{statistics.geometric_mean(map(ratios.get, TARGETED)):.1f}x"


def parser() -> argparse.ArgumentParser:
    arguments = argparse.ArgumentParser(description=__doc__)
    arguments.add_argument("names", nargs="*", default=list(PROJECTS))
    arguments.add_argument("--arch", default="9.0")
    arguments.add_argument("--at-once", type=int, default=1, help="Builds side by side")
    arguments.add_argument("--quick", action="store_true", help="No full headers, and no floor")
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
