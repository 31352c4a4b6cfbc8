"""The workarounds that a failed attempt at a wheel calls for. The build then starts again."""

import re
from collections.abc import Callable
from dataclasses import dataclass

from kernsmith.builds.workarounds import cuda_libraries, header_packages
from kernsmith.builds.workarounds.state import Adjustments, announce
from kernsmith.core.arch import Version
from kernsmith.core.runtime.runner import Runner
from kernsmith.toolchain.python import interpreter, requirements
from kernsmith.toolchain.python.interpreter import Python

BUILD_TOOLS = ("setuptools", "wheel", "packaging", "numpy", "cmake", "ninja")
LAST_WITH_PKG_RESOURCES = "setuptools<81"
_REMOVED_FROM_CCCL = (
    r"error.*\b(cub|thrust)(::\w+)*\W* has no member|error.*no instance of .*\b(cub|thrust)::"
    r"|error.*is not a member of .(cub|thrust)|(cub|thrust)/\S+: No such file"
)


@dataclass(frozen=True)
class Failure:
    """What went wrong in one attempt."""

    error: str  # The one that ended it.
    all_errors: str  # With the output of each compile and link that failed, a probe's too.
    python: Python
    cuda: Version | None
    build_requires: tuple[str, ...]


# Each one changes the adjustments and returns its reason, or returns "" if it doesn't apply.
Workaround = Callable[[Failure, Adjustments], str]


def supply_cuda_libraries(failure: Failure, state: Adjustments) -> str:
    """Add NVIDIA's libraries to the private toolkit."""
    new = [
        name
        for name in cuda_libraries.missing_in(failure.all_errors)
        if name not in state.cuda_libraries
    ]
    if not new or not failure.cuda:
        return ""
    state.cuda_libraries += new
    return f"The toolkit lacks {', '.join(new)}, so NVIDIA's wheel for CUDA {failure.cuda} supplies it."


def link_driver_stub(failure: Failure, state: Adjustments) -> str:
    """Put the stub of libcuda on the link path."""
    if state.links_driver_stub or not re.search(r"cannot find -lcuda\b", failure.all_errors):
        return ""
    state.links_driver_stub = True
    return "The project links the driver's libcuda, so its stub is put on the link path."


def supply_headers(failure: Failure, state: Adjustments) -> str:
    """Add a package of headers to the end of the include path."""
    new = [
        name
        for name in header_packages.missing_in(failure.error)
        if name not in state.header_packages
    ]
    state.header_packages += new
    return " ".join(map(header_packages.reason, new))


def older_setuptools(failure: Failure, state: Adjustments) -> str:
    """Give setup.py a setuptools that still has what it imports."""
    if "No module named 'pkg_resources'" in failure.error:
        what = "pkg_resources"
        requirement = LAST_WITH_PKG_RESOURCES
    elif re.search(r"No module named '(distutils\.\w+|numpy\.distutils)", failure.error):
        what = "parts of distutils"
        requirement = "setuptools<74"
    else:
        return ""
    if requirement in state.requires:
        return ""
    state.requires.append(requirement)
    return f"setup.py imports {what}, which today's setuptools lacks, so it gets {requirement}."


def drop_tool_caps(failure: Failure, state: Adjustments) -> str:
    """Ignore the project's upper bounds on build tools, which this torch's own contradict."""
    capped = [text for text in failure.build_requires if is_capped_tool(text)]
    _, is_unsolvable, reasons = failure.all_errors.partition("No solution found")
    blames_torch = is_unsolvable and re.search(r"\btorch\b", reasons)
    if state.drops_tool_caps or not capped or not blames_torch:
        return ""
    state.drops_tool_caps = True
    return f"This torch can't be installed beside {', '.join(capped)}, so that cap is dropped."


def is_capped_tool(requirement: str) -> bool:
    """Tell whether a requirement holds a build tool below some version."""
    return requirements.name_of(requirement) in BUILD_TOOLS and bool(
        re.search("<|==|~=", requirement)
    )


def lend_target_packages(failure: Failure, state: Adjustments) -> str:
    """Let the build import what the target Python has, as --no-build-isolation would."""
    missing = re.search(r"No module named '(\w+)", failure.error)
    if state.lends_target_packages or not missing:
        return ""
    if not interpreter.can_import(failure.python, missing[1]):
        return ""
    state.lends_target_packages = True
    return f"The build imports {missing[1]} undeclared, so it may use the target Python's packages."


def shared_template_stubs(failure: Failure, state: Adjustments) -> str:
    """Let a kernel template be launched in one file and instantiated in another, as before CUDA 13."""
    flag = "-static-global-template-stub=false"
    is_hidden = re.search(
        r"(hidden|internal) symbol .*isn't defined|undefined hidden symbol", failure.all_errors
    )
    if flag in state.nvcc_flags or not is_hidden or not failure.cuda or failure.cuda.major < 13:
        return ""
    state.nvcc_flags.append(flag)
    return f"A kernel template is launched in another file than its own, so nvcc gets {flag}."


def older_cccl(failure: Failure, state: Adjustments) -> str:
    """Put an older CUB and Thrust first on the include path."""
    has_older = failure.cuda and failure.cuda.major in cuda_libraries.OLDER_CCCL
    if state.uses_older_cccl or not has_older or not is_too_old_for_cccl(failure.error):
        return ""
    state.uses_older_cccl = True
    return "The source uses parts of CUB or Thrust that this toolkit has dropped, so it gets an older CCCL."


def is_too_old_for_cccl(error: str) -> bool:
    """Tell whether a compile has failed on something that CUB or Thrust no longer has."""
    return bool(re.search(_REMOVED_FROM_CCCL, error))


WORKAROUNDS: dict[str, Workaround] = {
    "cuda-libraries": supply_cuda_libraries,
    "driver-stub": link_driver_stub,
    "header-packages": supply_headers,
    "older-setuptools": older_setuptools,
    "tool-caps": drop_tool_caps,
    "target-packages": lend_target_packages,
    "template-stubs": shared_template_stubs,
    "older-cccl": older_cccl,
}


def apply(runner: Runner, failure: Failure, state: Adjustments) -> bool:
    """Apply each workaround that fits a failure, and tell whether there was any."""
    applied = False
    for name, workaround in WORKAROUNDS.items():
        if reason := workaround(failure, state):
            announce(runner, name, reason)
            state.reasons[name] = runner.report.workarounds[name]
            applied = True
    return applied
