"""Run one compile or link unless its last result still holds, and record what it read."""

import marshal
import os
import re
import sys
import time

from kernsmith.launcher import inputs, search_paths, slots, spawn, step
from kernsmith.launcher.inputs import Disk
from kernsmith.launcher.rewrite import rewrite
from kernsmith.launcher.step import Record, Step

INSIDE = "KERNSMITH_INSIDE"  # Set for a compiler, which may call a wrapped one in its turn.
# Outputs that are no part of the build: a stream, or one of CMake's probes.
_NO_RESULT = r"^/dev/(fd/)?[^/]+$|CMakeFiles/(CMakeScratch|CMakeTmp|[^/]+/CompilerId)"
_FINGERPRINT = rb"kernsmith-fingerprint (\w+)\n"
_EDITED, _KILLED = 75, (137, 143)  # Exit statuses.
_RECACHE = {"CCACHE_RECACHE": "1", "SCCACHE_RECACHE": "1"}


def main(*arguments: str) -> int:
    """Takes the launcher's folder, the toolchain's identity, a target's name, and the command."""
    if arguments[0] == "--on-miss":
        return _on_miss(list(arguments[1:]))
    folder, identity, target, *argv = arguments
    settings = step.load(f"{folder}/settings")
    os.environ[INSIDE] = "1"
    argv, notes = (argv, []) if target else rewrite(argv, settings)
    this = Step(folder, identity, argv, os.getcwd())
    if not this.written or re.search(_NO_RESULT, this.output):
        os.execvp(argv[0], argv)

    # torch compiles one file at a time when it has no ninja, and only the link needs the objects.
    is_deferred = this.compiles and "-MF" not in argv and "-DTORCH_API_INCLUDE_EXTENSION_H" in argv
    stop = f"{folder}/failed/{target or 'deferred'}" if target or is_deferred else ""
    if is_deferred:
        slots.take_ticket(f"{folder}/deferred/{os.getpid()}")
        if os.fork():
            return 0
    elif not this.compiles and not target:
        while slots.held(f"{folder}/deferred"):
            time.sleep(0.05)
        if os.path.exists(f"{folder}/failed/deferred"):
            return 1

    entry = {"output": this.name, "record": this.record, "sources": this.sources, "cwd": this.cwd}
    entry |= {"verb": "compile" if this.compiles else "link", "argv": argv, "notes": notes}
    if this.compiles:
        is_c = all(source.endswith(".c") for source in this.sources) and "++" not in argv[0]
        question = search_paths.question(argv, "c" if is_c else "c++")
        answer_file = f"{folder}/search-paths/{inputs.digest(question, step.variables())}"
        this.implicit[:] = search_paths.ask(question, answer_file)
    result = _reuse(this) or _run(this, settings, folder, stop)
    if result["status"] and stop:
        os.close(os.open(stop, os.O_CREAT))
    with open(f"{folder}/journal", "ab", buffering=0) as journal:
        journal.write(marshal.dumps(entry | result).hex().encode() + b"\n")
    return int(result["status"])


def _reuse(this: Step) -> Record:
    if not (this.makes_object and (record := this.last_run(Disk()))):
        return {}
    if record["implicit"] != this.implicit:
        return {}
    spawn.write(this.depfile, record["depfile"])
    spawn.write(this.output, spawn.read(f"{this.stem}.kept"))
    _save(this, record)
    return {"status": 0, "how": "reused"}


def _save(this: Step, record: Record) -> None:
    step.save(this.record, {**record, "made": inputs.signature(this.output)[:2]})


def _run(this: Step, settings: Record, folder: str, stop: str) -> Record:
    spawn.remove(this.record, this.output)
    if this.compiles and not this.makes_header:
        need = settings["peaks"].get(this.name, settings["usual_peak"])
        slots.admit(f"{folder}/slots", settings["jobs"], settings["memory"], need)
    for recache in (False, True):
        start, began = spawn.now(), time.monotonic()
        if stop and os.path.exists(stop):
            return {"status": 1, "how": "stopped"}
        spawn.remove(this.written, this.depfile, f"{this.stem}.survey")
        result = _compile(this, settings, start, recache, stop) if this.compiles else _link(this)
        output = spawn.excerpt(f"{this.stem}.log")
        if result["status"] not in (0, _EDITED):
            break
        survey = step.load(f"{this.stem}.survey") or _survey(this, start)
        stamp = re.search(_FINGERPRINT, output)
        is_stale = result["how"] == "hit" and not (stamp and stamp[1] == survey["fingerprint"])
        result |= {"status": 0, "edited": survey["edited"]}
        if not (survey["edited"] or is_stale):
            break
    if result["status"] and stop and os.path.exists(stop) and not spawn.blames_the_source(output):
        return {"status": 1, "how": "stopped"}
    sys.stderr.buffer.write(re.sub(_FINGERPRINT, b"", output))
    result["seconds"] = round(time.monotonic() - began, 3)
    if result["status"]:
        return result
    if not (inputs.signature(this.written) or [0])[0]:
        print(f"error: the compiler wrote nothing to {this.name}", file=sys.stderr)
        return result | {"status": 1}
    os.replace(this.written, this.output)
    # A link that also compiles doesn't tell which headers it read.
    if not survey["edited"] and (this.compiles or not this.sources):
        if this.makes_object:
            spawn.write(f"{this.stem}.kept", spawn.read(this.output))
        depfile = spawn.read(this.depfile) * this.compiles
        survey |= {"key": this.key, "output": this.output, "implicit": this.implicit}
        _save(this, survey | {"depfile": depfile})
    return result


