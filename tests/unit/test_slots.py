"""When a launcher may start its compiler."""

import subprocess
import sys

import pytest
from support import wait_until

from kernsmith.compile.launcher.slots import Slots

WAITER = """
import sys
from kernsmith.compile.launcher.slots import Slots
folder, jobs, need, seconds = sys.argv[1:]
Slots(folder, int(jobs), 10).admit(int(need), seconds=int(seconds))
with open(folder + ".order", "a") as order:
    order.write(seconds + " ")
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("KERNSMITH_TICKET", "")  # So that it is put back.
    (tmp_path / "slots").mkdir()
    return tmp_path / "slots"


def waiter(folder, jobs, need=1, seconds=0):
    return subprocess.Popen(
        [sys.executable, "-c", WAITER, folder, *map(str, (jobs, need, seconds))]
    )


def wait_for_line(folder, length):
    wait_until(lambda: len([*folder.glob("waiting-*")]) == length)


@pytest.mark.parametrize(("jobs", "need", "starts"), [(2, 4, True), (2, 5, False), (1, 1, False)])
def test_a_compile_waits_for_a_job_and_for_memory(folder, jobs, need, starts):
    slots = Slots(str(folder), jobs, 10)
    slots.admit(6)
    second = waiter(folder, jobs, need)
    if not starts:
        with pytest.raises(subprocess.TimeoutExpired):
            second.wait(0.7)
        slots.step_aside()
    assert second.wait(60) == 0


def test_the_longest_goes_first_and_a_dead_one_holds_nobody_up(folder):
    slots = Slots(str(folder), 1, 10)
    slots.admit(1)
    assert slots.take_spare() is None
    waiters = [waiter(folder, 1, seconds=seconds) for seconds in (5, 100, 70, 30)]
    wait_for_line(folder, 4)
    waiters[2].kill()
    slots.step_aside()
    for each in waiters:
        each.wait(60)
    assert folder.with_suffix(".order").read_text().split() == ["100", "30", "5"]


def test_a_spare_slot_counts_as_a_job_and_yields_to_those_that_wait(folder):
    slots = Slots(str(folder), 2, 10)
    slots.admit(3)
    spare = slots.take_spare()
    assert spare
    assert slots.take_spare() is None
    heavy = waiter(folder, 2, need=8)
    wait_for_line(folder, 1)
    spare.release()
    assert slots.take_spare() is None
    slots.step_aside()
    assert heavy.wait(60) == 0
