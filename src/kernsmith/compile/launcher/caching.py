"""Compile one source through ccache or sccache, and take a hit only for the same inputs.

ccache checks the files that an earlier compile read, not those that this one would read. Two things
close that gap. The compiler's own search path goes into the key. And each real compile prints a
stamp of what else it depended on, which ccache plays back with a hit, and which must still be true.
"""

import os
import re
import sys

from kernsmith.compile.launcher import input_scan, logs, search_paths, spawn
from kernsmith.compile.launcher.command import HEADER, CompilerCommand
from kernsmith.compile.launcher.compiler import SourceCompile
from kernsmith.compile.launcher.protocol import (
    INSIDE,
    JournalEntry,
    LauncherFolder,
    LauncherSettings,
)
from kernsmith.compile.launcher.step import Step
from kernsmith.core import fingerprint
from kernsmith.core.compilers import parse_depfile
from kernsmith.core.fingerprint import Inputs, Memo, MemoEntry

_STAMP = rb"kernsmith-fingerprint (\w+)(.*)\n"  # The compile's tags follow.
_NOT_CACHED = 76  # The exit status of a miss that isn't to be compiled yet.
_EDITED = 75  # The exit status that keeps ccache from storing an object whose inputs changed.
_LOOK_UP_ONLY = "KERNSMITH_LOOK_UP_ONLY"
_KILLED = (137, 143)
_NEARLY_FULL_BYTES = 16 << 20


class StepInputs:
    """What a step that has just run depended on."""

    def __init__(self, inputs: Inputs, stamp: str, edited: list[str]) -> None:
        self.inputs = inputs
        self.stamp = stamp
        self.edited = edited  # Inputs that changed while it ran.
        self.is_stale_hit = False

    @classmethod
    def of(cls, step: Step, started_ns: int) -> "StepInputs":
        """Find the inputs of a step that started at that time, from its depfile and its command."""
        depfile = os.fsdecode(spawn.read(step.depfile))
        read = parse_depfile(depfile, is_escaped=step.command.compiles)
        folders = [*step.variables.values(), *step.search_path]
        found = input_scan.scan_command(step.command, read, folders)
        certain = {*found.read, *found.shadowed}
        # A file that the command only names may be one that it writes, as a linker's map is.
        for path in fingerprint.changed_since(found.inputs.files.keys() - certain, started_ns):
            found.inputs.files[path] = None, "unknown"
        edited = fingerprint.changed_since(certain, started_ns)
        return cls(found.inputs, found.unseen_by_cache, edited)


def without_stamp(output: bytes) -> bytes:
    """Return a compile's output as the user should see it."""
    return re.sub(_STAMP, b"", output)


def look_up(step: Step, settings: LauncherSettings, entry: JournalEntry) -> StepInputs | None:
    """Take the object from ccache if it is there, but compile nothing."""
    if settings.cache_kind != "ccache" or os.environ.get("CCACHE_RECACHE"):
        return None
    started_ns = spawn.now()
    _through_ccache(step, settings, entry, "", {_LOOK_UP_ONLY: "1"}, started_ns)
    return None if entry.status else _inputs_of(step, entry, started_ns)


def compile_source(
    step: Step, settings: LauncherSettings, entry: JournalEntry, stop_file: str, *, recache: bool
) -> StepInputs | None:
    """Compile, and return what the compile read. Return None if it fails."""
    started_ns = spawn.now()
    # A cache knows gcc's side files, but would hand back nvcc's object without them.
    has_unknown_outputs = step.command.is_nvcc and step.command.has_side_outputs
    cache = "none" if step.command.mode == HEADER or has_unknown_outputs else settings.cache_kind
    env = {"CCACHE_RECACHE": "1", "SCCACHE_RECACHE": "1"} if recache else {}
    spawn.remove(f"{step.stem}.findings")
    if cache == "ccache":
        _through_ccache(step, settings, entry, stop_file, env, started_ns)
    else:
        compile = SourceCompile(step, settings, step.log, stop_file)
        if cache == "sccache":
            compile.prefix = [settings.cache_program]
            # Without its direct mode, sccache hashes what the preprocessor really reads.
            compile.env = env | {"SCCACHE_DIRECT": "false"}
            compile.env["SCCACHE_C_CUSTOM_CACHE_BUSTER"] = _compiler_key(step, settings)
        entry.status = compile.run(_listing_headers(step))
        entry.peak = compile.peak
        entry.tags = compile.tags
    if not entry.status:
        return _inputs_of(step, entry, started_ns)
    if cache != "none" and entry.status not in _KILLED:
        _blame_the_cache(step, _listing_headers(step), settings, stop_file)
    return None


def _listing_headers(step: Step) -> list[str]:
    argv = list(step.command.argv)
    if not step.command.has("-MD"):
        argv.append("-MD")
    if not step.command.has("-MF"):
        argv += ["-MF", step.depfile]
    return argv


def _read_statistics(path: str) -> tuple[str, str]:
    """Return hit, miss or ran, and for the last, why ccache refused the command."""
    events = re.findall(r"^\w+$", spawn.read(path).decode(errors="replace"), re.M)
    if any(event.endswith("cache_hit") for event in events):
        return "hit", ""
    if "cache_miss" in events or "recache" in events:
        return "miss", ""
    return "ran", events[-1] if events else ""


