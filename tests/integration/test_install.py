"""kernsmith install: whole environments, the store, repairs and editable installs."""

import json
import os
import shutil
import signal
import subprocess

import pytest
from projects import KERNEL, module, pure_wheel, setup_project
from support import KERNSMITH, append, snapshot, virtualenv, wait_until, write
from upstreams import UV

from kernsmith.core.runtime.storage import sha256


@pytest.fixture
def python(user, tmp_path):
    user.env |= {"TORCH_CUDA_ARCH_LIST": "8.9", "KERNSMITH_WORK_DIR": tmp_path / "scratch"}
    user.env["VIRTUAL_ENV"] = tmp_path / "venv"
    return virtualenv(tmp_path / "venv")


def outcomes(outcome):
    return {row["name"]: row["outcome"] for row in outcome.report["results"]["packages"]}


def frozen(user, python):
    return user.run(UV, "pip", "freeze", "--python", python).ok().out.splitlines()


def sdist_of(project, folder):
    """Pack a project as an old sdist, whose dependencies only its setup.py knows."""
    write(project, {"PKG-INFO": f"Metadata-Version: 1.0\nName: {project.name}\nVersion: 1.0\n"})
    return shutil.make_archive(
        folder / f"{project.name}-1.0", "gztar", project.parent, project.name
    )


@pytest.mark.slow
def test_a_whole_file_is_installed_and_a_colleague_compiles_nothing(user, python, tmp_path):
    links = tmp_path / "links"
    pure_wheel(links, "ks_hidden")
    pure_wheel(links, "ks_plain", "2.0")
    plain = pure_wheel(links, "ks_plain", "1.0")
    sdist_of(setup_project(tmp_path / "ks_sdist", requires=["ks_hidden"]), links)
    setup_project(user.cwd / "upper", before="import lower")
    setup_project(user.cwd / "lower")
    files = {
        "all.txt": f"-f {links}\r\n-c pins.txt\r\n./upper  # needs lower\r\n-r more.txt\r\n",
        "more.txt": f"ks_sdist\nks_plain \\\n --hash=sha256:{sha256(plain)}\n./lower\nno; os_name == 'nt'",
        "pins.txt": "ks_plain<2",
    }
    write(user.cwd, files)
    store = f"--store={tmp_path / 'store'}"

    first = user("install", "-r", "all.txt", store).ok()
    built = dict.fromkeys(["upper", "lower", "ks-sdist"], "built")
    assert outcomes(first) == built | dict.fromkeys(["ks-plain", "ks-hidden"], "downloaded")
    assert "ks-sdist 1.0: it has no wheel that may be used" in first.out
    user.run(python, "-Ic", "import upper, lower, ks_sdist, ks_plain, ks_hidden").ok()
    installed = frozen(user, python)
    assert {"ks-plain==1.0", "ks-sdist==1.0", f"lower @ {user.cwd.as_uri()}/lower"} < {*installed}
    assert user("install", "-r", "all.txt", store).ok().report["steps"] == []

    shutil.copytree(user.cwd, tmp_path / "elsewhere")
    other = {"VIRTUAL_ENV": tmp_path / "other", "KERNSMITH_WORK_DIR": tmp_path / "other-work"}
    virtualenv(tmp_path / "other")
    second = user("install", "-r", "all.txt", store, cwd=tmp_path / "elsewhere", **other).ok()
    assert second.compiled == [] and list(outcomes(second).values()).count("reused") == 3
    assert str(tmp_path) not in "".join(
        path.read_text() for path in tmp_path.glob("store/*/*/*/*.json")
    )


@pytest.mark.slow
def test_one_failure_keeps_the_other_wheels_and_leaves_the_environment(user, python, tmp_path):
    user.env["KERNSMITH_STORE"] = tmp_path / "store"
    setup_project(user.cwd / "broken", {"k.cu": "#include <no_such_header.h>\n"})
    setup_project(user.cwd / "sound")
    failed = user("install", "./broken", "./sound").fails("broken can't be built", "unchanged")
    assert outcomes(failed) == {"broken": "failed", "sound": "built"}
    assert frozen(user, python) == []

    write(user.cwd, {"broken/k.cu": KERNEL})
    assert outcomes(user("install", "./broken", "./sound").ok()) == {
        "broken": "built",
        "sound": "reused",
    }


