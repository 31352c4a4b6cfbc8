"""kernsmith inspect, on real binaries and on files that are not what they claim."""

import json
import re
import struct
import subprocess
import sysconfig
import zipfile
from pathlib import Path

import pytest
import upstreams
from support import declare

from kernsmith.artifacts.binaries import binary, fatbin

RUNS_ON_LOAD = """
    #include <cstdio>
    #include <string>
    __global__ void k(int* x) { *x = 1; }
    std::string text() { return "the C++11 ABI shows in this symbol"; }
    __attribute__((constructor)) void on_load() { fopen("was-run", "w"); }
"""


@pytest.fixture
def library(user):
    def build(archs, name="one"):
        declare(user.cwd, {"a.cu": RUNS_ON_LOAD}, name)
        user("build-ex", f"--arch={archs}").ok()
        return user.cwd / f"build/{name}.so"

    return build


def test_inspect_tells_what_a_file_holds_and_where_it_runs(user, library):
    path = library("8.0;9.0a")
    facts = json.loads(user("inspect", path, "--json").ok().out)
    assert (facts["cubin"], facts["ptx"], facts["cxx11_abi"]) == (["8.0", "9.0a"], [], True)
    assert [gpu for gpu, runs in facts["runs_on"].items() if runs == "yes"] == [
        "8.0",
        "8.6",
        "8.9",
        "9.0",
    ]
    symbols = subprocess.check_output(["readelf", "-V", path], text=True)
    assert facts["glibc"] == "2." + str(max(map(int, re.findall(r"GLIBC_2\.(\d+)", symbols))))
    assert "no: add 12.0 to the arch list" in user("inspect", path).ok().out
    user("inspect", path, "--require-arch=8.6,9.0a").ok()
    user("inspect", path, "--require-arch=9.0,12.0").fails("won't run on 12.0", "Add 12.0")
    user("inspect", path, "--require-arch=8.0+PTX").fails("8.0+PTX")
    assert not (user.cwd / "was-run").exists()


@pytest.mark.slow
def test_the_gate_looks_at_each_library_of_a_wheel(user, library):
    with zipfile.ZipFile(user.cwd / "a.whl", "w", zipfile.ZIP_DEFLATED) as wheel:
        wheel.write(library("8.0+PTX", "wide"), "p/wide.so")
        wheel.write(library("9.0a", "narrow"), "p/narrow.so")
    for path in ("a.whl", "build"):
        assert json.loads(user("inspect", path, "--json").ok().out)["runs_on"]["12.0"] == "partly"
        user("inspect", path, "--require-arch=12.0").fails("narrow.so has nothing for 12.0")
        user("inspect", path, "--require-arch=12.0", "--allow-partial").ok()


def cuobjdump(*arguments):
    tool = upstreams.wheel("nvidia-cuda-cuobjdump==13.2.86") / "nvidia/cu13/bin/cuobjdump"
    return subprocess.check_output([tool, *arguments], text=True)


@pytest.mark.slow
def test_inspect_agrees_with_cuobjdump(library):
    path = library("7.5+PTX;9.0a+PTX;10.0f;12.0;12.1a")
    dump = cuobjdump("--dump-ptx", "--dump-elf", path)
    listed = re.findall(r"Fatbin (elf|ptx) code:\n=+\narch = sm_(\w+)", dump)
    codes = {f"{'sm' if kind == 'elf' else 'compute'}_{name}" for kind, name in listed}
    assert len(codes) == 7 and codes == set(binary.read(path).codes)


@pytest.mark.parametrize("name", ["cufft", "cusparse", "cublas"])
@pytest.mark.slow
def test_inspect_agrees_with_cuobjdump_on_nvidias_libraries(name, tmp_path):
    """torch's wheel brings them."""
    path = dumped = next(Path(sysconfig.get_path("purelib")).glob(f"nvidia/*/lib/lib{name}.so.*"))
    if name == "cufft":  # It keeps its kernels as data, which cuobjdump reads only when cut out.
        data, dumped = path.read_bytes(), tmp_path / "all.fatbin"
        with dumped.open("wb") as file:
            for start in (each.start() for each in re.finditer(re.escape(fatbin.MAGIC), data)):
                file.write(data[start : start + 16 + struct.unpack_from("<Q", data, start + 8)[0]])
    listing = cuobjdump("--list-elf", "--list-ptx", dumped)
    listed = re.findall(r"\.sm_(\d+)\w?\.(cubin|ptx)", listing)
    theirs = {(int(number), kind) for number, kind in listed}
    archs = binary.read(path).archs
    ours = {
        (each.number, kind) for each in archs for kind in ("cubin", "ptx") if getattr(each, kind)
    }
    assert ours == theirs and len(ours) > 3


