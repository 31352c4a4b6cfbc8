"""Files that several builds write at once."""

import json
from concurrent.futures import ProcessPoolExecutor

from kernsmith.core.runtime import storage

WRITERS = range(4)
ROUNDS = 200


def write_many_times(path, writer):
    for number in range(ROUNDS):
        storage.write_json(path, {"writer": writer, "round": number})
        assert json.loads(path.read_text())["writer"] in WRITERS


def test_builds_that_write_one_report_all_succeed_and_it_is_always_whole(tmp_path):
    report = tmp_path / "report.json"
    with ProcessPoolExecutor(len(WRITERS)) as pool:
        for job in [pool.submit(write_many_times, report, writer) for writer in WRITERS]:
            job.result()
    assert json.loads(report.read_text())["round"] == ROUNDS - 1
    assert list(tmp_path.iterdir()) == [report]
