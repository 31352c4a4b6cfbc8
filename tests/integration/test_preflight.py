"""Mismatches that must be found before any compiler runs, and what `doctor` says of them."""

import json
import shutil

import pytest
from support import declare, needs, python_with_torch, script, write

from kernsmith.core import arch
from kernsmith.core.runtime import machine


def refused(outcome, *words):
    assert outcome.fails(*words).report["steps"] == []


@pytest.mark.parametrize(
    ("flags", "env", "words"),
    [
        ([], {"TORCH_CUDA_ARCH_LIST": "7.0;8.0"}, ["sm_70", "$TORCH_CUDA_ARCH_LIST", "to 12.9"]),
        (["--arch=10.0a", "--cuda-version=12.6"], {}, ["CUDA 12.6", "--arch", "12.8 and later"]),
        (["--arch=10.1"], {}, ["renamed", "write 11.0"]),
        (["--arch=11.0a", "--cuda-version=12.8"], {}, ["renamed", "write 10.1a"]),
        (["--arch=100,100f"], {}, ["can't combine"]),
        (
            ["--cuda-version=12.6"],
            {"TORCH_CUDA_ARCH_LIST": "5.2 8.0"},
            ["5.2", "$TORCH_CUDA_ARCH_LIST"],
        ),
        (["--cuda-version=11.8"], {}, ["CUDA 11.8 is not installed", "Install CUDA 11.8"]),
        (["--cache=sccache"], {"PATH": "/nowhere"}, ["sccache is not on PATH", "--cache none"]),
    ],
)
def test_mismatches_are_refused_by_name(user, tree, flags, env, words):
    refused(user("build-ex", *flags, KERNSMITH_CUDA_SEARCH="", **env), *words)


def test_the_table_agrees_with_the_real_nvcc(toolkit):
    assert arch.available_in(toolkit.version) == toolkit.available


def test_of_two_named_toolkits_a_flags_wins(user, tree, toolkit):
    named = ["build-ex", f"--cuda-home={toolkit.home}"]
    refused(user(*named, "--cuda-version=12.8"), "is CUDA 13.0", "--cuda-version asks for 12.8")
    assert user(*named, "--dry-run", CUDA_VERSION="12.4.1").ok().setting("cuda_version") == "13.0"


def test_a_toolkit_that_cannot_be_had_says_what_to_install(user, tree, tmp_path):
    user.env["KERNSMITH_HOME"] = tmp_path / "home"
    user("build-ex", "--cuda-version=13.99").fails("can't be had", "Install CUDA 13.99")


def test_a_gcc_that_is_too_new_gives_way_to_one_that_fits(user, tree, toolkit):
    real = shutil.which("g++")
    too_new = user.put_on_path("g++", f'exec {real} -U__GNUC__ -D__GNUC__=16 "$@"')
    refused(user("build-ex", CXX=too_new), "gcc 15 at most", "is gcc 16", "$CXX")
    user.put_on_path("c++", f'exec {too_new} "$@"')
    fitting = user.put_on_path("g++-15", f'exec {real} "$@"')
    assert user("build-ex").ok().setting("cxx") == str(fitting)


def test_compilers_that_conda_injects_are_ignored(user, tree, tmp_path):
    injected = script(tmp_path / "x86_64-conda-linux-gnu-c++", "exit 1")
    planned = user("build-ex", "--dry-run", CXX=injected, CONDA_PREFIX=tmp_path).ok()
    assert "Ignoring CXX" in planned.out and "conda" not in planned.setting("cxx").split("/")[-1]


def test_the_toolkit_is_checked_against_torch(user, tmp_path):
    python = python_with_torch(tmp_path / "old", "2.1.2+cu121", "12.1")
    refused(user("xllm-kernels", f"--python={python}"), "CUDA 12.1", "toolkit is CUDA 13.0")
    refused(
        user("flashinfer-wheel", "--ref=v1", "--install", f"--python={python}", "--work-dir=w"),
        "CUDA 12.1",
    )
    outcome = user("xllm-kernels", f"--python={python}", "--cuda-version=11.8")
    refused(outcome, "CUDA 12.1", "toolkit is CUDA 11.8")
    python = python_with_torch(tmp_path / "cpu", "2.13.0+cpu", None)
    refused(user("xllm-kernels", f"--python={python}"), "no CUDA support")
    refused(
        user("xllm-kernels", "--torch=2.8", "--cuda-version=13.0"), "built for CUDA 12.8", "13.0"
    )
    body = "class _C: _GLIBCXX_USE_CXX11_ABI = True"
    python = python_with_torch(tmp_path / "near", "2.16.0", "13.2", body)
    write(next(tmp_path.glob("near/lib/*/*/torch")), {"utils/cpp_extension.py": ""})
    assert "minor version" in user("xllm-kernels", f"--python={python}", "--dry-run").ok().err


def test_the_toolkit_is_checked_against_the_driver(user, tree):
    user.pretend_gpu("8.0", driver="535.104.05")
    refused(user("build-ex"), "driver 535.104.05", "CUDA 13.0")
    assert "won't run on this machine" in user("build-ex", "--arch=9.0", "--dry-run").ok().err


def test_nvcc_threads_count_against_the_budget(user):
    declare(user.cwd, {"a.cu": "__global__ void k() {}\n"})
    planned = user("build-ex", "--dry-run", NVCC_THREADS=8).ok()
    assert planned.setting("jobs") * planned.setting("nvcc_threads") <= machine.resources().cores
    built = user("build-ex", "--arch=80,90", "--jobs=2", "--nvcc-threads=2").ok()
    assert built.step("Compile")["env"]["NVCC_APPEND_FLAGS"] == "--threads=2"
    assert user("build-ex", "--arch=80,90", "--jobs=1").ok().compiled == []


def test_a_standard_that_torch_refuses_fails_before_any_compile(user):
    declare(user.cwd, {"a.cpp": ""}, kind="torch-extension", more='flags.cxx = ["-std=c++14"]')
    assert user("xllm-kernels").fails("C++ standard below").compiled == []


@needs("ccache")
def test_doctor_says_which_builds_can_run(user, toolkit):
    facts = json.loads(user("doctor", "--json").ok().out)
    assert facts["toolkits"][0] == {
        "version": toolkit.release,
        "home": str(toolkit.home),
        "newest_gcc": 15,
    }
    assert facts["builds"]["build_ex"]["can_run"] and facts["torch"].startswith("torch 2.")
    assert "--arch" in facts["builds"]["fastvideo_kernel"]["problems"][0]["fix"]
    user.hide("ccache", "sccache")
    screen = user("doctor", TORCH_CUDA_ARCH_LIST="7.0").ok().out
    assert "apt install ccache" in screen and "--cuda-version 12.9" in screen
    assert screen.count("blocked") == len(facts["builds"]) and list(user.cwd.iterdir()) == []
