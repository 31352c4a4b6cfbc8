"""The command, nox and invoke hear all that the user says, and hear it alike. No compiler is needed."""

import json
import os
import sys

import pytest
from support import KERNSMITH, REPO, script, write

from kernsmith.core.settings.fields import declared
from kernsmith.core.settings.options import dashed
from kernsmith.recipes import RECIPES

NOX = [sys.executable, "-m", "nox", "--no-venv", "-f", REPO / "noxfile.py"]
INVOKE = [sys.executable, "-m", "invoke", "-r", REPO]
VALUES = {
    "root": ["tree"],
    "wheel_dir": ["output dir"],
    "arch": ["8.0", "9.0a"],
    "cuda_version": ["12.8"],
    "python": [sys.executable],
    "torch": ["2.8"],
    "cache": ["none"],
    "headers": ["full"],
    "ref": ["v1"],
    "cccl_tag": ["v2"],
    "pytorch_ref": ["v3"],
    "shard": ["2/3"],
    "bisect": ["a..b"],
    "config_setting": ["a=1", "b=two words"],
    "cmake_args": ["-DA='two words'", "-DB=2"],
}


def flags_for(name, spec, default):
    if not spec.metavar:
        return [f"--no-{dashed(name)}" if default else f"--{dashed(name)}"]
    usual = "3" if spec.metavar == "N" else name.replace("_", " ")
    return [f"--{dashed(name)}={value}" for value in VALUES.get(name, [usual])]


@pytest.mark.parametrize("build", RECIPES)
def test_every_option_means_the_same_to_the_command_nox_and_invoke(user, build):
    (user.cwd / "tree").mkdir()
    script(user.cwd / "cuda home/bin/nvcc", "echo 'release 12.8, V12.8.0'")
    kind = RECIPES[build].options
    specs = {name: spec for name, spec in declared(kind).items() if name != "report"}
    flags = [f"--report={user.report}"]
    for name, spec in specs.items():
        flags += flags_for(name, spec, getattr(kind, name))
    doors = [
        [*KERNSMITH, dashed(build), *flags],
        [*NOX, "-s", build, "--", *flags],
        [*INVOKE, dashed(build), *flags],
        [*INVOKE, dashed(build), "--", *flags],
        [*INVOKE, dashed(build), *flags[::2], "--", *flags[1::2]],
    ]
    # The options contradict each other, so each build fails, but only once they are all settled.
    first, *others, mixed = [user.run(*door).report["settings"] for door in doors]
    assert others == [first] * 3
    assert {name: mixed[name]["source"] for name in first} == {
        name: setting["source"] for name, setting in first.items()
    }
    for name in specs:
        assert first[name]["source"] in (f"--{dashed(name)}", f"--no-{dashed(name)}"), name


def test_invoke_obeys_what_follows_the_dashes(user):
    report = f"--report={user.report}"
    planned = user.run(*INVOKE, "build-ex", "--", "--arch", "9.0", "--dry-run", report).ok()
    assert (planned.setting("arch"), planned.report["status"]) == ("9.0", "planned")
    assert os.listdir(user.cwd) == []
    assert "--nonsense" in user.run(*INVOKE, "build-ex", "--", "--nonsense").err


@pytest.mark.parametrize(
    "words",
    [
        "wheel one two",
        "wheel --arch 8.9 one --dry two",
        "wheel --source one -- two",
        "wheel one -- two",
    ],
)
def test_invoke_takes_sources_as_bare_words(user, words):
    task, _, rest = words.partition(" ")
    heard = user.run(*INVOKE, task, f"--report={user.report}", "--dry-run", *rest.split())
    assert (heard.setting("source"), heard.setting("more_sources")) == ("one", ["two"])


def test_invokes_own_short_flags_dont_swallow_ours(user):
    heard = user.run(
        *INVOKE, "install", "--dry-run", f"--report={user.report}", "-e", ".", "-c", "c"
    )
    assert heard.setting("editable") == ["."]
    assert heard.setting("constraint") == [str(user.cwd / "c")]


def test_a_bare_word_adds_to_its_flag_or_is_refused(user):
    assert user("install", "--source=a", "--dry-run", "b").setting("source") == ["a", "b"]
    refused = user("xllm-kernels", "--output-dir=a", "b")
    assert refused.status == 2 and "'b' is one DIR too many" in refused.err


