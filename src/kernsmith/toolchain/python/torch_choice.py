"""Choose the torch to build against: a Python's own, or a release from PyPI."""

from dataclasses import dataclass

from kernsmith.core.arch import Version
from kernsmith.core.errors import MachineError, SettingError
from kernsmith.core.runtime.runner import Runner
from kernsmith.core.settings.options import Options, detected
from kernsmith.toolchain.python import torch_releases
from kernsmith.toolchain.python.interpreter import Python, Torch

_OTHERWISE = "name another Python with --python, or another torch with --torch."


@dataclass(frozen=True)
class TorchConstraints:
    """What a build asks of its torch."""

    must_import: bool = False  # The result is bound for the chosen Python, and so for its torch.
    below: Version | None = None  # From here on, the source doesn't compile.
    bounds: str = ""  # What the project says, such as "<2.9". The user's choice overrides it.


def for_cuda(
    runner: Runner, options: Options, python: Python, cuda: Version, constraints: TorchConstraints
) -> Torch | Version | None:
    """Return the Python's torch if it fits the toolkit, and otherwise a release that does."""
    own = python.torch
    if own and own.is_the_one(options.torch):
        misfit = _misfit(own, cuda, constraints.below)
        if not misfit:
            if own.cuda != cuda:
                runner.warn(f"{own} and the CUDA {cuda} toolkit differ in their minor version")
            return own
        problem = f"{python} has {own}, {misfit.message}"
        if constraints.must_import or options.from_flag("python") or options.offline:
            runner.missing(problem, misfit.fix)
            return own
        runner.warn(f"{problem}; building against another torch")
    if options.offline:
        wanted = f"torch {options.torch}" if options.torch else "torch"
        runner.missing(
            f"{python} has no {wanted}, and --offline downloads none",
            "Name a Python that has it with --python.",
        )
    if options.torch:
        _check_named(options, options.torch, python, cuda, constraints.below)
        return options.torch
    return _newest_that_fits(runner, python, cuda, constraints)


def _check_named(
    options: Options, torch: Version, python: Python, cuda: Version, below: Version | None
) -> None:
    source = options.origins["torch"]
    if conflict := torch_releases.conflict(torch, cuda, python.version):
        raise SettingError(f"{source}: {conflict}", "Change it, --cuda-version or --python.")
    if below and torch >= below:
        fix = "Name an older torch, or build a newer source."
        raise SettingError(f"{source}: this source needs a torch below {below}", fix)


def _newest_that_fits(
    runner: Runner, python: Python, cuda: Version, constraints: TorchConstraints
) -> Version | None:
    limit = f"<{constraints.below}" if constraints.below else ""
    torch = torch_releases.best(
        cuda, python.version, ",".join(filter(None, [limit, constraints.bounds]))
    )
    torch = torch or torch_releases.best(cuda, python.version, limit)
    if torch:
        runner.note_setting("torch", torch, detected(f"fits CUDA {cuda}"))
    else:
        runner.missing(
            f"PyPI has no torch for CUDA {cuda} and Python {python.version}",
            "Install a torch that fits, and name its Python with --python.",
        )
    return torch


def check_installed(torch: Torch | None, cuda: Version) -> None:
    """Refuse a freshly installed torch that doesn't fit: an index may hold another build."""
    if torch and (misfit := _misfit(torch, cuda, None)):
        raise MachineError(
            f"the package index gave {torch}, {misfit.message}",
            "Point UV_DEFAULT_INDEX at an index whose torch is for this CUDA, or install one "
            "yourself and name its Python with --python.",
        )


def _misfit(torch: Torch, cuda: Version, below: Version | None) -> MachineError | None:
    """Return the end of a sentence that says why this torch won't do, with the fix."""
    if torch.cuda is None:
        fix = f"Install a CUDA build of torch, {_OTHERWISE}"
        return MachineError("which has no CUDA support", fix)
    if torch.cuda.major != cuda.major:
        fix = f"Pass --cuda-version {torch.cuda}, {_OTHERWISE}"
        return MachineError(f"but the toolkit is CUDA {cuda}", fix)
    if below and torch.release >= below:
        fix = f"Build a newer source, {_OTHERWISE}"
        return MachineError(f"but this source needs a torch below {below}", fix)
    return None
