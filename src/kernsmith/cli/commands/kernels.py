"""kernsmith inspect --kernels: what the compiler made of each kernel, likely troubles first."""

from argparse import Namespace

from kernsmith.artifacts.binaries import kernels
from kernsmith.artifacts.binaries.kernels import Kernel
from kernsmith.core.errors import SettingError

_ROWS = 40
_NAME_WIDTH = 100
_FIGURES = ("registers", "stack", "local", "shared", "constant")


def _trouble(kernel: Kernel) -> tuple[int, int, int, str, str]:
    """Order by what slows a kernel most: spills, and then what limits its occupancy."""
    return -kernel.stack - kernel.local, -kernel.registers, -kernel.shared, kernel.name, kernel.arch


def listed(flags: Namespace) -> list[Kernel]:
    """Return the kernels of the file, in order."""
    if not flags.file:
        raise SettingError("--kernels needs a file", "Name a library or a wheel.")

    return sorted(kernels.read(flags.file), key=_trouble)


def lines(found: list[Kernel]) -> list[str]:
    if not found:
        return ["It has no compiled kernel. PTX gets its registers only when a driver loads it."]
    table = [f"{'arch':8}" + "".join(f"{title:>10}" for title in _FIGURES) + "  kernel"]
    for kernel in found[:_ROWS]:
        figures = "".join(f"{getattr(kernel, figure):10}" for figure in _FIGURES)
        name = kernel.name.replace("(anonymous namespace)::", "")
        if len(name) > _NAME_WIDTH:
            name = f"{name[: _NAME_WIDTH - 33]}...{name[-30:]}"
        table.append(f"{kernel.arch:8}{figures}  {name}")
    with_stack = sum(bool(kernel.stack or kernel.local) for kernel in found)
    table.append(
        f"{len(found)} row(s), {with_stack} with a stack or local memory. Sizes are in bytes."
    )
    if len(found) > _ROWS:
        table.append(f"The first {_ROWS} are shown; --json has them all.")
    return table
