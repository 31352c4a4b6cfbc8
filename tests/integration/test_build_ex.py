"""build_ex on the original layout: what it builds, what it rebuilds, and what it refuses."""

import ctypes
import json
import os
import sys

import pytest
from support import (
    KERNSMITH,
    LIBRARIES,
    REPO,
    append,
    needs,
    nox_session,
    our_sources,
    script,
    snapshot,
    virtualenv,
    write,
)
from upstreams import UV

from kernsmith.ex import Engine

ROUTING, EXPERTS = "factor_moe_topk_softmax.cu", "factor_moe_fused_gemm.cu"
FACTORS = {0: "moe_topk_softmax", 2: "moe_fused_gemm"}


def test_default_arch_is_one_that_the_toolkit_has(user, tree):
    built = user("build-ex").ok()
    assert built.archs["ex_factor_0.so"] == ["sm_75", "compute_75"]
    assert "No GPU is visible" in built.out
    assert sorted(os.listdir(tree / "ex_engine/build")) == ["ex_engine.h", *LIBRARIES]
    assert built.report["schema"] == 1 and built.report["status"] == "ok"
    assert "ninja" in (tree / ".kernsmith/build_ex/build.log").read_text()


def test_a_hopper_host_gets_90a(user, tree):
    user.pretend_gpu("9.0")
    assert user("build-ex").ok().archs["ex_factor_2.so"] == ["sm_90a"]


def test_only_what_changed_is_compiled(user, tree):
    user("build-ex").ok()
    assert user("build-ex", cwd=tree / "ex_engine/csrc").ok().report["steps"] == []
    header = tree / "ex_engine/include/ex_engine.h"
    header.write_text("#define SCALE 4\n")
    assert user("build-ex").ok().compiled == [ROUTING]
    header.write_text("#define SCALE 5\n")
    os.utime(header, (1, 1))
    assert user("build-ex").ok().compiled == [ROUTING]
    library = tree / "ex_engine/build/ex_factor_0.so"
    whole = library.read_bytes()
    library.write_text("damaged")
    assert user("build-ex").ok().compiled == []
    assert library.read_bytes() == whole


@pytest.mark.parametrize("fault", ["error", "missing", "silent", "no entry point"])
def test_one_bad_factor_fails_the_build_and_spares_the_rest(user, tree, wrap_nvcc, fault):
    wrap_nvcc(f'case "$*" in *{EXPERTS}*) [ -z "$SILENT" ] || exit 0 ;; esac')
    user("build-ex").ok()
    out, source = tree / "ex_engine/build", tree / "ex_engine/csrc" / EXPERTS
    before = snapshot(out)
    write(tree, {"ex_engine/include/ex_engine.h": "#define SCALE 7\n"})
    if fault == "missing":
        source.unlink()
    else:
        append(source, "oops" if fault == "error" else "\n")
    if fault == "no entry point":
        source.write_text(source.read_text().replace('extern "C"', ""))
    failed = user("build-ex", SILENT="1" if fault == "silent" else None).fails(
        "ex_factor_2", "stale"
    )
    after = snapshot(out)
    assert after["ex_factor_2.so"] == before["ex_factor_2.so"]
    assert after["ex_factor_0.so"] != before["ex_factor_0.so"]
    assert failed.report["status"] == "failed" and "ex_factor_2.so" not in failed.archs


def test_an_arch_missing_from_the_binary_fails_the_check(user, tree, wrap_nvcc):
    wrap_nvcc('for w; do shift; case $w in *sm_90*) ;; *) set -- "$@" "$w" ;; esac; done')
    user("build-ex", "--arch=8.0;9.0").fails("lacks code for sm_90", "holds sm_80")
    assert os.listdir(tree / "ex_engine/build") == ["libex_registry.so"]


def test_help_builds_nothing_and_bad_flags_exit_2(user, tree):
    assert "--corex" in user("build-ex", "--help").ok().out
    assert user("build-ex", "--nvc").status == 2
    assert os.listdir(tree) == ["ex_engine"]


def test_variables_and_flag_order_are_honoured(user, tree, toolkit, tmp_path):
    cc = script(tmp_path / "my-cc", f'echo "$*" >> {tmp_path}/cc.log; exec gcc "$@"')
    script(tmp_path / "corex/bin/clang++", "exit 1")
    user.env["COREX_ROOT"] = tmp_path / "corex"
    assert user("build-ex", "--dry-run").ok().report["toolchain"]["kind"] == "corex"
    built = user("build-ex", "--jobs=1", "--nvcc", CC=cc).ok()
    assert "ex_registry.c" in (tmp_path / "cc.log").read_text()
    assert built.report["settings"]["cuda_home"] == {
        "value": str(toolkit.home),
        "source": "$CUDA_HOME",
    }
    user("build-ex", "--nvcc", CUDA_HOME=tmp_path).fails("$CUDA_HOME", "no working bin/nvcc")
    user("build-ex", "--nvcc", "--corex").fails("both")


def test_an_explicit_root_never_falls_back_to_the_bundled_sources(user):
    user("build-ex", "--root=.").fails("has no ex_engine/csrc")


