"""Preprocess a compile's sources, to find a missing header in a second. No object comes of it."""

import os

from kernsmith.compile.launcher import source_fixes, spawn
from kernsmith.compile.launcher.command import BATCH, LINK, OBJECT, CompilerCommand
from kernsmith.compile.launcher.protocol import JournalEntry, LauncherSettings
from kernsmith.compile.launcher.slots import Slots
from kernsmith.compile.launcher.step import Step

_LARGEST_PROBE_BYTES = 2048


def is_projects_own(step: Step, settings: LauncherSettings) -> bool:
    """Tell a compile of the project's sources from a probe, whose answer the build must get.

    A probe lies in a temporary folder, or is a few lines of C or C++ that the build has just written.
    """
    command = step.command
    if command.mode not in (OBJECT, BATCH, LINK) or not command.sources:
        return False
    source = os.path.realpath(command.sources[0])
    if not settings.project_folders:  # The build has no probes.
        return os.path.isfile(source)
    if not os.path.isfile(source) or not source.startswith(tuple(settings.project_folders)):
        return False
    status = os.stat(source)
    is_new = status.st_ctime_ns >= settings.started_ns
    return command.is_cuda or not is_new or status.st_size > _LARGEST_PROBE_BYTES


def fixes_for(step: Step, settings: LauncherSettings, log: str) -> dict[str, list[str]]:
    """Return the fixes for a failed compile. A probe gets none, since it must get the true answer."""
    if not (settings.fixes_sources and is_projects_own(step, settings)):
        return {}
    return source_fixes.for_failure(log, has_torch=bool(settings.torch_standard))


def admit(settings: LauncherSettings) -> None:
    """Wait until one more preprocessor may run."""
    Slots(settings.preview_slots, settings.jobs, settings.memory).admit(0)


def preprocess(step: Step, settings: LauncherSettings, entry: JournalEntry) -> int:
    """Return the preprocessor's exit status, and leave what it printed in the step's log.

    A source gets the fixes that its compile would, and the entry gets their tags.
    """
    fixes: dict[str, list[str]] = {}
    while status := _preprocess(step, [flag for flags in fixes.values() for flag in flags]):
        found = fixes_for(step, settings, step.log)
        if found.keys() <= fixes.keys():
            break
        fixes |= found
    entry.tags = list(fixes)
    return status


def _preprocess(step: Step, more_flags: list[str]) -> int:
    flags = [*step.command.without("", "-fatbin"), *more_flags]
    flags += [word for word in step.command.inputs if word.startswith("@")]
    for source in step.command.sources:
        program, *words = CompilerCommand([*flags, source]).for_preprocessing()
        words += ["-M", "-MF", f"{step.stem}.previewed"]
        # Nearly all the time would go to torch's umbrellas, which lack nothing. A fault that shows
        # with those left empty is confirmed with the real ones.
        status, _ = spawn.spawn([program, f"-I{step.folder.empty_umbrellas}", *words], {}, step.log)
        if status:
            status, _ = spawn.spawn([program, *words], {}, step.log)
        if status:
            return status
    return 0
