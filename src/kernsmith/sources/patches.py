"""Apply the user's patches to the private copy of a source."""

import codecs
import os
import re
import tempfile
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from kernsmith.core.errors import SettingError
from kernsmith.core.runtime import process
from kernsmith.core.runtime.runner import Runner


def apply(runner: Runner, patches: Sequence[Path], folder: Path, top: Path) -> None:
    """Apply each patch in the project's `folder`, or in the parent of it below `top` that it is for."""
    if patches:
        runner.require_program("git")
    places = [place for place in (folder, *folder.parents) if top in place.parents]
    for patch in patches:
        with tempfile.NamedTemporaryFile(suffix=".patch") as file:
            _apply_one(patch, Path(file.name), places)
        runner.say(f"Applied {patch.name}.")


def _apply_one(patch: Path, scratch: Path, places: list[Path]) -> None:
    # Inside a checkout, git would skip the paths that lie outside the current folder.
    git_apply = process.program("git")["apply"].with_env(GIT_DIR=os.devnull)
    errors = []
    for text in _readings(patch):
        scratch.write_bytes(text)
        listing = process.capture(git_apply["--numstat", "-z", scratch].with_cwd(places[0])).out
        names = [line.split("\t")[-1] for line in listing.split("\0") if line]
        for place in sorted(places, key=partial(_unlikeliness, names, places[0])):
            answer = process.capture(git_apply[scratch].with_cwd(place))
            if not answer.status:
                return
            errors.append(answer.err.replace(str(scratch), str(patch)))
    raise SettingError(
        f"the patch {patch} doesn't apply",
        "Make it again with `git diff` from this version of the source.",
        details=errors[0],
    )


def _readings(patch: Path) -> list[bytes]:
    """Return what git may have printed before an editor saved it, the likeliest first."""
    text = patch.read_bytes()
    if text.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        raise SettingError(
            f"the patch {patch} is in UTF-16, as PowerShell's > writes files",
            "Make it with `git diff --output=FILE`.",
        )
    text = text.removeprefix(codecs.BOM_UTF8)
    # git ends its own lines with LF alone, whatever the source's lines end with.
    line_end = b"\r\n" if re.search(rb"^\+\+\+ [^\n]*\r$", text, re.M) else b"\n"
    if not text.endswith(b"\n"):
        text += line_end
    return [text] if line_end == b"\n" else [text.replace(b"\r\n", b"\n"), text]


def _unlikeliness(names: list[str], project: Path, place: Path) -> tuple[int, bool, int]:
    """Rank a place for a patch, which applies anywhere if it only adds files.

    It is meant for where their folders exist, and then for where they land in the project. Among
    those the highest wins, since git names files from the top of the checkout.
    """
    folders = {folder for name in names for folder in Path(name).parents}
    missing = sum(not (place / folder).is_dir() for folder in folders)
    leaves_project = not all((place / name).is_relative_to(project) for name in names)
    return missing, leaves_project, len(place.parts)
