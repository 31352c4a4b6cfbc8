"""`install` changes all of the target or none of it, and leaves it as uv would."""

import re
import signal
import subprocess
import sys

import pytest
from install_support import links
from projects import (
    c_project,
    module,
    pure_project,
    shared_library,
)
from support import (
    KERNSMITH,
    needs,
    snapshot,
    wait_until,
    write,
)
from upstreams import UV

slow = pytest.mark.slow


# The last step can be undone.


def test_a_wheel_that_wont_load_leaves_the_working_one(user, tmp_path, index, target):
    shared_library(tmp_path / "c", "libgone.so", "int gone(void) { return 1; }")
    source = module("ks_app", "gone()", "int gone(void);")
    index.wheel("ks_app", "1")
    index.wheel(
        "ks_app", "2", files={"ks_app.so": shared_library(tmp_path / "c", "m.so", source, "-lgone")}
    )
    target.uv_install("ks_app==1")
    before = snapshot(target.site)
    user("install", "-U", "ks_app").fails("libgone.so", "unchanged")
    assert snapshot(target.site) == before


@needs("unshare")
def test_a_full_disk_leaves_the_old_version(user, tmp_path, index):
    if user.run("unshare", "-rm", "mount", "-t", "tmpfs", "none", user.cwd).status:
        pytest.skip("this machine allows no private mounts")
    index.wheel("ks_app", "1")
    index.wheel("ks_app", "2", files={"ks_app/large.py": "#" * (8 << 20)})
    steps = "mkdir v; mount -t tmpfs -o size=4m none v; uv venv -q v; uv pip install -q -p v ks_app==1; "
    steps += "kernsmith install -U ks_app --python v; status=$?; ls -A v/lib/*/site-packages; exit $status"
    failed = user.run("unshare", "-rm", "sh", "-c", steps).fails("No space left", "unchanged")
    assert [name for name in failed.out.splitlines() if name.startswith(("ks_", ".k"))] == [
        "ks_app-1.dist-info",
        "ks_app.py",
    ]


def test_an_interrupt_in_the_last_check_leaves_the_old_version(user, tmp_path, index, target):
    waits = "import sys, time\nif sys.prefix.endswith('stage'): "
    waits += f"open({str(tmp_path / 'checking')!r}, 'w'); time.sleep(60)"
    index.wheel("ks_app", "1")
    index.sdist("ks_app", "2", code=waits)
    target.uv_install("ks_app==1")
    process = subprocess.Popen(
        [*KERNSMITH, "install", "-U", "ks_app"],
        cwd=user.cwd,
        env=user.environment(),
        # A shell's background job ignores Ctrl-C, and its children would too.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    wait_until((tmp_path / "checking").exists, 90)
    process.send_signal(signal.SIGINT)
    assert process.wait() != 0 and target.frozen() == ["ks-app==1"]


KILLED_AT_A_MOVE = """
import os, shutil, sys
from kernsmith.__main__ import main
moves = iter(range(int(sys.argv.pop())))
move = shutil.move
shutil.move = lambda *paths: os._exit(9) if next(moves, None) is None else move(*paths)
main()
"""


@pytest.mark.parametrize("moves", [2, 9, 15])
def test_a_change_that_was_killed_midway_is_undone(user, index, target, moves):
    for version in "12":
        index.wheel(
            "ks_app",
            version,
            files={f"ks_app/{name}.py": version for name in ("a", "b", f"v{version}")},
        )
    target.uv_install("ks_app==1")
    before = snapshot(target.site)
    assert (
        user.run(sys.executable, "-c", KILLED_AT_A_MOVE, "install", "-U", "ks_app", moves).status
        == 9
    )
    user("install", "ks_app==1").ok()
    assert snapshot(target.site) == before


def test_a_cpu_package_doesnt_overwrite_the_gpu_package(user, index, target):
    for name in ("ks_runtime", "ks_runtime_gpu"):
        index.wheel(name, files={"ks_runtime.py": f"NAME = {name!r}"})
    index.wheel("ks_app", requires=["ks_runtime"])
    target.uv_install("ks_runtime_gpu")
    user("install", "ks_app").fails("both own ks_runtime.py", "--excludes")
    write(user.cwd, {"twins.txt": "ks_runtime"})
    user("install", "ks_app", "--excludes=twins.txt").ok()
    assert target.value("ks_runtime.NAME") == "ks_runtime_gpu"


# What is in the target stays as uv would leave it.


@pytest.mark.parametrize("installer", ["uv", pytest.param("kernsmith", marks=slow)])
def test_a_package_from_a_folder_is_never_swapped_for_an_indexs(user, index, target, installer):
    index.wheel("ks_lib", "9")
    index.wheel("ks_app", requires=["ks_lib"])
    tree = pure_project(user.cwd / "lib", "ks_lib", code="V = 1")
    target.uv_install(tree) if installer == "uv" else user("install", tree).ok()
    write(tree, {"src/ks_lib.py": "V = 2"})
    user("install", "ks_app").ok()
    assert target.value("ks_lib.V") == "1"
    user("install", "ks_lib").ok()
    assert target.frozen() == ["ks-app==1.0", f"ks-lib @ {tree.as_uri()}"]


@slow
def test_an_editable_projects_new_dependency_is_installed(user, tmp_path, target):
    links(user, tmp_path).wheel("ks_dep")
    keywords = "install_requires=open('needs.txt').read().split(),"
    tree = c_project(user.cwd / "mine", files={"needs.txt": ""}, keywords=keywords)
    user("install", "-e", "mine").ok()
    write(tree, {"needs.txt": "ks_dep"})
    user("install", "-e", "mine").ok()
    assert "ks-dep==1.0" in target.frozen()


def test_scripts_bytecode_and_removals_end_as_uv_leaves_them(user, tmp_path, index):
    files = {
        "ks_a.py": "def main(): print('ran')",
        "ks_a-1.0.dist-info/entry_points.txt": "[console_scripts]\nks-a = ks_a:main",
    }
    index.wheel("ks_a", files=files)
    index.wheel("ks_b")
    user.run(UV, "venv", "--relocatable", f"--python={sys.executable}", "first").ok()
    install = "echo ks_b | kernsmith install -r - --python first"
    user.run("sh", "-c", install).ok()
    exact = ["install", "ks_a", "--exact", "--python=first"]
    for flags, word in ((["--dry-run"], "to remove"), ([], "removed")):
        assert re.search(f"ks-b 1.0 +{word}", user(*exact, *flags, UV_COMPILE_BYTECODE=1).ok().out)
    moved = (user.cwd / "first").rename(tmp_path / "moved")
    assert list(moved.rglob("ks_a.*.pyc")) and user.run(moved / "bin/ks-a").ok().out == "ran\n"


def test_uvs_setting_for_another_place_is_refused(user, index, target):
    write(user.cwd, {"uv.toml": '[pip]\ntarget = "elsewhere"'})
    user("install", "ks_a").fails("`target`")
