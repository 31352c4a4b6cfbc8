"""What hits the cache and what must not, counted in real runs of the compiler."""

import shutil

import pytest
from projects import answer, setup_project
from support import (
    append,
    declare,
    ex_tree,
    needs,
    other_python,
    our_sources,
    script,
    snapshot,
    write,
)

from kernsmith.toolchain.cuda import overlay

pytestmark = needs("ccache")
SOURCE = """
    #include "a.h"
    __global__ void k(int* x) {
    #if __CUDA_ARCH__ == 800
      *x = 80;
    #endif
    }
"""


@pytest.mark.slow
def test_each_kind_of_change_compiles_again_and_nothing_else_does(user, wrap_nvcc, tmp_path):
    tally = tmp_path / "compiles"
    nvcc = wrap_nvcc(f"echo >> {tally}")
    cxx = script(tmp_path / "my-g++", f'exec {shutil.which("g++")} "$@"')
    user.env |= {"KERNSMITH_CACHE": "ccache", "TORCH_CUDA_ARCH_LIST": "8.0 9.0", "CXX": cxx}
    root = declare(user.cwd / "first", {"a.cu": SOURCE, "a.h": ""})

    def compiles(cwd=root):
        tally.write_text("")
        user("build-ex", cwd=cwd).ok()
        return len(tally.read_text())

    changes = {
        "nothing built yet": lambda: None,
        "a header": lambda: append(root / "a.h", "int b;\n"),
        "one arch's code": lambda: write(root, {"a.cu": SOURCE.replace("= 80;", "= 81;")}),
        "a flag": lambda: append(root / "pyproject.toml", 'flags.nvcc = ["-lineinfo"]\n'),
        "a flag in nvcc's variable": lambda: user.env.update(NVCC_APPEND_FLAGS="-DX"),
        "the archs": lambda: user.env.update(TORCH_CUDA_ARCH_LIST="8.0"),
        "nvcc": lambda: append(nvcc, "# another\n"),
        "the host compiler": lambda: append(cxx, "# another\n"),
    }
    for what, change in changes.items():
        change()
        assert (compiles(), compiles()) == (1, 0), what
    (root / "a.h").touch()
    assert compiles() == 0
    second = shutil.copytree(
        root, user.cwd / "deeper/second", ignore=shutil.ignore_patterns(".*", "build")
    )
    assert compiles(second) == 0
    assert snapshot(second / "build") == snapshot(root / "build")


def test_the_summary_counts_hits_and_misses(user):
    first = user("build-ex", "--cache=auto", cwd=ex_tree(user.cwd / "a")).ok()
    assert "ccache: 0 hits, 3 misses" in first.out and "slowest: factor_moe" in first.out
    second = user("build-ex", "--cache=auto", cwd=ex_tree(user.cwd / "b")).ok()
    assert second.report["cache"] == {"kind": "ccache", "hits": 3, "misses": 0}


@pytest.mark.slow
def test_a_second_python_compiles_only_what_includes_its_headers(user):
    tree = setup_project(user.cwd / "two", {"plain.c": "int plain;"}, sources=["plain.c"])
    user("wheel", tree, "--arch=8.9", "--cache=ccache").ok()
    second = user("wheel", tree, "--arch=8.9", "--cache=ccache", "--python", other_python()[0]).ok()
    assert second.report["cache"] == {"kind": "ccache", "hits": 2, "misses": 1}


@pytest.mark.slow
def test_our_libraries_are_the_same_from_any_folder_with_no_cache(user):
    built = []
    for folder in (user.cwd / "a", user.cwd / "b/deeper"):
        user("build-ex", "--arch=9.0a", cwd=our_sources(folder)).ok()
        built.append(snapshot(folder / "ex_engine/build"))
    assert built[0] == built[1]


@pytest.mark.parametrize("cache", ["ccache", pytest.param("sccache", marks=pytest.mark.slow)])
def test_two_toolkits_that_differ_only_in_a_header_share_no_cached_object(
    user, toolkit, tmp_path, cache, request
):
    if cache == "sccache":
        user.env["PATH"] = f"{request.getfixturevalue('sccache').parent}:{user.env['PATH']}"
    declare(user.cwd, {"a.cu": '#include <mark.h>\nextern "C" int entry() { return MARK; }\n'})
    for mark in (1, 2):
        overlay.assemble(toolkit, tmp_path / f"cuda{mark}")
        write(tmp_path / f"cuda{mark}", {"include/mark.h": f"#define MARK {mark}\n"})
    for mark in (1, 2, 1):
        user.put_on_path("nvcc", f'exec {tmp_path}/cuda$MARK/bin/nvcc "$@"')
        built = user("build-ex", f"--cache={cache}", CUDA_HOME=None, MARK=mark).ok()
        assert answer(user, "build/one.so") == mark
    assert built.report["cache"]["hits"] == 1
