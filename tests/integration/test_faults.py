"""Whatever stops a build, nothing is left running, nothing is half-written, and it resumes."""

import contextlib
import os
import random
import shutil
import signal
import subprocess
import sys
import time

import psutil
import pytest
from support import (
    KERNSMITH,
    LIBRARIES,
    append,
    declare,
    ex_tree,
    needs,
    nox_session,
    script,
    snapshot,
    wait_until,
    write,
)


def start(user, *arguments):
    return subprocess.Popen(
        [*KERNSMITH, "build-ex", *arguments],
        cwd=user.cwd,
        env=user.environment(TEST_MARK=user.cwd),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )


def survivors(user):
    found = []
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            if process.environ().get("TEST_MARK") == str(user.cwd):
                found.append(process.cmdline())
    return found


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_compiler_that_ignores_signals_is_still_stopped(user, tree, wrap_nvcc, number):
    wrap_nvcc(f"trap '' INT TERM HUP; touch {tree}/started; sleep 600")
    build = start(user, f"--report={user.report}")
    wait_until((tree / "started").exists)
    build.send_signal(number)
    assert build.wait() == (-9 if number == signal.SIGKILL else 130)
    wait_until(lambda: not survivors(user))
    assert number == signal.SIGKILL or '"interrupted"' in user.report.read_text()


@pytest.mark.slow
def test_twenty_kills_at_random_moments_each_leave_a_build_that_resumes(user, tree):
    out, header = tree / "ex_engine/build", tree / "ex_engine/include/ex_engine.h"
    clean = []
    for scale in (2, 3):
        shutil.rmtree(tree / ".kernsmith", ignore_errors=True)
        header.write_text(f"#define SCALE {scale}\n")
        began = time.monotonic()
        user("build-ex").ok()
        duration = time.monotonic() - began
        clean.append(snapshot(out))
    assert clean[0] != clean[1]

    chance, cut_short = random.Random(0), 0
    for attempt in range(60):
        header.write_text(f"#define SCALE {2 + attempt % 2}\n")
        if chance.random() < 0.5:
            shutil.rmtree(tree / ".kernsmith")
        build, began = start(user), time.monotonic()
        try:
            build.wait(chance.uniform(0, duration))
            duration = time.monotonic() - began  # Too late: follow the machine's load.
        except subprocess.TimeoutExpired:
            kill = chance.choice([os.kill, os.killpg])
            kill(build.pid, chance.choice([signal.SIGINT, signal.SIGTERM, signal.SIGKILL]))
        build.communicate()
        cut_short += build.returncode != 0
        wait_until(lambda: not survivors(user))
        for name in LIBRARIES:
            assert (out / name).read_bytes() in (clean[0][name], clean[1][name])
        user("build-ex").ok()
        assert snapshot(out) == clean[attempt % 2]
        if cut_short == 20:
            break
    assert cut_short == 20


def test_two_builds_take_turns(user, tree, wrap_nvcc):
    wrap_nvcc(f"touch {tree}/started; until [ -e {tree}/go ]; do sleep 0.05; done")
    first = start(user)
    wait_until((tree / "started").exists)
    second = start(user)
    assert "Waiting for another build_ex build" in second.stdout.readline()
    (tree / "go").touch()
    assert "Nothing to compile" in second.communicate()[0]
    assert first.wait() == second.returncode == 0


@pytest.mark.parametrize("death", ["exit 137", "kill -9 $$"])
def test_a_compiler_killed_for_memory_is_retried_with_fewer_jobs(user, tree, wrap_nvcc, death):
    wrap_nvcc(f'[ "$MAX_JOBS" -le "$FITS" ] || {death}')
    user("build-ex", "--jobs=2", FITS=0).fails("probably for lack of memory")
    built = user("build-ex", "--jobs=4", FITS=1).ok()
    assert [step["argv"][-1] for step in built.report["steps"] if step["name"] == "Compile"] == [
        "4",
        "2",
        "1",
    ]
    assert "probably for lack of memory" in built.err


def test_a_broken_launcher_is_named(user, tree):
    user.put_on_path("ccache", "echo 'unknown option' >&2; exit 1")
    user("build-ex", "--cache=ccache").fails("ccache doesn't work with", "--cache none")


@pytest.fixture
def in_mount_namespace(user):
    """Run shell code where it may mount what it likes, unseen by the rest of the machine."""
    if user.run("unshare", "-rm", "mount", "-t", "tmpfs", "none", user.cwd).status:
        pytest.skip("this machine allows no private mounts")
    return lambda code: user.run("unshare", "-rm", "sh", "-c", code)


@needs("unshare")
@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="it takes two cores")
@pytest.mark.parametrize(
    ("cap_mib", "peak_mib", "at_once"), [(1500, 1, [1, 2]), (2100, 1100, [2, 1])]
)
@pytest.mark.slow
def test_measured_peaks_take_the_place_of_the_guess(
    user, in_mount_namespace, tmp_path, cap_mib, peak_mib, at_once
):
    """The guess is 1 GiB for each compiler."""
    hold = f"{sys.executable} -Sc 'import time; a = b\"1\" * ({peak_mib} << 20); time.sleep(1)'"
    counted = f'case "$*" in *" -c "*) echo in >> log; {hold}; echo out >> log ;; esac'
    user.env["CC"] = script(tmp_path / "cc", f'{counted}; exec gcc "$@"')
    write(tmp_path, {"meminfo": f"MemTotal: {cap_mib << 10} kB"})
    build = f"mount --bind {tmp_path}/meminfo /proc/meminfo && kernsmith build --offline"
    for number, wanted in enumerate(at_once):
        files = {f"{name}.c": f"int {name}{number};" for name in "ab"}
        write(declare(user.cwd, files, kind="c-library"), {"log": ""})
        in_mount_namespace(build).ok()
        assert (user.cwd / "log").read_text().split()[:2].count("in") == wanted


