"""What this machine really gives a build: cores, memory, disk, GPUs."""

import math
import os
import re
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from kernsmith.core import limits
from kernsmith.core.arch import Version
from kernsmith.core.runtime import process, storage

# The first driver of each CUDA version.
_DRIVERS = """
    11.0=450 11.1=455 11.2=460 11.3=465 11.4=470 11.5=495 11.6=510 11.7=515 11.8=520
    12.0=525 12.1=530 12.2=535 12.3=545 12.4=550 12.5=555 12.6=560 12.7=565 12.8=570 12.9=575
    13.0=580 13.1=590 13.2=595 13.3=610 13.4=615 13.5=620
"""
DRIVER_FOR_CUDA = {Version.parse(row[:4]): int(row[5:]) for row in _DRIVERS.split()}


@dataclass(frozen=True)
class Resources:
    """The cores and the bytes of memory that a build may use."""

    cores: int
    memory: int

    def compilers(self, gib_each: float) -> int:
        """Return how many compilers of that size can run at once."""
        return max(1, min(self.cores, int(self.memory / (gib_each * limits.GIB))))


def _numbers(path: Path) -> list[int]:
    try:
        return [int(word) for word in path.read_text().split()]
    except (OSError, ValueError):  # Absent, or "max".
        return []


def _cgroup_folders(system: Path) -> Iterator[Path]:
    """Yield this process's cgroups and their parents, v1 and v2: a limit can sit on any of them."""
    listing = system / "proc/self/cgroup"
    for line in listing.read_text().splitlines() if listing.exists() else []:
        _, controllers, group = line.split(":", 2)
        relative = Path(group.lstrip("/"))
        for folder in (relative, *relative.parents):
            yield system / "sys/fs/cgroup" / controllers / folder


def resources(system: Path = Path("/"), host_cores: int | None = None) -> Resources:
    """Measure this machine, within the limits of the container that it may be."""
    cores = host_cores or len(os.sched_getaffinity(0))
    sizes = re.findall(r"Mem(?:Total|Available): +(\d+)", (system / "proc/meminfo").read_text())
    memory = min(map(int, sizes)) * 1024
    for folder in _cgroup_folders(system):
        quota = _numbers(folder / "cpu.max") or [
            *_numbers(folder / "cpu.cfs_quota_us"),
            *_numbers(folder / "cpu.cfs_period_us"),
        ]
        if len(quota) == 2 and quota[0] > 0:
            cores = min(cores, math.ceil(quota[0] / quota[1]))
        for name in ("memory.max", "memory.high", "memory.limit_in_bytes"):
            memory = min([memory, *_numbers(folder / name)])
    return Resources(cores, memory)


def free_disk(path: Path) -> int:
    """Return the free bytes where `path` is, or would be made."""
    return shutil.disk_usage(storage.nearest_existing(path)).free


@dataclass(frozen=True)
class Gpu:
    """An NVIDIA GPU. A capability of 90 means 9.0."""

    name: str
    capability: int
    driver: str

    def newest_cuda(self, toolkit: Path | None = None) -> Version:
        """Return the newest CUDA that its driver runs, or NVIDIA's forward-compatibility package."""
        versions = [self.driver, *_compat_drivers(toolkit)]
        driver = max(int(version.partition(".")[0]) for version in versions)
        if driver > max(DRIVER_FOR_CUDA.values()):
            banner = process.capture(process.program("nvidia-smi")).out
            if stated := re.search(r"CUDA[\w ]* Version *: (\d+\.\d+)", banner):
                return Version.parse(stated[1])
        supported = [cuda for cuda, first in DRIVER_FOR_CUDA.items() if driver >= first]
        return max(supported, default=Version(10, 2))


def _compat_drivers(toolkit: Path | None) -> Iterator[str]:
    folders = [*os.environ.get("LD_LIBRARY_PATH", "").split(":"), "/usr/local/cuda/compat"]
    if toolkit:
        folders.append(f"{toolkit}/compat")
    for folder in folders:
        if "compat" in folder:
            for library in Path(folder).glob("libcuda.so.*.*"):
                yield library.name.removeprefix("libcuda.so.")


def driver_for(cuda: Version) -> str:
    """Name the driver that a CUDA version needs."""
    if cuda in DRIVER_FOR_CUDA:
        return f"driver {DRIVER_FOR_CUDA[cuda]} or newer (CUDA {cuda})"
    return f"a driver for CUDA {cuda} or newer"


def has_nvidia_driver() -> bool:
    """Tell whether there may be a GPU, without starting CUDA."""
    devices = ("/dev/nvidiactl", "/dev/dxg", "/dev/nvmap")  # Linux, WSL and Jetson.
    return bool(shutil.which("nvidia-smi")) or any(map(os.path.exists, devices))


def gpus() -> list[Gpu]:
    """Return the NVIDIA GPUs that CUDA_VISIBLE_DEVICES leaves visible."""
    query = "--query-gpu=index,uuid,compute_cap,driver_version,name"
    listing = process.capture(process.program("nvidia-smi")[query, "--format=csv,noheader"]).out
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    present = parse_gpus(listing, None)
    chosen = parse_gpus(listing, visible)
    # CUDA numbers the fastest GPU first and nvidia-smi goes by the bus, so a number may mean any.
    is_by_number = chosen and re.search(r"(^|,) *\d+ *(,|$)", visible or "")
    is_mixed = len({gpu.capability for gpu in present}) > 1
    if is_by_number and is_mixed and os.environ.get("CUDA_DEVICE_ORDER") != "PCI_BUS_ID":
        return present
    return chosen


def parse_gpus(listing: str, visible: str | None) -> list[Gpu]:
    """Read nvidia-smi's listing, and keep the GPUs that `visible` names."""
    wanted = None if visible is None else [word.strip() for word in visible.split(",")]
    rows = re.findall(r"^(\d+), (\S+), (\d+)\.(\d), (\d[\d.]*), (.+)$", listing, re.M | re.ASCII)
    return [
        Gpu(name, int(major + minor), driver)
        for index, uuid, major, minor, driver, name in rows
        if wanted is None
        or index in wanted
        or any(word.startswith("MIG-") or (word and uuid.startswith(word)) for word in wanted)
    ]
