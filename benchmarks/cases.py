"""The groups of cases that benchmarks/build.py times. Each yields rows of its table."""

import importlib.util
import json
import resource
import shutil
import statistics
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from harness import ARCH, Bench, Row, faster, median  # It puts the tests' helpers in reach.

# isort: split
import environments
import first_builds
import lean_headers
import projects
import support
import upstreams

from kernsmith.core import arch
from kernsmith.core.runtime import machine

GENCODE = arch.nvcc_flags(arch.parse(ARCH))
FACTORS = ["ex_engine/csrc/factor_moe_topk_softmax.cu", "ex_engine/csrc/factor_moe_fused_gemm.cu"]
ROPE = "kernels/csrc/qk_norm_rope.cu"
CMAKE = f"""
    cmake_minimum_required(VERSION 3.24)
    project(ex LANGUAGES C CXX CUDA)
    include_directories(ex_engine/include)
    add_library(registry SHARED ex_engine/csrc/ex_registry.c)
    add_library(routing SHARED {FACTORS[0]})
    add_library(experts SHARED {FACTORS[1]})
"""
BINDING = """
    #include <torch/extension.h>
    #include <c10/cuda/CUDAStream.h>
    #include "kernels/csrc/kernels.h"
    void rope(torch::Tensor qkv, int q, int k, int size, torch::Tensor weight, torch::Tensor cache,
              torch::Tensor ids) {
      auto* w = static_cast<uint16_t*>(weight.data_ptr());
      kernsmith::QkNormRope args = {static_cast<uint16_t*>(qkv.data_ptr()), w, w, cache.data_ptr(),
          ids.data_ptr<int64_t>(), qkv.size(0), qkv.stride(0), cache.size(0),
          q, k, size, size, 1e-6f};
      TORCH_CHECK(kernsmith::launch(args, {c10::cuda::getCurrentCUDAStream().stream()}) == 0);
    }
    PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) { m.def("rope", &rope); }
"""
LOAD = f"""
import os, torch.utils.cpp_extension as builder
os.makedirs("loaded", exist_ok=True)
builder.load("mine", ["bind.cpp", "{ROPE}"], ["-O2"], ["-O2"], build_directory="loaded")
"""
# Runs kernsmith's main() and prints the peak memory of that one process, in KiB.
OWN_PEAK = """
import resource, sys
from kernsmith.cli.parser import main
main(sys.argv[1:])
print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)
"""
HEADERS = {
    "extension": "torch/extension.h",
    "operator": "ATen/ops/empty.h",
    "stable": "torch/csrc/stable/tensor.h",
}


