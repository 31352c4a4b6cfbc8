"""kernsmith arch: check an arch list, and spell it for another tool."""

from argparse import Namespace

from kernsmith.core import arch
from kernsmith.core.runtime.console import Console
from kernsmith.toolchain.cuda import archs as arch_choice


def main(flags: Namespace) -> None:
    """Print the list in the format that is asked for."""
    cuda = arch.Version.parse(flags.cuda_version) if flags.cuda_version else None
    available = arch.available_in(cuda) if cuda else None
    archs = arch.parse(" ".join(flags.list), available, native=arch_choice.visible)
    arch.check(archs, cuda, arch.SUPPORT if available is None else available, "the command line")
    if flags.format == "flashinfer" and any(target.ptx for target in archs):
        Console().warn("FlashInfer's list can't ask for PTX")
    print(arch.spell(archs, flags.format))
