"""Get the headers of the CCCL under test, lay them over a toolkit, and prove that they are used."""

import filecmp
import re
import shutil
from dataclasses import replace
from pathlib import Path

from kernsmith.builds.build import Build
from kernsmith.compile.launcher.command import CompilerCommand
from kernsmith.core.compilers import parse_depfile
from kernsmith.core.errors import CheckError, SettingError
from kernsmith.core.fingerprint import Memo
from kernsmith.core.runtime import process, storage
from kernsmith.core.runtime.diagnose import CommandError
from kernsmith.core.runtime.runner import Runner
from kernsmith.recipes.cccl import PROOF_SOURCE
from kernsmith.recipes.cccl.options import CcclOptions
from kernsmith.recipes.cccl.verdict import Compiles, NinjaFolder
from kernsmith.sources.checkout import check_out
from kernsmith.toolchain.cuda.overlay import CCCL_FOLDERS
from kernsmith.toolchain.environment import BuildEnvironment
from kernsmith.toolchain.tools import git

INSTALL_SCRIPT = "ci/install_cccl.sh"
_PROOF_HEADERS = ("cub/version.cuh", "thrust/version.h", "cuda/std/version", "nv/target")


class UnusableCandidateError(CheckError):
    """A version of CCCL that can't be installed, through a fault of its own."""


def header_tree(folder: Path) -> Path | None:
    """Return the folder that holds cub/, thrust/ and cuda/, in any layout of an installed CCCL."""
    for include in (".", "include", "nvidia/*/include"):
        for inner in (".", "cccl"):
            for found in folder.glob(f"{include}/{inner}/cub/version.cuh"):
                return found.parent.parent
    return None


def version(headers: Path) -> str:
    """Return the version of the CCCL in a header tree."""
    text = (headers / "cub/version.cuh").read_text(errors="replace")
    found = re.search(r"#\s*define CUB_VERSION (\d+)", text)
    if not found:
        return "of unknown version"
    number = int(found[1])
    return f"{number // 100000}.{number // 100 % 1000}.{number % 100}"


def named_by(options: CcclOptions) -> str | Path:
    """Return the URL or the folder of the CCCL under test. Refuse a folder that holds none."""
    cccl = options.cccl or options.root
    if isinstance(cccl, str) or (cccl / INSTALL_SCRIPT).exists() or (cccl / "HEAD").is_file():
        return cccl
    if not header_tree(cccl):
        origin = options.origins["cccl"] if options.cccl else "the root"
        raise SettingError(
            f"{cccl} ({origin}) has neither {INSTALL_SCRIPT} nor cub/version.cuh",
            "Pass --cccl with a CCCL checkout, a git URL or an installed include tree.",
        )
    if options.cccl_tag:
        problem = f"{cccl} is an include tree, so it has no {options.cccl_tag}"
        raise SettingError(problem, "Unset CCCL_TAG.")
    return cccl


def use(build: Build[CcclOptions], cccl: str | Path, tag: str | None) -> str | None:
    """Put the candidate in the private toolkit, and return its version. A dry run may not know it."""
    environment = build.toolbox.as_it_is()
    runner = environment.runner
    tools = environment.toolchain
    if not tools.private:
        environment.completed()  # Which says why this toolkit can't be copied.
    headers = _installed_headers(environment, cccl, tag)
    if not (headers and tools.cuda and tools.private):
        return None
    changed = runner.do(overlay, headers, tools.cuda.major, tools.private) or 0
    runner.say(f"Testing CCCL {version(headers)}; {changed} header(s) differ from the last run.")
    return version(headers)


def _installed_headers(
    environment: BuildEnvironment, cccl: str | Path, tag: str | None
) -> Path | None:
    if isinstance(cccl, Path) and not (cccl / INSTALL_SCRIPT).exists() and header_tree(cccl):
        return header_tree(cccl)
    runner = environment.runner
    clone = environment.work / "cccl"
    prefix = environment.work / "cccl-install"
    commit = _fetch(runner, cccl, tag, clone, offline=environment.options.offline)
    runner.report.results["cccl_commit"] = commit
    installed = Memo(prefix / ".kernsmith-memo", commit)
    if not installed.recall():
        if commit and not (clone / INSTALL_SCRIPT).exists():
            problem = f"{clone} is not CCCL: it has no {INSTALL_SCRIPT}"
            raise UnusableCandidateError(problem, "Name a CCCL checkout with --cccl.")
        runner.do(storage.emptied, prefix)  # Or a header that CCCL has deleted would live on.
        _run_installer(environment, clone / INSTALL_SCRIPT, prefix)
    if not commit:
        return None
    headers = header_tree(prefix)
    if not headers:
        problem = f"{INSTALL_SCRIPT} installed no cub/version.cuh"
        raise UnusableCandidateError(problem, "Repair that script.")
    installed.remember()
    return headers


