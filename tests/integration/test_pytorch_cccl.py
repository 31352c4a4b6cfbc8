"""pytorch_cccl, with the real git, cmake, ninja, nvcc and CCCL headers."""

import shutil
import subprocess
from pathlib import Path

import fake_pytorch
import pytest
import upstreams
from support import append, needs, python_with_torch, snapshot, write
from upstreams import commit, git

from kernsmith.recipes.cccl import PROOF_SOURCE
from kernsmith.recipes.cccl import candidate as cccl_candidate
from kernsmith.toolchain.cuda import overlay, toolkits

SOURCES = {
    "plain.cu": "__global__ void k() {}\n",
    "cub.cu": "#include <cub/version.cuh>\nstatic_assert(CUB_VERSION >= 300000);\n",
    "thrust.cu": "#include <thrust/version.h>\n#include <thrust/sequence.h>\n",
}
FAILING_INSTALLER = '#!/bin/sh\neval "$FAULT"\nexit 1\n'


def names(targets):
    return sorted(target.rpartition("/")[2] for target in targets)


@pytest.mark.slow
def test_pytorchs_targets_are_compiled_with_the_candidate_and_failures_are_blamed(user, tmp_path):
    origin = fake_pytorch.cccl(tmp_path / "origin")
    root = user.cwd / "not-cccl[1]"
    git(tmp_path, "clone", "-q", "--depth=1", origin.as_uri(), root)
    pytorch = fake_pytorch.pytorch(tmp_path / "pytorch", SOURCES)
    user.env["KERNSMITH_HOME"] = tmp_path / "home"
    user.env |= {"CCCL_BUILD_INFIX": "ci", "GITHUB_STEP_SUMMARY": tmp_path / "summary", "CI": "1"}

    def check(*flags, **env):
        usual = [f"--pytorch-repo={pytorch}", "--arch=8.0", "--min-targets=3"]
        return user("pytorch-cccl", *usual, *flags, cwd=root, **env)

    append(root / "headers/cub/version.cuh", "#error uncommitted\n")
    first = check().ok()
    work, listing = (
        Path(first.setting("work_dir")),
        root / "build/ci/pytorch/build/cuda_targets.txt",
    )
    assert "uncommitted changes" in first.err and "Testing CCCL 3.2." in first.out
    assert f"<nv/target> is {work}/cuda/include/" in first.out and "::group::Configure" in first.out
    assert first.compiled == sorted(SOURCES) and first.setting("jobs") >= 1
    assert names(listing.read_text().split()) == [f"{n}.o" for n in sorted(SOURCES)]

    shares = [check(f"--shard={i}/2", PARALLEL_LEVEL=1).ok() for i in (1, 2)]
    assert (
        sorted(t for s in shares for t in s.report["results"]["targets"])
        == first.report["results"]["targets"]
    )
    assert [share.compiled for share in shares] == [[], []]

    # The origin moves on: one header changes, and one is deleted. PyTorch breaks by itself too.
    append(origin / "headers/cub/version.cuh", "// changed\n")
    (origin / "headers/thrust/sequence.h").unlink()
    commit(origin, "next")
    commit(write(pytorch, {"aten/own.cu": "int a = ;\n"}))
    head = git(root, "rev-parse", "HEAD")
    broken = check(CCCL_TAG="next").fails("breaks 1 target")
    results = broken.report["results"]
    assert names(results["broken_by_cccl"]) == ["thrust.cu.o"] and names(
        results["broken_anyway"]
    ) == ["own.cu.o"]
    assert "cub.cu" in broken.compiled and "plain.cu" not in broken.compiled
    for page in (broken.out, (tmp_path / "summary").read_text()):
        blamed, anyway = page.split("Broken by this CCCL")[1].split("Broken anyway")
        assert "thrust/sequence.h: No such file" in blamed and "expected an expression" in anyway
    assert git(root, "rev-parse", "HEAD") == head and "next" not in git(root, "tag")

    check(f"--cccl={origin.as_uri()}", "--cccl-tag=good").fails("not to blame")
    check("--min-targets=100").fails("lists 4 CUDA targets", "--min-targets")
    shadow = write(tmp_path / "shadow", {"thrust/version.h": ""})
    check(CUDAFLAGS=f"-I{shadow}").fails("<thrust/version.h>", "not from the CCCL under test")
    other = shutil.copytree(work / "cuda-baseline", work / "cuda-other", symlinks=True)
    check("--cmake-args", f"-DCUDA_TOOLKIT_ROOT_DIR={other}").fails("cuda-other", "not the private")