@needs("unshare")
@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ("cat /dev/zero > out/filler 2>&-", "No space left"),
        ("mount -o remount,ro out", "read-only"),
    ],
)
def test_a_full_or_read_only_output_keeps_the_old_artifacts(
    user, tree, in_mount_namespace, fault, words
):
    user("build-ex").ok()
    write(tree, {"ex_engine/include/ex_engine.h": "#define SCALE 9\n", "out/.keep": ""})
    in_mount_namespace(
        f"mount -t tmpfs -o size=4m none out; cp ex_engine/build/* out; {fault}; "
        "kernsmith build-ex --output-dir out; status=$?; cp -r out after; exit $status"
    ).fails(words)
    (tree / "after/filler").unlink(missing_ok=True)
    assert snapshot(tree / "after") == snapshot(tree / "ex_engine/build")


@needs("unshare")
def test_too_little_disk_is_found_before_compiling(user, tree, in_mount_namespace):
    small = "mkdir w; mount -t tmpfs -o size=1m none w; kernsmith build-ex --work-dir w"
    in_mount_namespace(small).fails("GiB free", "--work-dir")


@needs("unshare")
def test_a_disk_that_fills_during_a_compile_is_named(user, in_mount_namespace):
    declare(user.cwd, {"a.c": "char large[90 << 20] = {1};"}, kind="c-library")
    small = "mkdir w; mount -t tmpfs -o size=60m none w; kernsmith build --work-dir w"
    in_mount_namespace(small).fails("No space left")


@needs("ccache")
def test_a_root_with_a_dollar_sign_goes_through_ccache(user):
    root = declare(user.cwd / "$UNSET", {"a.c": "int a;"}, kind="c-library")
    assert user("build", cwd=root).ok().report["cache"]["misses"] == 1


@pytest.mark.parametrize("name", ["a b", 'it\'s "so"', "$HOME:é,[1]#;"])
@pytest.mark.slow
def test_awkward_roots_work(user, name):
    root = ex_tree(user.cwd / name)
    user("build-ex", cwd=root).ok()
    append(root / "ex_engine/include/ex_engine.h", "\n")
    assert len(user("build-ex", cwd=root).ok().compiled) == 1


def test_awkward_source_paths_work_or_are_refused_by_name(user):
    declare(
        user.cwd, {"a b:é/k.cu": '#include "h i.h"\n', "a b:é/h i.h": "", "c$'d/x.c": "int x;\n"}
    )
    user("build-ex").ok()
    assert user("build-ex").ok().compiled == []
    declare(user.cwd, {"a$b/k.cu": ""})
    user("build-ex").fails("nvcc can't take a path with '$'", "a$b/k.cu")
    user("build-ex", cwd=ex_tree(user.cwd / "a`b")).fails("'`'")


def test_huge_output_that_is_not_utf_8_passes_through(user, wrap_nvcc):
    declare(user.cwd, {"a.cu": "oops\n"})
    wrap_nvcc(
        "printf 'caf\\351 \\377\\n'; yes 'a line of chatter' | head -c 30000000; echo the-end"
    )
    assert "caf\ufffd" in user("build-ex").fails("oops").out
    log = (user.cwd / ".kernsmith/build_ex/build.log").read_bytes()
    assert len(log) > 30_000_000 and b"the-end" in log


@pytest.mark.parametrize("door", ["kernsmith", "nox"])
def test_a_token_in_a_url_reaches_no_log(user, tmp_path, door):
    nox = nox_session("flashinfer_wheel", tmp_path / "nox")
    flags = ["--ref=v1", "--work-dir=w", f"--report={user.report}"]
    failed = user.run(
        *(nox if door == "nox" else [*KERNSMITH, "flashinfer-wheel"]),
        *flags,
        FLASHINFER_GIT_REPO=f"file://me:s3cr3t@localhost{tmp_path}/none.git",
    ).fails("can't be reached")
    stored = b"".join(snapshot(user.cwd / "w").values()) + user.report.read_bytes()
    assert "s3cr3t" not in failed.text and b"s3cr3t" not in stored and b"***@localhost" in stored


def test_clean_removes_only_what_kernsmith_made(user, tree):
    write(tree, {"ex_engine/build/mine.so": "", "build/notes": "", ".kernsmith/mine/notes": ""})
    before = snapshot(tree)
    user("build-ex").ok()
    (tree / "ex_engine/build/ex_factor_0.so").write_text("edited")
    copy = shutil.copytree(tree, tree.with_name("copy"), symlinks=True)
    built = snapshot(tree)
    user("clean", cwd=copy).ok()
    assert "would remove" in user("clean", "--dry-run").ok().out and snapshot(tree) == built
    assert "kept" in user("clean").ok().out
    assert snapshot(tree) == before | {"ex_engine/build/ex_factor_0.so": b"edited"}


def test_someone_elses_folder_is_not_taken_for_work(user, tree):
    write(tree, {"w/build_ex/venv/precious": ""})
    user("build-ex", "--work-dir=w").fails("didn't make")
    assert (tree / "w/build_ex/venv/precious").exists()


def test_text_that_the_locale_cannot_hold_is_an_error_with_a_fix(user):
    declare(user.cwd, {"a.c": "int a;\n"}, kind="c-library", more='defines = ["NAME=café"]')
    user("build", LC_ALL="C", PYTHONUTF8=0, PYTHONCOERCECLOCALE=0).fails("PYTHONUTF8=1")
    user("build", LC_ALL="C", PYTHONUTF8=1).ok()
