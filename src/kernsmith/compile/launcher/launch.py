"""Run one compile or link unless its last result is still valid, and record what it read."""

import os
import re
import sys
import time

from kernsmith.compile.launcher import (
    caching,
    logs,
    preview,
    protocol,
    search_paths,
    source_fixes,
    spawn,
)
from kernsmith.compile.launcher.caching import StepInputs
from kernsmith.compile.launcher.command import BATCH, LINK, OBJECT, OTHER, CompilerCommand
from kernsmith.compile.launcher.protocol import (
    INSIDE,
    JournalEntry,
    LauncherFolder,
    LauncherSettings,
)
from kernsmith.compile.launcher.rewrite import rewrite
from kernsmith.compile.launcher.slots import Slots
from kernsmith.compile.launcher.step import Step, StepResult
from kernsmith.core import fingerprint
from kernsmith.core.fingerprint import MemoEntry


def main(*arguments: str) -> int:
    """Take the launcher's folder, the tools' identity, a target's name, and the command.

    A command with no target is someone else's, and is rewritten.
    """
    spawn.end_quietly_on_interrupt()
    if arguments[0] == "--on-miss":
        return caching.on_miss(list(arguments[1:]))
    if arguments[0] == "--ninja":
        from kernsmith.compile.launcher import ninja_wrapper

        return ninja_wrapper.main(*arguments[1:])
    folder_path, identity, target, *argv = arguments
    folder = LauncherFolder.of_this_process(folder_path)
    settings = folder.read_settings()
    os.environ[INSIDE] = "1"
    # A compiler that is a script may call gcc by name, and must not get our wrapper for itself.
    search = os.environ.get("PATH", os.defpath).split(":")
    os.environ["PATH"] = ":".join(entry for entry in search if entry != f"{folder.path}/bin")

    command = CompilerCommand(argv)
    notes: list[str] = []
    if not target:
        command = command.with_decisive_files_opened()
    if not target and (command.mode != OTHER or command.lists_headers):
        command, notes = rewrite(command, settings)
    step = Step(folder, identity, command, os.getcwd())
    # Some builds ask a compiler for its version with a source that doesn't exist, and read stdout.
    may_be_query = command.mode == OTHER or bool(command.sources and not target)
    is_query = may_be_query and not any(map(os.path.isfile, command.sources))
    is_cmakes = any(re.search(protocol.CMAKES_OWN_FILE, source) for source in command.sources)
    if is_query or is_cmakes or re.search(protocol.PROBE_FOLDER, step.output):
        os.environ.pop(protocol.UNTRACED, None)
        os.execvp(command.program, command.argv)

    entry = JournalEntry(
        verb="compile" if command.compiles else "link",
        argv=command.argv,
        cwd=step.cwd,
        sources=command.sources,
        output=step.name,
        stem=step.stem,
        notes=notes,
        is_own=bool(target) or preview.is_projects_own(step, settings),
    )
    if command.mode == OBJECT and os.environ.get(protocol.PREVIEW):
        _preview(step, settings, entry)
        return 1
    stop_file = f"{folder.failed}/{target}" if target else os.environ.pop(protocol.STOP_FILE, "")
    _execute(step, settings, entry, stop_file)
    if entry.status and stop_file and (target or logs.missing_header(step.log)):
        spawn.write(stop_file, b"")
    folder.append_to_journal(entry)
    if settings.announces_fixes and not entry.status:
        for name, sentence in source_fixes.sentences(entry.tags):
            print(f"kernsmith: workaround ({name}) for {step.name}: {sentence}", file=sys.stderr)
    return 1 if entry.how == protocol.CHECKED else entry.status


def _execute(step: Step, settings: LauncherSettings, entry: JournalEntry, stop_file: str) -> None:
    """Bring the step's output up to date, and fill in the rest of its journal entry."""
    command = step.command
    if command.compiles:
        step.search_path = search_paths.of(command, step.folder.search_paths)
    if _restore(step, entry):
        return
    if settings.checks_only and entry.is_own:
        entry.how = protocol.CHECKED
        preview.admit(settings)
        entry.status = preview.preprocess(step, settings, entry)
        return
    if command.mode in (OTHER, BATCH) or not command.output:
        entry.verb = "run"
        entry.status, entry.peak = spawn.spawn(command.argv, protocol.TRACED)
        return
    step.memo.forget()
    spawn.remove(step.output, step.log)
    if command.mode == OBJECT:
        need = settings.peaks.get(step.name, settings.usual_peak)
        seconds = settings.seconds.get(step.name) or _guess_seconds(command)
        slots = Slots(settings.compile_slots, settings.jobs, settings.memory)
        slots.admit(need, step.label, seconds)
    _run(step, settings, entry, stop_file)


def _guess_seconds(command: CompilerCommand) -> float:
    """Guess the time of a file's first compile, well enough to tell the long from the short."""
    [size] = fingerprint.signature(command.sources[0])[:1] or [0]
    return 20 + size / 500 if command.is_cuda else 5 + size / 2000