@pytest.mark.slow
def test_quick_passes_a_release_and_blames_a_removed_api(user, tmp_path):
    headers = shutil.copytree(upstreams.cccl_headers("13.2.86"), tmp_path / "headers")
    passed = user("pytorch-cccl", "--quick", f"--cccl={headers}", "--arch=8.0").ok()
    assert "narrower check" in passed.out and len(passed.compiled) == 3
    assert passed.report["results"]["cccl_version"].startswith("3.2.")
    assert passed.setting("work_dir") == str(user.cwd / "build/pytorch")

    removed = headers / "thrust/sequence.h"
    removed.write_text("#pragma once\n")
    broken = user("pytorch-cccl", "--quick", f"--cccl={headers}", "--arch=8.0").fails(
        "breaks 1 target"
    )
    assert "sequence" in broken.report["results"]["broken_by_cccl"]["thrust.cu.o"]


@pytest.mark.parametrize("infix", ["../../x", "/tmp/x", "a/../../x"])
def test_an_infix_cannot_leave_the_build_folder(user, infix):
    user("pytorch-cccl", CCCL_BUILD_INFIX=infix).fails("$CCCL_BUILD_INFIX", "leads out")
    assert list(user.cwd.iterdir()) == []


def test_a_folder_that_is_not_cccl_is_refused(user):
    user("pytorch-cccl").fails("neither ci/install_cccl.sh nor cub/version.cuh", "--cccl")


def headers_used(home):
    proof = PROOF_SOURCE
    listing = subprocess.check_output([home / "bin/nvcc", "-M", proof], text=True).split()
    return [path for path in listing if path.endswith(("cub/version.cuh", "nv/target"))]


@pytest.mark.parametrize("include", ["folder", "relative link", "absolute link"])
def test_the_source_toolkit_never_changes(toolkit, tmp_path, include):
    real = tmp_path / "real"
    overlay.assemble(toolkit, real)
    if include != "folder":
        inner = real / "targets" / toolkits.TARGET / "include"
        inner.unlink()
        (real / "include").rename(inner)
        (real / "include").symlink_to(inner if "absolute" in include else inner.relative_to(real))
    before, source = snapshot(real), toolkits.probe(real / "bin/nvcc")
    overlay.assemble(source, tmp_path / "private")
    for release in ("13.2.86", "13.0.85"):
        assert cccl_candidate.overlay(upstreams.cccl_headers(release), 13, tmp_path / "private")
    used = headers_used(tmp_path / "private")
    assert used and all(path.startswith(f"{tmp_path}/private/") for path in used)
    shutil.rmtree(tmp_path / "private")
    assert snapshot(real) == before


@needs("micromamba")
def test_cuda_12s_header_layout_takes_the_candidate_too(toolkit_of, tmp_path):
    old = toolkit_of("12.8")
    overlay.assemble(old, tmp_path)
    cccl_candidate.overlay(upstreams.cccl_headers("13.2.86"), 12, tmp_path)
    assert cccl_candidate.version(tmp_path / "include").startswith("3.2.")
    assert cccl_candidate.version(old.cccl).startswith("2.7.")
    used = headers_used(tmp_path)
    assert used and all(path.startswith(f"{tmp_path}/") for path in used)


