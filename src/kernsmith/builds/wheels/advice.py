"""Give a failed build of a project the cause and the fix that only its context can tell."""

import re
import shlex
from collections.abc import Sequence

from kernsmith.builds.plan import Plan
from kernsmith.builds.wheels.project import Project
from kernsmith.builds.workarounds.after_failure import OlderCccl, is_too_old_for_cccl
from kernsmith.builds.workarounds.base import Workaround
from kernsmith.core.arch import Version
from kernsmith.core.runtime.diagnose import CommandError
from kernsmith.toolchain.python import torch_releases
from kernsmith.toolchain.tools import git

_IN_CCCL = re.compile(r"\b(cub|thrust)(::|/)|\bcuda(::|/)std\b|namespace .(cub|thrust)\b")


def improve(
    error: CommandError,
    project: Project,
    plan: Plan,
    in_force: Sequence[Workaround],
    torch_bounds: str,
) -> None:
    """Change the error's cause and fix, where more is known than its text says."""
    empty = [
        path
        for path in git.declared_submodules(project.folder)
        if not any((project.folder / path).glob("*"))
    ]
    cuda = plan.toolchain.cuda
    if empty and ("No such file" in error.details or "CMake Error" in error.details):
        error.cause = f"The submodule {', '.join(empty)} is empty, as in a ZIP from a forge."
        error.fix = "Build the repository itself, as git+URL@REF, which fetches its submodules."
    elif re.search(
        r"\.\./.*No such file|No such file.*\.\./", error.details
    ) and not git.may_be_in_checkout(project.folder):
        error.cause = (
            "The build runs in a copy of the project's folder, and reads a file beside that."
        )
        error.fix = "Run `git init` and `git add .` in a folder that holds both: a checkout is copied whole."
    elif cuda and cuda.major > 12 and _is_cccls_fault(error, in_force):
        error.cause = (
            f"The source is older than CUDA {cuda}, whose CUB and Thrust lack what it uses."
        )
        error.fix = (
            f"Build it for CUDA 12 and a torch to match: {_older_command(plan, torch_bounds)}"
        )


def _is_cccls_fault(error: CommandError, in_force: Sequence[Workaround]) -> bool:
    """Tell whether CCCL lacks what the source uses, or the older CCCL that it was given fails too."""
    if any(isinstance(workaround, OlderCccl) for workaround in in_force):
        return bool(_IN_CCCL.search(error.details))
    return is_too_old_for_cccl(error.details)


def _older_command(plan: Plan, torch_bounds: str) -> str:
    python = plan.target_python.version
    newest_cuda = Version(12, 9)
    torch = torch_releases.best(newest_cuda, python, torch_bounds) or torch_releases.best(
        newest_cuda, python
    )
    flags = ["--arch", ";".join(plan.toolchain.arch_names)]
    if torch:
        flags += ["--torch", str(torch)]
    # 12.8 is the first that compiles for every current GPU, and suits any torch for CUDA 12.
    flags += ["--cuda-version", "12.8"]
    return shlex.join(
        ["kernsmith", "wheel", str(getattr(plan.options, "source", "SOURCE")), *flags]
    )
