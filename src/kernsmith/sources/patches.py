"""Apply the user's patches to the private copy of a source."""

import os
from collections.abc import Sequence
from pathlib import Path

from kernsmith.core.errors import SettingError
from kernsmith.core.runtime import process
from kernsmith.core.runtime.runner import Runner


def apply(runner: Runner, patches: Sequence[Path], folder: Path, top: Path) -> None:
    """Apply each patch in the project's `folder`, or else in a parent of it below `top`."""
    if patches:
        runner.require_program("git")
    places = [place for place in (folder, *folder.parents) if top in place.parents]
    for patch in patches:
        # Inside a checkout, git would skip the paths that lie outside the current folder.
        command = process.program("git")["apply", "--", patch].with_env(GIT_DIR=os.devnull)
        errors = []
        for place in places:
            answer = process.ask(command.with_cwd(place))
            if not answer.status:
                runner.say(f"Applied {patch.name}.")
                break
            errors.append(answer.err)
        else:
            raise SettingError(
                f"the patch {patch} doesn't apply",
                "Make it again with `git diff` from this version of the source.",
                details=errors[0],
            )
