"""Give a failed build of a project the cause and the fix that only its context can tell."""

import re
import shlex
from collections.abc import Sequence

from kernsmith.artifacts.verify import torch_usage
from kernsmith.builds.plan import Plan
from kernsmith.builds.wheels.options import WheelOptions
from kernsmith.builds.wheels.project import Project
from kernsmith.builds.workarounds import build_tools, older_cuda, toolkit_folder
from kernsmith.builds.workarounds.base import Failure
from kernsmith.core.arch import Version
from kernsmith.core.runtime.diagnose import CommandError
from kernsmith.core.settings.indexes import local_path
from kernsmith.sources.base import Source
from kernsmith.toolchain.python import torch_releases
from kernsmith.toolchain.tools import git


def improve(
    error: CommandError, failure: Failure, project: Project, source: Source, options: WheelOptions
) -> None:
    """Change the error's cause and fix, where more is known than its text says."""
    assert failure.plan
    if failure.tree:  # Nobody should edit our copy.
        error.details = error.details.replace(f"{project.folder}/", "")
    empty = [
        path
        for path in git.declared_submodules(project.folder)
        if not any((project.folder / path).glob("*"))
    ]
    reads_beside = re.search(r"\.\./.*No such file|No such file.*\.\./", error.details)
    table_key = _table_key(project.likely_name or source.name)
    if empty and ("No such file" in error.details or "CMake Error" in error.details):
        error.cause = f"The submodule {', '.join(empty)} is empty, as in a ZIP from a forge."
        error.fix = "Build the repository itself, as git+URL@REF, which fetches its submodules."
    elif reads_beside and not git.may_be_in_checkout(project.folder):
        error.cause = (
            "The build runs in a copy of the project's folder, and reads a file beside that."
        )
        error.fix = "Run `git init` and `git add .` in a folder that holds both: a checkout is copied whole."
    elif reason := older_cuda.why_needed(failure):
        error.cause = reason
        error.fix = _for_cuda_12(failure.plan, source, options)
    elif folders := toolkit_folder.named_by_error(
        toolkit_folder.named_in(project.folder), error.details
    ):
        error.cause = f"The build files name the toolkit {folders[0]}, which isn't this build's."
        error.fix = "Have them read the variable CUDA_HOME in its place."
    elif error.cause_name == "cython" and options.workarounds:
        error.fix = "Correct that line, in a patch for --patch: an older Cython does no better."
    elif error.cause_name == "cython":
        error.fix = error.fix.replace("NAME", table_key)
    elif error.cause_name == "undeclared-import":
        module = build_tools.missing_module(error.details)
        error.fix = error.fix.replace("NAME", table_key).replace('"..."', f'"{module}"')
        error.fix += " Its package may have another name."
    else:
        for_removed_torch_name(error, failure.plan, source, options)


def for_removed_torch_name(
    error: CommandError, plan: Plan, source: Source, options: WheelOptions
) -> None:
    """Name the command for the last torch that has what the error says is gone, if one is known."""
    last = torch_usage.last_release_for(error.details)
    if not last:
        return
    python = plan.target_python.version
    bounds = f"<={last}.99"
    torch = torch_releases.best(plan.toolchain.cuda, python, bounds)
    torch = torch or torch_releases.best(None, python, bounds)
    error.cause = f"The project's Python code uses something that is gone after torch {last}."
    error.fix = "Change that line, in a patch for --patch."
    if torch:
        error.fix = f"Build it for torch {torch}: {_command(plan, source, options, torch)}"


def _table_key(name: str) -> str:
    return re.sub(r"[^A-Za-z0-9]+", "-", name).lower()


def _for_cuda_12(plan: Plan, source: Source, options: WheelOptions) -> str:
    cuda = older_cuda.CUDA_12
    python = plan.target_python.version
    torch = torch_releases.best(cuda, python, plan.torch_bounds) or torch_releases.best(
        cuda, python
    )
    if not plan.has_archs_in(cuda) or (plan.torch and not torch):
        return "Port the source, in a patch for --patch: CUDA 12 can't build for these archs and this Python."
    command = _command(
        plan, source, options, torch if plan.torch else None, ["--cuda-version", str(cuda)]
    )
    return f"Build it for CUDA 12{' and a torch to match' if plan.torch else ''}: {command}"


def _command(
    plan: Plan,
    source: Source,
    options: WheelOptions,
    torch: Version | None,
    more: Sequence[str] = (),
) -> str:
    """Return the command for this build again, with another torch and `more` flags."""
    named = source.direct_url or source.portable_origin or source.name
    if named.startswith("file:") and "#" not in named:
        named = str(local_path(named))
    words = ["kernsmith", "wheel", getattr(options, "source", None) or named]
    if getattr(options, "has_many", False):
        words[-1] = named
    if plan.toolchain.arch_source.kind != "default":
        words += ["--arch", ";".join(plan.toolchain.arch_names)]
    if torch:
        words += ["--torch", str(torch)]
    if options.from_flag("python") and not options.target_is_complete:
        words += ["--python", str(options.python)]
    words += [f"--patch={path}" for path in options.patch]
    words += [f"--config-setting={setting}" for setting in options.config_setting]
    for name in ("cmake_args", "setup_args"):
        if options.from_flag(name):
            words.append(f"--{name.replace('_', '-')}={shlex.join(getattr(options, name))}")
    return shlex.join(map(str, [*words, *more]))
