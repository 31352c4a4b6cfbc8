"""Run one compile or link unless its last result still holds, and record what it read."""

import json
import os
import re
import sys
import time
from typing import Any

from kernsmith.launcher import inputs, step
from kernsmith.launcher.inputs import Disk, Survey
from kernsmith.launcher.rewrite import rewrite
from kernsmith.launcher.step import Step

# ninja holds a command's whole output in memory, so it is shown only this much, and the end.
SHOWN_BYTES = 1 << 20
INSIDE = "KERNSMITH_INSIDE"  # Set for a compiler, which may call a wrapped one in its turn.
_CMAKE_PROBE = r"CMakeFiles/(CMakeScratch|CMakeTmp|[^/]+/CompilerId)"
_FINGERPRINT = rb"kernsmith-fingerprint (\w+)\n"
_UNSETTLED = 75
_COARSE_CLOCK = 5  # CLOCK_REALTIME_COARSE, which stamps files.


def main(*arguments: str) -> int:
    """Takes the launcher's folder, the toolchain's identity, a target's name, and the command."""
    if arguments[0] == "--on-miss":
        return _on_miss(list(arguments[1:]))
    folder, identity, target, *argv = arguments
    settings = step.load(f"{folder}/settings")
    os.environ[INSIDE] = "1"
    argv = argv if target else rewrite(argv, settings)
    this = Step(folder, identity, argv, os.getcwd())
    if not this.written or this.output.startswith("/dev/") or re.search(_CMAKE_PROBE, this.output):
        os.execvp(argv[0], argv)
    entry = {"output": this.name, "record": this.record, "sources": this.sources, "status": 0}
    entry |= {"verb": "compile" if this.compiles else "link", "argv": argv if target else []}
    began = time.monotonic()
    if this.compiles and (record := this.last_run(Disk())):
        _write(this.depfile, record["depfile"])
        _keep(this, record, _read(f"{this.stem}.kept"))
        entry["how"] = "reused"
    else:
        entry |= _run(this, settings)
    entry["seconds"] = round(time.monotonic() - began, 3)
    with open(f"{folder}/journal", "ab", buffering=0) as journal:
        journal.write(json.dumps(entry).encode() + b"\n")
    return int(str(entry["status"]))


def _run(this: Step, settings: dict[str, Any]) -> dict[str, Any]:
    _remove(this.record, this.output)
    for recache in (False, True):
        start = time.clock_gettime_ns(_COARSE_CLOCK)
        result = _attempt(this, settings, start, recache)
        output = _excerpt(f"{this.stem}.log")
        if result["status"] not in (0, _UNSETTLED):
            break
        survey = this.survey()
        result["edited"] = _edited(this, survey, start)
        stamp = re.search(_FINGERPRINT, output)
        is_stale = result["how"] == "hit" and not (
            stamp and stamp[1].decode() == survey.fingerprint
        )
        if not (result["status"] or result["edited"] or is_stale):
            break
        result["status"] = 0
    sys.stderr.buffer.write(re.sub(_FINGERPRINT, b"", output))
    if result["status"]:
        return result
    if not (inputs.signature(this.written) or [0])[0]:
        print(f"error: the compiler wrote nothing to {this.name}", file=sys.stderr)
        return result | {"status": 1}
    os.replace(this.written, this.output)
    # A link that also compiles doesn't tell which headers it read.
    if not result["edited"] and (this.compiles or not this.sources):
        record = {"key": this.key, "output": this.output}
        record |= {"files": survey.files, "folders": survey.folders}  # type: ignore[dict-item]
        if this.compiles:
            _write(f"{this.stem}.kept", _read(this.output))
        _keep(this, {**record, "depfile": _read(this.depfile) if this.compiles else b""})
    return result


def _edited(this: Step, survey: Survey, start: int) -> list[str]:
    paths = {*survey.files, *survey.rivals} - {os.path.join(this.cwd, this.written)}
    return inputs.changed_since(paths, start)


def _keep(this: Step, record: dict[str, Any], content: bytes | None = None) -> None:
    if content is not None:
        _write(this.output, content)
    step.save(this.record, {**record, "made": inputs.signature(this.output)[:2]})


