"""pip is the oracle: on a generated project, before and after an edit, the two wheels must agree."""

import os
import random
import shutil
import sys

import pytest
from projects import KERNEL, members, module, unpacked
from support import snapshot, write
from upstreams import commit, git

# It puts in the wheel all that a build can see of its tree, and what git says of it.
SETUP = """
import hashlib, os, pathlib, subprocess
from setuptools import Extension, find_packages, setup

def output(command):
    return subprocess.run(command, shell=True, capture_output=True, text=True).stdout

def describe(path):
    if os.path.isfile(path):
        content = hashlib.sha1(pathlib.Path(path).read_bytes()).hexdigest()
        return os.path.islink(path), oct(os.stat(path).st_mode), content
    return os.path.islink(path), os.path.isdir(path)

if os.path.lexists("stamp"):
    pathlib.Path("stamp").write_text("written through a link")
seen = {}
for folder, folders, files in os.walk("data", followlinks=True):
    seen |= {f"{folder}/{name}": describe(f"{folder}/{name}") for name in folders + files}
seen["git"] = output("git describe --tags --dirty; git rev-parse HEAD; git ls-files")
seen["ignored"] = output("git check-ignore mine/local.py")
pathlib.Path("mine/seen.py").write_text(repr(sorted(seen.items())))

if os.path.isdir("generated"):
    pathlib.Path("generated/made.h").write_text("#define MADE 100")
    pathlib.Path("mine/made.py").write_text("made = 1")
if not os.path.exists("helper.o") or os.path.getmtime("helper.o") < os.path.getmtime("helper.c"):
    subprocess.run("${CC:-cc} -fPIC -c helper.c", shell=True, check=True)
cuda = {}
if os.path.exists("k.cu"):
    subprocess.run("$CUDA_HOME/bin/nvcc -Xcompiler=-fPIC -c k.cu", shell=True, check=True)
    cuda = dict(libraries=["cudart_static", "stdc++"], library_dirs=[os.environ["CUDA_HOME"] + "/lib64"])

objects = ["helper.o", *(["k.o"] if cuda else [])]
setup(name="mine", version=output("git describe --tags --abbrev=0").strip("v\\n") or "0.1",
      packages=find_packages(include=["mine*"]), package_data={"": ["*.txt"]},
      ext_modules=[Extension("mine._C", ["m.c"], extra_objects=objects, **cuda)])
"""
ENTRY = """
    #include "value.h"
    #if __has_include("generated/made.h")
    #include "generated/made.h"
    #else
    #define MADE 0
    #endif
    int helper(void);
    int entry(void) { return helper() + VALUE + MADE; }
"""
BEHAVIOUR = "import ctypes, mine._C as c; print(ctypes.CDLL(c.__file__).entry())"


def helper(value):
    return {"helper.c": f"int helper(void) {{ return {value}; }}\n"}


def add_link(dice, tree, place):
    """Make a link of any kind to a file, a folder or nothing, in the tree or beside it."""
    targets = ["mine/value.h", "mine/mine/first", "shared/extra.py", "shared/package", "nowhere"]
    target = tree.parent / dice.choice(targets)
    place.unlink(missing_ok=True)
    place.symlink_to(dice.choice([target, os.path.relpath(target, place.parent)]))