def ex(bench: Bench) -> Iterator[Row]:
    tree = bench.checkout("ex")

    def serial_compiles() -> float:
        common = ["-shared", "-Iex_engine/include", "-o", "serial.so"]
        nvcc = ["nvcc", *GENCODE, "-std=c++17", "-O3", "-Xcompiler=-fPIC", *common]
        registry = ["gcc", "-O2", "-fPIC", *common, "ex_engine/csrc/ex_registry.c", "-ldl"]
        return bench.seconds(tree, *registry) + sum(bench.seconds(tree, *nvcc, f) for f in FACTORS)

    serial = serial_compiles()
    seconds, report = bench.build(tree, "build-ex", "--cache=ccache")
    edges = [
        step["seconds"]
        for step in report["steps"]
        if step["name"].startswith(("compile ", "link "))
    ]
    floor = max(*edges, sum(edges) / machine.resources().cores)
    yield "build_ex, cold", f"{seconds:.2f} s", f"{seconds / floor:.2f}x the floor ({floor:.2f} s)"

    support.write(tree, {"CMakeLists.txt": CMAKE})
    settings = [
        "-DCMAKE_BUILD_TYPE=Release",
        f"-DCMAKE_CUDA_ARCHITECTURES={arch.spell(arch.parse(ARCH), 'cmake')}",
    ]
    cmake = bench.seconds(tree, "cmake", "-GNinja", "-Bcmake", *settings) + bench.seconds(
        tree, "ninja", "-Ccmake"
    )
    yield "", "", faster(seconds, cmake, "CMake with Ninja")
    yield "", "", faster(seconds, serial, "the serial compiles")

    warm = [bench.build(bench.checkout(f"warm{n}"), "build-ex", "--cache=ccache") for n in range(5)]
    seconds, misses = (
        statistics.median(run[0] for run in warm),
        sum(run[1]["cache"]["misses"] for run in warm),
    )
    yield (
        "build_ex, new checkout, warm cache",
        f"{seconds:.2f} s",
        f"{faster(seconds, serial, 'the serial compiles')}, {misses} misses",
    )

    nox = ["nox", "-f", bench.repo / "noxfile.py", "--envdir", tree / ".nox", "-s", "build_ex"]
    for door in (["kernsmith", "build-ex"], ["invoke", "-r", bench.repo, "build-ex"], nox):
        seconds = median(
            lambda _, door=door: bench.seconds(tree, *door, KERNSMITH_CACHE="ccache"), 11
        )
        yield (
            f"build_ex, no change, `{door[0]}`",
            f"{seconds:.2f} s",
            faster(seconds, serial, "the serial compiles"),
        )
    ninja = median(lambda _: bench.seconds(tree, "cmake", "--build", "cmake"), 11)
    yield "", "", f"`cmake --build`, which checks nothing, takes {ninja:.2f} s"


def extensions(bench: Bench) -> Iterator[Row]:
    tree = bench.checkout("binding")
    support.declare(
        tree, {"bind.cpp": BINDING, ROPE: (tree / ROPE).read_text()}, "mine", "torch-extension"
    )
    first, _ = bench.build(tree, "xllm-kernels", "--target=mine")
    bench.build(tree, "xllm-kernels", "--target=mine", "--pch")  # Waits for the header.
    # load() gets the same completed toolkit, since it needs headers that a small one lacks.
    home = str(tree / ".kernsmith/xllm_kernels/cuda")
    load = bench.seconds(tree, sys.executable, "-c", LOAD, CUDA_HOME=home)
    yield "A `torch/extension.h` binding, cold", f"{first:.1f} s", faster(first, load, "`load()`")
    support.append(tree / "bind.cpp", "int edited;\n")
    load = bench.seconds(tree, sys.executable, "-c", LOAD, CUDA_HOME=home)
    edited, _ = bench.build(tree, "xllm-kernels", "--target=mine")
    yield "The same, edited and rebuilt", f"{edited:.1f} s", faster(edited, load, "`load()`")
    ours = median(lambda n: bench.build(bench.checkout(f"xllm{n}"), "xllm-kernels")[0], 3)
    yield "xllm_kernels, cold", f"{ours:.1f} s", "its binding needs none of torch's headers"


def wheels(bench: Bench) -> Iterator[Row]:
    source = [f"--repo={upstreams.flashinfer('0.5.3')}", "--ref=v0.5.3", "--ops=quantization,page"]
    for build, *flags in (["kernels-wheel"], ["flashinfer-wheel", *source]):
        first, second = bench.checkout(f"{build}1"), bench.checkout(f"{build}2")
        runs = [
            bench.build(tree, build, *flags, "--cache=ccache", "--work-dir=.kernsmith")
            for tree in (first, first, second)
        ]
        for case, (seconds, report) in zip(("rerun", "new checkout"), runs[1:], strict=True):
            gain = faster(seconds, runs[0][0], "a full build")
            yield (
                f"{report['command']}, {case}",
                f"{seconds:.2f} s",
                f"{gain}, {report['cache'].get('misses', 0)} misses",
            )
        digests = [[each["sha256"] for each in report["artifacts"]] for _, report in runs]
        yield "", "", f"the same bytes in both checkouts: {digests[0] == digests[2]}"