def _attempt(this: Step, settings: dict[str, Any], start: int, recache: bool) -> dict[str, Any]:
    log, stats = f"{this.stem}.log", f"{this.stem}.stats"
    _remove(this.written, this.depfile, stats)
    if not this.compiles:
        is_nvcc = os.path.basename(this.argv[0]) == "nvcc"
        listing = ["-Xlinker", f"--dependency-file={this.depfile}"] * (not is_nvcc)
        result = _spawn([*this.argv, *listing], {}, log)
        if result["status"] and b"dependency-file" in _excerpt(log):  # Before binutils 2.35.
            result = _spawn(this.argv, {}, log)
        return result | {"how": "ran"}
    listing = ["-MD"] * ("-MD" not in this.argv) + ["-MF", this.depfile] * ("-MF" not in this.argv)
    cache = [] if "c++-header" in this.argv else settings["cache"]
    env = dict(settings["cache_env"])
    env |= {"CCACHE_RECACHE": "1", "SCCACHE_RECACHE": "1"} if recache else {}
    if settings["cache_kind"] == "ccache":
        env["CCACHE_COMPILERCHECK"] = f"string:{this.identity}"
        env["CCACHE_STATSLOG"] = stats
        env["CCACHE_PREFIX"] = f"kernsmith-on-miss {os.environ.get('CCACHE_PREFIX', '')}"
        env["PATH"] = f"{os.environ.get('PATH', os.defpath)}:{os.path.dirname(__file__)}/bin"
        env |= {"KERNSMITH_PYTHON": sys.executable, INSIDE: f"{this.stem}.started"}
        step.save(env[INSIDE], {"start": start, "step": vars(this)})
    result = _spawn([*cache, *this.argv, *listing], env, log)
    events = re.findall(r"^\w+$", _read(stats).decode(errors="replace"), re.M)
    if any(event.endswith("cache_hit") for event in events):
        return result | {"how": "hit"}
    is_miss = "cache_miss" in events or "recache" in events
    return result | {"how": "miss" if is_miss else "ran", "uncached": not is_miss and events[-1:]}


def _on_miss(argv: list[str]) -> int:
    """The real compile, inside ccache.

    ccache stores nothing if this fails, and plays back what this prints with each later hit.
    """
    started = step.load(os.environ[INSIDE])
    if status := _spawn(argv, {}, None)["status"]:
        return int(status)
    this = Step.__new__(Step)
    vars(this).update(started["step"])
    survey = this.survey()
    print(f"kernsmith-fingerprint {survey.fingerprint}", file=sys.stderr)
    return _UNSETTLED if _edited(this, survey, started["start"]) else 0


def _spawn(argv: list[str], env: dict[str, str], log: str | None) -> dict[str, Any]:
    """An empty value in `env` unsets that variable."""
    whole = {name: value for name, value in (os.environ | env).items() if env.get(name) != ""}
    flags = os.O_WRONLY | os.O_CREAT | os.O_TRUNC
    actions = [(os.POSIX_SPAWN_OPEN, 1, log, flags, 0o666), (os.POSIX_SPAWN_DUP2, 1, 2)]
    # Python ignores SIGPIPE and SIGXFSZ, and the compiler would inherit that.
    child = os.posix_spawnp(
        argv[0], argv, whole, file_actions=actions * bool(log), setsigdef=(13, 25)
    )
    code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    return {"status": code if code >= 0 else 128 - code}


def _excerpt(log: str) -> bytes:
    with open(log, "rb") as file:
        start = file.read(SHOWN_BYTES)
        file.seek(max(len(start), os.path.getsize(log) - 8192))
        return start + file.read()


def _read(path: str) -> bytes:
    if not os.path.exists(path):
        return b""
    with open(path, "rb") as file:
        return file.read()


def _write(path: str, content: bytes) -> None:
    _remove(path)  # ccache may have made it a hard link.
    with open(path, "wb") as file:
        file.write(content)


def _remove(*paths: str) -> None:
    for path in filter(os.path.lexists, paths):
        os.unlink(path)
