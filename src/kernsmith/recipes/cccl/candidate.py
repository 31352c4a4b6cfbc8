"""The CCCL under test: get its headers, overlay them on a toolkit, and prove that they are used."""

import os
import re
from dataclasses import replace
from pathlib import Path

from kernsmith.environment import Environment
from kernsmith.errors import CheckError, SettingError
from kernsmith.launcher.step import parse_depfile
from kernsmith.recipes.cccl import PROOF_SOURCE
from kernsmith.runtime import mirror, process, storage
from kernsmith.runtime.diagnose import CommandError
from kernsmith.runtime.process import Command
from kernsmith.runtime.runner import Runner
from kernsmith.toolchain.cuda.overlay import CCCL_FOLDERS
from kernsmith.tools import git

INSTALL_SCRIPT = "ci/install_cccl.sh"
_PROOF_HEADERS = ("cub/version.cuh", "thrust/version.h", "cuda/std/version", "nv/target")


class UnusableCandidateError(CheckError):
    """This version of CCCL can't be installed, through a fault of its own."""


def header_tree(folder: Path) -> Path | None:
    """The folder that holds cub/, thrust/ and cuda/, in any layout that CCCL is installed in."""
    for include in (".", "include", "nvidia/*/include"):
        for inner in (".", "cccl"):
            for found in folder.glob(f"{include}/{inner}/cub/version.cuh"):
                return found.parent.parent
    return None


def version(headers: Path) -> str:
    text = (headers / "cub/version.cuh").read_text(errors="replace")
    if not (found := re.search(r"#\s*define CUB_VERSION (\d+)", text)):
        return "of unknown version"
    number = int(found[1])
    return f"{number // 100000}.{number // 100 % 1000}.{number % 100}"


def check(cccl: str | Path, tag: str | None, origin: object) -> None:
    if isinstance(cccl, str) or (cccl / INSTALL_SCRIPT).exists() or (cccl / "HEAD").is_file():
        return
    if not header_tree(cccl):
        raise SettingError(
            f"{cccl} ({origin}) has neither {INSTALL_SCRIPT} nor cub/version.cuh",
            "Pass --cccl with a CCCL checkout, a git URL or an installed include tree.",
        )
    if tag:
        raise SettingError(f"{cccl} is an include tree, so it has no {tag}", "Unset CCCL_TAG.")


def use(environment: Environment, cccl: str | Path, tag: str | None) -> str | None:
    """Put the candidate in the private toolkit, and return its version."""
    runner, tools = environment.runner, environment.toolchain
    if not ((headers := _install(environment, cccl, tag)) and tools.cuda and tools.private):
        return None
    changed = runner.do(overlay, headers, tools.cuda.major, tools.private)
    runner.say(
        f"Testing CCCL {version(headers)}; {changed or 0} header(s) differ from the last run."
    )
    return version(headers)


def _install(environment: Environment, cccl: str | Path, tag: str | None) -> Path | None:
    """The candidate's installed headers."""
    runner, work = environment.runner, environment.work
    is_plain_folder = isinstance(cccl, Path) and not (cccl / INSTALL_SCRIPT).exists()
    if is_plain_folder and (tree := header_tree(Path(cccl))):
        return tree
    clone, prefix = work / "cccl", work / "cccl-install"
    commit = _fetch(runner, cccl, tag, clone, environment.options.offline)
    runner.report.results["cccl_commit"] = commit
    if not commit or not storage.is_stamped(prefix, commit):
        if commit and not (clone / INSTALL_SCRIPT).exists():
            problem = f"{clone} is not CCCL: it has no {INSTALL_SCRIPT}"
            raise UnusableCandidateError(problem, "Name a CCCL checkout with --cccl.")
        runner.do(storage.emptied, prefix)  # Or a header that CCCL deleted would live on.
        # CCCL's own CMake looks for a toolkit, and the private one may have no CCCL yet.
        environment = replace(environment, toolchain=replace(environment.toolchain, private=None))
        script = process.program("bash")[clone / INSTALL_SCRIPT, prefix]
        with runner.console.mode(hushed=True):
            _run_installer(runner, script.with_env(**environment.variables()).with_cwd(work))
    if not commit:
        return None
    if not (tree := header_tree(prefix)):
        problem = f"{INSTALL_SCRIPT} installed no cub/version.cuh"
        raise UnusableCandidateError(problem, "Repair that script.")
    storage.stamp(prefix, commit)
    return tree


