"""The first CCCL commit that breaks PyTorch. git bisects, in a clone of kernsmith's own."""

import re
import shlex
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from kernsmith.errors import CheckError, SettingError
from kernsmith.recipes.cccl.candidate import UnusableCandidateError
from kernsmith.runtime import process, storage
from kernsmith.runtime.runner import Runner
from kernsmith.tools import git

Failed = dict[str, str]  # Each target that fails, and its first error.


class Span(NamedTuple):
    good: str
    bad: str

    @classmethod
    def parse(cls, text: str) -> "Span":
        ref = r"([^\s:.-](?:[^\s:.]|\.(?!\.))*)"
        if not (ends := re.fullmatch(rf"{ref}\.\.{ref}", text.strip())):
            raise SettingError(f"{text!r} is not a range of commits", "Write GOOD..BAD.")
        return cls(ends[1], ends[2])

    def __str__(self) -> str:
        return f"{self.good}..{self.bad}"


def fetch_history(runner: Runner, cccl: str | Path, span: Span, history: Path) -> Span:
    """Fetch both ends with all that leads to them, and return their commits."""
    runner.require_program("git")
    command = process.program("git")["-C", history]
    runner.do(history.mkdir, exist_ok=True)
    runner.run("git init", command["init", "--quiet", "--bare"])
    for side, name in span._asdict().items():
        commit = f"{name}^{{commit}}"
        own = isinstance(cccl, Path) and git.ask(cccl, "rev-parse", "--verify", commit)
        fetch = command["fetch", "--quiet", "--no-tags", "--update-shallow", "--", cccl]
        with runner.console.mode(spinner=False):
            runner.run(f"Fetch {name}", fetch[f"+{own or name}:refs/ends/{side}"])
    names = [f"refs/ends/{side}^{{commit}}" for side in Span._fields]
    ends = runner.do(lambda: Span(*(git.ask(history, "rev-parse", name) for name in names)))
    if ends and (ends.good == ends.bad or git.ask(history, "merge-base", *ends) != ends.good):
        raise SettingError(
            f"{span.good} doesn't come before {span.bad}",
            "Write GOOD..BAD, and deepen a shallow checkout.",
        )
    return ends or span


@dataclass
class Bisect:
    runner: Runner
    history: Path
    compile_at: Callable[[str, Sequence[str]], Failed]
    fail_anyway: Callable[[Sequence[str]], Failed]
    key: str  # Of all else that a verdict rests on.

    def _remembered(self, name: str, find: Callable[[], Failed]) -> Failed:
        """This is how an interrupted bisect resumes."""
        record = self.history / "verdicts" / f"{storage.digest(self.key, name)}.json"
        if not record.exists():
            storage.write_json(record, find())
        return storage.read_json(record)

    def _failed(self, commit: str, targets: Sequence[str]) -> Failed:
        return self._remembered(f"{commit} {targets}", lambda: self.compile_at(commit, targets))

    def _broken(self, ends: Span, targets: Sequence[str]) -> list[str]:
        if not (at_bad := sorted(self._failed(ends.bad, targets))):
            raise CheckError(
                f"all {len(targets)} target(s) compile at BAD", "Name a BAD that breaks one."
            )
        anyway = self._remembered(str(at_bad), lambda: self.fail_anyway(at_bad))
        if not (blamed := [each for each in at_bad if each not in anyway]):
            problem = "what fails at BAD fails with the toolkit's own CCCL too"
            raise CheckError(
                problem,
                "Try another --pytorch-ref or --cuda-version.",
                details=next(iter(anyway.values())),
            )
        at_good = self._failed(ends.good, blamed)
        if not (broken := [each for each in blamed if each not in at_good]):
            raise CheckError(
                "what fails at BAD fails at GOOD too",
                "Name an earlier GOOD.",
                details=next(iter(at_good.values())),
            )
        return broken

    def find(self, ends: Span, targets: Sequence[str], command: Sequence[str]) -> None:
        """`command` checks one commit, once it is given --cccl-tag."""
        broken, skipped = self._broken(ends, targets), dict[str, str]()
        bisect = process.program("git")["-C", self.history, "bisect"].with_env(LC_ALL="C")
        process.ask(bisect["reset"])
        git.ask(self.history, "update-ref", "HEAD", ends.bad)  # git bisect needs one.
        said = process.ask(bisect["start", "--no-checkout", ends.bad, ends.good])
        while not said.status and not (
            first := re.search(r"^(\w{40,}) is the first '?bad'? commit", said.out, re.M)
        ):
            commit = git.ask(self.history, "rev-parse", "BISECT_HEAD")
            try:
                verdict = "bad" if self._failed(commit, broken) else "good"
            except UnusableCandidateError as error:
                verdict, skipped[commit] = "skip", error.message
            self.runner.say(f"{self._title(commit)}: {verdict} {skipped.get(commit, '')}".rstrip())
            said = process.ask(bisect[verdict, commit])
        results: dict[str, object] = {"good": ends.good, "bad": ends.bad, "skipped": skipped}
        self.runner.report.results["bisect"] = results
        if said.status:
            results["candidates"] = candidates = re.findall(r"^\w{40,}$", said.out, re.M)
            raise CheckError(
                f"the first commit that breaks PyTorch is one of {len(candidates)}, "
                "as some can't be tried",
                "Look at those commits by hand.",
                details="\n".join(map(self._title, candidates)) or said.err,
            )
        assert first
        failed = self._failed(first[1], targets if first[1] == ends.bad else broken)
        target, first_error = next(each for each in failed.items() if each[0] in broken)
        again = shlex.join([*command, "--cccl-tag", first[1], "--target", target])
        results |= {"commit": first[1], "target": target, "error": first_error, "reproduce": again}
        text = f"The first commit that breaks PyTorch: {self._title(first[1], '%H')}\n"
        text += f"  {target}\n    {first_error}\nTo see it: {again}"
        self.runner.say(text)
        self.runner.console.step_summary("The CCCL commit that breaks PyTorch", text)

    def _title(self, commit: str, name: str = "%h") -> str:
        return git.ask(self.history, "log", "-1", f"--format={name} %s", commit)
