"""What 0.1.0 offered keeps working. `released/` was recorded from it, and is never edited.

These tests use only the command line and the names that the docs show.
"""

import inspect
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

RELEASED = Path(__file__).with_name("released")
INTERFACE = json.loads((RELEASED / "interface.json").read_text())
PLANS = json.loads((RELEASED / "plans.json").read_text())


def run(folder, *arguments, **variables):
    """On a machine with no compiler, no toolkit and no git."""
    env = {"PATH": "/nowhere", "HOME": str(folder), "KERNSMITH_CUDA_SEARCH": "", **variables}
    env |= {"COREX_ROOT": "/nowhere", "ROCM_PATH": "/nowhere", "COLUMNS": "200"}
    command = [sys.executable, "-m", *map(str, arguments)]
    done = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def copy_sources(folder):
    for name in ("ex_engine/csrc", "ex_engine/xllm_kernels", "kernels"):
        shutil.copytree(RELEASED.parents[2] / name, folder / name)


def plan(folder, command):
    copy_sources(folder)
    bare = folder / "bare"
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", bare], check=True)
    flags = ["--dry-run", "--cache=none", "--jobs=2", "--report=r.json", "--work-dir=w"]
    run(folder, "kernsmith", *command.split(), *flags, f"--python={bare}")
    return json.loads((folder / "r.json").read_text())


def words(step, folder):
    program, *arguments = (word.replace(f"{folder}/", "") for word in step["argv"])
    return [os.path.basename(program), *arguments]


def is_in_order(wanted, actual):
    rest = iter(actual)
    return all(item in rest for item in wanted)


@pytest.mark.parametrize("command", INTERFACE["help"])
def test_each_command_keeps_its_released_flags_and_variables(tmp_path, command):
    text = run(tmp_path, "kernsmith", command, "--help")
    assert set(INTERFACE["help"][command]) <= set(re.findall(r"--[a-z-]+|\b[A-Z]+_?[A-Z_]+", text))


@pytest.mark.parametrize("command", PLANS)
def test_each_dry_run_plans_the_released_commands_and_reports_the_released_fields(
    tmp_path, command
):
    """Each file is still made by the released command, which may have gained arguments.

    How kernsmith fetches sources, fills virtualenvs and calls backends is no part of the interface.
    """
    report, released = plan(tmp_path, command), PLANS[command]
    assert set(INTERFACE["report"]) <= report.keys() and report["schema"] == 1
    assert set(INTERFACE["toolchain"]) <= report["toolchain"].keys()
    assert set(released["settings"]) <= report["settings"].keys()
    assert all({"value", "source"} <= each.keys() for each in report["settings"].values())
    assert all(set(INTERFACE["step"]) <= step.keys() for step in report["steps"])
    planned = [words(step, tmp_path) for step in report["steps"]]
    for _, line in released["steps"]:
        if line.startswith(("gcc", "g++", "nvcc", "clang++", "cmake", "ninja")):
            assert any(is_in_order(line.split(), argv) for argv in planned), line


@pytest.mark.parametrize("tool", ["nox", "invoke"])
def test_the_released_sessions_and_tasks_still_run(tmp_path, tool):
    copy_sources(tmp_path)
    for name in ("noxfile.py", "tasks.py"):
        shutil.copy(RELEASED.parents[2] / name, tmp_path)
    (tmp_path / "pyproject.toml").write_text(
        '[tool.kernsmith.matrix]\nbuilds = ["build_ex"]\ncuda = ["13.0"]\n'
    )
    flags = ["--dry-run", "--arch=8.0", "--report=r.json"]
    if tool == "nox":
        listing, cell = run(tmp_path, "nox", "--list"), "matrix(build_ex-cuda13.0)"
        assert cell in listing
        run(tmp_path, "nox", "--no-venv", "-s", cell, "--", *flags)
    else:
        listing = run(tmp_path, "invoke", "--list").replace("-", "_")
        run(tmp_path, "invoke", "build-ex", *flags)
    assert all(build in listing for build in INTERFACE["builds"])
    assert json.loads((tmp_path / "r.json").read_text())["status"] == "planned"


def test_the_released_api_keeps_its_names_and_parameters():
    import kernsmith
    from kernsmith import ex

    def takes(function):
        return list(inspect.signature(function).parameters)

    tools = "nvcc corex gcc gxx git ninja cmake python arch_flags run publish".split()
    assert set(tools) <= set(dir(kernsmith.Build))
    assert takes(kernsmith.Build.run)[:3] == ["self", "command", "name"]
    keywords = "name exports provided codes check beside local_version manylinux".split()
    assert set(keywords) <= set(takes(kernsmith.Build.publish))
    assert takes(kernsmith.matrix_sessions)[0] == "root"
    error = kernsmith.KernsmithError("message", "fix")
    assert (error.message, error.fix, error.cause, error.details) == ("message", "fix", "", "")
    assert (ex.ROUTING, ex.EXPERTS) == (0, 2)
    assert takes(ex.Engine.dispatch) == ["self", "factor", "output", "input", "aux", "dims"]
    assert takes(ex.Engine.moe_topk_softmax) == ["self", "logits", "top_k"]
    assert takes(ex.Engine.moe_experts) == ["self", "x", "w13", "w2", "weights", "ids"]