def _blame_the_cache(
    step: Step, argv: list[str], settings: LauncherSettings, stop_file: str
) -> None:
    """Say so if a compile that failed with no error in its source works without the cache."""
    if logs.blames_the_source(step.log) or b"No space left" in logs.excerpt(step.log):
        return
    if full := _full_cache_folder(step, settings):
        print(f"error: {full}: No space left on device", file=sys.stderr)
        return
    status, _ = spawn.spawn(argv, {}, os.devnull, spawn.once_there(stop_file))
    if not status:
        spawn.remove(step.command.output)
        problem = f"{settings.cache_program} doesn't work with {os.path.basename(argv[0])} here"
        print(f"error: {problem}; alone, it compiles", file=sys.stderr)


def _full_cache_folder(step: Step, settings: LauncherSettings) -> str:
    """Return ccache's folder if it is full. ccache keeps a compile's errors there, so it loses them."""
    if settings.cache_kind != "ccache":
        return ""
    answer = f"{step.stem}.folder"
    spawn.spawn([settings.cache_program, "--get-config=cache_dir"], settings.cache_env, answer)
    folder = os.fsdecode(spawn.read(answer)).strip()
    if not os.path.isdir(folder):
        return ""
    disk = os.statvfs(folder)
    return folder if disk.f_bavail * disk.f_frsize < _NEARLY_FULL_BYTES else ""


def _inputs_of(step: Step, entry: JournalEntry, started_ns: int) -> StepInputs:
    from_miss = MemoEntry.read(f"{step.stem}.findings")
    step_inputs = (
        StepInputs(from_miss.inputs, **from_miss.result)
        if from_miss
        else StepInputs.of(step, started_ns)
    )
    stamp = re.search(_STAMP, logs.excerpt(step.log))
    if stamp:
        entry.tags = stamp[2].decode().split()
    if entry.how == "hit":
        step_inputs.is_stale_hit = not stamp or stamp[1].decode() != step_inputs.stamp
    return step_inputs


def _compiler_key(step: Step, settings: LauncherSettings) -> str:
    """Return all that shapes an object and is on no command line. Another checkout has the same."""
    searched = search_paths.portable(step.search_path, settings.cache_env["CCACHE_BASEDIR"])
    what = step.identity.partition(":")[0]
    return fingerprint.digest(what, step.variables, searched)


def _through_ccache(
    step: Step,
    settings: LauncherSettings,
    entry: JournalEntry,
    stop_file: str,
    env: dict[str, str],
    started_ns: int,
) -> None:
    """Run ccache, which calls `on_miss` for the real compile."""
    handover = {
        "folder": step.folder.path,
        "identity": step.identity,
        "argv": step.command.argv,
        "search_path": step.search_path,
        "started_ns": started_ns,
    }
    fingerprint.save(f"{step.stem}.started", handover)
    spawn.remove(f"{step.stem}.findings", f"{step.stem}.stats")
    env = {
        **settings.cache_env,
        **env,
        "CCACHE_COMPILERCHECK": f"string:{_compiler_key(step, settings)}",
        # ccache expands each $ in these two paths, but only once.
        "CCACHE_BASEDIR": "$KERNSMITH_BASE",
        "CCACHE_STATSLOG": "$KERNSMITH_STATISTICS",
        "KERNSMITH_BASE": settings.cache_env["CCACHE_BASEDIR"],
        "KERNSMITH_STATISTICS": f"{step.stem}.stats",
        "CCACHE_PREFIX": f"kernsmith-on-miss {os.environ.get('CCACHE_PREFIX', '')}".strip(),
        "PATH": f"{os.environ.get('PATH', os.defpath)}:{os.path.dirname(__file__)}/bin",
        "KERNSMITH_PYTHON": sys.executable,
        INSIDE: f"{step.stem}.started",
    }
    argv = [settings.cache_program, *_listing_headers(step)]
    status, entry.peak = spawn.spawn(argv, env, step.log, spawn.once_there(stop_file))
    entry.status = 0 if status == _EDITED else status
    entry.how, entry.uncached = _read_statistics(f"{step.stem}.stats")


def on_miss(argv: list[str]) -> int:
    """Run the real compile, inside ccache.

    ccache stores nothing if this fails, and plays back what this prints with each later hit.
    """
    if os.environ.get(_LOOK_UP_ONLY):
        return _NOT_CACHED
    handover = fingerprint.load(os.environ[INSIDE])
    folder = LauncherFolder.of_this_process(handover["folder"])
    step = Step(folder, handover["identity"], CompilerCommand(handover["argv"]), os.getcwd())
    step.search_path = handover["search_path"]
    compile = SourceCompile(step, folder.read_settings(), f"{step.stem}.attempt")
    start = next((at for at, word in enumerate(argv) if word == step.command.program), 0)
    compile.prefix = argv[:start]  # The user's own CCACHE_PREFIX, such as distcc.
    status = compile.run(argv[start:])
    with open(compile.log, "rb") as output:
        while block := output.read(logs.SHOWN_BYTES):
            sys.stderr.buffer.write(block)
    spawn.remove(compile.log)
    if status:
        return status
    step_inputs = StepInputs.of(step, handover["started_ns"])
    memo = Memo(f"{step.stem}.findings")
    memo.remember(step_inputs.inputs, stamp=step_inputs.stamp, edited=step_inputs.edited)
    print("kernsmith-fingerprint", step_inputs.stamp, *compile.tags, file=sys.stderr)
    return _EDITED if step_inputs.edited else 0
