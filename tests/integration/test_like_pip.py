"""Other people's projects: kernsmith must build what `pip wheel` builds, or refuse and say why."""

import os
import shutil
import sys
import tempfile
import zipfile
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from projects import KERNEL, setup_project
from support import snapshot, write
from upstreams import commit, git

PRELUDE = """
import pathlib
def note(name, value):
    pathlib.Path(f"mine/note_{name}.py").write_text(f"value = {value!r}")
def output(command, **more):
    return subprocess.run(command, shell=True, stdout=subprocess.PIPE, text=True, **more)
"""


def empty_folder(tree):
    (tree / "generated").mkdir()
    return "pathlib.Path('generated/x').touch()"


def linked_module(tree):
    write(tree.parent, {"shared/extra.py": "shared = 1\n"})
    (tree / "mine/extra.py").symlink_to(tree.parent / "shared/extra.py")
    return ""


def file_times(tree):
    write(tree, {"helper.c": "", "helper.o": ""})
    os.utime(tree / "helper.o", (10**9, 10**9))
    return "note('stale', os.path.getmtime('helper.o') < os.path.getmtime('helper.c'))"


def file_modes(tree):
    write(tree, {"tool.sh": "#!/bin/sh\necho ran"}).joinpath("tool.sh").chmod(0o755)
    return "note('tool', output('./tool.sh').stdout)"


def cmake_litter(tree):
    write(tree, {"mine/CMakeCache.txt": ""})
    return ""


def asks_git(tree):
    return "note('git', output('git describe --tags; git rev-parse HEAD').stdout)"


def probes_on_stdin(tree):
    probe = (
        "output(os.environ.get('CC', 'cc') + ' -xc -c - -o probe.o 2>&1', input={!r}).returncode"
    )
    return f"note('probes', [{probe.format('int x;')}, {probe.format('oops')}])"


def asks_for_a_version(tree):
    command = "$CUDA_HOME/bin/nvcc .c -Xcompiler -dumpversion 2>/dev/null"
    return f"note('version', output({command!r}).stdout)"


def no_output_flag(tree):
    write(tree, {"plain.c": "int plain;\n"})
    return "note('plain', output('${CC:-cc} -c plain.c && ls plain.o').stdout)"


def runs_what_it_compiles(tree):
    write(tree, {"gen.cpp": '#include <cstdio>\nint main() { std::puts("made"); }\n'})
    command = "${CXX:-c++} -c gen.cpp -o gen.o && ${CXX:-c++} gen.o -o gen && ./gen"
    return f"note('made', output({command!r}, check=True).stdout)"


def makes_ptx(tree):
    return "note('ptx', output('$CUDA_HOME/bin/nvcc -ptx k.cu -o k.ptx').returncode)"


HABITS = [
    *(empty_folder, linked_module, file_times, file_modes, cmake_litter, asks_git),
    *(probes_on_stdin, asks_for_a_version, no_output_flag, runs_what_it_compiles, makes_ptx),
]


def python_files(wheel):
    with zipfile.ZipFile(wheel) as packed:
        names = [name for name in packed.namelist() if ".dist-info" not in name and name[-1] != "/"]
        return {name: name.endswith(".py") and packed.read(name) for name in names}


def assert_as_pip_builds(user, habits):
    folder = Path(tempfile.mkdtemp(dir=user.cwd))
    tree = setup_project(folder / "mine")
    code = "\n".join([PRELUDE, *(habit(tree) for habit in habits), ""])
    setup_project(tree, before=code)
    commit(tree, "v1")
    before = snapshot(tree)
    ours = user("wheel", tree, "--arch=8.0,8.9", f"--output-dir={folder}/ours").ok()

    assert snapshot(tree) == before
    pip = [sys.executable, "-m", "pip", "wheel", "--no-deps", "--no-build-isolation"]
    user.run(*pip, "-w", folder / "pip", tree).ok()
    assert python_files(ours.report["artifacts"][0]["path"]) == python_files(*folder.glob("pip/*"))


def test_a_project_with_every_habit(user):
    assert_as_pip_builds(user, HABITS)


