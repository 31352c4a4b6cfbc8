"""flashinfer_wheel, on real sources."""

import os
import shutil

import pytest
import upstreams
from projects import members
from support import needs, nox_session, virtualenv, write

FIND_PREBUILT = """
import shutil
from flashinfer.jit.quantization import gen_quantization_module
from flashinfer.jit.norm import gen_norm_module
assert not shutil.which("nvcc")
print(gen_quantization_module().is_aot, gen_norm_module().is_aot)
"""


def plan(user, *flags, **env):
    user.env |= {"CUDA_HOME": None, "FLASHINFER_GIT_REF": "v0.5.3"}
    return user("flashinfer-wheel", "--dry-run", "--work-dir=w", *flags, **env)


@pytest.mark.parametrize(
    ("version", "settled", "archs"),
    [
        ("12.10", "12.10", "7.5;8.0;8.9;9.0a;10.0a;12.0"),
        ("12.8", "12.8", "7.5;8.0;8.9;9.0a;10.0a;12.0a"),  # 0.6.7 to 0.7.0 refuse its plain 12.0.
        ("12.6", "12.6", "7.5;8.0;8.9;9.0a"),
        ("11.4", "11.4", "7.5;8.0"),
        ("13.0.1", "13.0", "7.5;8.0;8.9;9.0a;10.0a;12.0"),
    ],
)
def test_cuda_versions_compare_as_numbers(user, version, settled, archs):
    planned = plan(user, CUDA_VERSION=version).ok()
    assert (planned.setting("cuda_version"), planned.setting("arch")) == (settled, archs)


def test_toolkit_and_torch_are_settled_before_compiling(user, tmp_path):
    planned = plan(user, CUDA_VERSION="13.1", VIRTUAL_ENV=virtualenv(tmp_path / "bare").parents[1])
    names = [step["name"] for step in planned.ok().report["steps"]]
    assert names.index("Download CUDA 13.1") < names.index("List the ops")
    assert "torch==2.14.*" in planned.step("Install the build requirements")["argv"]
    assert "cu131" not in planned.out


@pytest.mark.parametrize(
    ("word", "installs"), [("True", False), ("1", False), ("yes", False), ("false", True)]
)
def test_build_wheel_decides_whether_the_wheels_are_installed(user, word, installs):
    planned = plan(user, BUILD_WHEEL=word).ok()
    assert planned.setting("install") is installs
    assert (
        any(step["name"].startswith("Install into") for step in planned.report["steps"]) is installs
    )


@pytest.mark.parametrize(
    ("variable", "value"),
    [("CUDA_VERSION", "banana"), ("BUILD_WHEEL", "maybe"), ("FLASHINFER_GIT_REF", "v1 --bare"),
     ("FLASHINFER_GIT_REF", "--upload-pack=x"), ("FLASHINFER_GIT_REPO", "--upload-pack=x")],
)  # fmt: skip
def test_bad_variables_are_refused(user, variable, value):
    plan(user, **{variable: value}).fails(f"${variable}", value)


def test_a_version_must_be_named(user):
    plan(user, FLASHINFER_GIT_REF=None).fails("FLASHINFER_GIT_REF")


@needs("ccache")
@pytest.mark.parametrize(
    "version",
    ["0.7.8", *(pytest.param(v, marks=pytest.mark.upstream) for v in ("0.6.18.post1", "0.5.3"))],
)
def test_real_flashinfer_builds_and_a_rerun_changes_nothing(user, tmp_path, version):
    user.env |= upstreams.flashinfer_env(tmp_path / "no-cubins")
    user.env |= {"CUDA_VERSION": "13.0", "KERNSMITH_CACHE": "ccache"}
    # The newest Python wheel holds 900 MB, and this test gains nothing from compressing it.
    write(tmp_path, {"setuptools.cfg": "[bdist_wheel]\ncompression = stored\n"})
    user.env["DIST_EXTRA_CONFIG"] = tmp_path / "setuptools.cfg"
    repo, clones = upstreams.flashinfer(version), version == "0.5.3"
    user.env["FLASHINFER_GIT_REF"] = f"v{version}"
    flags = [f"--repo={repo.as_uri()}" if clones else f"--source={repo}", "--arch=9.0a"]
    flags += ["--ops=quantiz*n", f"--report={user.report}"]

    def nox(place, *more, **env):
        arguments = [*flags, "--work-dir", place / "work", *more]
        return user.run(*nox_session("flashinfer_wheel", place / "nox"), *arguments, **env)

    first = tmp_path / "first"
    if clones:
        nox(first, "--ops", "quantisation").fails("Did you mean 'quantization'?")
    checked = nox(first, "--check").ok()
    assert checked.report["status"] == "checked" and checked.compiled == []
    assert len(checked.report["results"]["checked"]) >= 2 and os.listdir(user.cwd) == []
    built = nox(first).ok()
    assert os.listdir(user.cwd) == ["flashinfer-dist"]
    assert list(built.archs) == [
        f"flashinfer_jit_cache-{version}+cu130-cp39-abi3-linux_{os.uname().machine}.whl",
        f"flashinfer_python-{version}-py3-none-any.whl",
    ]
    assert next(iter(built.archs.values())) == ["sm_90a"]
    assert built.report["cache"]["misses"] == len(built.compiled) >= 2

    torch = f"torch=={built.report['toolchain']['torch'].partition('+')[0]}"
    lacking = write(tmp_path, {"lacking.txt": "nccl-extensions"}) / "lacking.txt"
    wheels = list((user.cwd / "flashinfer-dist").glob("*.whl"))
    fresh = virtualenv(tmp_path / "fresh", torch, *wheels, f"--excludes={lacking}")
    isolated = {"PATH": "/nowhere", "CUDA_HOME": "/nowhere", "FLASHINFER_WORKSPACE_BASE": tmp_path}
    found = user.run(fresh, "-c", FIND_PREBUILT, **isolated, FLASHINFER_CUDA_ARCH_LIST="9.0a")
    assert found.ok().out == "True False\n"
    if not clones:
        return

    # A new checkout with a warm cache, which installs: nothing compiles, and torch stays.
    record = next(tmp_path.glob("fresh/lib/*/site-packages/torch-*.dist-info/RECORD"))
    before = record.stat().st_ino
    shutil.rmtree(user.cwd / "flashinfer-dist")
    again = nox(tmp_path / "second", "--python", fresh, BUILD_WHEEL="false").ok()
    assert again.report["cache"] == {"kind": "ccache", "hits": 2, "misses": 0}
    assert again.step("Install into")["status"] == "ok" and os.listdir(user.cwd) == []
    assert record.stat().st_ino == before