def test_invoke_has_doctor_and_clean(user):
    assert "build_ex" in json.loads(user.run(*INVOKE, "doctor", "--json").ok().out)["builds"]
    work = write(user.cwd / ".kernsmith/mine", {".kernsmith-work": ""})
    for words in (["clean", "--dry-run"], ["--dry", "clean"], ["clean", "mine", "--", "--dry-run"]):
        assert "would remove" in user.run(*INVOKE, *words).ok().out
    user.run(*INVOKE, "clean", "another").ok()
    assert work.exists()
    user.run(*INVOKE, "clean").ok()
    assert not work.exists()
    assert user.run(*INVOKE, "clean", "--unused-days=-1").status == 1


def session_with(user, body, *words, more=""):
    """Run a session whose body is one line."""
    head = f"import nox, kernsmith\n{more}\n@nox.session(venv_backend='none')\n"
    write(user.cwd, {"noxfile.py": f"{head}def mine(session):\n    {body}\n"})
    return user.run(sys.executable, "-m", "nox", "--", *words)


def test_a_ready_made_build_can_be_given_the_session(user):
    body = "kernsmith.build('build_ex', session, arch='8.0', jobs=3)"
    planned = session_with(user, body, "--dry-run", "--arch=9.0", f"--report={user.report}").ok()
    assert (planned.setting("arch"), planned.setting("jobs")) == ("9.0", 3)
    assert planned.report["status"] == "planned"


@pytest.mark.parametrize("body", ["kernsmith.build('build_ex')", "with kernsmith.building(): pass"])
def test_without_the_session_a_flag_for_the_build_is_refused(user, body):
    refused = session_with(user, body, "--dry-run")
    assert refused.status == 1 and "--dry-run is on nox's command line" in refused.err
    assert "Traceback" not in refused.err and not (user.cwd / ".kernsmith").exists()


@pytest.mark.parametrize("arguments", ["dry_run=True", "None, dry_run=True"])
def test_a_session_may_read_the_words_itself(user, arguments):
    words = ["--dry-run", "-k", "some test"] + ["--jobs=9"] * ("None" in arguments)
    session_with(user, f"kernsmith.build('build_ex', {arguments})", *words).ok()


@pytest.mark.parametrize(
    ("ending", "status", "reported"),
    [
        ("session.skip('not today')", 0, "skipped"),
        ("session.error('not today')", 1, "failed"),
        ("session.run('python', '-c', 'exit(\\'not today\\')')", 1, "failed"),
    ],
)
def test_noxs_own_endings_are_left_to_nox(user, ending, status, reported):
    ended = session_with(
        user, f"with kernsmith.building(session): {ending}", "--report", user.report
    )
    assert (ended.status, ended.report["status"]) == (status, reported)
    assert "not today" in ended.err and "error:" not in ended.err and "Traceback" not in ended.err


def test_a_block_that_publishes_nothing_claims_no_check(user):
    ended = session_with(user, "with kernsmith.building(session): pass").ok()
    assert "nothing was checked" in ended.out and "done and checked" not in ended.out


def test_parametrized_sessions_dont_overwrite_each_others_files(user):
    noxfile = """
        import nox, kernsmith

        @nox.session(venv_backend="none")
        @nox.parametrize("tile", ["64", "128"])
        def mine(session, tile):
            with kernsmith.building(session, output_dir=FOLDER) as build:
                (build.work / "tile.txt").write_text(tile)
                build.copy(build.work / "tile.txt")
    """
    write(user.cwd, {"noxfile.py": noxfile.replace("FOLDER", "None")})
    for _ in range(2):
        user.run(sys.executable, "-m", "nox").fails("mine(tile='64')", "output_dir=")
        assert (user.cwd / "build/tile.txt").read_text() == "64"
    write(user.cwd, {"noxfile.py": noxfile.replace("FOLDER", 'f"build/{tile}"')})
    user.run(sys.executable, "-m", "nox").ok()
    assert [(user.cwd / f"build/{n}/tile.txt").read_text() for n in (64, 128)] == ["64", "128"]


def test_session_env_sets_options_and_ends_with_its_session(user):
    noxfile = """
        import nox, kernsmith
        from plumbum import local

        def show(session):
            with kernsmith.building(session) as build:
                build.run(local["/bin/sh"]["-c", f'echo "jobs={build.options.jobs} level=$LEVEL."'])

        @nox.session(venv_backend="none")
        def first(session):
            session.env.update(MAX_JOBS="3", LEVEL="2")
            show(session)

        @nox.session(venv_backend="none")
        def second(session):
            show(session)

        @nox.session(venv_backend="none", default=False)
        def late(session):
            with kernsmith.building(session) as build:
                session.env["TORCH_CUDA_ARCH_LIST"] = "9.0"
                build.make()
    """
    write(user.cwd, {"noxfile.py": noxfile})
    shown = user.run(sys.executable, "-m", "nox").ok().out
    assert shown.index("jobs=3 level=2.") < shown.index("jobs=None level=.")
    user.run(sys.executable, "-m", "nox", "-s", "late").fails("TORCH_CUDA_ARCH_LIST", "before")


