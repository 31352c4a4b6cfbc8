"""Compile one source through ccache or sccache, and take a hit only for the same inputs.

ccache checks the files that an earlier compile read, not those that this one would read. Two things
close that gap. The compiler's own search path goes into the key. And each real compile prints a
stamp of what else it depended on, which ccache plays back with a hit, and which must still be true.
"""

import os
import re
import sys

from kernsmith import fingerprint
from kernsmith.fingerprint import Inputs, Memo, Remembered
from kernsmith.launcher import search_paths, spawn, survey
from kernsmith.launcher.command import HEADER, CompilerCommand
from kernsmith.launcher.protocol import INSIDE, Folder, JournalEntry, Settings
from kernsmith.launcher.step import Step, compiler_variables

_STAMP = rb"kernsmith-fingerprint (\w+)\n"
_EDITED = 75  # The exit status that keeps ccache from storing an object whose inputs changed.
_KILLED = (137, 143)


class Findings:
    """What a step that has just run depended on."""

    def __init__(self, inputs: Inputs, stamp: str, edited: list[str]) -> None:
        self.inputs = inputs
        self.stamp = stamp
        self.edited = edited  # Inputs that changed while it ran.
        self.is_stale_hit = False

    @classmethod
    def of(cls, step: Step, started_ns: int) -> "Findings":
        """Survey a step that started at that time."""
        depfile = os.fsdecode(spawn.read(step.depfile))
        read = survey.parse_depfile(depfile, is_escaped=step.command.compiles)
        folders = [*compiler_variables().values(), *step.search_path]
        found = survey.survey_command(step.command, read, folders)
        certain = {*found.read, *found.shadowed}
        # A file that the command only names may be one that it writes, as a linker's map is.
        for path in fingerprint.changed_since(found.inputs.files.keys() - certain, started_ns):
            found.inputs.files[path] = None, "unknown"
        edited = fingerprint.changed_since(certain, started_ns)
        return cls(found.inputs, found.unseen_by_cache, edited)


def without_stamp(output: bytes) -> bytes:
    """Return a compile's output as the user should see it."""
    return re.sub(_STAMP, b"", output)


def compile_source(
    step: Step, settings: Settings, entry: JournalEntry, stop_file: str, *, recache: bool
) -> Findings | None:
    """Compile, and return what the compile read. Return None if it fails."""
    started_ns = spawn.now()
    argv = _listing_headers(step)
    cache = settings.cache_program if step.command.mode != HEADER else ""
    spawn.remove(f"{step.stem}.findings", f"{step.stem}.stats")
    if cache:
        env = _cache_env(step, settings, started_ns, recache=recache)
        status, entry.peak = spawn.spawn([cache, *argv], env, step.log, stop_file)
        entry.how, entry.uncached = _read_statistics(f"{step.stem}.stats")
    else:
        status, entry.peak = spawn.spawn(argv, {}, step.log, stop_file)

    entry.status = 0 if status == _EDITED else status
    if entry.status:
        if cache and status not in _KILLED:
            _blame_the_cache(step, argv, cache, stop_file)
        return None
    from_miss = Remembered.read(f"{step.stem}.findings")
    if from_miss:
        return Findings(from_miss.inputs, **from_miss.result)
    findings = Findings.of(step, started_ns)
    if entry.how == "hit":
        stamps = re.findall(_STAMP, spawn.excerpt(step.log))
        findings.is_stale_hit = stamps != [findings.stamp.encode()]
    return findings


def _listing_headers(step: Step) -> list[str]:
    argv = list(step.command.argv)
    if not step.command.has("-MD"):
        argv.append("-MD")
    if not step.command.has("-MF"):
        argv += ["-MF", step.depfile]
    return argv


def _cache_env(step: Step, settings: Settings, started_ns: int, *, recache: bool) -> dict[str, str]:
    env = dict(settings.cache_env)
    if recache:
        env |= {"CCACHE_RECACHE": "1", "SCCACHE_RECACHE": "1"}
    searched = search_paths.portable(step.search_path, env["CCACHE_BASEDIR"])
    compiler = fingerprint.digest(step.identity.partition(":")[0], compiler_variables(), searched)
    if settings.cache_kind == "sccache":
        # Without its direct mode, sccache hashes what the preprocessor really reads.
        return env | {"SCCACHE_C_CUSTOM_CACHE_BUSTER": compiler, "SCCACHE_DIRECT": "false"}

    handover = {
        "folder": step.folder.path,
        "identity": step.identity,
        "argv": step.command.argv,
        "search_path": step.search_path,
        "started_ns": started_ns,
    }
    fingerprint.save(f"{step.stem}.started", handover)
    return env | {
        "CCACHE_COMPILERCHECK": f"string:{compiler}",
        "CCACHE_STATSLOG": f"{step.stem}.stats",
        "CCACHE_PREFIX": f"kernsmith-on-miss {os.environ.get('CCACHE_PREFIX', '')}",
        "PATH": f"{os.environ.get('PATH', os.defpath)}:{os.path.dirname(__file__)}/bin",
        "KERNSMITH_PYTHON": sys.executable,
        INSIDE: f"{step.stem}.started",
    }


def _read_statistics(path: str) -> tuple[str, str]:
    """Return hit, miss or ran, and for the last, why ccache refused the command."""
    events = re.findall(r"^\w+$", spawn.read(path).decode(errors="replace"), re.M)
    if any(event.endswith("cache_hit") for event in events):
        return "hit", ""
    if "cache_miss" in events or "recache" in events:
        return "miss", ""
    return "ran", ["", *events][-1]


def _blame_the_cache(step: Step, argv: list[str], cache: str, stop_file: str) -> None:
    """Say so if a compile that failed with no error in its source works without the cache."""
    output = spawn.excerpt(step.log)
    if spawn.blames_the_source(output) or b"No space left" in output:
        return
    status, _ = spawn.spawn(argv, {}, os.devnull, stop_file)
    if not status:
        spawn.remove(step.command.output)
        problem = f"{cache} doesn't work with {os.path.basename(argv[0])} here"
        print(f"error: {problem}; alone, it compiles", file=sys.stderr)


def on_miss(argv: list[str]) -> int:
    """Run the real compile, inside ccache.

    ccache stores nothing if this fails, and plays back what this prints with each later hit.
    """
    handover = fingerprint.load(os.environ[INSIDE])
    command = CompilerCommand(handover["argv"])
    step = Step(Folder(handover["folder"]), handover["identity"], command, os.getcwd())
    step.search_path = handover["search_path"]
    status, _ = spawn.spawn(argv, {})
    if status:
        return status
    findings = Findings.of(step, handover["started_ns"])
    Memo(f"{step.stem}.findings").remember(
        findings.inputs, stamp=findings.stamp, edited=findings.edited
    )
    print(f"kernsmith-fingerprint {findings.stamp}", file=sys.stderr)
    return _EDITED if findings.edited else 0
