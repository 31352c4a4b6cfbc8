"""Containers, mirrors, new C libraries and old tools."""

import json
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import zipfile
from pathlib import Path

import pytest
import upstreams
from projects import KERNEL, cmake_project, wheel_of
from support import KERNSMITH, declare, needs, script, virtualenv, write
from upstreams import commit

from kernsmith.toolchain.python import torch_releases
from kernsmith.toolchain.tools.uv import Uv


@pytest.fixture
def kernel(user):
    return declare(user.cwd, {"a.cu": KERNEL})


@pytest.mark.slow
def test_a_new_machine_tries_its_compilers_together_only_once(user, kernel, toolkit, tmp_path):
    calls = tmp_path / "calls"
    user.put_on_path("nvcc", f'echo "$@" >> {calls}; exec {toolkit.nvcc} "$@"')
    user.env |= {"KERNSMITH_HOME": tmp_path / "new-home", "CUDA_HOME": None}
    user("build-ex").ok()
    user("build-ex").ok()
    assert calls.read_text().count("proof.cu") == 1


def test_a_flag_beats_a_containers_cuda_version(user, kernel, toolkit):
    planned = user("build-ex", "--dry-run", f"--cuda-home={toolkit.home}", CUDA_VERSION="12.4.1")
    assert planned.ok().report["toolchain"]["version"] == toolkit.release


def test_the_forward_compatibility_package_lifts_an_old_driver(user, kernel, tmp_path):
    user.pretend_gpu("8.0", driver="535.104.05")
    compat = write(tmp_path / "compat", {"libcuda.so.580.65.06": ""})
    user("build-ex", LD_LIBRARY_PATH=compat).ok()


def test_cudaarchs_means_what_it_does_to_cmake(user, kernel):
    assert user("build-ex", CUDAARCHS="80-real;90").ok().archs == {
        "one.so": ["sm_80", "sm_90", "compute_90"]
    }


def test_two_kinds_of_gpu_in_an_unknown_order_are_both_built_for(user, kernel):
    rows = "0, GPU-a, 8.0, 580.65, Old\n1, GPU-b, 8.9, 580.65, New"
    user.put_on_path("nvidia-smi", f"echo '{rows}'")
    planned = user("build-ex", "--dry-run", CUDA_VISIBLE_DEVICES=0).ok()
    assert "sm_80" in planned.out and "sm_89" in planned.out
    planned = user("build-ex", "--dry-run", CUDA_VISIBLE_DEVICES=0, CUDA_DEVICE_ORDER="PCI_BUS_ID")
    assert "sm_80" in planned.ok().out and "sm_89" not in planned.out


def test_a_c_library_that_is_too_new_for_the_toolkit_is_refused_before_any_step(
    user, kernel, toolkit, tmp_path
):
    declaration = 'extern "C" double rsqrt(double) noexcept(true);'  # As in glibc 2.43.
    headers = write(tmp_path / "glibc", {"math.h": f"#include_next <math.h>\n{declaration}\n"})
    (headers / "cmath").write_text(f"#include_next <cmath>\n{declaration}\n")
    user.env["CXX"] = script(tmp_path / "g++", f'exec g++ -I{headers} "$@"')
    refused = user("build-ex", f"--cuda-home={toolkit.home}").fails("glibc is too new")
    assert refused.report["steps"] == []


def with_headers_of(user, suite):
    """A g++ that reads that Debian's C headers. Returns their glibc's minor version."""
    include, cpu = upstreams.debian_headers(suite), os.uname().machine
    own = subprocess.check_output("g++ -E -v -xc++ /dev/null 2>&1", shell=True, text=True)
    usual = re.findall(r"(?m)^ (/\S+)$", own)
    at = usual.index("/usr/local/include")  # After the compiler's own, and before the C library's.
    folders = [*usual[:at], f"{include}/{cpu}-linux-gnu", include, *usual[at:]]
    flags = " ".join(f"-isystem {each}" for each in folders)
    user.env["CXX"] = script(user.cwd.parent / "g++", f'exec g++ -nostdinc {flags} "$@"')
    return int(
        re.search(r"define\s+__GLIBC_MINOR__\s+(\d+)", (include / "features.h").read_text())[1]
    )


@pytest.mark.slow
def test_glibc_2_41_refuses_cuda_12_8_first(user, kernel, toolkit_of):
    assert with_headers_of(user, "trixie") == 41
    refused = user("build-ex", f"--cuda-home={toolkit_of('12.8').home}").fails("glibc is too new")
    assert refused.report["steps"] == []
    user("build-ex").ok()