def test_a_kill_at_each_stage_leaves_the_environment_and_a_rerun_resumes(user, python, tmp_path):
    pure_wheel(tmp_path / "links", "ks_plain")
    setup_project(user.cwd / "mine")
    write(user.cwd, {"all.txt": f"-f {tmp_path}/links\nks_plain\n./mine"})
    log = tmp_path / "killed.log"
    for stage in ("Resolve and download", "Ask the backend", "Build the wheel", "Try the wheels"):
        with log.open("w") as output:
            command = [*KERNSMITH, "install", "-r", "all.txt"]
            process = subprocess.Popen(command, cwd=user.cwd, env=user.environment(), stdout=output)
        wait_until(lambda stage=stage: stage in log.read_text(), 120)
        process.send_signal(signal.SIGKILL)
        process.wait()
        assert frozen(user, python) == []
    assert user("install", "-r", "all.txt").ok().compiled == []
    user.run(python, "-Ic", "import mine, ks_plain").ok()


@pytest.mark.slow
def test_two_writers_share_a_store_and_a_damaged_entry_is_rebuilt(user, python, tmp_path):
    setup_project(user.cwd / "mine", before="os.environ.get('MINE_FAST')")
    command = ["wheel", "mine", f"--store={tmp_path}/store"]
    writers = [
        subprocess.Popen(
            [
                *KERNSMITH,
                *command,
                f"--work-dir={tmp_path}/{name}",
                f"--output-dir={tmp_path}/{name}-out",
            ],
            cwd=user.cwd,
            env=user.environment(),
        )
        for name in ("one", "two")
    ]
    assert [writer.wait() for writer in writers] == [0, 0]
    assert user(*command, UNRELATED="1").ok().report["results"]["reused"] == "store"

    wheels = list(tmp_path.glob("store/v2/*/*/*.whl"))
    for wheel in wheels:
        wheel.write_bytes(wheel.read_bytes()[:-1])
    shutil.rmtree(user.cwd / "dist")
    assert "is damaged" in user(*command).ok().text
    shutil.rmtree(user.cwd / "dist")
    assert user(*command).ok().report["results"]["reused"] == "store"
    user(*command, f"--store={tmp_path}/other").ok()
    user(*command, f"--store={tmp_path}/other").ok()
    assert len([*tmp_path.glob("other/v2/*/*/*.whl")]) == 1
    assert "reused" not in user(*command, MINE_FAST="1").ok().report["results"]
    assert "is replaced by one for sm_90" in user(*command, "--arch=9.0").ok().text
    assert len([*tmp_path.glob("store/v2/*/*/*.whl")]) == len(wheels) + 3


@pytest.mark.slow
def test_a_published_wheel_for_another_gpu_is_built_instead(user, python, tmp_path):
    links = tmp_path / "links"
    project = setup_project(tmp_path / "ks_gpu")
    user("wheel", project, "--arch=9.0", "--no-local-version", f"--output-dir={links}").ok()
    sdist_of(project, links)
    write(user.cwd, {"all.txt": f"--find-links={links}\nks_gpu"})
    taken = user("wheel", "-r", "all.txt", "--arch=9.0").ok()
    assert outcomes(taken) == {"ks-gpu": "downloaded"}
    built = user("install", "-r", "all.txt").ok()
    assert outcomes(built) == {"ks-gpu": "built"} and "no code for the GPU (8.9)" in built.out


def test_a_lock_file_is_installed_as_it_stands(user, python, tmp_path):
    pure_wheel(tmp_path / "links", "ks_plain", requires=["ks_other"])
    pure_wheel(tmp_path / "links", "ks_other")
    write(user.cwd, {"in.txt": "ks_plain"})
    user.run(UV, "pip", "compile", "in.txt", "-f", tmp_path / "links", "-o", "pylock.toml").ok()
    user("install", "-r", "pylock.toml").ok()
    assert frozen(user, python) == ["ks-other==1.0", "ks-plain==1.0"]


