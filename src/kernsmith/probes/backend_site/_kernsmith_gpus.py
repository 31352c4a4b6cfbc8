"""Answer a build's questions about the GPU, with one for each of the build's archs.

This stands in for parts of torch.cuda and, run as a script, for nvidia-smi. What an arch decides is
true of any GPU that has it. The rest, such as the size of the memory, is made up, and kernsmith
gets a note when a build has asked for that.
"""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Callable
from typing import Any

_MEMORY_MIB = 16384
# By arch, a multiprocessor's shared memory in KiB, and its most threads. Others have 100 and 1536.
_MULTIPROCESSORS = {
    **dict.fromkeys((50, 53, 60, 62), (64, 2048)),
    **dict.fromkeys((52, 61, 70, 72), (96, 2048)),
    **dict.fromkeys((90, 100, 103), (228, 2048)),
    75: (64, 1024),
    80: (164, 2048),
    87: (164, 1536),
    101: (228, 1536),
    110: (228, 1536),
}
_FOLLOW_FROM_THE_ARCH = {"major", "minor", "warp_size", "index", "count", "compute_cap"}


def note(*names: str) -> None:
    """Tell kernsmith that the build has asked, and whether any of these answers is made up."""
    is_made_up = not _FOLLOW_FROM_THE_ARCH.issuperset(names)
    for name in ("asked-about-gpu", "made-up-gpu")[: 1 + is_made_up]:
        with open(os.path.join(os.environ["KERNSMITH_NOTES"], name), "w"):
            pass


def archs() -> list[int]:
    """Return each GPU's arch, such as 89."""
    return [int(number) for number in os.environ["KERNSMITH_GPUS"].split()]


def uuid_of(index: int) -> str:
    """Return a GPU's UUID, without a prefix."""
    return f"00000000-0000-0000-0000-{index:012}"


class Properties:
    """What torch.cuda.get_device_properties returns."""

    def __init__(self, index: int) -> None:
        number = archs()[index]
        shared_kib, threads = _MULTIPROCESSORS.get(number, (100, 1536))
        self._values = {
            "name": f"NVIDIA sm_{number}",
            "gcnArchName": f"NVIDIA sm_{number}",
            "uuid": uuid_of(index),
            "major": number // 10,
            "minor": number % 10,
            "warp_size": 32,
            "total_memory": _MEMORY_MIB << 20,
            "multi_processor_count": 80,
            "max_threads_per_block": 1024,
            "max_threads_per_multi_processor": threads,
            "regs_per_multiprocessor": 65536,
            "shared_memory_per_block": 48 << 10,
            "shared_memory_per_block_optin": (shared_kib - (number >= 80)) << 10,
            "shared_memory_per_multiprocessor": shared_kib << 10,
            "L2_cache_size": 32 << 20,
            "clock_rate": 1_500_000,
            "memory_clock_rate": 1_500_000,
            "memory_bus_width": 384,
            "is_integrated": 0,
            "is_multi_gpu_board": 0,
            "pci_bus_id": index + 1,
            "pci_device_id": 0,
            "pci_domain_id": 0,
        }

    def __getattr__(self, name: str) -> Any:
        if not name.startswith("_"):
            note(name)
        if name not in vars(self).get("_values", ()):
            raise AttributeError(name)
        return self._values[name]

    def __repr__(self) -> str:
        return f"_CudaDeviceProperties(name={self.name!r}, major={self.major}, minor={self.minor})"


def answer_for_torch(cuda: Any) -> None:
    """Make torch.cuda tell the project of our GPUs. torch itself still gets the truth."""

    def properties(device: Any = None) -> Properties:
        if isinstance(device, str):
            device = int(device.partition(":")[2] or 0)
        index = device if isinstance(device, int) else getattr(device, "index", None)
        return Properties(index or 0)

    def capability(device: Any = None) -> tuple[int, int]:
        return properties(device).major, properties(device).minor

    def gencode_flags() -> str:
        return " ".join(f"-gencode compute=compute_{each},code=sm_{each}" for each in archs())

    answers: dict[str, Callable[..., Any]] = {
        "is_available": lambda: True,
        "device_count": lambda: len(archs()),
        "current_device": lambda: 0,
        "get_device_capability": capability,
        "get_device_properties": properties,
        "get_device_name": lambda device=None: properties(device).name,
        "get_arch_list": lambda: [f"sm_{number}" for number in archs()],
        "get_gencode_flags": gencode_flags,
        "mem_get_info": lambda device=None: (properties(device).total_memory,) * 2,
        "is_bf16_supported": lambda *_, **__: min(archs()) >= 80,
        "is_tf32_supported": lambda: min(archs()) >= 80,
        **dict.fromkeys(("init", "set_device", "synchronize"), lambda *_, **__: None),
    }
    for name, answer in answers.items():
        if hasattr(cuda, name):
            setattr(cuda, name, _only_for_the_project(getattr(cuda, name), answer))