@pytest.mark.slow
def test_on_the_newest_glibc_a_toolkit_that_works_is_downloaded(user, kernel, tmp_path):
    assert with_headers_of(user, "sid") >= 43
    user.hide("nvcc")
    bare = {"KERNSMITH_HOME": tmp_path / "home", "CUDA_HOME": None, "KERNSMITH_CUDA_SEARCH": ""}
    assert user("build-ex", **bare).ok().setting("cuda_version") == "13.2"


@needs("clang++-16")
def test_clang_can_be_the_host_compiler(user, kernel):
    assert "clang" in user("build-ex", CXX="clang++-16").ok().report["toolchain"]["cxx"]


@pytest.mark.slow
def test_cuda_12_comes_without_micromamba(user, kernel, tmp_path):
    user.hide("micromamba", "mamba", "conda")
    fresh = {"KERNSMITH_HOME": tmp_path / "home", "CUDA_HOME": None, "MAMBA_EXE": None}
    built = user("build-ex", "--cuda-version=12.8", **fresh).ok()
    assert built.report["toolchain"]["version"].startswith("12.8")


def test_an_old_ccache_is_named(user, kernel):
    user.put_on_path("ccache", f'exec {upstreams.conda("ccache=4.3")}/ccache "$@"')
    assert "before 4.7" in user("build-ex", "--cache=ccache").ok().err


def test_a_targets_own_arch_is_checked_first(user):
    declare(user.cwd, {"a.cu": KERNEL}, more='flags.nvcc = ["-gencode=arch=compute_70,code=sm_70"]')
    refused = user("build-ex").fails("can't compile for 7.0", "[tool.kernsmith.targets.one]")
    assert refused.report["steps"] == []


def test_a_project_that_pins_uv_and_an_inherited_backend_dont_stop_a_build(user):
    declare(
        user.cwd, {"a.c": "int a;"}, kind="c-library", more='[tool.uv]\nrequired-version = "==0.1"'
    )
    user("build-ex", UV_TORCH_BACKEND="cu131").ok()


