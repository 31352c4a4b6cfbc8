"""Turn the launcher's journal into the report's steps, cache counts and warnings."""

from collections import Counter
from pathlib import Path

from kernsmith.compile.launcher.logs import SHOWN_BYTES
from kernsmith.compile.launcher.protocol import CHECKED, FULL, LEAN, JournalEntry
from kernsmith.compile.launcher.source_fixes import sentences
from kernsmith.core.runtime.report import StepReport
from kernsmith.core.runtime.runner import Runner


def announce_rewrites(runner: Runner, journal: list[JournalEntry]) -> None:
    """Say how the project's commands were changed, once for each kind of change."""
    by_step = {entry.stem: entry.notes for entry in journal}
    notes = Counter(note for notes in by_step.values() for note in notes)
    for note, count in notes.items():
        runner.say(f"Rewritten for {count} file(s): {note}.")


def source_fixes(journal: list[JournalEntry]) -> list[tuple[str, str]]:
    """Return the name and the sentence of each workaround that the launcher has applied itself."""
    return sentences(tag for entry in journal for tag in entry.tags)


def record_steps(runner: Runner, journal: list[JournalEntry]) -> None:
    """Add each command that ran to the report, and the rest of any huge output to the log."""
    for entry in journal:
        if entry.how not in ("reused", CHECKED) and not entry.status:
            for kind in {LEAN, FULL}.intersection(entry.tags):
                runner.report.headers[kind] = runner.report.headers.get(kind, 0) + 1
            name = f"{entry.verb} {entry.output}"
            runner.report.steps.append(
                StepReport(name, entry.argv, {}, "ok", entry.seconds, entry.peak)
            )
        for path in entry.edited:
            runner.warn(f"{path} changed while {entry.output} was made from it: build again")
        log = Path(f"{entry.stem}.log")
        if log.exists() and log.stat().st_size > SHOWN_BYTES:
            runner.say(f"The rest of the output for {Path(entry.output).name} is in the log.")
            with log.open("rb") as file:
                file.seek(SHOWN_BYTES)
                while block := file.read(SHOWN_BYTES) + file.readline(SHOWN_BYTES):
                    runner.console.log(block.decode(errors="replace"))
            log.unlink()


def record_cache(
    runner: Runner,
    kind: str,
    journal: list[JournalEntry],
    server: Counter[str],
    *,
    is_cluster: bool,
) -> None:
    """Add ccache's counts from the journal, or sccache's from its `server`, to the report."""
    outcomes = Counter(entry.how for entry in journal)
    counts = server + Counter(hits=outcomes["hit"], misses=outcomes["miss"])
    names = ["hits", "misses", "remote", "fallback"] if is_cluster else ["hits", "misses"]
    totals = runner.report.cache
    for name in names:
        totals[name] = totals.get(name, 0) + counts[name]
    totals["kind"] = kind
    if is_cluster and (counts["fallback"] or (counts["misses"] and not counts["remote"])):
        runner.warn(
            f"sccache-dist fell back to local compiles, and ran {counts['remote']} remotely. "
            "Check the cluster with `sccache --dist-status`"
        )


def warn_of_bypass(
    runner: Runner, journal: list[JournalEntry], refused_by_server: int, objects: Path | None
) -> None:
    """Warn of compiles that the cache didn't see, or wouldn't take."""
    reasons = {}
    for entry in journal:
        if entry.uncached and not entry.status:
            reasons[entry.output] = entry.uncached
        elif entry.verb == "link" and entry.sources and entry.how == "ran" and not entry.status:
            reasons[entry.output] = "it links too"
    seen = {Path(entry.output).name for entry in journal}
    seen |= {f"{Path(source).stem}.o" for entry in journal for source in entry.sources}
    for path in objects.rglob("*.o") if objects else ():
        if path.name not in seen and "CompilerId" not in str(path):
            reasons[str(path)] = "the project ran a compiler of its own"
    if reasons:
        output, reason = next(iter(reasons.items()))
        count = len(reasons) + refused_by_server
        runner.warn(
            f"{count} compile(s) bypassed the cache, such as {Path(output).name} ({reason})"
        )
    elif refused_by_server:
        runner.warn(f"{refused_by_server} compile(s) bypassed the cache")
