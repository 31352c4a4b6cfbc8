"""Which torch to build against: a Python's own, or a release from PyPI."""

from kernsmith.arch import Version
from kernsmith.errors import MachineError, SettingError
from kernsmith.python import torches
from kernsmith.python.interpreter import Python, Torch
from kernsmith.runtime.runner import Runner
from kernsmith.settings.options import Options, detected


def for_cuda(
    runner: Runner,
    options: Options,
    python: Python,
    cuda: Version,
    *,
    must_import: bool,
    below: Version | None = None,
) -> Torch | Version | None:
    """The Python's torch if it fits the toolkit, else a release that does.

    If the result `must_import` in that Python, a misfit is an error.
    """
    wanted, own = options.torch, python.torch
    if own and wanted in (None, own.release):
        if not (misfit := _misfit(own, cuda, below)):
            if own.cuda != cuda:
                runner.warn(f"{own} and the CUDA {cuda} toolkit differ in their minor version")
            return own
        problem, fix = f"{python} has {own}, {misfit[0]}", misfit[1]
        if must_import or options.from_flag("python") or options.offline:
            runner.missing(problem, fix)
            return own
        runner.warn(f"{problem}; building against another torch")
    if options.offline:
        runner.missing(
            f"{python} has no torch{f' {wanted}' if wanted else ''}, and --offline downloads none",
            "Name a Python that has it with --python.",
        )
    if wanted:
        source = options.sources["torch"]
        if conflict := torches.conflict(wanted, cuda, python.version):
            raise SettingError(f"{source}: {conflict}", "Change it, --cuda-version or --python.")
        if below and wanted >= below:
            raise SettingError(f"{source}: this source needs a torch below {below}", "Lower it.")
    elif wanted := torches.best(cuda, python.version, below):
        runner.note_setting("torch", wanted, detected(f"fits CUDA {cuda}"))
    else:
        runner.missing(
            f"PyPI has no torch for CUDA {cuda} and Python {python.version}",
            "Install a torch that fits, and name its Python with --python.",
        )
    return wanted


def check_installed(torch: Torch | None, cuda: Version) -> None:
    """An index may give another build of a release than PyPI does."""
    if torch and (misfit := _misfit(torch, cuda, None)):
        raise MachineError(
            f"the package index gave {torch}, {misfit[0]}",
            "Point UV_DEFAULT_INDEX at an index whose torch is for this CUDA, or install one "
            "yourself and name its Python with --python.",
        )


def _misfit(torch: Torch, cuda: Version, below: Version | None) -> tuple[str, str] | None:
    other = "name another Python with --python, or another torch with --torch."
    if torch.cuda is None:
        return "which has no CUDA support", f"Install a CUDA build of torch, {other}"
    if torch.cuda.major != cuda.major:
        return f"but the toolkit is CUDA {cuda}", f"Pass --cuda-version {torch.cuda}, {other}"
    if below and torch.release >= below:
        return f"but this source needs a torch below {below}", f"Build a newer source, {other}"
    return None
