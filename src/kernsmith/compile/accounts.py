"""What the launcher's journal tells the report: steps, cache counts, and where the time went."""

from collections import Counter
from pathlib import Path

from kernsmith.compile.launching import Entry
from kernsmith.launcher import step
from kernsmith.launcher.spawn import SHOWN_BYTES
from kernsmith.runtime.report import Step
from kernsmith.runtime.runner import Runner

_SLOW_SECONDS = 30
_LIGHTER_HEADERS = (  # The `headers` rows of benchmarks/build.py measure this.
    "A small .cu file compiles about 5x faster with ATen's per-operator headers in its place, "
    "and 14x with torch/csrc/stable's."
)


def advise(runner: Runner, journal: list[Entry]) -> None:
    for note, count in Counter(note for entry in journal for note in entry["notes"]).items():
        runner.say(f"Rewritten for {count} file(s): {note}.")
    for entry in (each for each in journal if each.get("seconds", 0) > _SLOW_SECONDS):
        source, read = "".join(entry["sources"]), step.load(entry["record"]).get("files", ())
        if source.endswith(".cu") and any(path.endswith("/torch/extension.h") for path in read):
            took = f"{Path(source).name} took {entry['seconds']:.0f} s"
            runner.report.advice = [f"{took}, and includes torch/extension.h. {_LIGHTER_HEADERS}"]
            return


def record_steps(runner: Runner, journal: list[Entry]) -> None:
    for entry in journal:
        if entry["how"] != "reused" and not entry["status"]:
            name = f"{entry['verb']} {entry['output']}"
            runner.report.steps.append(
                Step(name, entry["argv"], {}, "ok", entry["seconds"], entry["peak"])
            )
        for path in entry.get("edited", []):
            runner.warn(f"{path} changed while {entry['output']} was made from it: build again")
        log = Path(entry["record"]).with_suffix(".log")
        if log.exists() and log.stat().st_size > SHOWN_BYTES:
            runner.say(f"The rest of the output for {Path(entry['output']).name} is in the log.")
            with log.open("rb") as file:
                file.seek(SHOWN_BYTES)
                while block := file.read(SHOWN_BYTES) + file.readline(SHOWN_BYTES):
                    runner.console.log(block.decode(errors="replace"))
            log.unlink()


def record_cache(
    runner: Runner, kind: str, journal: list[Entry], server: Counter[str], is_cluster: bool
) -> None:
    hows, totals = Counter(entry["how"] for entry in journal), runner.report.cache
    counts = server + Counter(hits=hows["hit"], misses=hows["miss"])
    for name in ("hits", "misses", *(("remote", "fallback") * is_cluster)):
        totals[name] = totals.get(name, 0) + counts[name]
    totals["kind"] = kind
    if is_cluster and (counts["fallback"] or (counts["misses"] and not counts["remote"])):
        runner.warn(
            f"sccache-dist fell back to local compiles, and ran {counts['remote']} remotely. "
            "Check the cluster with `sccache --dist-status`"
        )


def warn_of_bypass(runner: Runner, journal: list[Entry], more: int, objects: Path | None) -> None:
    worked = [entry for entry in journal if not entry["status"]]
    reasons = {e["output"]: e["uncached"][0] for e in worked if e.get("uncached")}
    reasons |= {e["output"]: "it links too" for e in worked if e["verb"] == "link" and e["sources"]}
    seen = {Path(entry["output"]).name for entry in journal}
    for path in objects.rglob("*.o") if objects else ():
        if path.name not in seen and "CompilerId" not in str(path):
            reasons[str(path)] = "the project ran a compiler of its own"
    if reasons or more:
        example = "".join(f", such as {Path(k).name} ({v})" for k, v in [*reasons.items()][:1])
        runner.warn(f"{len(reasons) + more} compile(s) bypassed the cache{example}")
