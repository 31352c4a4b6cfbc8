"""Compile CUDA targets with a candidate CCCL, and find out which failures are its fault."""

from __future__ import annotations

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from kernsmith import compiling, run, storage
from kernsmith.build import Build
from kernsmith.diagnose import CommandError
from kernsmith.errors import CheckError, KernsmithError
from kernsmith.native.graph import Graph, unwrap
from kernsmith.toolchain import Toolchain


@dataclass(frozen=True)
class Trial:
    """A configured ninja build folder whose compiles use the private toolkit in `home`."""

    build: Build
    toolchain: Toolchain
    ninja: str
    folder: Path
    home: Path
    env: run.Env

    def ask(self, *arguments: str) -> str:
        result = run.capture([self.ninja, "-C", self.folder, *arguments], self.env)
        if result.status != 0:
            raise KernsmithError(
                f"`ninja {' '.join(arguments)}` failed in {self.folder}",
                "Check that PyTorch was configured with CUDA, and still has that target.",
                details=result.err,
            )
        return result.out

    def commands(self) -> dict[str, list[str]]:
        """The compile command for each CUDA object, without its outputs."""
        edges = json.loads(self.ask("-t", "compdb"))
        return {e["output"]: _bare(e["command"]) for e in edges if e["output"].endswith(".cu.o")}

    def compile(self, name: str, targets: Sequence[str], *flags: str) -> dict[str, str]:
        """Keep going, and return each target that fails with its first error."""
        work = compiling.Work(
            name,
            lambda jobs: [self.ninja, "-C", self.folder, *flags, "-k0", f"-j{jobs}", *targets],
            ninja_dir=self.folder,
            base=self.build.work,
            gib_each=compiling.TEMPLATE_GIB,
            cuda_files=len(targets) or compiling.MANY_FILES,
            env=self.env,
        )
        try:
            compiling.compile(self.build, self.toolchain, work)
        except CommandError as error:
            failed = error.findings.by_output
            # Anything but compile errors in the targets themselves says nothing about CCCL.
            if error.findings.exhausted or not failed or not failed.keys() <= set(targets):
                raise
            return failed
        return {}

    def compile_with(self, baseline: Path, targets: Sequence[str]) -> dict[str, str]:
        """Like `compile`, with another toolkit, and leaving the real objects alone."""
        scratch = storage.emptied(self.folder / "baseline")
        graph, commands, original = Graph(scratch.name), self.commands(), {}
        for index, target in enumerate(targets):
            output = f"{scratch.name}/{index}.o"
            original[output] = target
            argv = [word.replace(str(self.home), str(baseline)) for word in commands[target]]
            graph.add(target, output, argv, [], compiles=True)
        graph.write(scratch / "build.ninja")
        name = f"Compile the {len(targets)} failed target(s) with the toolkit's own CCCL"
        failed = self.compile(name, list(original), "-f", f"{scratch.name}/build.ninja")
        return {original[output]: error for output, error in failed.items()}


def _bare(command: str) -> list[str]:
    kept, words = [], iter(unwrap(command))
    for word in words:
        if word in ("-o", "-MF", "-MT"):
            next(words)
        elif word != "-MD":
            kept.append(word)
    return kept


def judge(trial: Trial, targets: Sequence[str], cccl: str, baseline: Callable[[], Path]) -> None:
    build = trial.build
    failed = trial.compile(f"Compile {len(targets)} target(s) with CCCL {cccl}", targets)
    anyway = trial.compile_with(baseline(), sorted(failed)) if failed else {}
    blamed = {target: error for target, error in sorted(failed.items()) if target not in anyway}
    build.report.results |= {"broken_by_cccl": blamed, "broken_anyway": anyway}

    lines = [f"CCCL {cccl}: {len(targets) - len(failed)} of {len(targets)} targets compile."]
    for title, errors in (("Broken by this CCCL", blamed), ("Broken anyway", anyway)):
        if errors:
            lines.append(f"{title} ({len(errors)}):")
            lines += [f"  {target}\n    {error}" for target, error in errors.items()]
    build.say("\n".join(lines))
    build.console.step_summary("PyTorch against this CCCL", "\n".join(lines))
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
