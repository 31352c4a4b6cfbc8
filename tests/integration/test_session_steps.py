"""A session's own libraries, extensions, programs and wheels; and the examples."""

import os
import shlex
import shutil
import sys

import pytest
from projects import answer, members, setup_project, shared_library
from support import LIBRARIES, REPO, append, release, run_session, snapshot, virtualenv, write
from upstreams import commit

from kernsmith.artifacts.binaries import binary

SOURCES = {
    "include/scale.h": "#define SCALE 3\n",
    "k.cu": '#include "scale.h"\n__global__ void k() {}\nextern "C" int gpu() { return SCALE * BASE; }\n',
    "host.c": """
        #include <math.h>
        #include "scale.h"
        int gpu(void);
        volatile double sixteen = 16;
        int entry(void) { return gpu() + BASE + HOST + sqrt(sixteen); }
    """,
    "main.c": '#include <stdio.h>\nint entry(void);\nint main(void) { printf("%d", entry()); }\n',
}
TARGETS = """
    flags = ["-shared", "-O2", "-I", "include", "-DBASE=10", "-Xcompiler", "-fPIC,-DHOST=100", "-lm"]
    build.library("lib/libboth.so", build.nvcc[flags], ["*.cu", "host.c"], exports="entry")
    build.executable("demo", build.gcc, "main.c", depends="both")
    build.library("libplain.so", build.gcc, "plain.c")
    print("made", *(path.name for path in build.make()))
"""


def test_a_scripts_flags_reach_the_stage_that_takes_them_and_only_changes_compile(user):
    write(user.cwd, SOURCES | {"plain.c": "int plain;\n"})
    built = run_session(user, TARGETS, "--arch=8.0").ok()
    assert built.archs == {"libboth.so": ["sm_80"], "demo": [], "libplain.so": []}
    assert "made libboth.so demo libplain.so" in built.out
    assert user.run(user.cwd / "build/demo").ok().out == "144"
    assert run_session(user, TARGETS, "--arch=8.0").ok().compiled == []
    write(user.cwd, {"include/scale.h": "#define SCALE 4\n"})
    assert run_session(user, TARGETS, "--arch=8.0").ok().compiled == ["host.c", "k.cu"]
    assert answer(user, user.cwd / "build/lib/libboth.so") == 154
    user("clean").ok()
    assert not [path for path in (user.cwd / "build").rglob("*") if path.is_file()]


def test_naming_nvcc_needs_no_cuda_where_no_chosen_target_does(user, tmp_path):
    write(user.cwd, SOURCES | {"plain.c": "int plain;\n"})
    user.hide("nvcc")
    user.env |= {"CUDA_HOME": None, "KERNSMITH_CUDA_SEARCH": "", "KERNSMITH_HOME": tmp_path / "new"}
    assert run_session(user, TARGETS, "--target=plain").ok().archs == {"libplain.so": []}
    assert not (tmp_path / "new/toolkits").exists()


def test_recorded_and_declared_targets_are_one_graph(user):
    table = '[tool.kernsmith.targets.demo]\nkind = "executable"\nsources = ["main.c"]\ndepends = ["one"]'
    write(user.cwd, SOURCES | {"pyproject.toml": table, "one.c": "int entry(void) { return 1; }"})
    body = """
        build.library("libone.so", build.gcc, "one.c")
        build.declared_targets()
    """
    run_session(user, body).ok()
    assert user.run(user.cwd / "build/demo").ok().out == "1"


@pytest.mark.parametrize(
    ("call", "words"),
    [
        ("'a.so', local['gcc'], 'host.c'", ["not one of the build's compilers"]),
        ("'a.so', build.gcc.with_env(A='1'), 'host.c'", ["with_env"]),
        ("'a.so', build.gcc['-o', 'b.so'], 'host.c'", ["-o b.so", "Drop it"]),
        ("'a.so', build.gcc['main.c'], 'host.c'", ["main.c", "among the sources"]),
        ("'a.so', build.gcc, 'k.cu'", ["k.cu", "build.nvcc"]),
        ("'a.so', build.gcc, 'host.c', export=['a']", ["Did you mean 'exports'?"]),
        ("'a.so', build.gcc, 'absent.c'", ["absent.c is missing"]),
        ("'a.so', build.gcc, 'host.c', flags=['-O1']", ["flags is", "in the command"]),
        ("'a.so', build.gcc['@flags'], 'host.c'", ["@flags", "in the command"]),
        ("'a.so', build.gcc, []", ["the target a.so", "no sources"]),
    ],
)
def test_a_target_that_cant_be_built_as_written_is_refused(user, call, words):
    write(user.cwd, SOURCES)
    run_session(user, f"build.library({call})").fails(*words)