def _run_installer(environment: BuildEnvironment, script: Path, prefix: Path) -> None:
    """Run CCCL's script, and blame CCCL unless the machine or the user stopped it."""
    # CCCL's own CMake looks for a toolkit, and the private one may hold a CCCL that is broken.
    plain = replace(environment, toolchain=replace(environment.toolchain, private=None))
    command = process.program("bash")[script, prefix].with_env(**plain.variables())
    try:
        with environment.runner.console.mode(hushed=True):
            environment.runner.run("Install CCCL", command.with_cwd(environment.work))
    except CommandError as error:
        if error.is_machines_fault:
            raise
        raise UnusableCandidateError(
            error.message, error.fix, cause=error.cause, details=error.details
        ) from None


def _fetch(
    runner: Runner, cccl: str | Path, tag: str | None, clone: Path, *, offline: bool
) -> str | None:
    def fetch_from(repo: str | Path) -> str | None:
        return check_out(
            runner, "CCCL", repo, tag or "HEAD", clone, offline=offline, submodules=None
        )

    if not isinstance(cccl, Path):
        return fetch_from(cccl)
    git.warn_if_refused(runner, cccl)
    if not tag and git.query(cccl, "status", "--porcelain", "--untracked-files=normal"):
        runner.warn(f"{cccl} has uncommitted changes, which this check leaves out")
    origin = git.query(cccl, "remote", "get-url", "origin")
    if tag and origin and (origin.startswith(("/", ".", "file://")) or not offline):
        try:
            return fetch_from(cccl / origin if origin.startswith(("/", ".")) else origin)
        except CommandError:
            runner.warn(f"can't fetch {tag} from the origin of {cccl}; trying the checkout")
    return fetch_from(cccl)


def overlay(headers: Path, cuda_major: int, home: Path) -> int:
    """Put the candidate in the private toolkit in `home`, and return how many files changed."""
    place = home / "include/cccl" if cuda_major >= 13 else home / "include"
    changed = 0
    for part in CCCL_FOLDERS:
        folder = headers / part if (headers / part).is_dir() else headers.parent / part
        if not folder.is_dir():
            problem = f"{headers} has no {part}/"
            raise UnusableCandidateError(problem, "Name a complete CCCL with --cccl.")
        changed += _copy_changed(folder, place / part)
        if part == "nv":  # The toolkit's own headers look for this one at the top.
            changed += _copy_changed(folder, home / "include/nv")
    return changed


def _copy_changed(folder: Path, copy: Path) -> int:
    """Write only the files that differ, so that ninja rebuilds exactly what includes them."""
    wanted = {copy / path.relative_to(folder): path for path in folder.rglob("*") if path.is_file()}
    gone = [path for path in copy.rglob("*") if path.is_file() and path not in wanted]
    for path in gone:
        path.unlink()
    filecmp.clear_cache()  # It goes by size and mtime.
    changed = len(gone)
    for place, path in wanted.items():
        if not (place.is_file() and filecmp.cmp(path, place, shallow=False)):
            with storage.replacing(place) as partial:  # Never through a hard link to the toolkit.
                shutil.copyfile(path, partial)
            changed += 1
    return changed


def prove(ninja: NinjaFolder, compiles: Compiles) -> None:
    """Show, with the flags of a real compile, that every part of CCCL comes from the overlay."""
    environment = ninja.environment
    if environment.options.dry_run:
        return
    folder = ninja.folder
    command, _ = next(iter(compiles.values()))
    runner = environment.runner
    home = (environment.work / "cuda").resolve()
    listing = environment.work / "proof.d"
    nvcc, *flags = CompilerCommand(process.argv_of(command)).without("-gencode")
    command = process.program(nvcc)[flags, "-M", PROOF_SOURCE, "-o", listing]
    with runner.section("Prove that the compiler uses this CCCL"):
        runner.run("List the headers", command.with_env(**environment.variables()).with_cwd(folder))
        paths = parse_depfile(listing.read_text())
        for header in _PROOF_HEADERS:
            found = [(folder / path).resolve() for path in paths if path.endswith(f"/{header}")]
            if not found or not all(path.is_relative_to(home) for path in found):
                raise CheckError(
                    f"the compiler takes <{header}> from {found[0] if found else 'nowhere'}, "
                    "not from the CCCL under test",
                    "Remove the include path that comes first, in CUDAFLAGS or --cmake-args.",
                )
            runner.say(f"  <{header}> is {found[0]}")
