"""Tell when a source needs an older CUDA, and build with that where the user's choices allow it."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from kernsmith.builds.workarounds import cuda_libraries
from kernsmith.builds.workarounds.base import AttemptSetup, Failure, Workaround
from kernsmith.builds.workarounds.compile_errors import OlderCccl, is_too_old_for_cccl
from kernsmith.core.arch import Version
from kernsmith.toolchain.tools.uv import Uv

# The first that compiles for every current GPU, and it suits any torch for CUDA 12.
CUDA_12 = Version(12, 8)
# What CUDA 12.8's headers have and 13.0's lack, and the calls whose arguments have changed.
_GONE_IN_13 = re.compile(
    r"error.*cudaDeviceProp.*\b(clockRate|memoryClockRate|computeMode|deviceOverlap|maxTexture1DLinear"
    r"|kernelExecTimeoutEnabled|singleToDoublePrecisionPerfRatio|cooperativeMultiDeviceLaunch)\b"
    r"|error.*\b(cudaLaunchCooperativeKernelMultiDevice|cudaLaunchParams|cudaSetDoubleFor\w+"
    r"|cuda(Graph|Mem|Stream)\w+_v[23])\b"
    r"|\b(cuda_(texture|surface)_types|surface_functions|texture_fetch_functions)\.h: No such file"
    r"|error.*\n?.*\b(cuCtxCreate\w*|cudaMem(Advise|PrefetchAsync)|cudaStreamGetCaptureInfo"
    r"|cudaGraph(AddNode|GetEdges|AddDependencies))\b"
)
_IN_CCCL = re.compile(r"\b(cub|thrust)(::|/)|\bcuda(::|/)std\b|namespace .(cub|thrust)\b")
_ABSENT_NAME = re.compile(r"""has no member "(\w+)"|(\w+)\W is not a member|/(\w+)\.\w+: No such""")


def why_needed(failure: Failure) -> str:
    """Say what the source uses that CUDA 12 has and this toolkit lacks, or return ""."""
    if not failure.cuda or failure.cuda.major <= 12:
        return ""
    if _GONE_IN_13.search(failure.error):
        return f"The source uses parts of CUDA's API that CUDA {failure.cuda.major} has changed."
    has_older_cccl = any(isinstance(each, OlderCccl) for each in failure.in_force)
    is_cccls = (
        _IN_CCCL.search(failure.error) if has_older_cccl else is_too_old_for_cccl(failure.error)
    )
    if is_cccls and _cuda_12_has_the_name(failure):
        return (
            f"The source is older than CUDA {failure.cuda}, whose CUB and Thrust lack what it uses."
        )
    return ""


def _cuda_12_has_the_name(failure: Failure) -> bool:
    """Look for a name that is missing in the oldest CCCL that we supply. It may be a mere typo."""
    absent = _ABSENT_NAME.search(failure.error)
    plan = failure.plan
    if not absent or not plan or plan.options.offline:
        return True
    name = re.compile(rf"\b{''.join(filter(None, absent.groups()))}\b".encode())
    include = cuda_libraries.provide_older_cccl(plan.runner, Uv.of(plan.options), CUDA_12)
    headers = (path for folder in ("cub", "thrust") for path in (include / folder).rglob("*.*h"))
    return any(name.search(path.name.encode() + b" " + path.read_bytes()) for path in headers)


@dataclass(frozen=True)
class OlderCuda(Workaround):
    """CUDA 12 in place of a later one, with a torch to match if the user has none."""

    name = "older-cuda"
    starts_afresh = True
    cuda: Version
    reason: str

    @classmethod
    def matches(cls, failure: Failure) -> Iterator[Workaround]:
        """Yield one if the source needs it, and nothing that the user has chosen rules it out."""
        plan = failure.plan
        reason = why_needed(failure)
        if reason and plan and (cuda := plan.other_cuda(CUDA_12)):
            yield cls(cuda, reason)

    def apply(self, setup: AttemptSetup) -> None:
        setup.cuda = self.cuda

    def sentence(self) -> str:
        return f"{self.reason} So it is built with CUDA {self.cuda}."
