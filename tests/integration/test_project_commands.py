"""A project may call its compilers in any form. Each must mean what it does without kernsmith."""

import random
import sys

import pytest
from projects import KERNEL, noted, setup_project
from support import write

from kernsmith.artifacts.binaries import binary
from kernsmith.compile.launcher.command import CompilerCommand
from kernsmith.compile.launcher.protocol import LauncherSettings
from kernsmith.compile.launcher.rewrite import rewrite
from kernsmith.compile.launcher_setup import requested_arch
from kernsmith.core import arch

slow = pytest.mark.slow


def build(user, archs="8.9", **env):
    return user("wheel", "mine", f"--arch={archs}", **env)


def codes(outcome):
    [held] = outcome.ok().archs.values()
    return held


def gencode(*names):
    return [f"-gencode=arch=compute_{name},code=sm_{name}" for name in names]


@slow
@pytest.mark.parametrize("command", ["$CC -c own.c", "nvcc -c own.cu", "nvcc -c own.cu -o=own.o"])
def test_a_header_is_watched_however_the_output_is_named(user, tmp_path, command):
    source = f'#include "{tmp_path}/value.h"\nconst char* own = VALUE;\n'
    code = f"output({command!r}, check=True)\nnote('old', b'an old' in open('own.o', 'rb').read())"
    tree = setup_project(user.cwd / "mine", before=code)
    write(tree, {"own.c": source, "own.cu": source})
    for value in ("an old", "a new"):
        write(tmp_path, {"value.h": f'#define VALUE "{value}"'})
        assert noted(build(user).wheel, "old") == (value == "an old")


@slow
def test_two_probes_that_differ_only_on_stdin_each_get_their_own_answer(user):
    probe = "output('$CC -xc -c - -o probe.o 2>&1', input=text).returncode"
    setup_project(
        user.cwd / "mine", before=f"note('probes', [{probe} for text in ('int x;', '?')])"
    )
    assert noted(build(user).wheel, "probes") == [0, 1]


@slow
def test_a_step_that_makes_ptx_alone_works_with_two_archs(user):
    setup_project(user.cwd / "mine", before="output('nvcc -ptx k.cu -o k.ptx', check=True)")
    assert codes(build(user, "8.0,8.9")) == ["sm_80", "sm_89"]


@slow
def test_a_question_about_the_version_and_a_program_that_the_build_runs_get_real_results(user):
    code = "note('version', output('nvcc .c -Xcompiler -dumpversion 2>/dev/null').stdout)\n"
    code += "note('made', output('$CXX -c gen.cpp && $CXX gen.o -o gen && ./gen').stdout)"
    files = {"gen.cpp": '#include <cstdio>\nint main() { std::puts("made"); }\n'}
    setup_project(user.cwd / "mine", files, before=code)
    wheel = build(user).wheel
    assert noted(wheel, "version")[0].isdigit() and noted(wheel, "made") == "made\n"


@slow
@pytest.mark.parametrize("flags", ["-arch=sm_80 -dlto", "-gencode=arch=compute_80,code=lto_80"])
def test_link_time_optimization_stays(user, flags):
    code = f"output('nvcc {flags} -dc k.cu -o lto.o', check=True)"
    setup_project(user.cwd / "mine", before=code)
    steps = build(user).ok().report["steps"]
    argv = next(step["argv"] for step in steps if step["name"] == "compile lto.o")
    assert "--generate-code=arch=compute_89,code=lto_89" in argv


@slow
def test_a_file_for_two_families_keeps_each_that_serves_a_wanted_gpu(user):
    setup_project(user.cwd / "mine", flags=gencode("100f", "120f"))
    assert codes(build(user, "10.3;12.0")) == ["sm_100f", "sm_120f"]


@slow
def test_ptx_never_gets_a_suffix_from_the_project(user):
    setup_project(user.cwd / "mine", flags=gencode("80", "90a"))
    assert sorted(codes(build(user, "9.0+PTX"))) == ["compute_80", "sm_90a"]


