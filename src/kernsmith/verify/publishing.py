"""The checks that stand between a built file and the output folder."""

import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path

from kernsmith.binaries import binary, contents, loader, wheelfile
from kernsmith.environment import Environment
from kernsmith.errors import CheckError
from kernsmith.python import interpreter
from kernsmith.python.interpreter import Python
from kernsmith.verify import checks
from kernsmith.verify import trial as trials
from kernsmith.verify.checks import Promise, Verdict

# Given the library, or the folder that wheels are installed in, it returns what it has checked.
Check = Callable[[Path], Sequence[str]]
Checked = dict[Path, tuple[list[str], Verdict]]  # For each file, its device code and its verdict.


def check_library(
    environment: Environment, built: Path, published: Path, promise: Promise, more: Check | None
) -> Checked:
    if not built.is_file():
        raise CheckError(f"{built} was not built", "Publish the file that a command has made.")
    with built.open("rb") as file:
        if not binary.is_binary(file.read(8)):
            raise CheckError(f"{built} is neither a binary nor a wheel", "Publish a .so or a .whl.")
    library, verdict, python = binary.read(built), Verdict(), environment.python
    checks.check_contents(built.name, [library], promise, verdict)
    elf, tools = library.elf, environment.toolchain
    if elf.kind in ("ET_DYN", "ET_EXEC"):
        published.parent.mkdir(parents=True, exist_ok=True)  # Its RUNPATH starts there.
        is_for_python = bool(elf.module_inits or elf.links_torch) and not elf.is_program
        paper = (
            loader.inside(python, elf.links_torch) if python and is_for_python else loader.Loader()
        )
        paper.last_resort = tools.library_path()
        gaps = paper.open(elf, Path(os.path.realpath(published.parent)))
        provided = [*promise.provided, *("Py*", "_Py*") * (is_for_python and not python)]
        checks.require_loading(built.name, gaps, provided, python.torch if python else None)
        verdict.checks.append("symbols")
        if gaps.without(loader.matching(*loader.DRIVER)):
            verdict.unchecked.append("what its host supplies")
        elif python and library.is_module:
            if gaps and not tools.library_path():
                verdict.unchecked.append(f"import {library.module_name}: it needs a GPU")
            else:
                load = interpreter.script(python.executable, "import_module.py")[built]
                env = tools.loader_env(
                    [each.path.parent for each in gaps.loaded[1:] if each not in paper.trusted]
                )
                environment.runner.run(f"Import {built.name}", load.with_env(**env))
                verdict.checks.append(f"import {library.module_name}")
    verdict.checks += more(built) if more else []
    return {built: (library.compiled_for, verdict)}


def check_wheels(
    environment: Environment,
    python: Python,
    built: Sequence[Path],
    promise: Promise,
    more: Check | None,
) -> Checked:
    """Wheels that are installed together. The promise is of the first."""
    wheels, checked, shared = [*map(wheelfile.read, built)], Checked(), Verdict()
    with environment.runner.stage("Try the wheels in a clean environment"):
        trial = trials.set_up(environment, python, wheels)
        for wheel in wheels:
            names = {re.sub(r"^[^/]+\.data/(pure|plat)lib/", "", name) for name in wheel.files}
            inside, verdict = [each for each in trial.binaries if each.name in names], Verdict()
            checks.check_contents(
                wheel.path.name, inside, promise if not checked else Promise(), verdict
            )
            if oldest := wheel.oldest_abi3:
                for library in inside:
                    checks.require_true_abi3(library, oldest)
                verdict.checks.append("abi3")
            checked[wheel.path] = contents.codes(inside), verdict
        trials.check(trial, wheels, promise, shared)
        shared.checks += more(trial.site) if more else []
    for _, verdict in checked.values():
        verdict.checks += shared.checks
        verdict.unchecked += shared.unchecked
        verdict.warnings += shared.warnings
    return checked