def project(bench: Bench) -> Iterator[Row]:
    """causal-conv1d, beside pip. It takes two hours of CPU time, so it runs only when named."""
    first, second, theirs = (
        shutil.copytree(upstreams.sdist("causal-conv1d", "1.7.0"), bench.scratch / f"conv{n}")
        for n in range(3)
    )

    def cpu() -> float:
        return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])

    # pip gets a completed toolkit, since torch needs headers that a small one lacks.
    bench.build(tools := bench.checkout("tools"), "xllm-kernels")
    flags = ["wheel", ".", "--arch=9.0", "--cache=ccache"]
    started = cpu()
    bench.build(first, *flags)
    cold = cpu() - started
    warm, report = bench.build(second, *flags)
    pip = [sys.executable, "-m", "pip", "wheel", "--no-build-isolation", "--no-deps", "."]
    env = {
        "CAUSAL_CONV1D_FORCE_BUILD": "TRUE",
        "CUDA_HOME": f"{tools}/.kernsmith/xllm_kernels/cuda",
    }
    started = cpu()
    bench.seconds(theirs, *pip, **env)
    plain = cpu() - started
    yield "causal-conv1d, cold", f"{cold:.0f} s of CPU", faster(cold, plain, "`pip wheel`")
    # Whatever else the machine is doing, pip can't finish sooner than with every core busy.
    gain = faster(warm, plain / machine.resources().cores, "`pip wheel` at best")
    yield (
        "The same, new folder, warm cache",
        f"{warm:.1f} s",
        f"{gain}, {report['cache']['misses']} misses",
    )


def matrix(bench: Bench) -> Iterator[Row]:
    """What the cells of a matrix share. As there, the Pythons have one work folder."""
    tree, (other, _) = bench.checkout("matrix"), support.other_python()
    flags = ["kernels-wheel", "--cache=ccache", "--arch=8.9"]
    first, whole = bench.build(tree, *flags)
    seconds, report = bench.build(tree, *flags, f"--python={other}")
    files = whole["cache"]["hits"] + whole["cache"]["misses"]
    compiled = f"compiles {report['cache']['misses']} of {files} files"
    yield (
        "kernels_wheel, a second Python",
        f"{seconds:.1f} s",
        f"{compiled}; the first took {first:.1f} s",
    )
    trees = [bench.checkout(f"cell{n}") for n in range(2)]
    for each in trees:
        bench.build(each, "xllm-kernels", "--torch=2.14", "--cache=ccache")
    paths = [next(each.glob(".kernsmith/*/venv/lib/*/*/torch/lib/libc10.so")) for each in trees]
    copies = len({path.stat().st_ino for path in paths})
    yield "Two cells with one torch", f"{copies} copy on disk", "the rest are uv's hard links"


def sccache(bench: Bench) -> Iterator[Row]:
    program = upstreams.conda("sccache") / "sccache"
    env = {"PATH": f"{program.parent}:{bench.env['PATH']}", "SCCACHE_DIR": f"{bench.scratch}/s"}
    env["SCCACHE_SERVER_UDS"] = f"{bench.scratch}/socket"
    tree, flags = bench.checkout("sccache"), ["build-ex", "--cache=sccache"]
    bench.build(tree, *flags, "--arch=8.0,8.6,8.9", **env)
    added, _ = bench.build(tree, *flags, "--arch=7.5,8.0,8.6,8.9", **env)
    bench.seconds(tree, program, "--stop-server", **env)
    full, _ = bench.build(bench.checkout("four"), "build-ex", "--arch=7.5,8.0,8.6,8.9")
    yield (
        "build_ex, a fourth arch added, with sccache",
        f"{added:.1f} s",
        faster(added, full, "all four"),
    )