def _preview(step: Step, settings: LauncherSettings, entry: JournalEntry) -> None:
    """Answer for an object that is neither kept nor in the cache. One from the cache is kept."""
    step.search_path = search_paths.of(step.command, step.folder.search_paths)
    if not step.keeps_object or _kept_result(step):
        return
    preview.admit(settings)
    os.makedirs(os.path.dirname(step.output), exist_ok=True)
    step_inputs = caching.look_up(step, settings, entry)
    if step_inputs and not step_inputs.is_stale_hit and not step_inputs.edited:
        entry.status = _finish(step, step_inputs, entry)
        step.folder.append_to_journal(entry)
    else:
        fault = logs.missing_header(step.log) if preview.preprocess(step, settings, entry) else None
        protocol.answer_preview(os.environ[protocol.PREVIEW], step.name, fault)
    spawn.remove(step.output, step.depfile)


def _kept_result(step: Step) -> MemoEntry | None:
    """Return the memo of the last run, if its object is kept and running again would give the same."""
    remembered = step.memo.recall() if step.keeps_object else None
    if not remembered or not os.path.exists(step.kept_object):
        return None
    return remembered if StepResult(**remembered.result).search_path == step.search_path else None


def _restore(step: Step, entry: JournalEntry) -> bool:
    """Put back the object of the last run, if it is still right."""
    remembered = _kept_result(step)
    if not remembered:
        return False
    result = StepResult(**remembered.result)
    spawn.write(step.depfile, result.depfile)
    spawn.write(step.output, spawn.read(step.kept_object))
    step.remember(remembered.inputs, result.depfile, result.tags)
    entry.how = "reused"
    entry.tags = result.tags
    return True


def _run(step: Step, settings: LauncherSettings, entry: JournalEntry, stop_file: str) -> None:
    began = time.monotonic()
    step_inputs = None
    if not _is_stopped(stop_file):
        step_inputs = _attempt(step, settings, entry, stop_file, recache=False)
    if step_inputs and (step_inputs.edited or step_inputs.is_stale_hit):
        step_inputs = _attempt(step, settings, entry, stop_file, recache=True)
    entry.seconds = round(time.monotonic() - began, 3)

    if not step_inputs and _is_stopped(stop_file) and not logs.blames_the_source(step.log):
        entry.status = 1
        entry.how = "stopped"
        print("kernsmith: stopped, since another file doesn't compile.", file=sys.stderr)
        return
    sys.stderr.buffer.write(caching.without_stamp(logs.excerpt(step.log)))
    if not step_inputs and step.command.compiles and "KERNSMITH_TRACE" in os.environ:
        # A build may go on without this file. Only the tracer can tell what would mend it.
        listing = [*step.command.for_preprocessing(), "-M", "-MF", os.devnull]
        spawn.spawn(listing, protocol.TRACED, os.devnull)
    if step_inputs:
        entry.edited = step_inputs.edited
        entry.status = _finish(step, step_inputs, entry)


def _is_stopped(stop_file: str) -> bool:
    return bool(stop_file) and os.path.exists(stop_file)


def _attempt(
    step: Step, settings: LauncherSettings, entry: JournalEntry, stop_file: str, *, recache: bool
) -> StepInputs | None:
    """Run the tool once, and return what it read. Return None if it fails."""
    spawn.remove(step.command.output, step.depfile)
    if step.command.compiles:
        return caching.compile_source(step, settings, entry, stop_file, recache=recache)
    started_ns = spawn.now()
    entry.status, entry.peak = _link(step)
    return None if entry.status else StepInputs.of(step, started_ns)


def _link(step: Step) -> tuple[int, int]:
    command = step.command
    if command.is_nvcc or command.sources:
        return spawn.spawn(command.argv, protocol.TRACED, step.log)
    listing = ["-Xlinker", f"--dependency-file={step.depfile}"]
    status, peak = spawn.spawn([*command.argv, *listing], protocol.TRACED, step.log)
    if status and b"dependency-file" in logs.excerpt(step.log):  # Before binutils 2.35.
        return spawn.spawn(command.argv, protocol.TRACED, step.log)
    return status, peak


def _finish(step: Step, step_inputs: StepInputs, entry: JournalEntry) -> int:
    """Give the output its name, remember how it was made, and return the exit status."""
    command = step.command
    written = fingerprint.signature(command.output)
    if not written or not written[0]:
        print(f"error: the compiler wrote nothing to {step.name}", file=sys.stderr)
        return 1
    os.replace(command.output, step.output)
    # A link that also compiles doesn't tell which headers it read.
    if step_inputs.edited or (command.mode == LINK and command.sources):
        return 0
    if step.keeps_object:
        spawn.write(step.kept_object, spawn.read(step.output))
    step.remember(
        step_inputs.inputs, spawn.read(step.depfile) if command.compiles else b"", entry.tags
    )
    return 0
