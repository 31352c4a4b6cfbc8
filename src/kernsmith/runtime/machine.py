"""What this machine really gives a build: cores, memory, disk, GPUs."""

import math
import os
import re
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from kernsmith.arch import Version
from kernsmith.runtime import process, storage

GIB = 1 << 30
# The first driver of each CUDA version.
_DRIVERS = """
    11.0=450 11.1=455 11.2=460 11.3=465 11.4=470 11.5=495 11.6=510 11.7=515 11.8=520
    12.0=525 12.1=530 12.2=535 12.3=545 12.4=550 12.5=555 12.6=560 12.7=565 12.8=570 12.9=575
    13.0=580 13.1=590 13.2=595
"""
DRIVER_FOR_CUDA = {Version.parse(row[:4]): int(row[5:]) for row in _DRIVERS.split()}


@dataclass(frozen=True)
class Resources:
    cores: int
    memory: int

    def compilers(self, gib_each: float) -> int:
        return max(1, min(self.cores, int(self.memory / (gib_each * GIB))))


def _numbers(path: Path) -> list[int]:
    try:
        return [int(word) for word in path.read_text().split()]
    except (OSError, ValueError):  # Absent, or "max".
        return []


def _cgroup_folders(system: Path) -> Iterator[Path]:
    """This process's cgroups and their parents, v1 and v2: a limit can sit on any of them."""
    listing = system / "proc/self/cgroup"
    for line in listing.read_text().splitlines() if listing.exists() else []:
        _, controllers, group = line.split(":", 2)
        relative = Path(group.lstrip("/"))
        for folder in (relative, *relative.parents):
            yield system / "sys/fs/cgroup" / controllers / folder


def resources(system: Path = Path("/"), host_cores: int | None = None) -> Resources:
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
    return shutil.disk_usage(storage.nearest_existing(path)).free


@dataclass(frozen=True)
class Gpu:
    name: str
    capability: int
    driver: str

    def newest_cuda(self, toolkit: Path | None = None) -> Version:
        """That of its driver, or of NVIDIA's forward-compatibility package where that is newer."""
        folders = [*os.environ.get("LD_LIBRARY_PATH", "").split(":"), "/usr/local/cuda/compat"]
        folders += [f"{toolkit}/compat"] if toolkit else []
        compat = (Path(each).glob("libcuda.so.*.*") for each in folders if "compat" in each)
        versions = [path.name.removeprefix("libcuda.so.") for paths in compat for path in paths]
        driver = max(int(each.partition(".")[0]) for each in (self.driver, *versions))
        if driver > max(DRIVER_FOR_CUDA.values()):
            banner = process.ask(process.program("nvidia-smi")).out
            if stated := re.search(r"CUDA[\w ]* Version *: (\d+\.\d+)", banner):
                return Version.parse(stated[1])
        return max(
            (cuda for cuda, first in DRIVER_FOR_CUDA.items() if driver >= first),
            default=Version(10, 2),
        )


def driver_for(cuda: Version) -> str:
    first = DRIVER_FOR_CUDA.get(cuda)
    return (
        f"driver {first} or newer (CUDA {cuda})" if first else f"a driver for CUDA {cuda} or newer"
    )


def has_nvidia_driver() -> bool:
    devices = ("/dev/nvidiactl", "/dev/dxg", "/dev/nvmap")  # Linux, WSL and Jetson.
    return bool(shutil.which("nvidia-smi")) or any(map(os.path.exists, devices))


def gpus() -> list[Gpu]:
    """The NVIDIA GPUs that CUDA_VISIBLE_DEVICES leaves visible."""
    query = "--query-gpu=index,uuid,compute_cap,driver_version,name"
    listing = process.ask(process.program("nvidia-smi")[query, "--format=csv,noheader"]).out
    visible, present = os.environ.get("CUDA_VISIBLE_DEVICES"), parse_gpus(listing, None)
    chosen = parse_gpus(listing, visible)
    # CUDA numbers the fastest GPU first and nvidia-smi goes by the bus, so a number may mean any.
    is_by_number = chosen and re.search(r"(^|,) *\d+ *(,|$)", visible or "")
    is_mixed = len({gpu.capability for gpu in present}) > 1
    if is_by_number and is_mixed and os.environ.get("CUDA_DEVICE_ORDER") != "PCI_BUS_ID":
        return present
    return chosen


def parse_gpus(listing: str, visible: str | None) -> list[Gpu]:
    wanted = None if visible is None else [word.strip() for word in visible.split(",")]
    rows = re.findall(r"^(\d+), (\S+), (\d+)\.(\d), (\d[\d.]*), (.+)$", listing, re.M | re.ASCII)
    return [
        Gpu(name, int(major + minor), driver)
        for index, uuid, major, minor, driver, name in rows
        if wanted is None
        or index in wanted
        or any(word.startswith("MIG-") or (word and uuid.startswith(word)) for word in wanted)
    ]