def generate(dice, user, tree):
    files = {"setup.py": SETUP, "m.c": module("_C", declare=ENTRY), "value.h": "#define VALUE 1\n"}
    files |= {"mine/__init__.py": "", "mine/first/__init__.py": "", "data/0": "", **helper(10)}
    write(tree, files)
    write(tree.parent, {"shared/extra.py": "extra = 1\n", "shared/package/__init__.py": ""})
    optional = {"k.cu": KERNEL} if dice.random() < 0.1 else {}
    for name in (
        "mine/local.py",
        "mine/first/CMakeCache.txt",
        "mine/first/a b.txt",
        "data/build/x",
    ):
        optional |= {name: "local = 1\n"} if dice.random() < 0.5 else {}
    write(tree, optional)
    for name in dice.sample(["generated", "data/empty", "data/dist", "data/a/b"], 2):
        (tree / name).mkdir(parents=True)
    for name in dice.sample(["data/one", "data/two", "data/three"], dice.randrange(4)):
        add_link(dice, tree, tree / name)
    for name in dice.sample(["extra.py", "package"], dice.randrange(3)):
        target = dice.choice([tree.parent, "../.."])
        (tree / "mine" / name).symlink_to(f"{target}/shared/{name}")
    (tree / "data/0").chmod(dice.choice([0o644, 0o755, 0o444, 0o600]))
    if dice.random() < 0.5:
        write(tree, {"own.txt": "the user's"})
        (tree / "stamp").symlink_to(dice.choice([tree / "own.txt", "own.txt"]))
    if dice.random() < 0.7:
        write(tree, {".gitignore": dice.choice(["", "local.py\n", "*.o\ndata/\n"])})
        commit(tree, dice.choice([None, "v1.2.0"]), ignored=False)
    if dice.random() < 0.5:  # An object from the user's own make, which may be out of date.
        user.run("cc", "-fPIC", "-c", "helper.c", cwd=tree).ok()
        write(tree, helper(20))
        os.utime(tree / dice.choice(["helper.o", "helper.c"]), (10**9, 10**9))


def edit(dice, tree):
    edits = [
        lambda: write(tree, {"value.h": "#define VALUE 2\n"}),
        lambda: write(tree, helper(30)),
        lambda: write(tree, {"mine/second/__init__.py": ""}),
        lambda: write(tree.parent, {"shared/extra.py": "extra = 2\n", "shared/package/b.py": ""}),
        lambda: shutil.rmtree(tree / "generated", ignore_errors=True),
        lambda: (tree / "generated").mkdir(exist_ok=True),
        lambda: (tree / "mine/local.py").unlink(missing_ok=True),
        lambda: (tree / "data/0").chmod(0o700),
        lambda: add_link(dice, tree, tree / "data/one"),
        lambda: (tree / ".git").exists() and commit(tree, "v2.0", ignored=False),
        lambda: (tree / ".git").exists() and git(tree, "tag", "-a", "-m.", "v3.0"),
    ]
    for change in dice.sample(edits, dice.randrange(1, 3)):
        change()


def wheel_by_pip(user, tree):
    """pip writes in the tree, so it gets a copy, in the same place."""
    home = tree.parent
    kept = home.rename(home.with_name("kept"))
    user.run("cp", "-a", kept, home).ok()
    shutil.rmtree(user.cwd / "pip", ignore_errors=True)
    pip = [sys.executable, "-m", "pip", "wheel", "--no-deps", "--no-build-isolation"]
    user.run(*pip, "--wheel-dir=pip", tree).ok()
    shutil.rmtree(home)
    kept.rename(home)
    return next(user.cwd.glob("pip/*.whl"))


def contents(user, wheel):
    files = {name: name.endswith(".so") or data for name, data in members(wheel).items()}
    site = unpacked(wheel, user.cwd / "site")
    return wheel.name, files, user.run(sys.executable, "-Sc", BEHAVIOUR, cwd=site).ok().out


def assert_as_pip_builds(user, tree):
    before = snapshot(tree.parent)
    ours = user("wheel", tree, "--arch=8.9", "--no-local-version", "--work-dir=work").wheel
    assert snapshot(tree.parent) == before
    assert contents(user, ours) == contents(user, wheel_by_pip(user, tree))


@pytest.mark.parametrize(
    "seed", [pytest.param(seed, marks=[pytest.mark.slow] * (seed > 1)) for seed in range(200)]
)
def test_a_generated_project_gets_pips_wheel(user, tmp_path, seed):
    dice = random.Random(seed)
    tree = tmp_path / "home/mine"
    generate(dice, user, tree)
    assert_as_pip_builds(user, tree)
    edit(dice, tree)
    assert_as_pip_builds(user, tree)