def _survey(this: Step, start: int) -> Record:
    survey = this.survey()
    paths = {*survey.read, *survey.rivals}
    record = {
        "files": survey.files,
        "folders": survey.folders,
        "fingerprint": survey.fingerprint.encode(),
    }
    # A file that the command only names may be one that it writes, as a linker's map is.
    for path in inputs.changed_since(survey.files.keys() - paths, start):
        survey.files[path] = None, "unknown"
    return record | {"edited": inputs.changed_since(paths, start)}


def _link(this: Step) -> Record:
    log, is_nvcc = f"{this.stem}.log", os.path.basename(this.argv[0]) == "nvcc"
    listing = ["-Xlinker", f"--dependency-file={this.depfile}"] * (not is_nvcc and not this.sources)
    status, peak = spawn.spawn([*this.argv, *listing], {}, log)
    if status and b"dependency-file" in spawn.excerpt(log):  # Before binutils 2.35.
        status, peak = spawn.spawn(this.argv, {}, log)
    return {"status": status, "peak": peak, "how": "ran"}


def _compile(this: Step, settings: Record, start: int, recache: bool, stop: str) -> Record:
    log, stats = f"{this.stem}.log", f"{this.stem}.stats"
    argv = [*this.argv, *["-MD"] * ("-MD" not in this.argv)]
    argv += ["-MF", this.depfile] * ("-MF" not in argv)
    cache = [] if this.makes_header else settings["cache"]
    env = settings["cache_env"] | (_RECACHE if recache else {})
    spawn.remove(stats)
    searched = search_paths.portable(this.implicit, env["CCACHE_BASEDIR"])
    compiler = inputs.digest(this.identity, searched)
    # Without its direct mode, sccache hashes what the preprocessor really reads.
    env |= {"SCCACHE_C_CUSTOM_CACHE_BUSTER": compiler, "SCCACHE_DIRECT": "false"}
    if settings["cache_kind"] == "ccache":
        env["CCACHE_COMPILERCHECK"] = f"string:{compiler}"
        env["CCACHE_STATSLOG"] = stats
        env["CCACHE_PREFIX"] = f"kernsmith-on-miss {os.environ.get('CCACHE_PREFIX', '')}"
        env["PATH"] = f"{os.environ.get('PATH', os.defpath)}:{os.path.dirname(__file__)}/bin"
        env |= {"KERNSMITH_PYTHON": sys.executable, INSIDE: f"{this.stem}.started"}
        step.save(env[INSIDE], {"start": start, "step": this.arguments})
    status, peak = spawn.spawn([*cache, *argv], env, log, stop)
    is_explained = status in (0, _EDITED, *_KILLED) or spawn.blames_the_source(spawn.excerpt(log))
    if cache and not is_explained and not spawn.spawn(argv, {}, os.devnull, stop)[0]:
        spawn.remove(this.written)
        problem = f"{cache[0]} doesn't work with {os.path.basename(argv[0])} here"
        print(f"error: {problem}; alone, it compiles", file=sys.stderr)
    events = re.findall(r"^\w+$", spawn.read(stats).decode(errors="replace"), re.M)
    is_hit = any(event.endswith("cache_hit") for event in events)
    how = "hit" if is_hit else "miss" if {"cache_miss", "recache"} & set(events) else "ran"
    return {"status": status, "peak": peak, "how": how, "uncached": events[-1:] * (how == "ran")}


def _on_miss(argv: list[str]) -> int:
    """The real compile, inside ccache.

    ccache stores nothing if this fails, and plays back what this prints with each later hit.
    """
    started = step.load(os.environ[INSIDE])
    if status := spawn.spawn(argv, {})[0]:
        return status
    this = Step(*started["step"])
    step.save(f"{this.stem}.survey", survey := _survey(this, started["start"]))
    print(f"kernsmith-fingerprint {survey['fingerprint'].decode()}", file=sys.stderr)
    return _EDITED if survey["edited"] else 0