@pytest.mark.slow
def test_a_source_tree_is_left_alone_and_empty_wheels_fail(user, tmp_path):
    mine = tmp_path / "mine"
    upstreams.git(tmp_path, "clone", "-q", upstreams.flashinfer("0.5.3"), mine)
    aot = mine / "flashinfer/aot.py"
    # An upstream that compiles nothing and still exits 0.
    silent = (
        "def build_jit_specs(*a, **k): pass\ndef copy_built_kernels(_, d): d.mkdir(exist_ok=True)\n"
    )
    aot.write_text(aot.read_text().replace("def parse_bool", f"{silent}def parse_bool"))
    user.env |= upstreams.flashinfer_env(tmp_path / "no-cubins")
    flags = [f"--source={mine}", "--arch=8.0", f"--work-dir={tmp_path}/w"]
    listed = user("flashinfer-wheel", *flags, "--list-ops", "--aot-args", "--add-moe false").ok()
    assert (
        "norm" in listed.report["results"]["ops"] and "gemm" not in listed.report["results"]["ops"]
    )
    user("flashinfer-wheel", *flags, "--ops=norm").fails("no kernel for the op norm")
    assert upstreams.git(mine, "status", "--porcelain", "--ignored") == "M flashinfer/aot.py"
    assert os.listdir(user.cwd) == []

    loader = mine / "flashinfer/jit/env.py"
    loader.write_text(loader.read_text().replace('"flashinfer_jit_cache"', '"another"'))
    assert user("flashinfer-wheel", *flags, "--ops=norm").fails("layout").compiled == []


@pytest.mark.upstream
def test_flashinfer_0_3_1_builds_with_cuda_12_8(user, tmp_path):
    user.env |= upstreams.flashinfer_env(tmp_path / "no-cubins")
    flags = ["--ref=v0.3.1", f"--repo={upstreams.flashinfer('0.3.1')}", f"--work-dir={tmp_path}/w"]
    built = user(
        "flashinfer-wheel", *flags, "--arch=9.0a", "--ops=logging,quantization", CUDA_VERSION="12.8"
    )
    assert list(built.ok().archs.values()) == [["sm_90a"]]
    assert built.report["toolchain"]["version"].startswith("12.8")


@pytest.mark.slow
def test_offline_takes_the_commit_that_was_last_fetched(user, tmp_path):
    repo = tmp_path / "repo"
    upstreams.git(tmp_path, "clone", "-q", upstreams.flashinfer("0.5.3"), repo)
    python = virtualenv(tmp_path / "venv", f"-r{repo}/requirements.txt", "setuptools", "wheel")
    # To kernsmith it is a remote repository, while git reads the local one.
    user.env |= {"GIT_CONFIG_COUNT": 1, "GIT_CONFIG_KEY_0": f"url.{repo.as_uri()}.insteadOf"}
    user.env |= {"GIT_CONFIG_VALUE_0": "http://127.0.0.1/flashinfer"}
    user.env |= upstreams.flashinfer_env(tmp_path / "no-cubins")

    def has_new_file(*flags):
        source = ["--repo=http://127.0.0.1/flashinfer", "--ref=main", f"--python={python}"]
        chosen = ["--arch=8.0", "--ops=quantization", "--aot-args=--add-moe false"]
        built = user("flashinfer-wheel", *source, *chosen, *flags).ok()
        [name] = [name for name in built.archs if name.startswith("flashinfer_python")]
        return "flashinfer/new.py" in members(user.cwd / "flashinfer-dist" / name)

    assert not has_new_file()
    assert not has_new_file("--offline")
    write(repo, {"flashinfer/new.py": ""})
    upstreams.commit(repo)
    assert has_new_file()
    assert has_new_file("--offline")
