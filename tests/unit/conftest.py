import sys
from pathlib import Path

import pytest
from support import User, release_under_test


@pytest.fixture
def user(tmp_path):
    """Someone with Python alone: no compiler, no toolkit and no git."""
    (tmp_path / "work").mkdir()
    env = {"PATH": Path(sys.executable).parent, "HOME": tmp_path / "home", "UV_OFFLINE": "1"}
    env |= release_under_test()
    return User(tmp_path / "work", env | {"KERNSMITH_CUDA_SEARCH": "", "COREX_ROOT": "/nowhere"})