@pytest.mark.parametrize(
    "flags",
    [
        "-Wl,--whole-archive libp.a -Wl,--no-whole-archive -DCALL=0",
        "-L. -Wl,-Bstatic -lp -Wl,-Bdynamic -DCALL=plug()",
        "-Wl,--no-as-needed -lm -DCALL=0",
        "p.o -DCALL=plug() -Wl,--version-script=e.map",
        "-DCALL=1 -UCALL -DCALL=2",
    ],
)
def test_a_library_is_the_one_that_the_scripts_command_makes(user, flags):
    folder = user.cwd / "sub"
    shared_library(folder, "libp.so", "int plug(void) { return 99; }")
    sources = {"p.c": "int plug(void) { return 7; }", "e.map": "{ global: entry; local: *; };"}
    write(folder, sources | {"a.c": "int plug(void);\nint entry(void) { return CALL; }"})
    script = (
        f"gcc -fPIC -c p.c && ar rc libp.a p.o && gcc -shared -fPIC a.c {shlex.join(flags.split())}"
    )
    user.run("sh", "-c", f"{script} -o plain.so", cwd=folder).ok()
    body = f"session.chdir('sub'); build.library('a.so', build.gcc[{flags.split()!r}], 'a.c')"
    run_session(user, body).ok()
    ours, plain = (binary.read(path).elf for path in (user.cwd / "build/a.so", folder / "plain.so"))
    assert (ours.exports, ours.needed, ours.runpath) == (plain.exports, plain.needed, plain.runpath)
    assert answer(user, user.cwd / "build/a.so") == answer(user, folder / "plain.so")


def test_nvccs_flags_mean_to_a_host_file_what_they_mean_to_nvcc(user):
    checks = (
        "#if B != 2 || C != 3 || !defined(CUDA_API_PER_THREAD_DEFAULT_STREAM)\n#error\n#endif\n"
    )
    write(user.cwd, {"k.cu": checks + "__global__ void k() {}\n", "h.cpp": checks})
    flags = ["-DA=1,B=2", "--default-stream", "per-thread", "-Xlinker", "-rpath /opt/x"]
    body = f"build.library('a.so', build.nvcc[{flags!r}], ['k.cu', 'h.cpp'], defines={{'C': 3}})"
    run_session(user, body).ok()
    assert list(binary.read(user.cwd / "build/a.so").elf.runpath) == ["/opt/x"]


def test_a_commands_own_archs_hold_until_the_user_names_others(user):
    write(user.cwd, {"k.cu": "__global__ void k(int* x) { *x = __reduce_add_sync(~0u, *x); }\n"})
    body = """
        build.library("a.so", build.nvcc["-arch=sm_89"], "k.cu")
        build.library("hopper.so", build.nvcc["-gencode", "arch=compute_90a,code=sm_90a"], "k.cu")
    """
    assert run_session(user, body).ok().archs == {
        "a.so": ["sm_89", "compute_89"],
        "hopper.so": ["sm_90a"],
    }
    named = run_session(user, body, "--arch=8.0,9.0").ok()
    assert named.archs == {"a.so": ["sm_80", "sm_90"], "hopper.so": ["sm_90a"]}


def test_a_second_make_leaves_the_firsts_targets_alone(user):
    write(user.cwd, {"a.c": "int entry(void) { return LEVEL; }"})
    body = """
        for level in "12":
            session.env["CFLAGS"] = f"-DLEVEL={level}"
            build.library(f"a{level}.so", build.gcc, "a.c")
            build.make()
    """
    run_session(user, body).ok()
    assert [answer(user, user.cwd / f"build/a{level}.so") for level in (1, 2)] == [1, 2]
    again = run_session(user, body).ok()
    assert again.compiled == [] and again.report["warnings"] == []


def test_a_copied_session_takes_steps_of_its_own(user, tree):
    noxfile = """
        import nox, kernsmith
        from kernsmith.recipes.ex_engine import ExOptions, build_ex
        from kernsmith.recipes.fastvideo import FastVideoOptions, fastvideo_kernel

        @nox.session(venv_backend="none")
        def engine(session):
            with kernsmith.building(session, options=ExOptions) as build:
                build.executable("tool", build.gcc, "m.c")
                build_ex(build)

        @nox.session(venv_backend="none")
        def video(session):
            with kernsmith.building(session, options=FastVideoOptions, ref="v1", arch="9.0") as build:
                build.run(build.command("true"))
                fastvideo_kernel(build)
    """
    write(tree, {"noxfile.py": noxfile, "m.c": "int main(void) { return 0; }"})
    built = user.run("nox", "-s", "engine", "--", f"--report={user.report}").ok()
    assert sorted(built.archs) == ["ex_engine.h", *LIBRARIES, "tool"]
    planned = user.run("nox", "-s", "video", "--", "--dry-run", f"--report={user.report}").ok()
    assert planned.setting("arch") == "9.0a"


