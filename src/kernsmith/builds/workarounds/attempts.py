"""The one loop in which a wheel's build, or a graph of targets, starts again."""

from collections.abc import Callable, Collection, Sequence
from typing import TypeVar

from kernsmith.builds.workarounds.base import Failure, Workaround, announce
from kernsmith.core.runtime.runner import Runner

Result = TypeVar("Result")


class StartAgain(Exception):
    """Ends an attempt that has learnt something new of its project, such as that it needs torch."""


class AttemptFailed(Exception):
    """Ends an attempt that a workaround may help. It leaves the loop if none does."""

    def __init__(self, failures: Sequence[Failure]) -> None:
        self.failures = failures


def run(
    runner: Runner,
    attempt: Callable[[], Result],
    kinds: Sequence[type[Workaround]],
    in_force: list[Workaround],
) -> Result:
    """Repeat an attempt, and after each failure add to `in_force` what that calls for.

    Each round adds a workaround that hasn't been tried, or a new fact, so the loop ends.
    """
    tried: set[Workaround] = set()
    before_guessing: AttemptFailed | None = None
    while True:
        for workaround in in_force:
            announce(runner, workaround.name, workaround.sentence())
        try:
            return attempt()
        except StartAgain:
            pass
        except AttemptFailed as failed:
            if any(failure.has_compiled for failure in failed.failures):
                before_guessing = None
            tried.update(in_force)
            new = _called_for(failed.failures, kinds, tried)
            if not new and before_guessing:
                _withdraw(runner, in_force, [each for each in in_force if each.is_guess])
                raise before_guessing from before_guessing.__cause__
            if not new:
                raise
            if new[0].is_guess:
                before_guessing = before_guessing or failed
            if new[0].starts_afresh:
                tried = {each for each in tried if each.starts_afresh}
                _withdraw(runner, in_force, list(in_force))
            in_force += new
        runner.report.mark_failed_steps("restarted")


def _called_for(
    failures: Sequence[Failure], kinds: Sequence[type[Workaround]], tried: Collection[Workaround]
) -> list[Workaround]:
    """Return all the new workarounds that are sure and cheap, or else the first of the others."""
    matching = (
        workaround
        for failure in failures
        for kind in kinds
        if not (kind.is_guess and failure.has_wheel)
        for workaround in kind.matches(failure)
    )
    new = [each for each in dict.fromkeys(matching) if each not in tried]
    return [each for each in new if not each.is_guess and not each.starts_afresh] or new[:1]


def _withdraw(runner: Runner, in_force: list[Workaround], useless: Sequence[Workaround]) -> None:
    for workaround in useless:
        in_force.remove(workaround)
        runner.report.workarounds.pop(workaround.name, None)
