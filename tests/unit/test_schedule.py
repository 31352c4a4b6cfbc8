"""The order in which an install's sources are described and built."""

import threading
import time
from pathlib import Path

import pytest

from kernsmith.builds.installer.packages import ReleaseMetadata, SourcePackage
from kernsmith.builds.installer.schedule import Schedule
from kernsmith.core.errors import KernsmithError
from kernsmith.core.runtime import threads


class Sources:
    """Packages named by letters, with what each states and what it really imports."""

    def __init__(self, names, stated=None, imported=None, broken="", most=4):
        self.packages = {
            name: SourcePackage(Path(name), ReleaseMetadata(name, "1", "", [], []))
            for name in names
        }
        self.imported = imported or {}
        self.broken = broken
        self.tried = []
        self.shown = []
        self.schedule = Schedule(
            sources=list(self.packages.values()),
            needs_of=lambda task: [
                self.packages[n] for n in (stated or {}).get(task.package.name, "")
            ],
            prepare=lambda task: lambda: self.work(task),
            show_failure=lambda package: self.shown.append(package.name),
            most_at_once=most,
        )

    def work(self, task):
        name = task.package.name
        beside = "".join(sorted(other.name for other in task.beside))
        self.tried.append((name, beside, task.builds))
        task.package.error = None
        if name in self.broken:
            task.package.error = KernsmithError("failed", details="syntax error")
        elif set(self.imported.get(name, "")) - set(beside):
            task.package.error = KernsmithError("failed", details="No module named 'x'")

    def run(self, names=None, *, builds=True):
        self.schedule.run([self.packages[name] for name in names or self.packages], builds=builds)
        return "".join(sorted(package.name for package in self.schedule.built))


def test_those_that_need_nothing_run_at_once():
    sources = Sources("abc")
    all_there = threading.Barrier(3, timeout=30)
    sources.work = lambda _: all_there.wait()
    assert sources.run() == "abc"


def test_no_more_run_than_is_allowed():
    sources = Sources("abcde", most=2)
    running, counts = [], []

    def work(task):
        running.append(task)
        counts.append(len(running))
        time.sleep(0.02)
        running.remove(task)

    sources.work = work
    assert sources.run() == "abcde"
    assert max(counts) <= 2


def test_a_build_gets_what_it_states_and_what_that_states_and_no_other():
    sources = Sources("abcd", stated={"a": "b", "b": "c"})
    assert sources.run() == "abcd"
    assert {name: beside for name, beside, _ in sources.tried} == {
        "a": "bc",
        "b": "c",
        "c": "",
        "d": "",
    }


def test_imports_that_nobody_states_are_found_by_trying_again():
    sources = Sources("abc", imported={"a": "b", "b": "c"})
    assert sources.run() == "abc"
    assert sources.shown == []


def test_a_failure_stops_no_other_and_is_shown_once():
    sources = Sources("abcd", stated={"b": "a"}, imported={"c": "z"}, broken="a")
    assert sources.run() == "bd"
    assert sorted(sources.shown) == ["a", "c"]


@pytest.mark.parametrize("imported", [{}, {"a": "b"}, {"b": "a"}])
def test_a_cycle_ends(imported):
    assert Sources("ab", stated={"a": "b", "b": "a"}, imported=imported).run() == "ab"


def test_a_description_builds_only_what_its_backend_needs():
    sources = Sources("abc", stated={"a": "b"})
    assert sources.run("ac", builds=False) == "b"
    assert ("a", "b", False) in sources.tried


def test_an_error_in_one_task_stops_the_others():
    stopped = threading.Event()

    def patient():
        try:
            while True:
                threads.check_stopped()
                time.sleep(0.01)
        finally:
            stopped.set()

    with pytest.raises(ZeroDivisionError):
        threads.run_all([patient, lambda: 1 / 0])
    assert stopped.is_set()
