"""The CCCL under test: get its headers, overlay them on a toolkit, and prove that they are used."""

from __future__ import annotations

import re
from pathlib import Path

from kernsmith import payload, run, source, storage
from kernsmith.build import Build
from kernsmith.diagnose import CommandError
from kernsmith.errors import CheckError, SettingError
from kernsmith.toolchain.cuda import Toolkit
from kernsmith.toolchain.overlay import CCCL_FOLDERS

INSTALL_SCRIPT = "ci/install_cccl.sh"
_PROOF_HEADERS = ("cub/version.cuh", "thrust/version.h", "cuda/std/version", "nv/target")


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


def check(cccl: str | Path, tag: str | None, origin: str) -> None:
    if isinstance(cccl, str) or (cccl / INSTALL_SCRIPT).exists() or (cccl / "HEAD").is_file():
        return
    if not header_tree(cccl):
        raise SettingError(
            f"{cccl} ({origin}) has neither {INSTALL_SCRIPT} nor cub/version.cuh",
            "Pass --cccl with a CCCL checkout, a git URL or an installed include tree.",
        )
    if tag:
        raise SettingError(f"{cccl} is an include tree, so it has no {tag}", "Unset CCCL_TAG.")


def install(build: Build, cccl: str | Path, tag: str | None, env: run.Env) -> Path:
    """The candidate's installed headers."""
    is_plain_folder = isinstance(cccl, Path) and not (cccl / INSTALL_SCRIPT).exists()
    if is_plain_folder and (tree := header_tree(Path(cccl))):
        return tree
    clone, prefix = build.work / "cccl", build.work / "cccl-install"
    commit = _fetch(build, cccl, tag, clone)
    build.report.results["cccl_commit"] = commit
    if build.dry_run or not storage.is_stamped(prefix, commit):
        if not build.dry_run:
            source.require_file(clone, INSTALL_SCRIPT, "CCCL", "--cccl")
            storage.emptied(prefix)  # Or a header that CCCL deleted would live on.
        build.run("Install CCCL", ["bash", clone / INSTALL_SCRIPT, prefix], env, build.work)
    if build.dry_run:
        return prefix / "include"
    if not (tree := header_tree(prefix)):
        raise CheckError(f"{INSTALL_SCRIPT} installed no cub/version.cuh", "Repair that script.")
    storage.stamp(prefix, commit)
    return tree


def _fetch(build: Build, cccl: str | Path, tag: str | None, clone: Path) -> str:
    if isinstance(cccl, Path):
        if not tag and source.ask_git(cccl, "status", "--porcelain", "--untracked-files=normal"):
            build.warn(f"{cccl} has uncommitted changes, which this check leaves out")
        origin = source.ask_git(cccl, "remote", "get-url", "origin")
        is_local = origin.startswith(("/", ".", "file://"))
        if tag and origin and (is_local or not build.options.offline):
            try:
                url = cccl / origin if origin.startswith(("/", ".")) else origin
                return source.checkout(build, "CCCL", url, tag, clone, submodules=None)
            except CommandError:
                build.warn(f"can't fetch {tag} from the origin of {cccl}; trying the checkout")
    return source.checkout(build, "CCCL", cccl, tag or "HEAD", clone, submodules=None)


def overlay(headers: Path, toolkit: Toolkit, home: Path) -> int:
    """Put the candidate in the private toolkit in `home`, and return how many files changed."""
    place = "cccl/" if toolkit.cccl != toolkit.include else ""
    wanted = {}
    for part in CCCL_FOLDERS:
        folder = headers / part if (headers / part).is_dir() else headers.parent / part
        if not folder.is_dir():
            raise SettingError(f"{headers} has no {part}/", "Name a complete CCCL with --cccl.")
        for name, path in source.files(folder.resolve()).items():
            wanted[f"{place}{part}/{name}"] = path.resolve()
            if part == "nv":  # The toolkit's own headers look for this one at the top.
                wanted[f"nv/{name}"] = path.resolve()
    return source.mirror(wanted, home / "include", home / "cccl-files.json")


def prove(build: Build, words: list[str], folder: Path, home: Path, env: run.Env) -> None:
    """Show, with the flags of a real compile, that every part of CCCL comes from the overlay."""
    start = next((i for i, word in enumerate(words) if Path(word).name == "nvcc"), None)
    if start is None:
        raise CheckError("the CUDA targets aren't compiled by nvcc", "Unset CMAKE_CUDA_COMPILER.")
    argv, rest = [words[start]], iter(words[start + 1 :])
    for word in rest:
        if word in ("-c", "-gencode"):
            next(rest)
        elif not word.startswith(("--generate-code", "-gencode=")):
            argv.append(word)
    listing = build.work / "cccl-proof.d"
    argv += ["-M", str(payload.path("cccl_proof.cu")), "-o", str(listing)]
    with build.stage("Prove that the compiler uses this CCCL"):
        build.run("List the headers", argv, env, folder)
        paths = [line.strip(" \\").replace("\\ ", " ") for line in listing.read_text().splitlines()]
        for header in _PROOF_HEADERS:
            found = [(folder / path).resolve() for path in paths if path.endswith(f"/{header}")]
            if not found or not all(path.is_relative_to(home.resolve()) for path in found):
                raise CheckError(
                    f"the compiler takes <{header}> from {found[0] if found else 'nowhere'}, "
                    "not from the CCCL under test",
                    "Remove the include path that comes first, in CUDAFLAGS or --cmake-args.",
                )
            build.say(f"  <{header}> is {found[0]}")
