"""The public API, as far as it needs no compiler."""

import os
import sys

import pytest
from plumbum import local
from support import write

import kernsmith


@pytest.fixture(autouse=True)
def own_home(tmp_path, monkeypatch):
    monkeypatch.setenv("KERNSMITH_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("KERNSMITH_CUDA_SEARCH", "")
    monkeypatch.setenv("PATH", os.path.dirname(sys.executable))
    monkeypatch.delenv("CUDA_HOME", raising=False)


def test_the_public_names_are_the_documented_ones():
    assert kernsmith.__all__ == [
        "Build", "KernsmithError", "Options", "Report", "TargetOptions",
        "build", "building", "matrix_sessions", "option", "switch", "task",
    ]  # fmt: skip
    assert all(getattr(kernsmith, name) for name in kernsmith.__all__)


def test_version_and_help_import_little(user):
    assert user.run("kernsmith", "--version").ok().out == f"kernsmith {kernsmith.__version__}\n"
    imports = user.run(sys.executable, "-X", "importtime", "-m", "kernsmith", "--help").ok().err
    assert not {"plumbum", "rich", "nox", "invoke", "elftools", "torch"} & set(imports.split())


def test_any_plumbum_command_runs_with_its_own_settings(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    sh, cat = local["/bin/sh"]["-c"], local["/bin/cat"]
    with kernsmith.building(report="r.json") as build:
        monkeypatch.setenv("LATE", "late")
        with local.env(OUTER="outer"):
            build.run(sh['echo "$LATE $OUTER $OWN" > one'].with_env(OWN="a b").with_cwd(build.work))
        build.run((sh["echo piped"] | cat) > "two")
        build.run((cat << "data") > "three")
    assert build.work.name == "test_any_plumbum_command_runs_with_its_own_settings"
    assert (build.work / "one").read_text() == "late outer a b\n"
    assert (tmp_path / "two").read_text() + (tmp_path / "three").read_text() == "piped\ndata"
    assert build.report.steps[-3].argv[2] == 'echo "$LATE $OUTER $OWN" > one'
    assert '"ok"' in (tmp_path / "r.json").read_text()


def test_failures_are_raised_and_reported(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(kernsmith.KernsmithError) as raised, kernsmith.building() as build:
        build.run(local["/bin/sh"]["-c", "echo 'a.c:1: error: no'; exit 3"])
    assert "status 3" in raised.value.message and "a.c:1" in raised.value.details
    with pytest.raises(ZeroDivisionError), kernsmith.building(report="r.json"):
        raise ZeroDivisionError
    assert '"failed"' in (tmp_path / "r.json").read_text()
    with pytest.raises(kernsmith.KernsmithError, match="no option 'arc'"):
        kernsmith.build("build_ex", arc="9.0")
    with pytest.raises(kernsmith.KernsmithError, match="no build 'x'"):
        kernsmith.build("x")


@pytest.mark.parametrize(
    "build",
    ["flashinfer-wheel", "flashinfer-wheel --ref=v1 --torch=2.8 --cuda-version=13.0",
     "fastvideo-kernel --arch=9.0",
     "kernels-wheel --source=absent", "pytorch-cccl", "build-ex --output-dir=file/x"],
)  # fmt: skip
def test_settings_are_checked_before_any_download_and_doctor_agrees(user, build):
    for name in ("gcc", "g++", "git"):
        user.put_on_path(name, """echo '#define __VERSION__ "12"'""")
    write(user.cwd, {"file": ""})
    refused = user(*build.split(), "--work-dir=w").fails()
    assert refused.report["steps"] == [] and not os.path.exists(user.env["HOME"])
    if len(build.split()) == 1:
        assert refused.report["error"]["message"] in user("doctor").ok().out
