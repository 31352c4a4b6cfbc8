"""fastvideo_kernel and kernels_wheel."""

import os
import shlex
import shutil
import sys

import pytest
import upstreams
from support import REPO, append, needs, nox_session, python_with_torch, snapshot, virtualenv, write
from upstreams import commit, git

from kernsmith.toolchain.tools import cmake

PROJECT = {
    "pyproject.toml": """
        [build-system]
        requires = ["scikit-build-core"]
        build-backend = "scikit_build_core.build"
        [project]
        name = "small-kernel"
        version = "1.0"
        dependencies = ["torch>=99"]
    """,
    "CMakeLists.txt": """
        cmake_minimum_required(VERSION 3.26)
        project(small LANGUAGES CXX CUDA)
        find_package(CUDAToolkit REQUIRED)
        find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
        Python_add_library(small MODULE WITH_SOABI small.cu)
        target_compile_definitions(small PRIVATE NOTE="${FASTVIDEO_KERNEL_BUILD_TK} ${NOTE}")
        target_link_libraries(small PRIVATE CUDA::cuda_driver)
        install(TARGETS small DESTINATION .)
    """,
    "small.cu": """
        #include <Python.h>
        #include <cuda.h>
        #include "include/tk/kittens.h"
        void* needs_the_driver = (void*)cuGetErrorString;
        PyMODINIT_FUNC PyInit_small() {
          static PyModuleDef module = {PyModuleDef_HEAD_INIT, "small", NOTE};
          return PyModule_Create(&module);
        }
    """,
}


def defines(outcome):
    return cmake.defines(shlex.split(outcome.step("Build the wheel")["env"]["CMAKE_ARGS"]))


@pytest.fixture
def plan(user):
    write(user.cwd, PROJECT)
    return lambda *flags, **env: user("fastvideo-kernel", "--dry-run", *flags, **env)


def test_an_explicit_list_needs_no_gpu_and_no_probe(plan, tmp_path):
    python = python_with_torch(tmp_path / "venv", "2.11.0", "13.0", "raise SystemExit('probed')")
    chosen = defines(plan(f"--python={python}", TORCH_CUDA_ARCH_LIST="9.0a").ok())
    assert chosen["CMAKE_CUDA_ARCHITECTURES"] == "90a-real"
    assert chosen["FASTVIDEO_KERNEL_BUILD_TK"] == (
        "OFF" if os.uname().machine == "aarch64" else "ON"
    )


def test_with_no_gpu_and_no_list_it_asks_for_one(user):
    write(user.cwd, PROJECT)
    user("fastvideo-kernel").fails("no GPU is visible", "--arch")


def torch_seeing(capability):
    return f"""
        print('UserWarning: 8.6')
        class cuda:
            is_available = lambda: True
            device_count = lambda: 1
            get_device_capability = lambda index: {capability}
    """


@pytest.mark.parametrize(
    ("capability", "arch"), [((9, 0), "9.0a"), ((12, 0), "12.0a"), ((8, 9), "8.9")]
)
def test_the_gpu_is_detected_through_a_noisy_torch(plan, user, tmp_path, capability, arch):
    user.pretend_gpu("7.5")  # The driver lists more than torch may use.
    python = python_with_torch(tmp_path / "venv", "2.11.0", "13.0", torch_seeing(capability))
    assert plan(f"--python={python}").ok().setting("arch") == arch


def test_a_probe_that_prints_nothing_is_an_error(plan, user, tmp_path):
    user.pretend_gpu("7.5")
    python = python_with_torch(tmp_path / "venv", "2.11.0", "13.0", "raise SystemExit(0)")
    plan(f"--python={python}").fails("gave no answer")


def test_one_list_drives_everything(plan, user):
    user.pretend_gpu("9.0")
    for env in ({"TORCH_CUDA_ARCH_LIST": "8.0"}, {"CMAKE_ARGS": "-DCMAKE_CUDA_ARCHITECTURES=80"}):
        planned = plan(**env).ok()
        assert planned.step("Build the wheel")["env"]["TORCH_CUDA_ARCH_LIST"].startswith("8.0")
        assert defines(planned)["CMAKE_CUDA_ARCHITECTURES"].startswith("80")
        assert defines(planned)["FASTVIDEO_KERNEL_BUILD_TK"] == "OFF"
    clash = plan(TORCH_CUDA_ARCH_LIST="9.0a", CMAKE_ARGS="-DCMAKE_CUDA_ARCHITECTURES=80")
    clash.fails("$TORCH_CUDA_ARCH_LIST says 9.0a", "$CMAKE_ARGS says 8.0")


