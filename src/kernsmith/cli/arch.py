"""kernsmith arch: check an arch list, and spell it for another tool."""

from argparse import Namespace

from kernsmith import arch
from kernsmith.runtime.console import Console
from kernsmith.toolchain.cuda import nvcc


def main(flags: Namespace) -> None:
    cuda = arch.Version.parse(flags.cuda_version) if flags.cuda_version else None
    available = arch.available_in(cuda) if cuda else None
    archs = arch.parse(" ".join(flags.list), available, native=nvcc.visible_archs)
    arch.check(archs, cuda, arch.SUPPORT if available is None else available, "the command line")
    if flags.format == "flashinfer" and any(each.ptx for each in archs):
        Console().warn("FlashInfer's list can't ask for PTX")
    print(arch.spell(archs, flags.format))