def test_a_flag_for_another_compiler_than_the_sessions_is_refused(user):
    write(user.cwd, SOURCES)
    run_session(user, "build.library('a.so', build.nvcc, 'k.cu')", "--corex").fails("--corex")


def test_a_failed_check_of_the_sessions_publishes_nothing(user):
    body = """
        def check(path):
            if os.environ.get("STRICT"):
                raise kernsmith.KernsmithError(f"{path.name} is too plain", "Adorn it.")
            return ["plainness"]

        build.library("liba.so", build.gcc, "a.c")
        build.make(check=check)
    """
    write(user.cwd, {"a.c": "int a;"})
    run_session(user, body, STRICT="1").fails("too plain")
    assert not (user.cwd / "build/liba.so").exists()
    assert "plainness" in run_session(user, body).ok().report["artifacts"][0]["checks"]
    run_session(user, body, STRICT="1").fails("too plain")


def test_a_session_builds_and_installs_the_wheel_of_what_it_has_fetched(user, tmp_path):
    commit(setup_project(tmp_path / "tiny"), "v1")
    python = virtualenv(tmp_path / "venv")
    write(user.cwd, {"a.c": "int a;"})
    body = f"""
        (build.work / "source").mkdir(exist_ok=True)
        (build.work / "source/mine").touch()
        build.library("liba.so", build.gcc, "a.c")
        build.make()
        tree = build.fetch({str(tmp_path / "tiny")!r}, "v1")
        (tree / "tiny/added.py").write_text("")
        build.install(build.wheel(tree, local_version=False))
        assert (build.work / "source/mine").exists()
    """
    flags = ["--arch=8.9", f"--python={python}"]
    run_session(user, body, *flags, "--dry-run").ok()
    built = run_session(user, body, *flags).ok()
    [_, name] = built.archs
    assert name.startswith("tiny-1.0-") and built.archs[name] == ["sm_89"]
    assert "tiny/added.py" in members(user.cwd / "build" / name)
    user.run(python, "-c", "import tiny.added").ok()
    again = run_session(user, body, *flags).ok()
    assert again.compiled == [] and again.archs == built.archs and again.report["warnings"] == []


def test_the_example_session_ports_a_script(user):
    example = user.cwd / "examples/session"
    shutil.copytree(
        REPO / "examples/session", example, ignore=shutil.ignore_patterns(".*", "build")
    )
    commit(user.cwd, "v1")
    assert len((example / "noxfile.py").read_text().splitlines()) < 40

    def saxpy(*flags):
        nox = [sys.executable, "-B", "-m", "nox", "--envdir", user.cwd.parent / "nox", "--"]
        return user.run(*nox, "--arch=8.9", f"--report={user.report}", *flags, cwd=example)

    before = snapshot(user.cwd)
    planned = saxpy("--ref=v1", "--dry-run").ok()
    assert all(step in planned.out for step in (" fetch ", "kernel.cu", "saxpy.c", "saxpy.h"))
    assert snapshot(user.cwd) == before and not (example / ".kernsmith").exists()

    built = saxpy("--ref=v1").ok()
    assert built.compiled == ["kernel.cu", "saxpy.c"]
    assert built.archs == {"libsaxpy.so": ["sm_89"], "saxpy.h": []}
    assert saxpy("--ref=v1").ok().compiled == []
    append(example / "csrc/saxpy.c", "int entry(void) { return saxpy(-1, 0, 0, 0); }\n")
    commit(user.cwd, ignored=False)
    assert saxpy("--ref=main").ok().compiled == ["saxpy.c"]
    assert answer(user, example / "build/libsaxpy.so") == -1


@pytest.mark.slow
def test_the_examples_of_0_3_0_run_unchanged(user):
    shutil.copytree(release("15226cb").parent / "examples", user.cwd, dirs_exist_ok=True)
    report = f"--report={user.report}"
    session = user.run("nox", "-s", "attention", "--", report, cwd=user.cwd / "session").ok()
    assert session.archs == {"attention.so": ["sm_80", "sm_90a"]}
    assert len(user("build", "--arch=8.9", cwd=user.cwd / "targets").ok().archs) == 4
    assert list(user("wheel", "setup-py", "--arch=8.9").ok().archs.values()) == [["sm_89"]]
    assert os.listdir(user.cwd / "dist")
