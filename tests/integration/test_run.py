"""`kernsmith run`: any command gets the toolkit, and is otherwise left alone."""

import os
import shlex
import signal
import subprocess
import sys

import pytest
from projects import KERNEL
from support import KERNSMITH, needs, python_with_torch, snapshot, wait_until, write

from kernsmith.artifacts.binaries import binary

MAKEFILE = """\
all: a.o b.o
%.o: %.cu
\tnvcc -arch=sm_35 -c $< -o $@
"""


@pytest.fixture
def bare(user, toolkit):
    """A machine with no nvcc on PATH. The toolkit lies where kernsmith looks, and no JIT does."""
    user.hide("nvcc")
    user.env |= {"CUDA_HOME": None, "KERNSMITH_CUDA_SEARCH": toolkit.home}
    return user


def run(user, *words, **variables):
    outcome = user.run(*KERNSMITH, "run", *words, **variables)
    assert "kernsmith/cli" not in outcome.err, outcome.err
    return outcome


def real_compiles(user):
    counts = dict(line.split() for line in user.run("ccache", "--print-stats").out.splitlines())
    return int(counts["cache_miss"])


@needs("ccache")
def test_make_gets_nvcc_the_archs_the_cache_and_the_fixes(bare):
    write(
        bare.cwd, {"Makefile": MAKEFILE, "a.cu": KERNEL, "b.cu": KERNEL + "float most = FLT_MAX;\n"}
    )
    assert bare.run("make").status
    assert "standard-headers" in run(bare, "--arch=8.9", "--", "make").ok().err
    assert binary.read(bare.cwd / "a.o").codes == ["sm_89"]
    assert sorted(snapshot(bare.cwd)) == ["Makefile", "a.cu", "a.o", "b.cu", "b.o"]
    run(bare, "--arch=8.9", "--", "make", "-B").ok()
    assert real_compiles(bare) == 2


LOAD = """
    import torch.utils.cpp_extension as builder
    print("answer", builder.load("mine", ["k.cu"], with_cuda=True).answer())
"""
EXTENSION = """
    #include <Python.h>
    #include <ATen/cuda/CUDAContext.h>
    __global__ void k(cublasStatus_t* x) { *x = CUBLAS_STATUS_SUCCESS; }
    static PyObject* answer(PyObject*, PyObject*) { return PyLong_FromLong(42); }
    static PyMethodDef methods[] = {{"answer", answer, METH_NOARGS}, {}};
    static PyModuleDef module = {PyModuleDef_HEAD_INIT, "mine", nullptr, -1, methods};
    PyMODINIT_FUNC PyInit_mine() { return PyModule_Create(&module); }
"""


@needs("ccache")
def test_load_compiles_once_whatever_its_folder(bare, tmp_path):
    write(bare.cwd, {"train.py": LOAD, "k.cu": EXTENSION})

    def load(folder, *flags, cwd=None):
        command = [*flags, "--", sys.executable, "train.py"]
        assert run(bare, *command, TORCH_EXTENSIONS_DIR=tmp_path / folder).ok().out == "answer 42\n"
        return (tmp_path / folder / "mine/k.cuda.o").stat().st_mtime_ns

    assert load("first") == load("first", "--jobs=1")
    load("another/deeper")
    assert real_compiles(bare) == 1


def test_input_output_and_the_exit_status_pass_through(user):
    command = [
        *KERNSMITH,
        "run",
        "--",
        "sh",
        "-c",
        'cat; echo "$@"; echo mine >&2; exit 7',
        "-",
        "--arch",
        "--",
    ]
    done = subprocess.run(
        command, input=b"\xff\0in", env=user.environment(), cwd=user.cwd, capture_output=True
    )
    assert (done.returncode, done.stdout) == (7, b"\xff\0in--arch --\n")
    assert done.stderr.endswith(b"mine\n")
    assert run(user, "no-such-program").status == 127
    run(user, "--arch=8.9").fails("no command")
    run(user, "--torch=2.8", "--", "true").fails("--torch")


def test_the_program_gets_its_signals_and_sees_the_real_gpu(user):
    user.pretend_gpu("8.6")
    shown = "grep SigIgn /proc/self/status; nvidia-smi; echo $LC_CTYPE $$"
    with subprocess.Popen(
        [*KERNSMITH, "run", "sh", "-c", f"{shown}; exec sleep 60"],
        env=user.environment(LANG="C", LC_ALL=None, LC_CTYPE=None),
        cwd=user.cwd,
        stdout=subprocess.PIPE,
        text=True,
    ) as program:
        lines = [program.stdout.readline() for _ in range(3)]
        program.terminate()
    assert program.returncode == -signal.SIGTERM
    assert "".join(lines[:2]) == "".join(user.run("sh", "-c", shown).out.splitlines(True)[:2])
    assert lines[2] == f"{program.pid}\n"


