"""Let someone else's build run to its end without waiting for its slow compiles.

In a rehearsal, a slow source is only preprocessed, and gets an empty object. So a missing header or
library shows in seconds, and kernsmith learns every command of the build. It then runs those all
together, and the real build finds each object ready.

A rehearsal can only be wrong about what is worth compiling ahead. The wheel comes from the real run.
"""

import os

from kernsmith.compile.launcher import spawn
from kernsmith.compile.launcher.command import LINK, OBJECT
from kernsmith.compile.launcher.protocol import Settings
from kernsmith.compile.launcher.step import Step
from kernsmith.compile.launcher.survey import named_files
from kernsmith.core import fingerprint
from kernsmith.core.compilers import parse_depfile


def may_postpone(step: Step, settings: Settings) -> bool:
    """Tell whether this is a slow compile of the project's. One in a temporary folder is a probe."""
    command = step.command
    if not settings.placeholder or command.mode != OBJECT:
        return False
    is_projects = os.path.realpath(command.sources[0]).startswith(tuple(settings.project_folders))
    if settings.checks_only:
        return is_projects
    if command.is_c or not is_projects or not step.keeps_object:
        return False
    for number in range(settings.unrehearsed):  # After a small edit, one run is quicker than two.
        try:
            os.close(os.open(f"{step.folder.postponed}/real-{number}", os.O_CREAT | os.O_EXCL))
        except FileExistsError:
            continue
        return False
    return True


def postpone(step: Step, settings: Settings) -> int:
    """Preprocess the source, and leave a placeholder for its object. Return the exit status."""
    command = step.command
    argv = command.for_preprocessing()
    listing = ["-M", "-MT", command.value("-MT") or command.output, "-MF", step.depfile]
    # Nearly all the time would go to torch's umbrellas, which lack nothing. A fault that shows
    # with those left empty is confirmed with the real ones.
    quickly = [argv[0], f"-I{step.folder.empty_umbrellas}", *argv[1:]]
    status, _ = spawn.spawn([*quickly, *listing], {}, step.log)
    if status:
        status, _ = spawn.spawn([*argv, *listing], {}, step.log)
    if not status:
        spawn.write(step.output, spawn.read(settings.placeholder))
        spawn.write(f"{step.folder.postponed}/any", b"")
        _save_for_later(step)
    return status


def _save_for_later(step: Step) -> None:
    command = step.command
    read = parse_depfile(os.fsdecode(spawn.read(step.depfile))) + named_files(command)
    listings = [os.path.join(step.cwd, path) for path in command.response_files()]
    written = [os.path.abspath(path) for path in (step.output, step.depfile)]
    later = {
        "argv": command.argv,
        "cwd": step.cwd,
        "env": dict(os.environ),
        # Not normalized: ../k.cu can't be opened from a build folder that has been deleted.
        "read": {os.path.join(step.cwd, path): stamp(path) for path in read},
        "folders": [step.cwd, *map(os.path.dirname, [*written, *listings])],
        "response_files": {path: spawn.read(path) for path in listings},
    }
    fingerprint.save(f"{step.folder.postponed}/{os.path.basename(step.stem)}", later)


def stamp(path: str) -> tuple[int, ...]:
    """Return what tells whether a file that a postponed compile reads has been rewritten."""
    return fingerprint.signature(path)[:2]  # A new hard link changes the rest.


def resume(path: str) -> list[str]:
    """Take on the folder and the variables of a postponed compile, and return its command."""
    later = fingerprint.load(path)
    threads = {name: value for name, value in os.environ.items() if name == "NVCC_APPEND_FLAGS"}
    os.environ.clear()
    os.environ.update(later["env"] | threads)
    os.chdir(later["cwd"])
    return list(later["argv"])


def links_placeholders(step: Step, settings: Settings) -> bool:
    """Tell whether this is a link whose objects may be placeholders."""
    has_any = settings.placeholder and os.path.exists(f"{step.folder.postponed}/any")
    return bool(has_any) and step.command.mode == LINK and not step.command.sources


def link(step: Step) -> int:
    """Link for real, to find a missing library, but let symbols stay undefined."""
    argv = [*step.command.argv, "-Xlinker", "--unresolved-symbols=ignore-all"]
    return spawn.spawn(argv, {}, step.log)[0]
