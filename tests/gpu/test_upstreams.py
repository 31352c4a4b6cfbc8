"""Real projects, built unaided and with lean headers, give right results."""

import os
import sys
import zipfile
from pathlib import Path

import pytest
import upstreams
from support import User, clean_env

pytestmark = pytest.mark.gpu
PROJECTS = {
    "torch-scatter": "2.1.2",
    "gsplat": "1.5.3",
    "warp-rnnt": "0.7.0",
    "nerfacc": "0.5.3",
    "auto-gptq": "0.7.1",
}


def assert_agrees(name, tmp_path, *command):
    (tmp_path / "work").mkdir()
    user = User(tmp_path / "work", clean_env(tmp_path) | {"CUDA_VISIBLE_DEVICES": None})
    offline = os.environ.get("KERNSMITH_OFFLINE")
    built = user(*command, f"--python={sys.executable}", KERNSMITH_OFFLINE=offline)
    zipfile.ZipFile(built.wheel).extractall(tmp_path / "site")
    checks = Path(__file__).with_name("upstream_checks.py")
    user.run(sys.executable, checks, name, PYTHONPATH=tmp_path / "site").ok()


@pytest.mark.parametrize("name", PROJECTS)
def test_its_kernels_agree_with_a_reference(name, tmp_path):
    assert_agrees(name, tmp_path, "wheel", upstreams.sdist(name, PROJECTS[name]))


def test_fastvideos_kernels_agree_with_a_reference(tmp_path):
    source = f"--source={upstreams.fastvideo()}"
    assert_agrees("fastvideo", tmp_path, "fastvideo-kernel", source, "--no-install")
