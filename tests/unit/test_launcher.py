"""What the launcher does to a command, and when it lets one start."""

import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kernsmith.launcher import rewrite, slots
from kernsmith.launcher.inputs import Survey

seeded = settings(derandomize=True, max_examples=150, deadline=None, database=None)
OURS = ["-gencode=arch=compute_89,code=sm_89"]
SPELLINGS = ["-arch=sm_{0}", "-arch sm_{0}", "-gencode arch=compute_{0},code=sm_{0}"]
THEIRS = st.builds(str.format, st.sampled_from(SPELLINGS), st.sampled_from([70, 80, 90, 120]))
OTHER = st.from_regex(r"-D[A-Z]=\w{1,3}|\w+\.cu", fullmatch=True)


@seeded
@given(st.lists(THEIRS | OTHER))
def test_any_spelling_of_archs_gives_way_and_the_rest_stays(parts):
    rest = [part for part in parts if not part.startswith(("-arch", "-gencode"))]
    argv = [word for part in parts for word in part.split(" ")]
    assert rewrite.set_archs(argv, OURS)[0] == rest + OURS


@seeded
@given(st.sampled_from(["11", "14", "1z", "17", "20", "23"]), st.sampled_from(["c", "gnu"]))
def test_a_standard_is_raised_and_never_lowered(year, dialect):
    [word], _ = rewrite.raise_standard([f"-std={dialect}++{year}"], "20")
    assert word == f"-std={dialect}++{'23' if year == '23' else '20'}"


@pytest.mark.parametrize(("jobs", "need", "starts"), [(2, 4, True), (2, 5, False), (1, 1, False)])
def test_a_compile_waits_for_a_job_and_for_memory(tmp_path, jobs, need, starts):
    slots.admit(str(tmp_path), jobs, 10, 6)
    second = f"from kernsmith.launcher.slots import *; admit({str(tmp_path)!r}, {jobs}, 10, {need})"
    if starts:
        subprocess.run([sys.executable, "-c", second], check=True, timeout=60)
    else:
        with pytest.raises(subprocess.TimeoutExpired):
            subprocess.run([sys.executable, "-c", second], timeout=1)


def test_a_fingerprint_ignores_how_the_depfile_spells_a_path(tmp_path):
    """ccache plays a depfile back with relative paths in place of the compiler's own."""
    (tmp_path / "build").mkdir()
    (tmp_path / "a.h").write_text('#if 0\n#include "unread.h"\n#endif\n')
    (tmp_path / "unread.h").touch()

    def fingerprint(header):
        return Survey([f"{tmp_path}/{header}"], [str(tmp_path)], None).fingerprint

    with_it = fingerprint("a.h")
    assert with_it == fingerprint("build/../a.h")
    (tmp_path / "unread.h").unlink()
    assert with_it != fingerprint("a.h")
