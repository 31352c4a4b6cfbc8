"""The stand-ins in scripts/, called as the scripts that they replace were."""

import os

import pytest
from support import REPO, ex_tree, script, write


@pytest.fixture
def scripts(user, tmp_path):
    """Our stand-ins, with a `run` that takes the tests' kernsmith and installs nothing."""
    folder = tmp_path / "scripts"
    script(folder / "run", 'exec "$@"')
    for path in [*REPO.glob("scripts/*.sh"), REPO / "scripts/stand-in"]:
        (folder / path.name).write_bytes(path.read_bytes())
        (folder / path.name).chmod(path.stat().st_mode)
    return folder


@pytest.mark.parametrize(
    ("stand_in", "link"),
    [
        ("ex-engine-build.sh", "ex_engine/build.sh"),
        ("build_xllm_kernels.sh", "ex_engine/build_xllm_kernels.sh"),
        ("build_pytorch.sh", "ci/pytorch/build_pytorch.sh"),
    ],
)
def test_a_link_builds_its_own_tree_from_any_folder(user, scripts, tmp_path, stand_in, link):
    tree = write(ex_tree(tmp_path / "my tree"), {"ci/install_cccl.sh": "", "ci/pytorch/x": ""})
    (tree / link).symlink_to(scripts / stand_in)
    (tmp_path / "second").symlink_to(os.path.relpath(tree / link, tmp_path))
    for called in (tmp_path / "second", tree / link, os.path.relpath(tree / link, user.cwd)):
        planned = user.run("bash", called, "--dry-run", f"--report={user.report}")
        assert planned.setting("root") == str(tree) and "bundled" not in planned.out


def test_a_link_outside_any_tree_builds_the_current_one(user, scripts, tree, tmp_path):
    (tmp_path / "build-ex").symlink_to(scripts / "ex-engine-build.sh")
    planned = user.run(tmp_path / "build-ex", "--dry-run", f"--report={user.report}").ok()
    assert planned.setting("root") == str(tree)


@pytest.mark.parametrize(
    ("stand_in", "word"),
    [("ex-engine-build.sh", "auto"), ("ex-engine-build.sh", ""), ("build_xllm_kernels.sh", "")],
)
def test_the_scripts_words_for_their_defaults_are_accepted(user, scripts, stand_in, word):
    planned = user.run(scripts / stand_in, word, "--dry-run", f"--report={user.report}").ok()
    assert planned.setting("output_dir") == str(user.cwd / "ex_engine/build")
