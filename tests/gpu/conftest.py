import importlib
import shutil
from types import SimpleNamespace

import built
import pytest

from kernsmith.ex import Engine

# Importing torch in every test process only to deselect these would cost seconds.
collect_ignore_glob = [] if shutil.which("nvidia-smi") else ["test_*.py"]


@pytest.fixture(autouse=True)
def seeded():
    importlib.import_module("torch").manual_seed(0)


@pytest.fixture(scope="session")
def folders(tmp_path_factory):
    return {path: built.build(tmp_path_factory.mktemp("built"), path) for path in built.PATHS}


@pytest.fixture(scope="session")
def package(tmp_path_factory):
    return built.package(tmp_path_factory.mktemp("wheel"))


@pytest.fixture(scope="session", params=[*built.PATHS, "wheel"])
def kernels(request):
    """The three kernels: through ex_dispatch and xllm's module on each path, and from the wheel."""
    if request.param == "wheel":
        return request.getfixturevalue("package")
    folder = request.getfixturevalue("folders")[request.param]
    engine = Engine(folder)
    return SimpleNamespace(
        moe_topk_softmax=engine.moe_topk_softmax,
        moe_experts=engine.moe_experts,
        fused_qk_norm_rope=built.load_rope(folder),
    )
