"""The one loop in which a wheel's build, or a graph of targets, starts again."""

from collections.abc import Callable, Sequence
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

    Each round adds a workaround or a fact that the last one lacked, so the loop ends.
    """
    while True:
        for workaround in in_force:
            announce(runner, workaround.name, workaround.sentence())
        try:
            return attempt()
        except StartAgain:
            pass
        except AttemptFailed as failed:
            matching = (
                workaround
                for failure in failed.failures
                for kind in kinds
                for workaround in kind.matches(failure)
            )
            new = [each for each in dict.fromkeys(matching) if each not in in_force]
            if not new:
                raise
            in_force += new
        runner.report.mark_failed_steps("restarted")
