"""The tutorial and the examples. test_target_graphs.py builds examples/targets."""

import re
import shutil
import sys

import pytest
from support import REPO, virtualenv
from upstreams import UV


@pytest.mark.slow
@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_the_tutorial_runs_as_it_is_written(user, tmp_path, origin):
    source = f"git+{REPO.as_uri()}"
    if origin == "wheel":
        user.run(UV, "build", "--out-dir", tmp_path / "dist", REPO).ok()
        [source] = tmp_path.glob("dist/*.whl")
    user.env["PATH"] = f"{virtualenv(tmp_path / 'venv', source).parent}:{user.env['PATH']}"
    blocks = re.findall(r"(?s)```sh\n(.*?)```", (REPO / "docs/tutorial.md").read_text())
    user.run("bash", "-ec", "".join(blocks)).ok()
    assert (user.cwd / "build/twice.so").is_file()
    for torch in ("2.11", "2.14"):
        assert (user.cwd / f"site/cu130-torch{torch}/twice/index.html").is_file()


def test_the_example_of_a_session_that_runs_commands_builds(user):
    shutil.copytree(REPO / "examples/commands", user.cwd, dirs_exist_ok=True)
    built = user.run(
        sys.executable, "-m", "nox", "-s", "attention", "--", f"--report={user.report}"
    )
    assert built.ok().archs == {"attention.so": ["sm_80", "sm_90a"]}


@pytest.mark.slow
def test_the_example_with_a_setup_py_builds(user):
    shutil.copytree(REPO / "examples/setup-py", user.cwd, dirs_exist_ok=True)
    assert list(user("wheel", ".", "--arch=8.9").ok().archs.values()) == [["sm_89"]]
