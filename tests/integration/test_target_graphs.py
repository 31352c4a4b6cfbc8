"""Targets that build on one another."""

import shutil

import pytest
from projects import KERNEL, answer
from support import REPO, append, declare, our_sources, write


@pytest.mark.slow
def test_the_example_of_four_kinds_builds_and_relinks_only_what_changed(user, tmp_path):
    root = shutil.copytree(REPO / "examples/targets", user.cwd / "targets")
    built = user("build", "--arch=8.0", cwd=root).ok()
    assert built.archs == {"libscale.so": [], "libkernels.so": ["sm_80"], "ops.so": [], "demo": []}
    assert "op demo::scaled" in built.report["artifacts"][2]["checks"]
    moved = shutil.copytree(root / "build", tmp_path / "moved")
    assert "scale is 3" in user.run(moved / "bin/demo").out

    def linked(outcome):
        steps = (
            step["name"]
            for step in outcome.ok().report["steps"]
            if step["name"].startswith("link ")
        )
        return {name.rpartition("/")[2] for name in steps}

    append(root / "demo.cpp", "int more;\n")
    assert linked(user("build", "--arch=8.0", cwd=root)) == {"demo"}
    append(root / "scale.c", "int more;\n")
    again = user("build", "--arch=8.0", "--target=kernels", cwd=root)
    assert linked(again) == {"libscale.so", "libkernels.so"} and again.compiled == ["scale.c"]


@pytest.mark.parametrize(
    ("arch", "codes"), [("8.0+PTX", ["sm_80", "compute_80"]), ("80-virtual", ["compute_80"])]
)
def test_relocatable_code_keeps_its_ptx(user, arch, codes):
    declare(user.cwd, {"a.cu": KERNEL}, more="rdc = true")
    assert user("build", f"--arch={arch}").ok().archs == {"one.so": codes}
    user("inspect", "build/one.so", "--require-arch=9.0").ok()


def test_paths_take_variables_packages_and_patterns(user, tmp_path):
    config = """
        [tool.kernsmith.targets.base]
        kind = "cuda-library"
        includes = ["${OUTSIDE}/include", "${package:pybind11}/include", "${cuda}/include"]
        requires = ["pybind11"]
        defines = ["A=1"]

        [tool.kernsmith.targets.one]
        extends = "base"
        cxx-sources = ["a.cu"]
        defines = ["B=10"]
        libraries = ["${OUTSIDE}/lib/*.a", "cuda"]
        output = "deep/er/one.so"
    """
    source = """
        #include "c.h"
        #include <cuda.h>
        #if defined(__CUDACC__) || !__has_include(<pybind11/pybind11.h>)
        #error
        #endif
        extern "C" int part();
        extern "C" int entry() { return A + B + C + part(); }
    """
    write(user.cwd, {"pyproject.toml": config, "a.cu": source})
    outside = write(
        tmp_path / "out side",
        {"include/c.h": "#define C 100", "lib/p.c": "int part() { return 1000; }"},
    )
    user.run("sh", "-c", "gcc -fPIC -c p.c && ar rcs libp.a p.o", cwd=outside / "lib").ok()
    assert user("build").fails("${OUTSIDE} is not set").report["steps"] == []
    user("build", OUTSIDE=outside).ok()
    assert answer(user, "build/deep/er/one.so") == 1111


def test_the_driver_is_linked_through_a_stub_whose_path_is_not_kept(user):
    declare(
        user.cwd,
        {"a.cu": "#include <cuda.h>\nint f() { return cuInit(0); }\n"},
        more='libraries = ["cuda"]',
    )
    user("build-ex").ok()
    dynamic = user.run("readelf", "-d", "build/one.so").ok().out
    assert "libcuda.so.1" in dynamic and "PATH" not in dynamic


def test_a_dependent_of_a_failed_target_is_not_published(user):
    more = (
        '[tool.kernsmith.targets.top]\nkind = "c-library"\nsources = ["top.c"]\ndepends = ["one"]'
    )
    write(
        declare(user.cwd, {"a.c": "int a;"}, kind="c-library", more='exports = ["gone"]\n' + more),
        {"top.c": "int top;"},
    )
    assert user("build").fails("doesn't export gone", "depends on one").archs == {}


def test_a_long_link_line_links_and_is_then_left_alone(user):
    flags = ", ".join(f'"-Wl,--defsym=symbol_number_{n:06}={n}"' for n in range(4000))
    declare(
        user.cwd,
        {"a.c": "int entry(void) { return 1; }"},
        kind="c-library",
        more=f"flags.link = [{flags}]",
    )
    user("build-ex").ok()
    assert answer(user, "build/one.so") == 1 and user("build-ex").ok().report["steps"] == []


def test_sources_that_no_target_uses_get_one_warning(user):
    extra = [
        "xllm_kernels/cuda/bindings/xllm_moe_bind.cpp",
        "xllm_kernels/cuda/bindings/xllm_norm_bind.cpp",
    ]
    write(our_sources(user.cwd) / "ex_engine", dict.fromkeys([*extra, "csrc/factor_new.cu"], ""))
    [warning] = [
        each
        for each in user("xllm-kernels", "--dry-run").ok().report["warnings"]
        if "no target" in each
    ]
    assert all(name in warning for name in extra) and "[tool.kernsmith.targets.xllm_moe]" in warning
    assert "factor_new.cu" in user("build-ex", "--dry-run").ok().err