@pytest.mark.slow
@settings(
    derandomize=True,
    max_examples=int(os.environ.get("KERNSMITH_TEST_PROJECTS", "200")),
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
@given(st.lists(st.sampled_from(HABITS), unique=True))
def test_projects_with_random_habits(user, habits):
    assert_as_pip_builds(user, habits)


def test_no_link_leads_a_write_out_and_a_deleted_folder_is_missed(user):
    code = "open('link', 'w').write('rewritten')\nassert os.path.isdir('needed'), 'it is gone'"
    tree = setup_project(user.cwd / "mine", {"own.txt": "mine", "needed/x": ""}, before=code)
    (tree / "link").symlink_to(tree / "own.txt")
    user("wheel", tree, "--arch=8.9", "--check").ok()
    assert (tree / "own.txt").read_text() == "mine"
    shutil.rmtree(tree / "needed")
    user("wheel", tree, "--arch=8.9", "--check").fails("it is gone")


def test_a_named_git_url_with_a_short_hash_and_a_subdirectory(user):
    setup_project(user.cwd / "repo/mine", {"k.cu": '#include "../shared.h"\n'})
    write(user.cwd, {"repo/shared.h": KERNEL})
    commit(user.cwd / "repo")
    short = git(user.cwd / "repo", "rev-parse", "--short", "HEAD")
    url = f"mine @ git+{user.cwd.as_uri()}/repo@{short}#subdirectory=mine"
    user("wheel", url, "--arch=8.9", "--check").ok()


@pytest.mark.parametrize(
    ("files", "source", "words"),
    [
        ({"requirements.txt": "six"}, "requirements.txt", "pass it with -r"),
        ({"x-1.zip": "not a zip"}, "x-1.zip", "is damaged"),
        ({"p/pyproject.toml": "build-system = 1"}, "p", "build-system"),
        ({"p/setup.py": "raise ValueError('my own words')"}, "p", "my own words"),
        ({}, "six==1.16.0", "is pure Python"),
    ],
)
def test_a_source_that_will_not_do_is_refused_with_its_cause(user, files, source, words):
    write(user.cwd, files)
    user("wheel", source, "--arch=8.9").fails(words)


def test_a_private_index_is_not_passed_over_for_the_default(user):
    index = f'[[index]]\nurl = "{user.cwd.as_uri()}/private"\n'
    setup_project(user.cwd / "private/six/six", {"PKG-INFO": "Name: six\nVersion: 1.0\n"})
    shutil.make_archive(user.cwd / "private/six/six-1.0", "gztar", user.cwd / "private/six", "six")
    write(user.cwd, {"uv.toml": index, "private/six/index.html": '<a href="six-1.0.tar.gz">x</a>'})
    assert "six-1.0.tar.gz" in user("wheel", "six", "--arch=8.9", "--check").ok().out


MESON = """
project('mine', 'c')
nvcc = [find_program('nvcc'), '-Xcompiler=-fPIC', '-c', '@INPUT@', '-o', '@OUTPUT@']
kernel = custom_target('k', input: 'k.cu', output: 'k.o', command: nvcc)
python = import('python').find_installation(pure: false)
python.extension_module('_C', 'm.c', kernel, install: true, subdir: 'mine',
                        link_args: ['-LHOME/lib64', '-lcudart_static', '-lstdc++'])
"""
HATCH = """
import os, subprocess
from hatchling.builders.hooks.plugin.interface import BuildHookInterface
class Hook(BuildHookInterface):
    def initialize(self, version, data):
        subprocess.run("nvcc -shared -Xcompiler=-fPIC k.cu -o mine/libk.so".split(), check=True)
        data.update(infer_tag=True, pure_python=False, artifacts=["mine/libk.so"])
"""


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["meson-python mesonpy", "hatchling hatchling.build"])
def test_other_backends(user, toolkit, backend):
    package, module = backend.split()
    config = f'[build-system]\nrequires = ["{package}"]\nbuild-backend = "{module}"\n'
    config += '[project]\nname = "mine"\nversion = "1"\n[tool.hatch.build.hooks.custom]\n'
    files = {"pyproject.toml": config, "hatch_build.py": HATCH, "mine/__init__.py": ""}
    tree = setup_project(
        user.cwd / "mine", files | {"meson.build": MESON.replace("HOME", str(toolkit.home))}
    )
    (tree / "setup.py").unlink()
    assert list(user("wheel", tree, "--arch=8.9").ok().archs.values()) == [["sm_89"]]
