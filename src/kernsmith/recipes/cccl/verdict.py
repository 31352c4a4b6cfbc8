"""Compile CUDA targets with a candidate CCCL, and find out which failures are its fault."""

import json
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from kernsmith.builds.build import Build
from kernsmith.compile import jobs
from kernsmith.compile.graph import Graph
from kernsmith.compile.launcher.command import CompilerCommand
from kernsmith.compile.launcher_setup import Launcher
from kernsmith.compile.run import Compilation, run_compilation
from kernsmith.core.errors import CheckError, KernsmithError
from kernsmith.core.runtime import process, storage
from kernsmith.core.runtime.diagnose import CommandError
from kernsmith.core.runtime.process import Command
from kernsmith.recipes.cccl.options import CcclOptions
from kernsmith.toolchain.environment import BuildEnvironment

# For each object: the command that compiles it, up to its input, and that input.
Compiles = Mapping[str, tuple[Command, str]]


@dataclass(frozen=True)
class NinjaFolder:
    """A ninja build folder whose compiles use the private toolkit."""

    environment: BuildEnvironment
    folder: Path
    env: Mapping[str, str]
    pytorch_commit: str = ""  # Empty for the quick check.

    @property
    def ninja(self) -> Command:
        return self.environment.venv.program("ninja")["-C", self.folder].with_env(**self.env)

    def ask(self, *arguments: str) -> str:
        """Return what one of ninja's tools prints."""
        if (answer := process.capture(self.ninja[arguments])).status:
            raise KernsmithError(
                f"`ninja {' '.join(arguments)}` failed in {self.folder}",
                "Check that PyTorch was configured with CUDA, and still has that target.",
                details=answer.err,
            )
        return answer.out

    def cmakes_compiles(self, targets: Sequence[str]) -> Compiles:
        """Return the commands that CMake has written for these objects."""
        edges = {edge["output"]: edge for edge in json.loads(self.ask("-t", "compdb"))}
        return {name: (_bare(edges[name]["command"]), edges[name]["file"]) for name in targets}

    def write(self, compiles: Compiles, ninja_file: Path) -> None:
        """Write a ninja file of kernsmith's own for these compiles."""
        graph = Graph(Launcher(self.environment), self.folder)
        for output, (command, source) in compiles.items():
            graph.add_compile(output, self.environment.identity, command, source, output)
        graph.write(ninja_file, graph.outdated())

    def compile(self, name: str, targets: Sequence[str], *flags: str) -> dict[str, str]:
        """Compile past any failure, and return each target that fails with its first error."""
        launcher = Launcher(self.environment)
        self.environment.runner.do(launcher.drop_stale_outputs)
        job = Compilation(
            name=name,
            command=lambda count: self.ninja[flags, "-k0", f"-j{count}", targets],
            settings=launcher.settings(self.environment.work),
            gib_each=jobs.TEMPLATE_GIB,
            outputs=list(targets),
        )
        try:
            run_compilation(self.environment, job)
        except CommandError as error:
            failed = error.diagnosis.by_output
            # Anything but compile errors in the targets themselves says nothing about CCCL.
            is_explained = bool(failed) and all(failed.values()) and failed.keys() <= set(targets)
            if error.is_machines_fault or not is_explained:
                raise
            return failed
        return {}

    def compile_with_own_cccl(self, compiles: Compiles) -> dict[str, str]:
        """Do as `compile`, but with the toolkit as it came, and leave the real objects alone."""
        if not compiles:
            return {}
        home = str(self.environment.toolchain.private)
        folder = self.environment.work / "cuda-baseline"
        baseline = str(self.environment.completed(folder).toolchain.private)
        names = {f"baseline/{storage.digest(target)}.o": target for target in compiles}
        swapped = {}
        for output, target in names.items():
            command, source = compiles[target]
            nvcc, *flags = (word.replace(home, baseline) for word in process.argv_of(command))
            swapped[output] = process.program(nvcc)[flags], source
        self.write(swapped, self.folder / "baseline/build.ninja")
        title = f"Compile the {len(names)} failed target(s) with the toolkit's own CCCL"
        failed = self.compile(title, list(names), "-f", "baseline/build.ninja")
        return {names[output]: error for output, error in failed.items()}


def _bare(line: str) -> Command:
    """Return CMake's command line from nvcc on, without its input and its outputs."""
    words = shlex.split(line)
    starts = [index for index, word in enumerate(words) if Path(word).name == "nvcc"]
    if not starts:
        raise CheckError("the CUDA targets aren't compiled by nvcc", "Unset CMAKE_CUDA_COMPILER.")
    nvcc, *flags = CompilerCommand(words[starts[0] :]).without("", "-c", "-o", "-MD", "-MF", "-MT")
    return process.program(nvcc)[flags]


def judge(
    build: Build[CcclOptions],
    cccl: str,
    targets: Sequence[str],
    failed: dict[str, str],
    anyway: dict[str, str],
) -> None:
    """Report which of the `failed` targets the candidate has broken, and which fail `anyway`."""
    if build.options.dry_run:
        return
    runner = build.context.runner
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