@needs("clang++-16", "micromamba")
def test_corex_gets_the_originals_flags_and_compiles_our_sources(user, corex):
    our_sources(user.cwd)
    built = user("build-ex", "--cache=none", TORCH_CUDA_ARCH_LIST="8.0").ok()
    lines = (corex / "calls").read_text().splitlines()
    calls = [line.partition(" -Xlinker --dependency-file=")[0] for line in lines if ROUTING in line]
    output = f".kernsmith/build_ex/out/ex_factor_0/{ROUTING}.o"
    assert calls == [
        f"-x cuda --cuda-gpu-arch=ivcore10 --cuda-path={corex} -std=c++17 -O3 -D__ILUVATAR__ "
        "-D__ILUVATAR_WORKAROUND__ -D__ILUVATAR_DIAG__ -cl-single-precision-constant -fPIC "
        f"-mllvm --bonus-inst-threshold=0 -Iex_engine/include -I{corex}/include -std=c++17 -O3 "
        f"-c ex_engine/csrc/{ROUTING} -MD -MF {output}.d -o {output}",
        f"-shared {output} -L{corex}/lib64 -Wl,-soname,ex_factor_0.so -lcudart "
        "-o .kernsmith/build_ex/out/ex_factor_0/ex_factor_0.so.partial",
    ]
    assert "sm_70" in built.archs["ex_factor_0.so"] and "sm_70" in built.archs["ex_factor_2.so"]


@pytest.mark.slow
def test_with_no_toolkit_cuda_13_is_provisioned(user, tmp_path):
    user.hide("nvcc")
    half_done = write(tmp_path / "home/toolkits", {".kernsmith-work": "", "cuda-13.0/bin/nvcc": ""})
    user.env |= {"CUDA_HOME": None, "KERNSMITH_CUDA_SEARCH": "", "KERNSMITH_HOME": half_done.parent}
    user("build-ex", "--nvcc", "--offline").fails("CUDA 13.0 is not installed", "--cuda-home")
    built = user("build-ex", "--nvcc").ok()
    assert "provisioning it from NVIDIA's wheels" in built.out and "bundled" in built.out
    assert Engine(user.cwd / "ex_engine/build").factors == FACTORS
    assert "provisioning" not in user("build-ex", "--nvcc", "--offline").ok().out


@needs("micromamba")
@pytest.mark.slow
def test_cuda_12_8_on_demand_gives_sm_70(user):
    built = user("build-ex", "--nvcc", "--cuda-version=12.8").ok()
    assert built.report["toolchain"]["version"].startswith("12.8")
    assert built.archs["ex_factor_2.so"] == built.archs["ex_factor_0.so"] == ["sm_70", "compute_70"]


def test_installed_from_a_wheel_it_builds_in_an_empty_folder(user, tmp_path):
    user.run(UV, "build", "--wheel", "-o", tmp_path / "dist", REPO).ok()
    python = virtualenv(tmp_path / "venv", *(tmp_path / "dist").glob("*.whl"))
    user.run(python.with_name("kernsmith"), "build-ex", "--nvcc").ok()
    folder = user.cwd / "ex_engine/build"
    assert sorted(os.listdir(folder)) == ["ex_engine.h", *LIBRARIES]

    engine = Engine(folder)
    assert engine.factors == FACTORS
    library, registry = engine._library, ctypes.byref(engine._registry)

    def route(factor, *dims):
        sizes = (ctypes.c_int64 * 3)(*dims)
        return library.ex_dispatch(
            registry, factor, None, None, (ctypes.c_void_p * 1)(), 1, sizes, 3, None
        )

    assert route(0, 0, 8, 2) == 0
    assert [route(0, 1, 8, 2), route(0, 0, 1025, 2), route(0, 0, 4, 5), route(9, 0, 8, 2)] == [
        -1
    ] * 4
    assert route(5, 0, 8, 2) == -3
    assert library.ex_registry_load(registry, 0, bytes(folder / "ex_factor_2.so")) == -3
    assert engine.factors == FACTORS and engine._registry.loaded_count == 2
    engine.close()
    assert engine.factors == {}


def test_the_command_nox_and_invoke_plan_the_same_build(user, tree, tmp_path):
    flags = ["--nvcc", "--arch", "8.0", "--arch", "9.0a", "--no-pch", "--report", user.report]
    nox = nox_session("build_ex", tmp_path / "nox")
    doors = [
        [*KERNSMITH, "build-ex", *flags, "--dry-run"],
        [sys.executable, "-m", "invoke", "-r", REPO, "--dry", "build-ex", *flags],
        [*nox, *flags, "--dry-run"],
    ]
    reports = [user.run(*door).ok().report for door in doors]
    assert reports[0]["settings"] == reports[1]["settings"] == reports[2]["settings"]
    assert reports[0]["settings"]["arch"] == {"value": "8.0;9.0a", "source": "--arch"}
    assert {report["status"] for report in reports} == {"planned"}
    assert os.listdir(tree) == ["ex_engine"]

    built = user.run(*nox, "--report", user.report).ok()
    assert built.step("Compile")["argv"][0] == str(tmp_path / "nox/build_ex/bin/ninja")
    for door in doors:
        assert user.run(*door, "--jobs", "0").status == 1