def test_fastvideo_gets_blackwells_suffix_and_keeps_its_release_settings(plan):
    assert plan("--arch=10.0").ok().setting("arch") == "10.0a"
    release = plan(
        TORCH_CUDA_ARCH_LIST="9.0a;12.0a",
        CMAKE_ARGS="-DCMAKE_CUDA_ARCHITECTURES=90a",
        CMAKE_BUILD_PARALLEL_LEVEL=1,
    ).ok()
    env = release.step("Build the wheel")["env"]
    assert (env["TORCH_CUDA_ARCH_LIST"], env["CMAKE_BUILD_PARALLEL_LEVEL"]) == ("9.0a;12.0a", "1")
    assert defines(release)["CMAKE_CUDA_ARCHITECTURES"] == "90a"


def test_condas_cmake_arguments_are_dropped(plan):
    given = "-DCMAKE_AR=/conda/bin/x86_64-conda-linux-gnu-ar -DMINE=1"
    chosen = defines(plan("--arch=8.0", CMAKE_ARGS=given, CONDA_PREFIX="/conda").ok())
    assert "CMAKE_AR" not in chosen and chosen["MINE"] == "1"


@pytest.mark.parametrize("form", ["-D{}:STRING=AUTO", "-D {}=AUTO", "-D{}='AUTO'", '"-D{}=AUTO"'])
def test_the_users_define_wins(plan, form):
    planned = plan("--arch=9.0a", CMAKE_ARGS=form.format("FASTVIDEO_KERNEL_BUILD_TK")).ok()
    assert defines(planned)["FASTVIDEO_KERNEL_BUILD_TK"] == "AUTO"


@pytest.mark.parametrize("env", [{"CMAKE_ARGS": "-DGPU_BACKEND=ROCM"}, {"GPU_BACKEND": "ROCM"}])
def test_rocm_can_be_chosen_by_variable_with_one_list_for_all(plan, env):
    planned = plan(PYTORCH_ROCM_ARCH="gfx942, gfx90a:xnack+", **env).ok()
    chosen, names = defines(planned), "gfx90a:xnack+;gfx942"
    assert chosen["GPU_BACKEND"] == "ROCM" and "CMAKE_CUDA_ARCHITECTURES" not in chosen
    assert chosen["CMAKE_HIP_ARCHITECTURES"] == chosen["GPU_TARGETS"] == names
    assert planned.step("Build the wheel")["env"]["PYTORCH_ROCM_ARCH"] == names


def test_rocm_mistakes_are_refused_before_any_step(plan, user):
    plan("--rocm", "--cmake-args", "-DGPU_BACKEND=CUDA").fails("--rocm says ROCM", "says CUDA")
    user.put_on_path("rocm_agent_enumerator", "echo gfx000")
    assert user("kernels-wheel", "--rocm").fails("PYTORCH_ROCM_ARCH").report["steps"] == []


def test_a_project_with_a_submodule_is_built_checked_and_installed(user, tmp_path):
    commit(write(tmp_path / "tk", {"kittens.h": "__global__ void k(int* x) { *x = 1; }\n"}))
    upstream = write(
        tmp_path / "upstream", {f"fastvideo-kernel/{n}": t for n, t in PROJECT.items()}
    )
    commit(upstream)
    git(upstream, "submodule", "add", tmp_path / "tk", "fastvideo-kernel/include/tk")
    git(upstream, "submodule", "add", tmp_path / "tk", "unrelated")
    git(upstream, "config", "-f", ".gitmodules", "submodule.unrelated.url", "../absent")
    commit(upstream)
    git(tmp_path, "clone", "-q", upstream, "mine")
    before = snapshot(tmp_path / "mine")
    python = python_with_torch(tmp_path / "target", "2.11.0", "13.0")
    flags = ["--arch=9.0", f"--python={python}", f"--source={tmp_path}/mine"]

    def note():
        stub = user.cwd / ".kernsmith/fastvideo_kernel/cuda/no-driver"
        return (
            user.run(python, "-c", "import small; print(small.__doc__)", LD_LIBRARY_PATH=stub)
            .ok()
            .out
        )

    built = user("fastvideo-kernel", *flags, CMAKE_ARGS="-DNOTE='two words'").ok()
    assert list(built.archs.values()) == [["sm_90a"]] and note().endswith(" two words\n")
    assert snapshot(tmp_path / "mine") == before
    assert user("fastvideo-kernel", *flags, CMAKE_ARGS="-DNOTE='two words'").ok().compiled == []
    assert user("fastvideo-kernel", *flags).ok().compiled == ["small.cu"] and "words" not in note()

    cloned = user("fastvideo-kernel", "--arch=8.0", "--no-install", f"--repo={upstream}").ok()
    assert list(cloned.archs.values()) == [["sm_80"]]

    # With no .git at all, and a build file that overrides the list.
    plain = shutil.copytree(
        upstream / "fastvideo-kernel", tmp_path / "it's [1]", ignore=shutil.ignore_patterns(".git")
    )
    append(
        plain / "CMakeLists.txt", "set_target_properties(small PROPERTIES CUDA_ARCHITECTURES 80)"
    )
    published = snapshot(user.cwd / "dist")
    user("fastvideo-kernel", "--arch=8.0,9.0a", "--no-install", f"--source={plain}").fails(
        "lacks code for sm_90a"
    )
    assert snapshot(user.cwd / "dist") == published


