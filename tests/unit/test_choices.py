"""What kernsmith chooses from its tables and the machine's size."""

import json
from pathlib import Path

import pytest
from support import write

from kernsmith.core import arch
from kernsmith.core.arch import NamedVersion, Version
from kernsmith.core.limits import GIB
from kernsmith.core.runtime import machine
from kernsmith.toolchain.python import torch_releases
from kernsmith.toolchain.python.interpreter import Torch


@pytest.mark.parametrize(
    ("cuda", "python", "below", "torch"),
    [
        ("13.0", "3.11", None, "2.14"),
        ("13.5", "3.10", None, "2.14"),
        ("12.4", "3.11", None, "2.6"),
        ("12.0", "3.12", None, "2.2"),
        ("13.0", "3.11", "2.12", "2.11"),
    ],
)
def test_the_torch_that_fits_the_toolkit_and_the_python_is_chosen(cuda, python, below, torch):
    limit = f"<{below}" if below else ""
    assert str(torch_releases.best(Version.parse(cuda), Version.parse(python), limit)) == torch


@pytest.mark.parametrize(
    ("listing", "limits"),
    [
        (
            "0::/pod/job\n",
            {
                "pod/memory.max": 16 * GIB,
                "pod/job/memory.max": "max",
                "pod/job/cpu.max": "300000 100000",
            },
        ),
        (
            "2:cpu,cpuacct:/a\n1:memory:/a\n",
            {
                "memory/a/memory.limit_in_bytes": 16 * GIB,
                "cpu,cpuacct/cpu.cfs_quota_us": 300000,
                "cpu,cpuacct/cpu.cfs_period_us": 100000,
            },
        ),
    ],
)
def test_cgroup_limits_beat_the_hosts_size(tmp_path, listing, limits):
    write(tmp_path, {"proc/self/cgroup": listing, "proc/meminfo": "MemTotal: 1000000000 kB\n"})
    write(tmp_path / "sys/fs/cgroup", {name: str(value) for name, value in limits.items()})
    assert machine.resources(tmp_path, host_cores=188) == machine.Resources(3, 16 * GIB)
    assert machine.Resources(188, 16 * GIB).compilers(4) == 4


def test_the_arch_command_spells_a_list_and_refuses_a_dropped_arch(user):
    assert user("arch", "sm_90a,80", "--format=nvcc").ok().out.split() == [
        "--generate-code=arch=compute_80,code=sm_80",
        "--generate-code=arch=compute_90a,code=sm_90a",
    ]
    user("arch", "7.0", "--cuda-version=13.0").fails("12.9")


def test_the_matrix_leaves_out_what_cannot_be(user):
    config = """
        [tool.kernsmith.matrix]
        builds = ["kernels_wheel"]
        cuda = [12.8, 13.0]
        torch = [2.10, 2.16]
        python = [3.10, 3.12]
    """
    write(user.cwd, {"pyproject.toml": config})
    cells = json.loads(user("matrix").ok().out)["include"]
    assert [(cell["cuda"], cell["torch"], cell["python"]) for cell in cells] == [
        ("12.8", "2.10", "3.10"),
        ("12.8", "2.10", "3.12"),
        ("13.0", "2.16", "3.12"),
    ]
    assert len({cell["output"] for cell in cells}) == 3


@pytest.mark.parametrize(
    ("name", "archs"),
    [
        ("Rubin", "10.7+PTX"),
        ("Ampere+Tegra", "8.7"),
        ("Blackwell+Tegra;Hopper", "9.0+PTX;11.0"),
        ("Ampere+Tegra+PTX", "8.7+PTX"),
    ],
)
def test_each_of_torchs_arch_names_is_taken(name, archs):
    assert arch.spell(arch.parse(name)) == archs


def test_a_declared_extension_gets_the_toolkit_that_suits_the_named_torch(user):
    target = '[tool.kernsmith.targets.a]\nkind = "torch-extension"\nsources = ["a.cu"]'
    write(user.cwd, {"pyproject.toml": target, "a.cu": ""})
    planned = user("build", "--arch=8.0", "--torch=2.9.0", "--dry-run").ok()
    assert planned.report["toolchain"]["version"].startswith("12.")
    assert planned.setting("torch") == "2.9.0" and "torch==2.9.0.*" in planned.text


@pytest.mark.parametrize(("named", "is_own"), [("2.9", True), ("2.9.1", True), ("2.9.0", False)])
def test_an_installed_torch_serves_only_for_its_own_patch_release(named, is_own):
    torch = Torch(Path(), "2.9.1+cu128", None, None, None, "17")
    assert torch.is_the_one(NamedVersion.parse(named)) == is_own
