"""Compile CUDA targets with a candidate CCCL, and find out which failures are its fault."""

import json
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from kernsmith.compile import compiling
from kernsmith.compile.graph import Graph
from kernsmith.compile.launching import Launcher
from kernsmith.environment import Environment
from kernsmith.errors import CheckError, KernsmithError
from kernsmith.runtime import process, storage
from kernsmith.runtime.diagnose import CommandError
from kernsmith.runtime.process import Command
from kernsmith.runtime.runner import Runner

# For each object: the command that compiles it, up to its input, and that input.
Compiles = Mapping[str, tuple[Command, str]]


@dataclass(frozen=True)
class Trial:
    """A ninja build folder whose compiles use the private toolkit."""

    environment: Environment
    folder: Path
    env: Mapping[str, str]

    @property
    def ninja(self) -> Command:
        return self.environment.venv.program("ninja")["-C", self.folder].with_env(**self.env)

    def ask(self, *arguments: str) -> str:
        if (answer := process.ask(self.ninja[arguments])).status:
            raise KernsmithError(
                f"`ninja {' '.join(arguments)}` failed in {self.folder}",
                "Check that PyTorch was configured with CUDA, and still has that target.",
                details=answer.err,
            )
        return answer.out

    def cmakes_compiles(self, targets: Sequence[str]) -> Compiles:
        edges = {edge["output"]: edge for edge in json.loads(self.ask("-t", "compdb"))}
        return {each: (_bare(edges[each]["command"]), edges[each]["file"]) for each in targets}

    def write(self, compiles: Compiles, ninja_file: Path) -> None:
        graph = Graph(Launcher(self.environment), self.folder)
        for output, (command, source) in compiles.items():
            graph.compile(output, self.environment.identity, command, source, output)
        graph.write(ninja_file, graph.due())

    def compile(self, name: str, targets: Sequence[str], *flags: str) -> dict[str, str]:
        """Keep going, and return each target that fails with its first error."""
        self.environment.runner.do(Launcher(self.environment).drop_stale_outputs)
        job = compiling.Compilation(
            name,
            lambda jobs: self.ninja[flags, "-k0", f"-j{jobs}", targets],
            base=self.environment.work,
            gib_each=compiling.TEMPLATE_GIB,
            cuda_files=len(targets),
            due=list(targets),
        )
        try:
            compiling.compile(self.environment, job)
        except CommandError as error:
            failed = error.findings.by_output
            # Anything but compile errors in the targets themselves says nothing about CCCL.
            is_explained = bool(failed) and all(failed.values()) and failed.keys() <= set(targets)
            if error.is_machines_fault or not is_explained:
                raise
            return failed
        return {}

    def compile_with_own_cccl(self, compiles: Compiles) -> dict[str, str]:
        """Like `compile`, with the toolkit as it came, and leaving the real objects alone."""
        home = self.environment.toolchain.private
        baseline = self.environment.completed("cuda-baseline").toolchain.private
        names = {f"baseline/{storage.digest(target)}.o": target for target in compiles}
        swapped = {}
        for output, target in names.items():
            words = process.describe(compiles[target][0])[0]
            nvcc, *flags = (word.replace(str(home), str(baseline)) for word in words)
            swapped[output] = process.program(nvcc)[flags], compiles[target][1]
        self.write(swapped, self.folder / "baseline/build.ninja")
        title = f"Compile the {len(names)} failed target(s) with the toolkit's own CCCL"
        failed = self.compile(title, list(names), "-f", "baseline/build.ninja")
        return {names[output]: error for output, error in failed.items()}


def _bare(line: str) -> Command:
    """CMake's command line, from nvcc on, without its input and outputs."""
    kept, words = [], iter(shlex.split(line))
    if not (nvcc := next((word for word in words if Path(word).name == "nvcc"), None)):
        raise CheckError("the CUDA targets aren't compiled by nvcc", "Unset CMAKE_CUDA_COMPILER.")
    for word in words:
        if word in ("-c", "-o", "-MF", "-MT"):
            next(words)
        elif word != "-MD":
            kept.append(word)
    return process.program(nvcc)[kept]


def judge(
    runner: Runner,
    cccl: str,
    targets: Sequence[str],
    failed: dict[str, str],
    anyway: dict[str, str],
) -> None:
    blamed = {target: error for target, error in sorted(failed.items()) if target not in anyway}
    runner.report.results |= {"broken_by_cccl": blamed, "broken_anyway": anyway}

    lines = [f"CCCL {cccl}: {len(targets) - len(failed)} of {len(targets)} targets compile."]
    for title, errors in (("Broken by this CCCL", blamed), ("Broken anyway", anyway)):
        if errors:
            lines.append(f"{title} ({len(errors)}):")
            lines += [f"  {target}\n    {error}" for target, error in errors.items()]
    runner.say("\n".join(lines))
    runner.console.step_summary("PyTorch against this CCCL", "\n".join(lines))
    if blamed:
        raise CheckError(
            f"CCCL {cccl} breaks {len(blamed)} target(s) that compile with the toolkit's own",
            "Restore what they use in CCCL, or port PyTorch to the change.",
            details=next(iter(blamed.values())),
        )
    if anyway:
        raise CheckError(
            f"{len(anyway)} target(s) fail with the toolkit's own CCCL too, so they stay unchecked",
            "This CCCL is not to blame. Try another --pytorch-ref or --cuda-version.",
            details=next(iter(anyway.values())),
        )
