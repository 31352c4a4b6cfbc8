"""The checks that stand between a built file and the output folder."""

import os
from collections.abc import Sequence
from pathlib import Path

from kernsmith.artifacts.binaries import binary, loader, wheelfile
from kernsmith.artifacts.binaries.binary import Binary
from kernsmith.artifacts.verify import checks
from kernsmith.artifacts.verify.checks import Check, CheckResult, Expectations
from kernsmith.artifacts.verify.import_check import ImportCheck
from kernsmith.artifacts.verify.loading import LoadPolicy
from kernsmith.core.errors import CheckError
from kernsmith.toolchain.environment import BuildEnvironment
from kernsmith.toolchain.python import interpreter
from kernsmith.toolchain.python.interpreter import Python


def check_library(
    environment: BuildEnvironment,
    built: Path,
    place: Path,
    expected: Expectations,
    more: Check | None,
) -> CheckResult:
    """Check a library or a program that is to be published at `place`."""
    if not built.is_file():
        raise CheckError(f"{built} was not built", "Publish the file that a command has made.")
    with built.open("rb") as file:
        if not binary.is_binary(file.read(8)):
            raise CheckError(f"{built} is neither a binary nor a wheel", "Publish a .so or a .whl.")
    library = binary.read(built)
    verdict = CheckResult()
    checks.check_contents(built.name, [library], expected, verdict)
    if library.elf.kind in ("ET_DYN", "ET_EXEC"):
        place.parent.mkdir(parents=True, exist_ok=True)  # Its RUNPATH starts there.
        _check_loading(
            environment, library, Path(os.path.realpath(place.parent)), expected, verdict
        )
    if more:
        verdict.checks += more(built)
    return verdict


def _check_loading(
    environment: BuildEnvironment,
    library: Binary,
    folder: Path,
    expected: Expectations,
    verdict: CheckResult,
) -> None:
    python = environment.python
    tools = environment.toolchain
    elf = library.elf
    provided = [*loader.DRIVER, *expected.provided]
    process = loader.Loader()
    if (elf.module_inits or elf.links_torch) and not elf.is_program:
        if python:
            # A torch extension may link to none of torch's libraries, and still rely on its CUDA.
            process = loader.inside(python, with_torch=elf.links_torch or bool(environment.torch))
        else:
            provided += ["Py*", "_Py*"]
    process.by_hand = loader.by_file_name(tools.library_path())
    load = LoadPolicy(process, python, provided).check(library, folder)
    load.require()
    verdict.checks.append("symbols")
    verdict.consulted |= process.consulted

    if load.needs_host:
        verdict.unchecked.append("what its host supplies")
    elif python and library.is_module and load.unresolved and not tools.library_path():
        verdict.unchecked.append(f"import {library.module_name}: it needs a GPU")
    elif python and library.is_module:
        # It is imported from the work folder, where its RUNPATH leads nowhere.
        needed = [other for other in load.unresolved.loaded[1:] if other not in process.known_good]
        env = tools.loader_env([other.path.parent for other in needed])
        command = interpreter.script(python.executable, "import_module.py")[elf.path]
        environment.runner.run(f"Import {library.name}", command.with_env(**env))
        verdict.checks.append(f"import {library.module_name}")


def check_wheels(
    environment: BuildEnvironment,
    python: Python,
    paths: Sequence[Path],
    expected: Expectations,
    more: Check | None,
) -> dict[Path, CheckResult]:
    """Check wheels that are installed together. `expected` is for the first."""
    wheels = [wheelfile.read(path) for path in paths]
    verdicts: dict[Path, CheckResult] = {}
    with environment.runner.section("Try the wheels in a clean environment"):
        trial = ImportCheck.set_up(environment, python, wheels)
        for wheel in wheels:
            names = set(map(binary.installed_name, wheel.files))
            libraries = [library for library in trial.libraries if library.name in names]
            verdict = CheckResult()
            checks.check_contents(
                wheel.path.name, libraries, Expectations() if verdicts else expected, verdict
            )
            if wheel.oldest_abi3:
                for library in libraries:
                    checks.require_true_abi3(library, wheel.oldest_abi3)
                verdict.checks.append("abi3")
            verdicts[wheel.path] = verdict
        together = trial.run(expected.provided)
        if more:
            together.checks += more(trial.site)
    for verdict in verdicts.values():
        verdict.extend(together)
    return verdicts