@pytest.mark.parametrize("variable", ["PARALLEL_LEVEL", "MAX_JOBS", "NVCC_THREADS"])
def test_a_count_of_zero_in_a_variable_leaves_the_choice_to_us(user, variable):
    settings = user("build-ex", "--dry-run", **{variable: "0"}).ok().report["settings"]
    assert all(settings[name]["source"].startswith("detected") for name in ("jobs", "nvcc_threads"))


def matrix_of(user, **table):
    lines = [f"{key} = {json.dumps(values)}" for key, values in table.items()]
    write(user.cwd, {"pyproject.toml": "\n".join(["[tool.kernsmith.matrix]", *lines])})


def test_our_noxfile_runs_the_matrix_of_the_project_where_it_is_started(user):
    matrix_of(user, builds=["build_ex"], cuda=["12.6"])
    (user.cwd / "deep").mkdir()
    listed = user.run(*NOX, "--list", cwd=user.cwd / "deep").ok().out
    assert "matrix(build_ex-cuda12.6)" in listed and "matrix(kernels_wheel" not in listed
    (user.cwd / "ex_engine/csrc").mkdir(parents=True)
    planned = user.run(*NOX, "-s", "matrix", "--", "--dry-run", "--report", user.report)
    assert planned.setting("root") == str(user.cwd)


@pytest.mark.parametrize(
    ("table", "cause"),
    [
        ({"builds": ["xllm_kernels"], "cuda": ["13.0"], "torch": ["2.8"]}, "built for CUDA 12.8"),
        ({}, "no possible matrix cell"),
        ({"builds": ["build_x"]}, "Did you mean 'build_ex'?"),
    ],
)
def test_a_matrix_with_no_cell_fails_and_spares_the_other_sessions(user, table, cause):
    matrix_of(user, **table)
    user.run(*NOX, "-s", "matrix").fails(cause)
    user("matrix").fails(cause)
    assert "build_ex" in user.run(*NOX, "--list").ok().out


@pytest.mark.parametrize("build", ["fastvideo_kernel", "flashinfer_wheel"])
def test_a_matrix_cell_installs_only_if_that_is_typed(user, build):
    matrix_of(user, builds=[build])
    cell = [*NOX, "-s", "matrix", "--", "--dry-run", "--report", user.report]
    assert user.run(*cell, BUILD_WHEEL="false").setting("install") is False
    assert user.run(*cell, "--install").setting("install") is True


def test_a_matrix_cell_of_install_needs_a_python_to_be_named(user):
    matrix_of(user, builds=["install"])
    user.run(*NOX, "-s", "matrix", "--", "six").fails("machine's own Python", "--python")


def test_a_task_hears_python_and_leaves_the_users_other_tasks_alone(user):
    tasks = """
        from dataclasses import dataclass
        import invoke, kernsmith

        @dataclass(frozen=True)
        class Mine(kernsmith.Options):
            fast: bool = True

        def mine(build):
            print(f"fast={build.options.fast}")

        mine = kernsmith.task(mine, options=Mine)
        clean = kernsmith.task("clean")

        @invoke.task(aliases=["style"])
        def lint(c):
            mine(c, fast=False)
    """
    write(user.cwd, {"tasks.py": tasks})

    def invoke(words):
        return user.run(sys.executable, "-m", "invoke", *words.split())

    for words in ("lint", "clean lint", "clean ./project style", "mine --fast --no-fast"):
        assert "fast=False" in invoke(words).ok().out
    assert "fast=True" in invoke("mine --no-fast --fast").ok().out
    for words in ("mine --arch", "mine --arch --fast"):
        assert "--arch needs a value" in invoke(words).err


def test_a_keyword_names_the_python_of_a_session_with_a_virtualenv(user):
    noxfile = f"""
        import nox, kernsmith

        @nox.session(venv_backend="uv")
        def mine(session):
            with kernsmith.building(session, python={sys.executable!r}) as build:
                print(f"for {{build.python}}.")
    """
    write(user.cwd, {"noxfile.py": noxfile})
    assert f"for {sys.executable}." in user.run(sys.executable, "-m", "nox").ok().out
