"""What a command gets from the build that runs it, and what a session does between commands."""

import os
import shutil
import sys

import pytest
from projects import answer, settled, shared_library
from support import needs, python_with_torch, run_session, snapshot, write
from upstreams import commit, git

MAKE_PROJECT = {
    "Makefile": """
        lib.so: k.cu
        \tnvcc -arch=sm_75 -Xcompiler=-fPIC -c k.cu -o k.o
        \tnvcc -shared k.o -o lib.so
        \t@echo "CUDA $$(nvcc --version | grep -o 'release [0-9.]*') flags=$(MAKEFLAGS) jobs=$(MAX_JOBS)"
    """,
    "k.cu": '__global__ void k() {}\nextern "C" void run() { k<<<1, 1>>>(); }\n',
}
MAKE = """
    build.run(local["make"])
    build.publish("lib.so", exports=["run"])
"""


@needs("micromamba", "make")
def test_make_gets_the_builds_toolkit_archs_and_jobs(user, toolkit_of):
    toolkit_of("12.1")
    write(user.cwd, MAKE_PROJECT)
    flags = ["--cuda-version=12.1", "--arch=8.6", "--jobs=2"]
    built = run_session(user, MAKE, *flags).ok()
    assert "release 12.1" in built.out and "-j2" in built.out and "jobs=2" in built.out
    assert built.archs == {"lib.so": ["sm_86"]} and built.compiled == ["k"]
    assert run_session(user, MAKE, *flags).ok().compiled == []
    # make itself would take the library for up to date.
    assert "release 13.0" in run_session(user, MAKE, *flags[1:]).ok().out
    assert run_session(user, MAKE, "--arch=9.0").ok().archs == {"lib.so": ["sm_90"]}


@needs("make")
def test_with_no_arch_named_a_makefile_keeps_its_own(user):
    user.pretend_gpu("9.0")
    write(user.cwd, MAKE_PROJECT)
    built = run_session(user, MAKE).ok()
    assert built.archs == {"lib.so": ["sm_75", "compute_75"]} and "-j" not in built.out


@needs("micromamba", "nvcc")
def test_paths_nvcc_is_refused_when_another_toolkit_is_asked_for(user, toolkit_of):
    toolkit_of("12.1")
    body = 'build.run(local["nvcc"]["--version"])'
    run_session(user, body, "--cuda-version=12.1").fails("--cuda-version asks for", "build.nvcc")


def test_a_command_needs_no_toolkit_unless_one_is_asked_for(user, tmp_path):
    user.hide("nvcc")
    user.env |= {"CUDA_HOME": None, "KERNSMITH_CUDA_SEARCH": "", "KERNSMITH_HOME": tmp_path / "new"}
    body = """
        unused = build.nvcc["-O3"]
        build.run(local["sh"]["-c", "echo fine; nvcc"])
    """
    failed = run_session(user, body).fails("no CUDA toolkit", "--cuda-version")
    assert "fine" in failed.out and not (tmp_path / "new/toolkits").exists()


def test_session_env_reaches_commands_and_compiles(user):
    write(user.cwd, {"a.c": "#if LEVEL != 3\n#error\n#endif\nint a;\n"})
    body = """
        build.run(local["true"])
        show = local["sh"]["-c", 'echo "level=$LEVEL gone=${GONE-unset} cc=$CC."']
        session.env.update(LEVEL="2", GONE=None, CC="mine")
        build.run(show)
        build.run(show.with_env(LEVEL="own") | local["cat"])
        del session.env["CC"]
        session.env["CFLAGS"] = "-DLEVEL=3"
        build.library("liba.so", build.gcc, "a.c")
    """
    shown = run_session(user, body, GONE="here")
    assert "level=2 gone=unset cc=mine." in shown.ok().out and "level=own" in shown.out
    assert list(shown.archs) == ["liba.so"]


def test_a_command_gets_the_builds_python_and_its_torch(user, tmp_path):
    python = python_with_torch(tmp_path / "venv", "2.11.0", "13.0", "print('that torch')")
    body = """
        build.run(build.command("python")["-c", "import torch"])
        build.run(local["sh"]["-c", "python3 -c 'import torch'"])
        build.run(build.python["-c", "import torch"])
    """
    ran = run_session(user, body, f"--python={python}").ok()
    assert ran.out.count("| that torch") == 3 and ran.report["toolchain"]["torch"] == "2.11.0"


def test_required_packages_go_into_a_virtualenv_of_the_builds(user, tmp_path):
    python = python_with_torch(tmp_path / "venv", "2.11.0", "13.0")
    before = snapshot(tmp_path / "venv")
    body = """
        build.require("six")
        build.run(build.python["-B", "-c", "import six, torch"])
    """
    run_session(user, body, f"--python={python}").ok()
    assert snapshot(tmp_path / "venv") == before