@slow
def test_pytorch_nvcc_leads_to_the_launcher(user, toolkit):
    code = "output('$PYTORCH_NVCC -arch=sm_75 -c k.cu -o own.o', check=True)"
    kernel = f"#if __CUDA_ARCH__ == 750\n#error the hard-coded arch has stayed\n#endif\n{KERNEL}"
    setup_project(user.cwd / "mine", {"k.cu": kernel}, before=code)
    assert "own" in build(user, PYTORCH_NVCC=toolkit.nvcc).ok().compiled


@pytest.mark.parametrize(
    "afterwards",
    ["os.remove('made.h')", pytest.param("open('made.h', 'w').write('#error')", marks=slow)],
)
def test_a_header_that_the_build_makes_and_then_spoils_is_compiled_once(user, afterwards):
    code = f"open('made.h', 'w').close()\nimport atexit\natexit.register(lambda: {afterwards})"
    setup_project(user.cwd / "mine", {"k.cu": f'#include "made.h"\n{KERNEL}'}, before=code)
    built = build(user)
    assert codes(built) == ["sm_89"]
    assert built.out.count(" files] k.cu in ") == 1


ASKS_TORCH = "from torch.utils.cpp_extension import _get_cuda_arch_flags\n_get_cuda_arch_flags()"


@slow
def test_a_family_arch_with_torchs_builder_keeps_its_suffix(user):
    setup_project(user.cwd / "mine", before=ASKS_TORCH)
    assert codes(user("wheel", "mine", "--arch=12.0f", f"--python={sys.executable}")) == ["sm_120f"]


ARCH_FLAGS = [
    *("", "-arch=sm_80", "-arch sm_90a", "--gpu-architecture=compute_80 --gpu-code=sm_86"),
    *("-arch=all-major", "-gencode arch=compute_75,code=[sm_75,compute_75]", "-arch=compute_89"),
    *(" ".join(gencode(*names)) for names in [("80", "90a"), ("100f", "120f"), ("90a", "100a")]),
]
WANTED = ["8.9", "8.0;9.0a", "9.0+PTX", "10.3;12.0", "10.0;10.0f"]
FORMS = [
    "-c k.cu",
    "k.cu --compile -o=k.o",
    "-dc k.cu --output-file k.o",
    "-x cu -c -MMD k.cu -t 2",
]
HOST_FORMS = ["-c k.c", "-ok.o k.c -c -MMD", "-xc k.c --compile --output=k.o -MD -MFk.d -g -I ."]


def rewritten(argv, archs):
    settings = LauncherSettings(aliases={}, cxx="g++", torch_standard="", nvcc_flags=[])
    settings.archs = [requested_arch(target) for target in arch.parse(archs)]
    return rewrite(CompilerCommand(argv), settings)[0]


QUICK_SEEDS = (0, 18)  # The second has -arch=sm_90a, which implies PTX for later GPUs.
SEEDS = [pytest.param(seed, marks=() if seed in QUICK_SEEDS else slow) for seed in range(40)]


@pytest.mark.parametrize("seed", SEEDS)
def test_nvcc_takes_a_rewritten_command_and_it_serves_the_same_gpus(user, toolkit, seed):
    dice = random.Random(seed)
    write(user.cwd, {"k.cu": KERNEL})
    argv = [str(toolkit.nvcc), *dice.choice(ARCH_FLAGS).split(), *dice.choice(FORMS).split()]
    archs = dice.choice(WANTED)
    gpus = [target.number for target in arch.parse(archs)]

    def served(argv):
        (user.cwd / "k.o").unlink(missing_ok=True)
        user.run(*argv).ok()
        return {gpu for gpu in gpus if binary.read(user.cwd / "k.o").runs_on(gpu) == "yes"}

    command = rewritten(argv, archs)
    assert command.output == "k.o" and served(argv) <= served(command.argv)


@pytest.mark.parametrize("form", HOST_FORMS)
def test_gcc_makes_the_same_object_from_a_rewritten_command(user, form):
    write(user.cwd, {"k.c": "int k;\n"})
    user.run("gcc", *form.split(), "-gno-record-gcc-switches").ok()
    original = (user.cwd / "k.o").rename(user.cwd / "original.o")
    command = rewritten(["gcc", *form.split(), "-gno-record-gcc-switches"], "8.9")
    user.run(*command.argv).ok()
    assert (user.cwd / command.output).read_bytes() == original.read_bytes()