@pytest.mark.slow
def test_ptx_names_the_driver_that_it_needs(user, toolkit_of):
    declare(user.cwd, {"a.cu": RUNS_ON_LOAD})
    user.pretend_gpu("9.0", driver="550.54")  # CUDA 12.4.
    built = user("build-ex", "--arch=8.0+PTX", f"--cuda-home={toolkit_of('12.8').home}").ok()
    assert "gets only PTX, which needs driver 570" in built.err
    assert "no: on the Test GPU it needs driver 570" in user("inspect", "build/one.so").ok().out
    user("inspect", "build/one.so", "--require-arch=9.0").fails("driver 570")


@pytest.mark.slow
def test_images_that_nvcc_has_concatenated_are_each_read(user, toolkit_of):
    (user.cwd / "a.cu").write_text("__global__ void k(int* x) { *x = 1; }")
    archs = [f"-gencode=arch=compute_{n},code=sm_{n}" for n in ("80", "90a", "120")]
    user.run(toolkit_of("13.5").nvcc, "--concat", *archs, "-c", "a.cu").ok()
    assert binary.read(user.cwd / "a.o").codes == ["sm_80", "sm_90a", "sm_120"]


def test_hostile_and_damaged_files_are_refused(user, library):
    whole = library("8.0").read_bytes()
    for name, data in (("cut.so", whole[:5000]), ("text.so", b"hello"), ("empty.whl", b"")):
        (user.cwd / name).write_bytes(data)
        user("inspect", name).fails(name)
    user("inspect", "absent.so").fails("absent.so")
    for member in ("../up.so", "/root.so", "a\\..\\..\\up.so"):
        with zipfile.ZipFile(user.cwd / "bad.whl", "w") as wheel:
            wheel.writestr(zipfile.ZipInfo(member), whole)
        user("inspect", "bad.whl").fails("escapes")

    with zipfile.ZipFile(user.cwd / "bomb.whl", "w") as wheel:
        for index in range(20):
            wheel.writestr(f"{index}.so", b"")
    data = bytearray((user.cwd / "bomb.whl").read_bytes())
    for entry in re.finditer(b"PK\1\2", bytes(data)):
        struct.pack_into("<I", data, entry.start() + 24, 1 << 31)  # Its unpacked size.
    (user.cwd / "bomb.whl").write_bytes(data)
    user("inspect", "bomb.whl").fails("GiB or more", "the limit")


@pytest.mark.parametrize(
    ("name", "steps"),
    [
        ("a.so", "nvcc -arch=sm_90 -Xcompiler=-fPIC -c a.cu && nvcc -shared a.o -o a.so"),
        ("a.a", "nvcc -arch=sm_90 -c a.cu && ar rcs a.a a.o"),
        ("a.cubin", "nvcc -arch=sm_90 -cubin a.cu"),
        ("a.o", "nvcc -arch=sm_90 -rdc=true -c a.cu"),
    ],
)
def test_each_kind_of_file_and_only_code_with_a_kernel_counts(user, toolkit, name, steps):
    (user.cwd / "a.cu").write_text("__global__ void k(int* x) { *x = 1; }")
    user.run("sh", "-c", steps, PATH=f"{toolkit.home}/bin:{user.env['PATH']}").ok()
    runs_on = json.loads(user("inspect", name, "--json").ok().out)["runs_on"]
    assert (runs_on["7.5"], runs_on["9.0"]) == ("no", "yes")


def test_a_wheel_with_no_gpu_code_is_said_to_have_none(user):
    with zipfile.ZipFile(user.cwd / "a-1-py3-none-any.whl", "w") as wheel:
        wheel.writestr("a.py", "")
    user("inspect", wheel.filename, "--require-arch=9.0").fails("no GPU code")
