"""The first CCCL commit that breaks PyTorch. git bisects, in a clone of kernsmith's own."""

import re
import shlex
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kernsmith.builds.build import Build
from kernsmith.core.compilers import compiler_variables
from kernsmith.core.errors import CheckError, SettingError
from kernsmith.core.fingerprint import Memo
from kernsmith.core.runtime import process, storage
from kernsmith.core.runtime.runner import Runner
from kernsmith.core.settings.options import dashed
from kernsmith.recipes.cccl import candidate
from kernsmith.recipes.cccl.candidate import UnusableCandidateError
from kernsmith.recipes.cccl.options import CcclOptions, Span
from kernsmith.recipes.cccl.verdict import Compiles, NinjaFolder
from kernsmith.sources.checkout import fetch_ref
from kernsmith.toolchain.tools import git

Failed = dict[str, str]  # Each target that fails, and its first error.


def history(build: Build[CcclOptions]) -> Path:
    """Return the bare repository in which git bisects."""
    return build.work / "cccl-history"


def fetch_history(build: Build[CcclOptions], cccl: str | Path) -> Span | None:
    """Fetch both ends of --bisect with all that leads to them, and return their commits."""
    span = build.options.bisect
    if not span:
        return None
    runner = build.context.runner
    clone = history(build)
    command = build.git["-C", clone]
    runner.do(clone.mkdir, exist_ok=True)
    runner.run("git init", command["init", "--quiet", "--bare"])
    commits = []
    for side, name in span._asdict().items():
        # Only a local checkout can resolve a name such as HEAD~3.
        own = isinstance(cccl, Path) and git.query(
            cccl, "rev-parse", "--verify", f"{name}^{{commit}}"
        )
        with runner.section(f"Fetch {name}"), runner.console.mode(spinner=False):
            commit = fetch_ref(runner, command, clone, cccl, own or name, with_history=True)
            runner.run("git update-ref", command["update-ref", f"refs/ends/{side}", commit])
        commits.append(commit)
    ends = Span(*commits)
    merge_base = runner.do(git.query, clone, "merge-base", *ends)
    if merge_base is None:
        return span
    if ends.good == ends.bad or merge_base != ends.good:
        fix = "Write GOOD..BAD, and deepen a shallow checkout."
        raise SettingError(f"{span.good} doesn't come before {span.bad}", fix)
    return ends


def search(
    build: Build[CcclOptions],
    ninja: NinjaFolder,
    compiles: Compiles,
    ends: Span,
    targets: list[str],
) -> None:
    """Report the first commit between `ends` that breaks one of the targets."""
    environment = ninja.environment
    runner = environment.runner

    def compile_at(commit: str, names: Sequence[str]) -> Failed:
        candidate.use(build, history(build), commit)
        with runner.console.mode(hushed=True):
            return ninja.compile(f"Compile {len(names)} target(s) at {commit[:10]}", names)

    def compile_with_own_cccl(names: Sequence[str]) -> Failed:
        return ninja.compile_with_own_cccl({name: compiles[name] for name in names})

    commands = [process.argv_of(command) for command, _ in compiles.values()]
    conditions = (environment.identity, compiler_variables(), ninja.pytorch_commit, commands)
    bisect = Bisect(runner, history(build), compile_at, compile_with_own_cccl, conditions)
    runner.do(bisect.find, ends, targets, _same_check(build))


def _same_check(build: Build[CcclOptions]) -> list[str]:
    """Return a command that makes this build's check, on any machine."""
    options = build.options
    names = ("arch", "cuda_version", "torch", "python")
    values = {name: build.report.settings[name]["value"] for name in names}
    values["cccl"] = options.cccl or options.root
    values["cmake_args"] = shlex.join(options.cmake_args)
    for name in filter(options.is_given, ("pytorch_repo", "pytorch_ref", "min_targets")):
        values[name] = getattr(options, name)
    flags = [f"--{dashed(name)}={value}" for name, value in values.items() if value]
    if options.quick:
        flags.append("--quick")
    return ["kernsmith", "pytorch-cccl", *flags]