@pytest.mark.slow
def test_cmake_finds_a_vendors_torch_where_it_lies(user, tmp_path):
    python = python_with_torch(tmp_path / "vendor", "2.11.0+vendor", "13.0")
    [torch] = tmp_path.glob("vendor/lib/*/site-packages/torch")
    write(torch, {"share/cmake/Torch/TorchConfig.cmake": "message(STATUS TheVendorsTorch)"})
    write(user.cwd, {**PROJECT, "include/tk/kittens.h": "__global__ void k() {}"})
    project = user.cwd / "pyproject.toml"
    project.write_text(project.read_text().replace('core"]', 'core", "torch"]'))
    append(user.cwd / "CMakeLists.txt", "find_package(Torch REQUIRED)")
    built = user("kernels-wheel", "--source=.", "--arch=8.0", f"--python={python}").ok()
    assert "TheVendorsTorch" in built.out


TRY_OPS = """
import sys, torch
sys.path.insert(0, "site")
import kernsmith_kernels as ops
print([tuple(t.shape) for t in ops.moe_topk_softmax(torch.empty(5, 16, device="meta"), 4)])
try:
    ops.moe_topk_softmax(torch.empty(5, 16), 4)
except ValueError as error:
    print(error)
"""


@needs("ccache")
@pytest.mark.slow
def test_our_wheel_for_every_release_arch_is_abi3_and_its_ops_load(user):
    outcomes = []
    for folder in (user.cwd / "a", user.cwd / "b"):
        shutil.copytree(REPO / "kernels", folder / "kernels")
        outcomes.append(user("kernels-wheel", "--cache=ccache", cwd=folder).ok())
    [(name, archs)] = outcomes[0].archs.items()
    assert "-cp310-abi3-" in name
    assert archs == ["sm_75", "sm_80", "sm_89", "sm_90a", "sm_100a", "sm_120"]
    assert outcomes[1].report["cache"] == {"kind": "ccache", "hits": 4, "misses": 0}
    assert len({each.report["artifacts"][0]["sha256"] for each in outcomes}) == 1
    shutil.unpack_archive(user.cwd / "a/dist" / name, user.cwd / "site", "zip")
    assert user.run(sys.executable, "-c", TRY_OPS).ok().out.splitlines() == [
        "[(5, 4), (5, 4)]",
        "logits must be on a GPU, not cpu",
    ]


@needs("hipcc")
@pytest.mark.slow
def test_our_wheel_for_rocm_holds_the_named_arch(user):
    built = user("kernels-wheel", "--rocm", PYTORCH_ROCM_ARCH="gfx90a").ok()
    assert list(built.archs.values()) == [["gfx90a"]]


@pytest.mark.upstream
def test_real_fastvideo_0_2_6_builds_with_thunderkittens(user, tmp_path):
    python = virtualenv(tmp_path / "target", "torch", "numpy")
    flags = [f"--repo={upstreams.fastvideo()}", "--ref=v0.2.6", "--arch=9.0a", f"--python={python}"]
    built = user("fastvideo-kernel", *flags).ok()
    assert list(built.archs.values()) == [["sm_90a"]]
    assert [each for each in built.report["warnings"] if "minor version" not in each] == []
    stub = user.cwd / ".kernsmith/fastvideo_kernel/cuda/no-driver"
    # The package's own __init__ starts Triton, which needs a GPU.
    [folder] = tmp_path.glob("target/lib/*/site-packages/fastvideo_kernel/_C")
    call = "import torch, fastvideo_kernel_ops as ops; print(ops.sta_fwd)"
    assert "sta_fwd" in user.run(python, "-c", call, cwd=folder, LD_LIBRARY_PATH=stub).ok().out