def test_runs_at_once_share_one_budget_and_wait_for_no_ones_end(user, tmp_path):
    log = f"echo + >>{tmp_path}/log; sleep 1; echo - >>{tmp_path}/log"
    user.env["CC"] = tmp_path / "cc"
    write(tmp_path, {"cc": f'#!/bin/sh\ncase "$*" in *.o*) {log};; esac\nexec gcc "$@"\n'})
    (tmp_path / "cc").chmod(0o755)
    write(user.cwd, {f"{number}.c": f"int x{number};" for number in range(3)})
    flags = ["run", "--jobs=1", "--cache=none"]
    together = "touch {0}.ready; until [ $(ls *.ready | wc -l) = 3 ]; do sleep 0.1; done"
    script = together + "; cc -c {0}.c -o {0}.o && cat"  # Each goes on until its input ends.
    programs = [
        subprocess.Popen(
            [*KERNSMITH, *flags, f"--arch={arch}", "--", "sh", "-c", script.format(number)],
            env=user.environment(),
            cwd=user.cwd,
            stdin=subprocess.PIPE,
        )
        for number, arch in enumerate(["8.0", "8.0", "8.9"])
    ]
    try:
        wait_until(lambda: len(list(user.cwd.glob("*.o"))) == 3, 90)
    finally:
        for program in programs:
            program.communicate()
    assert (tmp_path / "log").read_text().split() == ["+", "-"] * 3


def test_the_toolkit_suits_the_commands_own_torch(bare, toolkit_of, tmp_path):
    toolkit_of("12.8")
    python = python_with_torch(tmp_path / "venv", "2.8.0+cu128", "12.8")
    asks = "import os; os.system('$CUDA_HOME/bin/nvcc --version && ninja --version')"
    assert "release 12.8" in run(bare, python, "-c", asks).ok().out
    named = run(bare, "--cuda-version=13.0", "--", python, "-c", asks).ok()
    assert "release 13.0" in named.out and "can't load" in named.err


def test_a_probe_gets_the_true_answer_and_a_run_may_hold_another(user):
    probe = "echo 'static int unused;' > p.c; cc -Wall -Werror -c p.c"
    assert run(user, "sh", "-c", probe).status == 1
    write(user.cwd, {"k.cu": KERNEL})
    run(user, "--arch=8.0", "--", *KERNSMITH, "run", "--arch=8.9", "--", "nvcc", "-c", "k.cu").ok()
    assert binary.read(user.cwd / "k.o").codes == ["sm_89"]
    shown = ["sh", "-c", "echo $CUDA_HOME $CC $PATH; nvcc -arch=sm_90 -c k.cu"]
    assert run(user, *KERNSMITH, "run", *shown).ok().out == run(user, *shown).ok().out
    assert "sm_90" in binary.read(user.cwd / "k.o").codes


def test_a_compiler_whose_path_was_kept_takes_this_runs_archs(user):
    write(user.cwd, {"k.cu": KERNEL})
    kept = run(user, "--arch=8.9", "--", "sh", "-c", "command -v nvcc").ok().out.strip()
    run(user, "--arch=9.0", "--", kept, "-c", "k.cu").ok()
    assert binary.read(user.cwd / "k.o").codes == ["sm_90"]


def test_a_depfile_that_is_no_plain_file_is_written_to_and_not_replaced(user):
    write(user.cwd, {"x.c": "int x;", "real.d": ""})
    (user.cwd / "link.d").symlink_to("real.d")
    os.mkfifo(user.cwd / "pipe.d")
    script = "cat pipe.d & for name in pipe.d link.d -; do cc -c x.c -MD -MF $name; done"
    assert run(user, "timeout", "60", "sh", "-c", script).ok().out.count("x.o: x.c") == 2
    assert (user.cwd / "link.d").is_symlink() and "x.c" in (user.cwd / "real.d").read_text()
    assert (user.cwd / "pipe.d").is_fifo() and not (user.cwd / "-").exists()


def test_a_plain_script_runs_with_no_stderr_and_its_tools_are_not_cleaned_away(user):
    clean = shlex.join([*map(str, KERNSMITH), "clean", "--toolkits", "no-such-project"])
    write(user.cwd, {"script": f"{clean} 2>&1; exit 7"})
    (user.cwd / "script").chmod(0o755)
    done = user.run("sh", "-c", '"$@" 2>&-', "-", *KERNSMITH, "run", "./script")
    assert done.status == 7 and "Nothing was removed" in done.out
    run(user, "--", "").fails("no command")


def test_a_dry_run_prints_the_variables_and_changes_nothing(user, tmp_path):
    planned = run(user, "--dry-run", "--arch=8.9", "--", "touch", "made").ok()
    assert planned.out.startswith("env ") and "TORCH_CUDA_ARCH_LIST=8.9" in planned.out
    assert not os.listdir(user.cwd) and not (tmp_path / "kernsmith-home/run").exists()
