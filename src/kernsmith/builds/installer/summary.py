"""The closing lines of a command with many packages: one for each."""

from kernsmith.builds.installer.preparing import Preparation
from kernsmith.core.errors import CheckError
from kernsmith.core.runtime.report import Report


def describe(report: Report, prepared: Preparation) -> None:
    """Put what became of each package in the report, and in its closing lines."""
    rows: list[dict[str, object]] = [
        {"name": name, "version": version, "outcome": "downloaded"}
        for name, version in prepared.published.items()
    ]
    for name in sorted(prepared.round.removed):
        rows.append(
            {"name": name, "version": prepared.stage.before[name].version, "outcome": "removed"}
        )
    for package in prepared.packages:
        row: dict[str, object] = {"name": package.name, "version": package.version}
        row |= {"outcome": package.outcome, "seconds": round(package.seconds, 1)}
        rows.append(row | {"reason": package.reason, "cause": package.cause, "log": package.log})
    report.results.setdefault("packages", []).extend(rows)
    labels = [f"{row['name']} {row['version']}" for row in rows]
    width = max(map(len, labels), default=0)
    for label, row in zip(labels, rows, strict=True):
        detail = row.get("cause") or (f"{row['seconds']} s" if "seconds" in row else "")
        report.advice.append(f"  {label:{width}}  {row['outcome']:10}  {detail}".rstrip())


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