def test_invokes_own_env_and_folder_reach_a_command(user):
    tasks = """
        import invoke, kernsmith

        @invoke.task
        def mine(c):
            c.config.run.env["LEVEL"] = "2"
            with kernsmith.building(c) as build, c.cd("a folder"), c.prefix("umask 0"):
                build.library("liba.so", build.gcc, "a.c", exports="inner")
                build.run(build.command("sh")["-c", "echo $LEVEL > level"])
    """
    write(user.cwd, {"tasks.py": tasks, "a folder/a.c": "int inner;", "a.c": "int outer;"})
    assert "c.prefix('umask 0')" in user.run(sys.executable, "-m", "invoke", "mine").ok().err
    assert (user.cwd / "a folder/level").read_text() == "2\n"


@pytest.fixture
def upstream(tmp_path):
    commit(write(tmp_path / "upstream", {"VERSION": "one"}), "v1")
    commit(write(tmp_path / "upstream", {"VERSION": "two"}))
    return tmp_path / "upstream"


def test_a_session_that_fetches_and_copies_runs_dry_and_twice(user, upstream):
    body = f"""
        tree = build.fetch({upstream.as_uri()!r}, os.environ["REF"])
        shutil.copy(tree / "VERSION", build.work / "version.txt")
        (tree / "left-behind").open("x").close()
        build.copy(build.work / "version.txt")
    """
    planned = run_session(user, body, "--dry-run", REF="v1").ok()
    assert "the dry run ends here" in planned.err and planned.report["status"] == "planned"
    assert sorted(os.listdir(user.cwd)) == ["noxfile.py"]
    for ref, text in (("v1", "one"), ("v1", "one"), ("main", "two")):
        run_session(user, body, REF=ref).ok()
        assert (user.cwd / "build/version.txt").read_text() == text


def test_a_clone_of_ones_own_is_told_why_it_fails_the_second_time(user, upstream):
    body = f"build.run(build.git['clone', {str(upstream)!r}, build.work / 'clone'])"
    run_session(user, body).ok()
    run_session(user, body).fails("kept from one run to the next", "build.fetch")


def test_a_folder_or_an_archive_is_fetched_as_a_private_copy(user, upstream):
    git(upstream, "archive", "--prefix=pack-1/", "-o", user.cwd / "pack-1.tar.gz", "v1")
    write(upstream, {"VERSION": "edited"})
    body = f"""
        for source in ({str(upstream)!r}, "pack-1.tar.gz"):
            version = build.fetch(source) / "VERSION"
            print("holds", version.read_text())
            version.write_text("spoilt")
    """
    for _ in range(2):
        shown = run_session(user, body).ok().out
        assert "holds edited" in shown and "holds one" in shown
    run_session(user, body, "--dry-run").ok()
    assert (upstream / "VERSION").read_text() == "edited"
    run_session(user, "build.fetch('absent')").fails("there is no", "absent")


@pytest.mark.slow
def test_cmake_follows_a_new_archive_and_new_archs(user, tmp_path):
    def release(value):
        files = {
            "CMakeLists.txt": "cmake_minimum_required(VERSION 3.18)\nproject(k CUDA)\n"
            "add_library(k SHARED k.cu)\n",
            "k.cu": f'__global__ void k() {{}}\nextern "C" int entry() {{ return {value}; }}\n',
        }
        settled(tmp_path / "pack-1", files)
        shutil.make_archive(user.cwd / "pack-1", "gztar", tmp_path, "pack-1")

    body = """
        build.run(build.cmake["-S", build.fetch("pack-1.tar.gz"), "-B", build.work / "b", "-GNinja"])
        build.run(build.cmake["--build", build.work / "b"])
        build.publish(build.work / "b/libk.so")
    """
    release(1)
    assert run_session(user, body, "--arch=9.0").ok().archs == {"libk.so": ["sm_90"]}
    assert run_session(user, body, "--arch=9.0").ok().compiled == []
    release(2)
    run_session(user, body, "--arch=9.0").ok()
    assert answer(user, user.cwd / "build/libk.so") == 2
    assert run_session(user, body).ok().archs == {"libk.so": ["sm_75", "compute_75"]}


@pytest.mark.parametrize(
    "line",
    [
        "build.library('a.so', build.gcc, tree.glob('*.c')); build.make()",
        "import ctypes; ctypes.CDLL(tree / 'a.so')",
        "session.run('cat', tree / 'VERSION', external=True)",
    ],
)
def test_a_dry_run_doesnt_fail_for_what_it_has_skipped(user, upstream, line):
    planned = run_session(user, f"tree = build.fetch({str(upstream)!r}, 'v1')\n{line}", "--dry-run")
    assert planned.ok().report["status"] == "planned" and "dry run" in planned.err


def test_clean_leaves_a_file_that_was_published_in_its_own_place(user):
    write(user.cwd, {"include/a.h": "mine", "same/b.h": "mine", "b.h": "mine"})
    shared_library(user.cwd, "libvendor.so", "int a;")
    body = "build.copy('include/a.h', 'include/'); build.copy('same/b.h'); build.publish('libvendor.so')"
    run_session(user, body, "--output-dir=.").ok()
    user("clean").ok()
    assert all((user.cwd / name).exists() for name in ("include/a.h", "b.h", "libvendor.so"))


def test_two_files_cant_be_published_under_one_name(user):
    write(user.cwd, {"a.h": "one", "sub/a.h": "two"})
    run_session(user, "build.copy('a.h'); build.copy('sub/a.h')").fails("both", "sub/a.h")