def _run_installer(runner: Runner, installer: Command) -> None:
    """Run CCCL's script, and blame CCCL unless the machine or the user stopped it."""
    try:
        runner.run("Install CCCL", installer)
    except CommandError as error:
        if error.is_machines_fault:
            raise
        raise UnusableCandidateError(
            error.message, error.fix, cause=error.cause, details=error.details
        ) from None


def _fetch(
    runner: Runner, cccl: str | Path, tag: str | None, clone: Path, offline: bool
) -> str | None:
    def checkout(repo: str | Path) -> str | None:
        return git.checkout(
            runner, "CCCL", repo, tag or "HEAD", clone, offline=offline, submodules=None
        )

    if isinstance(cccl, Path):
        git.warn_if_refused(runner, cccl)
        if not tag and git.ask(cccl, "status", "--porcelain", "--untracked-files=normal"):
            runner.warn(f"{cccl} has uncommitted changes, which this check leaves out")
        origin = git.ask(cccl, "remote", "get-url", "origin")
        if tag and origin and (origin.startswith(("/", ".", "file://")) or not offline):
            try:
                return checkout(cccl / origin if origin.startswith(("/", ".")) else origin)
            except CommandError:
                runner.warn(f"can't fetch {tag} from the origin of {cccl}; trying the checkout")
    return checkout(cccl)


def overlay(headers: Path, cuda_major: int, home: Path) -> int:
    """Put the candidate in the private toolkit in `home`, and return how many files changed."""
    place = "cccl/" if cuda_major >= 13 else ""
    wanted = {}
    for part in CCCL_FOLDERS:
        folder = headers / part if (headers / part).is_dir() else headers.parent / part
        if not folder.is_dir():
            raise UnusableCandidateError(
                f"{headers} has no {part}/", "Name a complete CCCL with --cccl."
            )
        for name, path in mirror.files(folder.resolve()).items():
            wanted[f"{place}{part}/{name}"] = os.path.realpath(path)
            if part == "nv":  # The toolkit's own headers look for this one at the top.
                wanted[f"nv/{name}"] = os.path.realpath(path)
    return mirror.mirror(wanted, home / "include", home / "cccl-files.json")


def prove(environment: Environment, command: Command, folder: Path) -> None:
    """Show, with the flags of a real compile, that every part of CCCL comes from the overlay."""
    runner, work = environment.runner, environment.work
    home, listing = work / "cuda", work / "proof.d"
    nvcc, *rest = process.describe(command)[0]
    flags = [word for before, word in zip(["", *rest], rest, strict=False) if before != "-gencode"]
    flags = [word for word in flags if not word.startswith(("--generate-code", "-gencode"))]
    command = process.program(nvcc)[flags, "-M", PROOF_SOURCE, "-o", listing]
    with runner.stage("Prove that the compiler uses this CCCL"):
        runner.run("List the headers", command.with_env(**environment.variables()).with_cwd(folder))
        paths = parse_depfile(listing.read_text())
        for header in _PROOF_HEADERS:
            found = [(folder / path).resolve() for path in paths if path.endswith(f"/{header}")]
            if not found or not all(path.is_relative_to(home.resolve()) for path in found):
                raise CheckError(
                    f"the compiler takes <{header}> from {found[0] if found else 'nowhere'}, "
                    "not from the CCCL under test",
                    "Remove the include path that comes first, in CUDAFLAGS or --cmake-args.",
                )
            runner.say(f"  <{header}> is {found[0]}")
