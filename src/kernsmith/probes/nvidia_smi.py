"""Stand in for nvidia-smi in a project's build, with one GPU for each of the build's archs."""

import os
import sys
from pathlib import Path


def gpus() -> list[dict[str, str]]:
    """Return the fields of each GPU, by their names in --query-gpu."""
    driver = os.environ["KERNSMITH_DRIVER"].split()[0]
    numbers = os.environ["KERNSMITH_GPUS"].split()
    return [
        {
            "index": str(index),
            "name": f"NVIDIA sm_{number}",
            "gpu_name": f"NVIDIA sm_{number}",
            "uuid": f"GPU-{index}",
            "compute_cap": f"{number[:-1]}.{number[-1]}",
            "driver_version": driver,
            "count": str(len(numbers)),
        }
        for index, number in enumerate(numbers)
    ]


def main() -> None:
    """Answer --query-gpu, -L, or no argument at all."""
    Path(os.environ["KERNSMITH_NOTES"], "asked-about-gpu").touch()
    line = " ".join(sys.argv[1:]).replace("=", " ") + " "
    query = line.partition("--query-gpu ")[2].partition(" ")[0].split(",")
    if query != [""]:
        if "noheader" not in line:
            print(", ".join(query))
        for gpu in gpus():
            print(", ".join(gpu.get(field, "[N/A]") for field in query))
        return
    if not {"-L", "--list-gpus"}.intersection(sys.argv):
        driver, cuda = os.environ["KERNSMITH_DRIVER"].split()
        print(f"NVIDIA-SMI {driver}    Driver Version: {driver}    CUDA Version: {cuda}")
    for gpu in gpus():
        print("GPU {index}: {name} (UUID: {uuid})".format(**gpu))


if __name__ == "__main__":
    main()