def headers(bench: Bench) -> Iterator[Row]:
    times = {}
    for name, header in HEADERS.items():
        source = {"a.cu": f"#include <{header}>\n__global__ void k(float* x) {{ *x = 1; }}\n"}
        tree = support.declare(bench.scratch / name, source, kind="torch-library")
        bench.seconds(tree, "kernsmith", "build", "--report=r.json", status=1)  # It has no op.
        steps = json.loads((tree / "r.json").read_text())["steps"]
        times[name] = next(step["seconds"] for step in steps if step["name"].endswith("a.cu.o"))
    heavy = times.pop("extension")
    for name, seconds in times.items():
        gain = faster(seconds, heavy, "with `torch/extension.h`")
        yield f"A `.cu` file with `{HEADERS[name]}`", f"{seconds:.1f} s", gain


def launcher(bench: Bench) -> Iterator[Row]:
    tree = bench.checkout("launcher")
    bench.build(tree, "kernels-wheel")
    (tree / "a.c").write_text("#include <stdio.h>\nint a;\n")

    def compile_with(compiler: object) -> float:
        return median(
            lambda n: bench.seconds(tree, compiler, "-c", "a.c", "-o", f"{n}.o", f"-DN={n}"), 21
        )

    added = compile_with(tree / ".kernsmith/kernels_wheel/launcher/bin/cc") - compile_with("gcc")
    yield (
        "The launcher in front of a project's compiler",
        f"{added * 1000:.0f} ms",
        "added to a compile",
    )


def size(bench: Bench) -> Iterator[Row]:
    tree = bench.checkout("size")
    flags = ["xllm-kernels", "--arch=8.0;9.0a;12.0+PTX"]
    plain, packed = (
        bench.build(tree, *flags, *more)[1]["artifacts"][0]["bytes"]
        for more in ([], ["--compress"])
    )
    yield "xllm_kernels for 3 archs, `--compress`", f"{packed:,} bytes", f"{plain:,} without"


def scale(bench: Bench) -> Iterator[Row]:
    times = {}
    for count in (20, 200):
        files = {f"{n}.c": f"int f{n}(void) {{ return {n}; }}\n" for n in range(count)}
        tables = (
            f'[tool.kernsmith.targets.t{n}]\nkind = "c-library"\nsources = ["{n}.c"]\n'
            for n in range(count)
        )
        tree = support.write(
            bench.scratch / f"many{count}", {**files, "pyproject.toml": "".join(tables)}
        )
        bench.build(tree, "build-ex")
        times[count] = median(lambda _, tree=tree: bench.seconds(tree, "kernsmith", "build-ex"), 7)
    bench.seconds(tree, sys.executable, "-c", OWN_PEAK, "build-ex")
    peak = int(bench.last_output().split()[-1]) // 1024
    yield (
        "200 targets, no change",
        f"{times[200]:.2f} s",
        f"{times[200] / times[20]:.1f}x the time of 20, in {peak} MB",
    )


def faults(bench: Bench) -> Iterator[Row]:
    tree = support.declare(bench.scratch / "noisy", {"a.c": "int a;\n"}, kind="c-library")
    chatter = 'case "$*" in *" -c "*) yes "a line of chatter" | head -c 1000000000;; esac'
    cc = support.script(tree / "cc", f'{chatter}; exec gcc "$@"')
    largest = "import resource as r, subprocess as s, sys; s.run(sys.argv[1:], check=True); "
    largest += "print(r.getrusage(r.RUSAGE_CHILDREN).ru_maxrss)"
    seconds = bench.seconds(
        tree, sys.executable, "-c", largest, "kernsmith", "build-ex", CC=str(cc)
    )
    peak = int(bench.last_output().split()[-1]) // 1024
    shutil.rmtree(tree)
    yield "1 GB of compiler output", f"{seconds:.1f} s", f"{peak} MB in the largest process"

    tree = bench.checkout("mismatched")
    too_new = support.script(tree / "g++", 'exec g++ -U__GNUC__ -D__GNUC__=99 "$@"')
    cases = [("build-ex --arch=7.0", {}), ("build-ex", {"CXX": str(too_new)})]
    cases += [
        ("xllm-kernels --cuda-version=11.8 --arch=8.0", {}),
        ("fastvideo-kernel", {"TORCH_CUDA_ARCH_LIST": ""}),
    ]
    slowest = max(
        bench.seconds(tree, "kernsmith", *case.split(), status=1, **env) for case, env in cases
    )
    yield (
        "Refusing a mismatch (arch, gcc, torch, no GPU)",
        f"{slowest:.1f} s",
        "the slowest of the four",
    )