@dataclass
class Bisect:
    """A search through the commits in `history`."""

    runner: Runner
    history: Path
    compile_at: Callable[[str, Sequence[str]], Failed]
    compile_with_own_cccl: Callable[[Sequence[str]], Failed]
    conditions: object  # All else that a verdict rests on.

    def find(self, ends: Span, targets: Sequence[str], command: Sequence[str]) -> None:
        """Report the first bad commit. `command` checks one commit, once it gets --cccl-tag."""
        broken = self._broken_by_cccl(ends, targets)
        results: dict[str, Any] = {"good": ends.good, "bad": ends.bad, "skipped": {}}
        self.runner.report.results["bisect"] = results
        culprit = self._search(ends, broken, results)
        failed = self._failed_at(culprit, targets if culprit == ends.bad else broken)
        target = next(name for name in failed if name in broken)
        again = shlex.join([*command, "--cccl-tag", culprit, "--target", target])
        results |= {
            "commit": culprit,
            "target": target,
            "error": failed[target],
            "reproduce": again,
        }
        text = f"The first commit that breaks PyTorch: {self._title(culprit, '%H')}\n"
        text += f"  {target}\n    {failed[target]}\nTo see it: {again}"
        self.runner.say(text)
        self.runner.console.step_summary("The CCCL commit that breaks PyTorch", text)

    def _remembered(self, question: object, answer: Callable[[], Failed]) -> Failed:
        """Keep each verdict, so that an interrupted bisect resumes."""
        path = self.history / "verdicts" / f"{storage.digest(question)}.memo"
        memo = Memo(path, self.conditions, question)
        if remembered := memo.recall():
            return dict(remembered.result["failed"])
        failed = answer()
        memo.remember(failed=failed)
        return failed

    def _failed_at(self, commit: str, targets: Sequence[str]) -> Failed:
        return self._remembered((commit, targets), lambda: self.compile_at(commit, targets))

    def _broken_by_cccl(self, ends: Span, targets: Sequence[str]) -> list[str]:
        """Return the targets that fail at BAD, but neither at GOOD nor with the toolkit's own."""
        at_bad = sorted(self._failed_at(ends.bad, targets))
        if not at_bad:
            problem = f"all {len(targets)} target(s) compile at BAD"
            raise CheckError(problem, "Name a BAD that breaks one.")
        anyway = self._remembered(at_bad, lambda: self.compile_with_own_cccl(at_bad))
        blamed = [target for target in at_bad if target not in anyway]
        if not blamed:
            raise CheckError(
                "what fails at BAD fails with the toolkit's own CCCL too",
                "Try another --pytorch-ref or --cuda-version.",
                details=next(iter(anyway.values())),
            )
        at_good = self._failed_at(ends.good, blamed)
        broken = [target for target in blamed if target not in at_good]
        if not broken:
            raise CheckError(
                "what fails at BAD fails at GOOD too",
                "Name an earlier GOOD.",
                details=next(iter(at_good.values())),
            )
        return broken

    def _search(self, ends: Span, targets: list[str], results: dict[str, Any]) -> str:
        """Run git bisect. Only a commit's own fault skips it: any other error ends the search."""
        bisect = process.program("git")["-C", self.history, "bisect"].with_env(LC_ALL="C")
        process.capture(bisect["reset"])
        git.query(self.history, "update-ref", "HEAD", ends.bad)  # git bisect needs one.
        answer = process.capture(bisect["start", "--no-checkout", ends.bad, ends.good])
        while not answer.status:
            if found := re.search(r"^(\w{40,}) is the first '?bad'? commit", answer.out, re.M):
                return found[1]
            commit = git.query(self.history, "rev-parse", "BISECT_HEAD")
            try:
                verdict = "bad" if self._failed_at(commit, targets) else "good"
                self.runner.say(f"{self._title(commit)}: {verdict}")
            except UnusableCandidateError as error:
                verdict = "skip"
                results["skipped"][commit] = error.message
                self.runner.say(f"{self._title(commit)}: skip {error.message}")
            answer = process.capture(bisect[verdict, commit])
        candidates = results["candidates"] = re.findall(r"^\w{40,}$", answer.out, re.M)
        raise CheckError(
            f"the first commit that breaks PyTorch is one of {len(candidates)}, as some can't be tried",
            "Look at those commits by hand.",
            details="\n".join(map(self._title, candidates)) or answer.err,
        )

    def _title(self, commit: str, name: str = "%h") -> str:
        return git.query(self.history, "log", "-1", f"--format={name} %s", commit)