def _only_for_the_project(
    real: Callable[..., Any], answer: Callable[..., Any]
) -> Callable[..., Any]:
    """Return a function that gives `answer` to any caller outside torch."""
    import _kernsmith_variables  # type: ignore[import-not-found]

    @functools.wraps(real)
    def choose(*args: Any, **kwargs: Any) -> Any:
        if sys._getframe(1).f_globals.get("__name__", "").partition(".")[0] == "torch":
            with _kernsmith_variables.untraced():  # What the driver reads as it starts is no input.
                return real(*args, **kwargs)
        note()
        return answer(*args, **kwargs)

    return choose


def smi_fields(index: int) -> dict[str, str]:
    """Return a GPU's fields, by their names in --query-gpu."""
    number = archs()[index]
    fields = {
        "index": str(index),
        "count": str(len(archs())),
        "name": f"NVIDIA sm_{number}",
        "uuid": f"GPU-{uuid_of(index)}",
        "compute_cap": f"{number // 10}.{number % 10}",
        "driver_version": os.environ["KERNSMITH_DRIVER"].split()[0],
        "pci.bus_id": f"00000000:{index + 1:02X}:00.0",
        "memory.total": f"{_MEMORY_MIB} MiB",
        "memory.free": f"{_MEMORY_MIB} MiB",
        "memory.used": "0 MiB",
        "utilization.gpu": "0 %",
    }
    return fields | {"gpu_name": fields["name"], "gpu_uuid": fields["uuid"]}


def smi_query(gpus: list[dict[str, str]], names: list[str], style: str) -> list[str]:
    """Return the lines that --query-gpu prints."""
    note(*names)
    rows = [[gpu.get(name, "[N/A]") for name in names] for gpu in gpus]
    if "nounits" in style:
        rows = [[text.removesuffix(" MiB").removesuffix(" %") for text in row] for row in rows]
    return [", ".join(row) for row in (rows if "noheader" in style else [names, *rows])]


def smi_report(gpus: list[dict[str, str]], *, is_long: bool) -> list[str]:
    """Return the usual table, or the list that -q prints. Scripts count their lines and words."""
    note("driver_version")
    driver, cuda = os.environ["KERNSMITH_DRIVER"].split()
    if is_long:
        lines = [f"{'Driver Version':42}: {driver}", f"{'CUDA Version':42}: {cuda}", ""]
        lines.append(f"{'Attached GPUs':42}: {len(archs())}")
        for gpu in gpus:
            lines += [f"GPU {gpu['pci.bus_id']}", f"    {'Product Name':38}: {gpu['name']}"]
        return lines
    rule = f"+{'-' * 89}+"
    rows = [f"NVIDIA-SMI {driver:22} Driver Version: {driver:14} CUDA Version: {cuda}"]
    rows += [
        f"{gpu['index']:>3}  {gpu['name']:30} Off | {gpu['pci.bus_id']} Off | 0MiB / {_MEMORY_MIB}MiB"
        for gpu in gpus
    ]
    banner, *table = (f"| {row:87} |" for row in rows)
    return ["Thu Jan  1 00:00:00 1970", rule, banner, rule, *table, rule]


def nvidia_smi() -> int:
    """Print what nvidia-smi would, and return its exit status."""
    import argparse

    parser = argparse.ArgumentParser(allow_abbrev=False)
    parser.add_argument("-i", "--id", default="")
    parser.add_argument("-L", "--list-gpus", action="store_true")
    parser.add_argument("-q", "--query", action="store_true")
    parser.add_argument("--query-gpu", default="")
    parser.add_argument("--format", default="")
    request, _ = parser.parse_known_args()
    note()
    gpus = [smi_fields(index) for index in range(len(archs()))]
    if request.id:
        wanted = set(request.id.split(","))
        gpus = [gpu for gpu in gpus if wanted & {gpu["index"], gpu["uuid"], gpu["pci.bus_id"]}]
    if not gpus:
        note("id")
        print("No devices were found")
        return 6
    if request.query_gpu:
        lines = smi_query(gpus, request.query_gpu.replace(" ", "").split(","), request.format)
    elif request.list_gpus:
        lines = ["GPU {index}: {name} (UUID: {uuid})".format_map(gpu) for gpu in gpus]
    else:
        lines = smi_report(gpus, is_long=request.query)
    print("\n".join(lines))
    return 0


if __name__ == "__main__":
    sys.exit(nvidia_smi())