def large_tree(bench: Bench) -> Iterator[Row]:
    files = {f"data/{number // 100}/{number}.txt": "" for number in range(50_000)}
    tree = projects.setup_project(bench.scratch / "large/mine", files).parent
    time.sleep(2)  # Newer files than that are compared by their content.
    bench.build(tree, "wheel", "mine")
    seconds = median(lambda _: bench.build(tree, "wheel", "mine")[0], 7)
    yield "wheel, 50,000 files, no change", f"{seconds:.2f} s", ""


def against(bench: Bench) -> Iterator[Row]:
    """Every third package lacks a library."""
    folder = bench.scratch / "against"
    projects.shared_library(folder, "libgone.so", "int gone;")
    source = projects.module("_C")
    sound = projects.shared_library(folder, "_C.so", source)
    broken = projects.shared_library(folder, "_C.so", source, "-Wl,--no-as-needed", "-lgone")
    times = {}
    for count in (100, 1000):
        python = support.virtualenv(folder / f"venv{count}")
        [site] = folder.glob(f"venv{count}/lib/*/site-packages")
        for number in range(count):
            files = {f"p{number}/_C.so": sound if number % 3 else broken}
            files[f"p{number}/__init__.py"] = b"import ctypes\nfrom . import _C"
            shutil.unpack_archive(
                projects.pure_wheel(folder, f"p{number}", files=files), site, "zip"
            )
        command = ["kernsmith", "inspect", f"--against={python}"]
        times[count] = median(
            lambda _, command=command: bench.seconds(folder, *command, status=1), 3
        )
    ratio = f"{times[1000] / times[100]:.1f}x the time of 100"
    yield "`inspect --against`, 1,000 packages", f"{times[1000]:.2f} s", ratio


def cold(bench: Bench) -> Iterator[Row]:
    flags = first_builds.parser().parse_args([])
    yield from first_builds.wheels(bench.scratch, flags)
    yield from first_builds.environment(bench.scratch, flags)


def lean(bench: Bench) -> Iterator[Row]:
    return lean_headers.rows(bench.scratch, first_builds.parser().parse_args([]))


def published(bench: Bench) -> Iterator[Row]:
    return environments.published(bench.scratch / "published")


def install(bench: Bench) -> Iterator[Row]:
    return environments.install(bench.scratch / "install")


def editable(bench: Bench) -> Iterator[Row]:
    return first_builds.edits(bench.scratch, first_builds.parser().parse_args([]))


def run(bench: Bench) -> Iterator[Row]:
    tree = support.write(bench.checkout("run"), {"bind.cpp": BINDING, "load.py": LOAD})
    ours = ["kernsmith", "run", "--python", sys.executable, "--"]
    bench.seconds(tree, *ours, "true")
    added = median(lambda _: bench.seconds(tree, *ours, "true") - bench.seconds(tree, "true"), 7)
    yield "`run`, added to a command", f"{added:.2f} s", ""
    # The headers of torch's NVIDIA wheels, which load() can't find by itself.
    wheels = Path(importlib.util.find_spec("torch").origin).parents[1] / "nvidia"
    headers = ":".join(map(str, wheels.glob("*/include")))
    theirs = bench.seconds(tree, sys.executable, "load.py", CPLUS_INCLUDE_PATH=headers)
    shutil.rmtree(tree / "loaded")
    first = bench.seconds(tree, *ours, sys.executable, "load.py")
    yield "A first `load()` under `run`", f"{first:.1f} s", faster(first, theirs, "without it")