@pytest.mark.upstream
@pytest.mark.parametrize("cell", ["cuda12.8-torch2.8", "cuda13.0-torch2.14"])
def test_matrix_cells_each_build_with_their_own_versions(user, tmp_path, cell):
    name = f"xllm_kernels-{cell}-python3.11"
    session = nox_session(f"matrix({name})", tmp_path / "nox")
    flags = [f"--output-dir={tmp_path}/out", f"--work-dir={tmp_path}/w", f"--report={user.report}"]
    tools = user.run(*session, *flags).ok().report["toolchain"]
    assert f"cuda{tools['version'][:4]}-torch{tools['torch'].rpartition('.')[0]}" == cell


@pytest.mark.parametrize(
    "env", [{"TORCH_CUDA_ARCH_LIST": "9.0+PTX"}, {"CMAKE_ARGS": "-DCMAKE_CUDA_ARCHITECTURES=90"}]
)
@pytest.mark.skipif(os.uname().machine == "aarch64", reason="ThunderKittens is always off there")
def test_thunderkittens_is_never_left_out_in_silence(plan, env):
    plan(**env).fails("ThunderKittens", next(iter(env)), "9.0a")
    off = f"{env.get('CMAKE_ARGS', '')} -DFASTVIDEO_KERNEL_BUILD_TK=OFF"
    assert defines(plan(**env | {"CMAKE_ARGS": off}).ok())["FASTVIDEO_KERNEL_BUILD_TK"] == "OFF"
    with_both = defines(plan("--arch=8.0+PTX,9.0").ok())
    assert with_both["FASTVIDEO_KERNEL_BUILD_TK"] == "ON"


def test_each_blackwell_gets_its_suffix_or_a_warning(plan):
    assert plan("--arch=10.3").ok().setting("arch") == "10.3a"
    assert "lacks 12.0a" in plan("--arch=12.0+PTX").ok().err


def test_wheel_dir_is_the_output_folder(plan, user):
    assert plan("--arch=8.0", "--wheel-dir=w").ok().setting("output_dir") == str(user.cwd / "w")
    plan("--arch=8.0", "--wheel-dir=w", "--output-dir=o").fails("two folders")


@pytest.mark.slow
def test_a_ref_gets_the_version_of_its_tags_and_a_check_builds_nothing(user, tmp_path):
    files = PROJECT | {"include/tk/kittens.h": "__global__ void k() {}\n"}
    files["pyproject.toml"] = """
        [build-system]
        requires = ["scikit-build-core", "setuptools-scm"]
        build-backend = "scikit_build_core.build"
        [project]
        name = "small-kernel"
        dynamic = ["version"]
        [tool.scikit-build]
        metadata.version.provider = "scikit_build_core.metadata.setuptools_scm"
        [tool.setuptools_scm]
    """
    upstream = write(tmp_path / "upstream", files)
    commit(upstream, "v1.2.3")
    commit(write(upstream, {"include/tk/kittens.h": "#include <absent.h>\n"}))
    python = python_with_torch(tmp_path / "target", "2.11.0", "13.0")
    flags = ["--arch=8.0", f"--repo={upstream}", f"--python={python}"]

    user("fastvideo-kernel", *flags, "--check").fails("absent.h")
    checked = user("fastvideo-kernel", *flags, "--ref=v1.2.3", "--check").ok()
    assert checked.report["status"] == "checked" and checked.compiled == []
    assert [name.rpartition("/")[2] for name in checked.report["results"]["checked"]] == [
        "small.cu"
    ]
    assert not (user.cwd / "dist").exists() and not [*tmp_path.glob("target/**/small*")]

    built = user("fastvideo-kernel", *flags, "--ref=v1.2.3").ok()
    assert built.wheel.name.startswith("small_kernel-1.2.3-") and built.compiled == ["small.cu"]
    [record] = tmp_path.glob("target/lib/*/site-packages/small_kernel-*/direct_url.json")
    assert git(upstream, "rev-parse", "v1.2.3") in record.read_text()
    # The install has changed the target's packages, which the backend may read.
    assert user("fastvideo-kernel", *flags, "--ref=v1.2.3").ok().compiled == []
    assert user("fastvideo-kernel", *flags, "--ref=v1.2.3").ok().report["results"]["reused"]
