"""Tell a kernel's writer when its stack has grown since the last build: that is usually a spill."""

from pathlib import Path

from kernsmith.artifacts.binaries import kernels
from kernsmith.core.errors import CheckError
from kernsmith.core.fingerprint import Inputs, Memo
from kernsmith.core.runtime import storage
from kernsmith.toolchain.environment import BuildEnvironment

_MENTIONED = 5


def mention(environment: BuildEnvironment, library: Path) -> None:
    """Add a line to the summary for each kernel whose stack is larger than it was."""
    if not environment.toolchain.archs:
        return
    record = environment.work / "stacks" / f"{storage.digest(library)}.json"
    memo = Memo(record.with_suffix(".memo"))
    if memo.recall():
        return
    try:
        found = {f"{kernel.symbol} {kernel.arch}": kernel for kernel in kernels.read(library)}
    except CheckError:
        return
    before = storage.read_json(record)
    grown = [key for key, kernel in found.items() if kernel.stack > before.get(key, kernel.stack)]
    for key in sorted(grown, key=lambda key: -found[key].stack)[:_MENTIONED]:
        kernel = found[key]
        environment.runner.report.advice.append(
            f"stack grew: {kernel.name} on {kernel.arch}, from {before[key]} to {kernel.stack} "
            "bytes. That usually means a spill"
        )
    storage.write_json(record, {key: kernel.stack for key, kernel in found.items()})
    memo.remember(Inputs([library]))
