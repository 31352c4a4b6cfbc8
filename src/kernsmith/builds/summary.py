"""Print the closing lines of a build."""

from kernsmith.core.runtime.console import Console
from kernsmith.core.runtime.report import Report


def summarise(console: Console, report: Report, seconds: float, *, publishes: bool) -> None:
    """Print what a build made and what that took, or for a dry run, its settings.

    `publishes` is for a build whose only checks are those of the files that it publishes.
    """
    if report.status == "planned":
        _summarise_plan(console, report)
        return
    lines = [*_artifact_lines(report), *_cost_lines(report), *report.advice]
    if lines:
        console.say("\n".join(lines))
        console.step_summary(f"{report.command}: {report.status}", "\n".join(lines))
    if report.status == "checked":
        count = len(report.results.get("checked", ()))
        if unchecked := report.results.get("unchecked"):
            console.say(f"Not checked: {'; '.join(unchecked)}.")
        console.success(
            f"{report.command}: no fault found in {seconds:.1f} s; {count} file(s) to compile."
        )
    has_checked = any(artifact.checks or artifact.archs for artifact in report.artifacts)
    if report.status == "ok" and publishes and not has_checked:
        console.say(
            f"{report.command}: done in {seconds:.1f} s. "
            "It published no library, program or wheel, so nothing was checked."
        )
    elif report.status == "ok":
        console.success(f"{report.command}: done and checked in {seconds:.1f} s.")


def _summarise_plan(console: Console, report: Report) -> None:
    if not report.settings["dry_run"]["value"]:
        console.success(f"{report.command}: prepared, and nothing built.")
        return
    if report.results.get("packages"):
        console.say("\n".join(["The packages that would change:", *report.advice]))
    elif "packages" in report.results:
        console.say("No package would change.")
    console.say("Settings:")
    for name, setting in report.settings.items():
        value = setting["value"]
        if value not in (None, (), ""):
            shown = " ".join(map(str, value)) if type(value) is tuple else value
            console.say(f"  {name} = {shown}  ({setting['source']})")
    console.success("Dry run: nothing was changed.")


def _artifact_lines(report: Report) -> list[str]:
    lines = [
        f"{artifact.path}  {artifact.bytes:,} bytes  {' '.join(artifact.archs)}".rstrip()
        for artifact in report.artifacts
    ]
    unchecked = dict.fromkeys(what for artifact in report.artifacts for what in artifact.unchecked)
    if report.workarounds:
        lines.append(f"workarounds: {', '.join(report.workarounds)}")
    return lines + [f"not checked: {what}" for what in unchecked]


def _cost_lines(report: Report) -> list[str]:
    lines = []
    if report.headers:
        lean = report.headers.get("lean", 0)
        lines.append(
            f"lean headers: {lean} of {sum(report.headers.values())} files that include torch's"
        )
    if cache := report.cache:
        remote = f", {cache['remote']} compiled remotely" if "remote" in cache else ""
        lines.append(f"{cache['kind']}: {cache['hits']} hits, {cache['misses']} misses{remote}")
    compiles = [step for step in report.steps if step.name.startswith(("compile ", "link "))]
    slowest = sorted(compiles or report.steps, key=lambda step: -step.seconds)[:3]
    if slowest:
        times = (f"{step.name.rpartition('/')[2]} {step.seconds:.1f} s" for step in slowest)
        lines.append(f"slowest: {', '.join(times)}")
    return lines
