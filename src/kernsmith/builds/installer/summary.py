"""The closing lines of a command with many packages: one for each."""

from kernsmith.builds.installer.preparing import Preparation
from kernsmith.core.errors import CheckError
from kernsmith.core.runtime.report import Report

# What a dry run prints for each outcome. It can't tell of each wheel whether that will do.
_PLANNED = {"downloaded": "to install", "waiting": "to build", "removed": "to remove"}


def describe(report: Report, prepared: Preparation, *, dry_run: bool, failed: bool) -> None:
    """Put what became of each package in the report, and in its closing lines."""
    rows: list[dict[str, object]] = []
    for name, version in prepared.published.items():
        outcome = "waiting" if name in prepared.round.unbuilt else "downloaded"
        row: dict[str, object] = {"name": name, "version": version, "outcome": outcome}
        if dry_run and name in prepared.reasons:
            row["reason"] = prepared.reasons[name]
        rows.append(row)
    for name in sorted(prepared.round.removed):
        rows.append(
            {"name": name, "version": prepared.stage.before[name].version, "outcome": "removed"}
        )
    for package in prepared.packages:
        row = {"name": package.name, "version": package.version}
        row |= {"outcome": package.outcome, "seconds": round(package.seconds, 1)}
        rows.append(row | {"reason": package.reason, "cause": package.cause, "log": package.log})
    report.results.setdefault("packages", []).extend(rows)
    if failed:  # These would read as changes to the environment, which has had none.
        rows = [row for row in rows if row["outcome"] not in ("downloaded", "removed")]
    labels = [f"{row['name']} {row['version']}" for row in rows]
    width = max(map(len, labels), default=0)
    for label, row in zip(labels, rows, strict=True):
        outcome = str(row["outcome"])
        if dry_run:
            outcome = _PLANNED.get(outcome, outcome)
            detail = row.get("reason", "")
        else:
            detail = row.get("cause") or (f"{row['seconds']} s" if "seconds" in row else "")
        report.advice.append(f"  {label:{width}}  {outcome:10}  {detail}".rstrip())


def require_all_ready(prepared: Preparation, consequence: str) -> None:
    """Raise an error that names each package that has failed, if any has."""
    failed = [package for package in prepared.packages if package.error]
    if not failed:
        return
    names = ", ".join(package.name for package in failed)
    fixes = [
        f"{package.name}: {package.error.message}. {package.error.fix} (log: {package.log})"
        for package in failed
        if package.error
    ]
    fix = "Correct that, and run the command again. What has been built is kept."
    raise CheckError(f"{names} can't be built{consequence}", fix, details="\n".join(fixes))