def test_flag_beats_environment_beats_pyproject(user, tree):
    write(
        tree,
        {
            "pyproject.toml": "[tool.kernsmith]\narch = [80, 8.6]\njobs = 3\n"
            "[tool.kernsmith.build_ex]\njobs = 1\n"
        },
    )

    def settled(name, *flags, **env):
        return [
            *user("build-ex", "--dry-run", *flags, **env).ok().report["settings"][name].values()
        ]

    assert settled("arch") == ["8.0;8.6", "arch in [tool.kernsmith]"]
    assert settled("jobs") == [1, "jobs in [tool.kernsmith.build_ex]"]
    assert settled("arch", TORCH_CUDA_ARCH_LIST="8.9") == ["8.9", "$TORCH_CUDA_ARCH_LIST"]
    assert settled("arch", "--arch=90", TORCH_CUDA_ARCH_LIST="8.9") == ["9.0", "--arch"]


@pytest.mark.parametrize(
    "build",
    [
        "build-ex",
        "xllm-kernels",
        "flashinfer-wheel --ref=v1",
        "fastvideo-kernel --ref=v1",
        "kernels-wheel",
        "pytorch-cccl --cccl=file:///cccl",
        "pytorch-cccl --cccl=file:///cccl --quick",
    ],
)
def test_a_dry_run_needs_nothing_and_changes_nothing(user, tmp_path, build):
    user.hide("nvcc", "g++", "c++", "git")
    user.env |= {
        "CUDA_HOME": None,
        "KERNSMITH_CUDA_SEARCH": "",
        "KERNSMITH_HOME": tmp_path / "home",
    }
    planned = user(*build.split(), "--dry-run").ok()
    assert "warning: " in planned.err
    assert {step["status"] for step in planned.report["steps"]} == {"planned"}
    assert os.listdir(user.cwd) == [] and not (tmp_path / "home").exists()
    user(*build.split(), "--dry-run", "--arch=banana").fails("--arch", "banana")
    assert json.loads(user.report.read_text())["error"]["fix"]


def test_ci_output_is_folded_and_tool_text_is_inert(user, tree, wrap_nvcc, tmp_path):
    wrap_nvcc("printf '::error::one\\r::error::two ##[error]three\\n'")
    built = user("build-ex", CI="true", GITHUB_STEP_SUMMARY=tmp_path / "summary.md").ok()
    commands = [line for line in built.out.splitlines() if line.lstrip().startswith("::")]
    assert commands[-2:] == ["::group::Compile", "::endgroup::"] and "##[" not in built.out
    assert "ex_factor_0.so" in (tmp_path / "summary.md").read_text()


@needs("script")
def test_a_terminal_gets_a_live_line_and_the_log_gets_everything(user, tree, wrap_nvcc):
    wrap_nvcc("seq 1000 1500; sleep 0.5")
    build = "stty cols 80 rows 24; kernsmith build-ex"
    user.run("script", "-qec", build, tree / "terminal", TERM="xterm").ok()
    shown = (tree / "terminal").read_bytes()  # Read as text, each redraw's \r would be a new line.
    assert b"\r\x1b[2K" in shown and shown.count(b"\n") < 24
    assert "\n1234\n" in (tree / ".kernsmith/build_ex/build.log").read_text()


STATED_FACTOR = """
    #include "ex_engine.h"
    __global__ void k() {}
    static int call(void*, const void*, const void**, int, const int64_t*, int, void*) { return 0; }
    static ex_factor_t factor = {NUMBER, "mine", "1", {}, call};
    ex_factor_t* ex_get_factor(const ex_hardware_t* hardware) { return RESULT; }
"""


@pytest.mark.parametrize(
    ("number", "result", "words"),
    [
        ("0", "&factor", "says that it is factor 0"),
        ("2", "nullptr", "returns no factor"),
        ("2", "(ex_factor_t*)(long)hardware->sm_major", "crashes"),
    ],
)
def test_a_factor_that_the_registry_would_refuse_is_not_published(
    user, tree, number, result, words
):
    def build_with(number, result):
        text = STATED_FACTOR.replace("NUMBER", number).replace("RESULT", result)
        write(tree, {f"ex_engine/csrc/{EXPERTS}": text})
        return user("build-ex", "--target=ex_factor_2")

    header = "ex_engine/include/ex_engine.h"
    write(tree, {header: (REPO / header).read_text()})
    for _ in range(2):
        build_with(number, result).fails("ex_factor_2.so", words, "factor_id is 2")
    assert not (tree / "ex_engine/build/ex_factor_2.so").exists()
    assert "factor 2" in build_with("2", "&factor").ok().report["artifacts"][0]["checks"]


def test_a_dry_run_takes_no_published_file_for_a_leftover(user, tree):
    user("build-ex", "--target=ex_registry").ok()
    assert (tree / "ex_engine/build/ex_engine.h").is_file()
    assert "any more" not in user("build-ex", "--target=ex_registry", "--dry-run").ok().err
