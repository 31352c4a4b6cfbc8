"""What this machine really gives a build: cores, memory, disk, GPUs."""

import math
import os
import re
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from kernsmith.runtime import process, storage

GIB = 1 << 30
# The first driver of each CUDA major version, newest first.
DRIVER_FOR_CUDA = {13: 580, 12: 525, 11: 450}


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

    @property
    def newest_cuda_major(self) -> int:
        driver = int(self.driver.partition(".")[0])
        return next((cuda for cuda, first in DRIVER_FOR_CUDA.items() if driver >= first), 10)


def has_nvidia_driver() -> bool:
    devices = ("/dev/nvidiactl", "/dev/dxg", "/dev/nvmap")  # Linux, WSL and Jetson.
    return bool(shutil.which("nvidia-smi")) or any(map(os.path.exists, devices))


def gpus() -> list[Gpu]:
    """The NVIDIA GPUs that CUDA_VISIBLE_DEVICES leaves visible."""
    query = "--query-gpu=index,uuid,compute_cap,driver_version,name"
    listing = process.ask(process.program("nvidia-smi")[query, "--format=csv,noheader"]).out
    return parse_gpus(listing, os.environ.get("CUDA_VISIBLE_DEVICES"))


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