@needs("ccache")
@pytest.mark.slow
def test_a_bisect_names_the_commit_and_skips_those_that_do_not_install(user, tmp_path):
    user.env["KERNSMITH_CACHE"] = "ccache"
    root = fake_pytorch.cccl(user.cwd / "cccl")
    installer, commits = root / "ci/install_cccl.sh", []
    working = installer.read_text()
    for number in range(1, 32):
        append(
            root / "headers/cub/version.cuh", f"// {number}\n" + "#error broken\n" * (number == 21)
        )
        installer.write_text(FAILING_INSTALLER if number in (15, 16) else working)
        commits.append(commit(root))
    sources = {name: SOURCES[name] for name in ("plain.cu", "cub.cu")}
    pytorch = fake_pytorch.pytorch(tmp_path / "pytorch", sources)
    flags = [f"--pytorch-repo={pytorch}", "--arch=8.0", "--min-targets=2", "--bisect=good..HEAD"]
    for fault in ("echo 'cp: No space left on device'", "kill -TERM $$"):
        stopped = user("pytorch-cccl", *flags, cwd=root, FAULT=fault).fails("Install CCCL")
        assert not stopped.report["results"].get("bisect", {}).get("skipped")
        assert ": skip " not in stopped.out
    found = user("pytorch-cccl", *flags, cwd=root).ok()
    result = found.report["results"]["bisect"]
    assert result["commit"] == commits[20] and "broken" in result["error"]
    assert result["skipped"] and set(result["skipped"]) <= set(commits[14:16])
    assert found.out.count(": skip ") == len(result["skipped"])
    assert result["reproduce"] in found.out and "plain.cu" not in found.compiled
    again = user("pytorch-cccl", *flags, cwd=root).ok()
    assert again.report["results"]["bisect"]["commit"] == commits[20] and again.compiled == []
    assert git(root, "rev-parse", "HEAD") == commits[-1]


@needs("ccache")
def test_a_broken_cccl_fails_every_time_with_the_cache_on(user, toolkit, tmp_path):
    user.env["KERNSMITH_CACHE"] = "ccache"
    # The quick check's own sources take minutes. These stand-ins for torch's headers take seconds.
    python = python_with_torch(tmp_path / "venv", "2.11.0+small", "13.0")
    [torch] = tmp_path.glob("venv/lib/*/site-packages/torch")
    write(torch, {"include/ATen/cuda/cub.cuh": SMALL_ATEN, "lib/libc10.so": ""})
    broken = shutil.copytree(toolkit.cccl, tmp_path / "broken")
    version = broken / "cub/version.cuh"
    version.write_text(version.read_text().replace("CUB_MAJOR_VERSION", "CUB_RENAMED"))
    flags = ["--quick", "--arch=8.0", "--target=scan", f"--python={python}"]
    candidates = [broken, broken, toolkit.cccl, broken]
    outcomes = [user("pytorch-cccl", *flags, f"--cccl={cccl}") for cccl in candidates]
    assert [outcome.status for outcome in outcomes] == [1, 1, 0, 1], outcomes[0].text
    outcomes[-1].fails("breaks 1 target", "CUB_MAJOR_VERSION")


SMALL_ATEN = """
    #include <cub/version.cuh>
    #include <cstdint>
    namespace at::cuda::cub {
    template <class... T> int inclusive_scan(T...) { return CUB_MAJOR_VERSION; }
    template <class... T> void exclusive_scan(T...) {}
    }
"""


@pytest.mark.slow
@needs("ccache", "micromamba")
def test_cccl_3_breaks_torch_2_7(user):
    user.env |= {"KERNSMITH_CACHE": "ccache", "CUDA_HOME": None}
    flags = ["--quick", "--arch=8.0", "--torch=2.7", "--cuda-version=12.6", "--target=scan"]
    for _ in range(2):
        outcome = user("pytorch-cccl", *flags, f"--cccl={upstreams.cccl_headers('13.0.85')}")
        outcome.fails("breaks 1 target", "TransformInputIterator")


@pytest.mark.slow
def test_a_bisect_takes_short_hashes_from_a_url(user, tmp_path):
    root = fake_pytorch.cccl(tmp_path / "cccl")
    good = commit(root)
    append(root / "headers/cub/version.cuh", "#error broken\n")
    bad = commit(root)
    commit(root)
    pytorch = fake_pytorch.pytorch(tmp_path / "pytorch", {"cub.cu": SOURCES["cub.cu"]})
    flags = [f"--pytorch-repo={pytorch}", "--arch=8.0", "--min-targets=1"]
    found = user(
        "pytorch-cccl", *flags, f"--cccl={root.as_uri()}", f"--bisect={good[:9]}..{bad[:9]}"
    )
    assert found.ok().report["results"]["bisect"]["commit"] == bad