def test_pips_mirror_reaches_uv(monkeypatch):
    for name in [name for name in os.environ if name.startswith("UV_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("PIP_INDEX_URL", "http://127.0.0.1:9/mirror")
    command = Uv(Path("/")).pip("install")["--dry-run", "--python", sys.executable, "absent-one"]
    assert "127.0.0.1:9/mirror" in command.with_env(UV_HTTP_RETRIES="0").run(retcode=None)[2]


def test_clean_works_with_no_home_and_a_root_that_is_not_utf8(user):
    root = declare(user.cwd / os.fsdecode(b"caf\xe9"), {"a.c": "int a;"}, kind="c-library")
    user("clean", cwd=root, HOME=None, KERNSMITH_HOME=None).ok()


@needs("unshare")
def test_a_user_id_with_no_account_can_build_and_clean(user, tmp_path):
    stranger = ["unshare", "--user", "--map-user=54321"]
    if user.run(*stranger, "true").status:
        pytest.skip("this machine allows no user namespaces")
    declare(user.cwd, {"a.c": "int a;"}, kind="c-library")
    unset = dict.fromkeys(
        ("HOME", "USER", "LOGNAME", "KERNSMITH_HOME", "CCACHE_DIR", "XDG_CACHE_HOME")
    )
    for command in ("build-ex", "clean"):
        user.run(*stranger, *KERNSMITH, command, **unset, TMPDIR=tmp_path).ok()


@pytest.mark.skipif(not os.access("/dev/shm", os.W_OK), reason="there is no /dev/shm")
def test_a_work_folder_in_shared_memory_builds(user):
    declare(user.cwd, {"a.c": "int a;"}, kind="c-library")
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        assert user("build-ex", f"--work-dir={folder}", "--offline").ok().compiled == ["a.c"]


def system_python(prefix):
    """A copy of this Python that is no virtualenv, and whose packages the OS manages."""
    stdlib, real = Path(sysconfig.get_path("stdlib")), Path(sys.executable).resolve()
    write(prefix, {f"lib/{stdlib.name}/EXTERNALLY-MANAGED": "", "bin/python": ""})
    for entry in (*stdlib.iterdir(), *stdlib.parent.glob("libpython*")):
        link = prefix / "lib" / entry.relative_to(stdlib.parent)
        if not link.exists() and not entry.name.endswith("-packages"):
            link.symlink_to(entry)
    return shutil.copy(real, prefix / "bin/python")


@pytest.mark.slow
def test_a_system_python_takes_a_wheel_only_if_a_variable_allows_it(user, tmp_path):
    python = system_python(tmp_path / "usr")
    write(user.cwd, cmake_project("gpu_library(gpu 80)"))
    flags = ["--arch=8.0", "--install", f"--python={python}"]
    assert wheel_of(user, *flags).fails("the OS manages its packages").report["steps"] == []
    assert "the OS manages" in wheel_of(user, *flags, "--dry-run").ok().err
    allowed = wheel_of(user, *flags, "--dry-run", UV_BREAK_SYSTEM_PACKAGES=1).ok()
    assert "the OS manages" not in allowed.err
    wheel_of(user, *flags, PIP_BREAK_SYSTEM_PACKAGES=1).ok()
    assert str(tmp_path / "usr") in user.run(python, "-Ic", "import small; print(small)").ok().out


def test_an_index_whose_torch_is_another_build_is_refused(user, tmp_path):
    info = "torch-2.14.99.dist-info"
    with zipfile.ZipFile(tmp_path / "torch-2.14.99-py3-none-any.whl", "w") as wheel:
        wheel.writestr("torch/__init__.py", "")
        wheel.writestr("torch/version.py", "__version__ = '2.14.99+cpu'\ncuda = None\n")
        wheel.writestr(f"{info}/METADATA", "Metadata-Version: 2.1\nName: torch\nVersion: 2.14.99\n")
        wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
        wheel.writestr(f"{info}/RECORD", "")
    declare(user.cwd, {"a.cpp": ""}, kind="torch-extension")
    refused = user("xllm-kernels", "--torch=2.14", UV_FIND_LINKS=tmp_path)
    assert refused.fails("the package index gave torch 2.14.99", "no CUDA").compiled == []


@pytest.mark.slow
def test_a_free_threaded_python_is_refused_by_name(user, tree):
    python = upstreams.conda("python-freethreading=3.13") / "python"
    user("kernels-wheel", f"--python={python}").fails("is a free-threaded build")


@pytest.mark.slow
def test_a_version_from_git_tags_survives_the_copy(user, tmp_path):
    files = cmake_project("gpu_library(gpu 80)")
    dynamic = "[tool.setuptools_scm]\n[tool.scikit-build.metadata.version]\n"
    dynamic += 'provider = "scikit_build_core.metadata.setuptools_scm"\n'
    files["pyproject.toml"] = (
        files["pyproject.toml"].replace('version = "1.0"', 'dynamic = ["version"]') + dynamic
    )
    files["pyproject.toml"] = files["pyproject.toml"].replace('core"]', 'core", "setuptools-scm"]')
    commit(write(tmp_path / "[1]", files), "v2.3.4")
    built = user("kernels-wheel", f"--source={tmp_path}/[1]", "--arch=8.0").ok()
    assert next(iter(built.archs)).startswith("small-2.3.4-")


@pytest.mark.slow
def test_against_names_what_will_not_load(user, tmp_path):
    files = {"a.c": "int gone(void); int f(void) { return gone(); }"}
    write(user.cwd, cmake_project("gpu_library(gpu 80)\nlibrary(bad a.c)", files))
    wheel = wheel_of(user, "--arch=8.0", "--provided=gone").ok().report["artifacts"][0]["path"]
    python = virtualenv(tmp_path / "target")
    user("inspect", "--against", python).ok()
    user.run("gcc", "-shared", "-fPIC", "a.c", "-o", "bad.so").ok()
    user("inspect", "bad.so", "--against", python).fails("gone", "kernsmith wheel")
    other = os.path.join(
        user.cwd, os.path.basename(wheel).replace(f"cp3{sys.version_info.minor}", "cp39")
    )
    os.rename(wheel, other)
    facts = json.loads(user("inspect", other, "--against", python, "--json").out)
    assert not facts["loads"] and "cp39" in str(facts["packages"][0]["faults"])


@pytest.mark.slow
@pytest.mark.parametrize("torch", ["2.10", "2.11", "2.16"])
def test_the_aarch64_table_agrees_with_the_packages(user, torch):
    write(user.cwd, {"in": f"torch=={torch}.*"})
    command = [
        "pip",
        "compile",
        "in",
        "--python-platform=aarch64-manylinux_2_28",
        "--python-version=3.12",
    ]
    pins = Uv(user.cwd).command[command].with_cwd(user.cwd)()
    release = torch_releases.releases("aarch64").get(torch_releases.Version.parse(torch))
    assert f"nvidia-cuda-runtime=={release.cuda}." in pins if release else "nvidia" not in pins
