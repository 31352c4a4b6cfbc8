"""What is particular to the EX engine's tree: where it lies, and what its registry asks of a factor."""

import os
import re
import sys
from pathlib import Path

from kernsmith import probes
from kernsmith.builds.build import Build
from kernsmith.core.errors import CheckError, SettingError
from kernsmith.core.fingerprint import Inputs, Memo
from kernsmith.core.runtime import process
from kernsmith.recipes import bundled
from kernsmith.recipes.options import AllTargetsOptions


def find_engine(
    build: Build[AllTargetsOptions], folder: str, *, or_bundled: bool = True
) -> Path | None:
    """Return ex_engine/ if the root has `folder` in it, and None for a project with its own targets.

    A place that has neither gets the sources bundled with kernsmith, unless --root has named it.
    """
    options = build.options
    root = options.root
    if (root / folder).is_dir():
        return root / "ex_engine"
    if options.pyproject.get("targets"):
        return None
    if not or_bundled or options.is_given("root"):
        raise SettingError(
            f"{root} declares no target, and has no {folder}",
            "Declare one under [tool.kernsmith.targets] in pyproject.toml, or point --root at "
            "the folder that does, or that holds ex_engine/.",
        )
    build.say(f"{root} has no {folder}: building the sources bundled with kernsmith.")
    return bundled.root() / "ex_engine"


def flags_for_machines_glog() -> list[str]:
    """Return what links glog where it is installed. Elsewhere, kernsmith supplies and links its own."""
    is_installed = any(Path(prefix, "include/glog").is_dir() for prefix in ("/usr", "/usr/local"))
    return ["-Wl,--push-state,--as-needed,-lglog,--pop-state"] if is_installed else []


def publish_header(build: Build[AllTargetsOptions], engine: Path | None) -> None:
    """Put the registry's header beside it, so that the output folder is enough for a C program."""
    header = engine and engine / "include/ex_engine.h"
    if header and header.is_file() and (build.output_dir / "libex_registry.so").is_file():
        build.copy(header)


def warn_of_unused_sources(build: Build[AllTargetsOptions], folder: str) -> None:
    """Warn of each factor and binding under `folder` that none of the build's targets compiles."""
    root = build.options.root
    patterns = ("**/bindings/*_bind.cpp", "**/factor_*.cu")
    candidates = {path for pattern in patterns for path in (root / folder).glob(pattern)}
    unused = sorted(path.relative_to(root) for path in candidates - build.sources)
    if not unused:
        return
    kind = "cuda-library" if unused[0].suffix == ".cu" else "torch-extension"
    build.warn(
        f"no target builds {', '.join(map(str, unused))}. Declare each in pyproject.toml, as in:\n"
        f"    [tool.kernsmith.targets.{unused[0].stem.removesuffix('_bind')}]\n"
        f'    kind = "{kind}"\n    sources = ["{unused[0]}"]'
    )


def check_factor(build: Build[AllTargetsOptions], engine: Path | None, library: Path) -> list[str]:
    """Load a library that is named as a factor, and refuse it if the registry would. Needs no GPU."""
    named = re.fullmatch(r"ex_factor_(\d+)\.so", library.name)
    if not named or not engine:
        return []
    header = engine / "include/ex_engine.h"
    memo = Memo(build.work / "factors" / library.name, library)
    if remembered := memo.recall():
        return list(remembered.result["checks"])
    checks = []
    if header.is_file() and b"factor_id" in header.read_bytes():  # Or it has another interface.
        if not _is_factor(build, library, int(named[1])):
            return []
        checks.append(f"factor {named[1]}")
    memo.remember(Inputs([library, header]), checks=checks)
    return checks


def _is_factor(build: Build[AllTargetsOptions], library: Path, number: int) -> bool:
    """Return False if the library can't be loaded on this machine, so that nothing can be told."""
    folders = [
        build.output_dir,
        build.options.corex_root / "lib64",
        os.environ.get("LD_LIBRARY_PATH"),
    ]
    command = process.program(sys.executable)["-IS", probes.path("ex_factor.py"), library]
    search = os.pathsep.join(str(folder) for folder in folders if folder)
    answer = process.capture(command.with_env(LD_LIBRARY_PATH=search))
    verdict, _, detail = answer.out.strip().rpartition("\n")[2].partition(" ")
    if verdict == "unloadable":
        build.warn(
            f"{library.name} doesn't load on this machine, so its number is unchecked: {detail}"
        )
        return False
    if verdict == "factor" and int(detail) == number:
        return True
    problems = {
        "factor": f"says that it is factor {detail}",
        "null": "returns no factor",
        "empty": "returns a factor with no kernel",
    }
    raise CheckError(
        f"the ex_get_factor of {library.name} {problems.get(verdict, 'crashes')}",
        f"Make it return a factor with a kernel, whose factor_id is {number}.",
        cause=f"The registry loads that file as factor {number}, and refuses anything else.",
        details=answer.err.strip(),
    )