def test_a_second_install_does_not_seem_to_uninstall_the_first(user, python, tmp_path):
    pure_wheel(tmp_path / "links", "ks_first")
    pure_wheel(tmp_path / "links", "ks_second")
    user.env["UV_FIND_LINKS"] = tmp_path / "links"
    user("install", "ks_first").ok()
    assert "ks-first" not in user("install", "ks_second").ok().out
    assert frozen(user, python) == ["ks-first==1.0", "ks-second==1.0"]


def test_clean_calls_the_work_folder_of_an_install_by_that_name(user, python, tmp_path):
    user.env |= {"KERNSMITH_HOME": tmp_path / "home", "KERNSMITH_WORK_DIR": None}
    user("install", pure_wheel(tmp_path / "links", "ks_plain")).ok()
    assert "(install, " in user("clean", "--dry-run").ok().out


@pytest.mark.slow
def test_a_repair_for_another_gpu_keeps_the_patch_and_names_what_is_gone(user, python, tmp_path):
    setup_project(user.cwd / "mine")
    patch = "--- /dev/null\n+++ b/mine/patched.py\n@@ -0,0 +1 @@\n+pass\n"
    write(user.cwd, {"fix.patch": patch})
    user("install", "./mine", "--patch=fix.patch").ok()
    user("install", setup_project(user.cwd / "gone")).ok()
    shutil.rmtree(user.cwd / "gone")
    os.remove(user.cwd / "fix.patch")

    user.pretend_gpu("9.0")
    repair = user("install", "--repair", TORCH_CUDA_ARCH_LIST=None)
    repair.fails("gone can't be repaired", "is gone")
    assert list(repair.archs.values()) == [["sm_90a"]]
    user.run(python, "-Ic", "import mine.patched").ok()


@pytest.mark.slow
def test_an_editable_install_recompiles_one_file_and_survives_a_failure(user, python):
    project = setup_project(user.cwd / "mine", {"other.cu": KERNEL.replace("k(", "other(")})
    user("install", "-e", "mine").ok()
    assert frozen(user, python) == [f"-e {project.as_uri()}"]
    append(project / "mine/__init__.py", "print('edited')\n")
    assert user.run(python, "-Ic", "import mine").ok().out == "edited\n"

    append(project / "k.cu", "__global__ void more() {}\n")
    assert user("install", "-e", "mine").ok().compiled == ["k.cu"]
    working = snapshot(project / "mine")
    write(project, {"m.c": module("_C", "absent()", "void absent(void);")})
    user("install", "-e", "mine").fails("absent")
    assert snapshot(project / "mine") == working
    entries = json.loads((project / "compile_commands.json").read_text())
    assert [entry["file"] for entry in entries] == [
        f"{project}/{name}" for name in ("k.cu", "m.c", "other.cu")
    ]


@pytest.mark.slow
def test_an_editable_project_that_links_a_supplied_library_outlives_clean(user, python):
    calls = "#include <nvrtc.h>\nint version(int* a) { return nvrtcVersion(a, a); }\n" + KERNEL
    rpath = "os.environ['LDFLAGS'] = '-Wl,-rpath,%s/lib64' % os.environ['CUDA_HOME']"
    setup_project(user.cwd / "mine", {"k.cu": calls}, libraries=["nvrtc"], before=rpath)
    user.env["KERNSMITH_WORK_DIR"] = None
    assert "cuda-libraries" in user("install", "-e", "mine").ok().report["workarounds"]
    assert "(mine, " in user("clean", "--unused-days=0").ok().out
    user.run(python, "-Ic", "import mine", LD_LIBRARY_PATH=None).ok()


@pytest.mark.slow
def test_clean_lists_by_name_and_takes_one_project_from_any_tree(user, python, tmp_path):
    home = {"KERNSMITH_HOME": tmp_path / "home", "KERNSMITH_WORK_DIR": None}
    store = f"--store={tmp_path}/home/store"
    user("wheel", setup_project(user.cwd / "mine"), store, **home).ok()
    assert "(mine, " in user("clean", "--dry-run", **home).ok().out
    assert "Nothing to remove" in user("clean", "--unused-days=1", **home).ok().out
    assert "Nothing to remove" in user("clean", "other", **home).ok().out
    user("clean", "mine", cwd=tmp_path / "venv", **home).ok()
    assert not [*tmp_path.glob("home/work/*/wheel-*"), *tmp_path.glob("home/store/v2/*")]
