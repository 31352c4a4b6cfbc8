"""Settle the arch list of an nvcc build, from the user's lists, the GPUs, or a default."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from kernsmith.core import arch
from kernsmith.core.arch import Arch, Version
from kernsmith.core.errors import SettingError, origin
from kernsmith.core.runtime import machine
from kernsmith.core.runtime.runner import Runner
from kernsmith.core.settings.options import (
    DEFAULT,
    Options,
    SettingSource,
    agreed,
    detected,
    variable,
)
from kernsmith.toolchain.cuda.toolkits import Toolkit
from kernsmith.toolchain.python import interpreter
from kernsmith.toolchain.python.interpreter import Python

CMAKE_LISTS = ("CMAKE_CUDA_ARCHITECTURES", "TORCH_CUDA_ARCH_LIST")
ArchDefault = Callable[[Runner, Toolkit, Python | None], tuple[list[Arch], SettingSource]]
Adjust = Callable[[list[Arch], Version], list[Arch]]  # Given the toolkit's version too.


def visible() -> list[Arch]:
    """Return the best target for each visible GPU."""
    return arch.merge(arch.for_gpu(gpu.capability) for gpu in machine.gpus())


def visible_or_oldest(
    runner: Runner, toolkit: Toolkit, _: Python | None
) -> tuple[list[Arch], SettingSource]:
    """Return the visible GPUs' archs, or else the oldest arch with PTX, which runs on any."""
    if archs := visible():
        return archs, detected("the visible GPUs")
    numbers = [int(name) for name in toolkit.available if name.isdigit()]
    oldest = Arch(min((number for number in numbers if number >= 70), default=70), ptx=True)
    runner.say_once(
        f"No GPU is visible: building for {oldest}, which newer GPUs run too. See --arch."
    )
    return [oldest], DEFAULT


def visible_to_torch(
    runner: Runner, _: Toolkit, python: Python | None
) -> tuple[list[Arch], SettingSource]:
    """Return the archs of the GPUs that the Python's torch sees, or else the driver. None is an error."""
    if python and python.torch and machine.has_nvidia_driver():  # Importing torch takes seconds.
        capabilities = interpreter.ask(python.executable, "--gpus")["capabilities"]
        archs = arch.merge(arch.for_gpu(major * 10 + minor) for major, minor in capabilities)
    else:
        archs = visible()
    if not archs:
        fix = "Pass --arch (9.0a for Hopper), or set TORCH_CUDA_ARCH_LIST."
        runner.missing("no GPU is visible", fix)
    return archs or [arch.for_gpu(90)], detected("the visible GPUs")


def supported_of(archs: str) -> ArchDefault:
    """Return a default that takes as much of this list as the toolkit compiles for."""
    return lambda _, toolkit, python: (arch.defaults(archs, toolkit.available), DEFAULT)


def default_from(text: str) -> ArchDefault:
    """Return the default that a session names: a list, "native", or "" for the usual one."""
    if text == "native":
        return visible_to_torch
    return supported_of(text) if text else visible_or_oldest


@dataclass(frozen=True)
class ArchPolicy:
    """How one build settles its archs."""

    default: ArchDefault = visible_or_oldest
    adjust: Adjust | None = None
    # The lists in the user's CMake arguments, which are never adjusted.
    stated: Mapping[SettingSource, str] = field(default_factory=dict)


@dataclass(frozen=True)
class ArchChoice:
    """The archs of a build, and where they came from."""

    archs: list[Arch]
    source: SettingSource
    cmake_archs: list[Arch]  # The user's own list for CMake, if it is shorter than torch's.


def choose(
    runner: Runner, options: Options, toolkit: Toolkit, policy: ArchPolicy, python: Python | None
) -> ArchChoice:
    """Settle the archs, and check them against the toolkit and the driver."""
    lists = dict(policy.stated)
    if options.arch and not (lists and options.origins["arch"].kind == "config"):
        lists[options.origins["arch"]] = options.arch
    parsed = {source: _parse(text, source, toolkit) for source, text in lists.items()}
    cmake_archs = _take_shorter_cmake_list(parsed)
    archs, source = agreed(parsed, arch.spell) or policy.default(runner, toolkit, python)
    if policy.adjust and not policy.stated:
        archs = policy.adjust(archs, toolkit.version)
    try:
        arch.check(archs, toolkit.version, toolkit.available, source)
    except SettingError as error:
        if toolkit.release or options.cuda_version:
            raise
        runner.missing(error.message, error.fix)  # Another machine's toolkit may well have them.
    for gpu in machine.gpus():
        _check_driver(runner, toolkit, archs, gpu, is_for_here=source.kind == "detected")
    return ArchChoice(archs, source, cmake_archs)


def _take_shorter_cmake_list(lists: dict[SettingSource, list[Arch]]) -> list[Arch]:
    """Take CMake's list out of `lists` if it lies within torch's, which then covers the rest."""
    names = {source: {target.name for target in archs} for source, archs in lists.items()}
    for source, own in names.items():
        if "CMAKE_CUDA" in source.label and any(own < other for other in names.values()):
            return [replace(target, ptx=not target.cubin) for target in lists.pop(source)]
    return []


def _parse(text: str, source: SettingSource, toolkit: Toolkit) -> list[Arch]:
    with origin(source):
        is_cmakes = "CMAKE_CUDA" in source.label or source == variable("CUDAARCHS")
        return arch.parse(text, toolkit.available, native=visible, cmake=is_cmakes)


def _check_driver(
    runner: Runner, toolkit: Toolkit, archs: list[Arch], gpu: machine.Gpu, *, is_for_here: bool
) -> None:
    newest = gpu.newest_cuda(toolkit.home)
    cuda = toolkit.version
    problem = f"driver {gpu.driver} runs CUDA {newest} at most, but the toolkit is CUDA {cuda}"
    has_cubin = any(target.cubin_runs_on(gpu.capability) for target in archs)
    has_only_ptx = not has_cubin and any(target.runs_on(gpu.capability) for target in archs)
    if newest.major < cuda.major and is_for_here:
        runner.missing(problem, "Update the driver, or pass an older --cuda-version.")
    elif newest.major < cuda.major:
        runner.warn(f"{problem}: the result won't run on this machine")
    elif newest < cuda and has_only_ptx:
        needed = machine.driver_for(cuda)
        runner.warn(f"{problem}: the {gpu.name} gets only PTX, which needs {needed}")


def require_at_least(
    archs: Sequence[Arch], source: SettingSource, oldest: Arch, project: str
) -> None:
    """Refuse an arch list that holds a GPU which is too old for a project."""
    for target in archs:
        if target.number < oldest.number:
            raise SettingError(
                f"{project} needs {oldest.dotted} or newer, but {source} holds {target.dotted}",
                "Pass --arch without it. (A container image often presets that variable.)",
            )
