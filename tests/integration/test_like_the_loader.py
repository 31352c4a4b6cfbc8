"""`inspect --against` beside a real import: "will load" and "won't" must both be true."""

import itertools
import json
import subprocess
import sys
import sysconfig
import zipfile

import pytest
from projects import module, pure_wheel
from support import virtualenv, write

RUNPATHS = ["", "$ORIGIN/lib", "$ORIGIN/elsewhere"]
# The module's search path and its kind, that of the library it needs, whether it names that library
# as needed, and whether the library's own dependency is in the wheel.
LAYOUTS = list(
    itertools.product(
        RUNPATHS, ["enable", "disable"], ["", "$ORIGIN"], [True, False], [True, False]
    )
)


def link(folder, name, source, runpath, tags, *libraries):
    write(folder, {"source.c": source})
    flags = [f"-Wl,--{tags}-new-dtags", *([f"-Wl,-rpath,{runpath}"] if runpath else [])]
    include = sysconfig.get_path("include")
    command = ["gcc", "-shared", "-fPIC", f"-I{include}", "source.c", "-o", name, "-L.", *flags]
    subprocess.run([*command, *libraries], cwd=folder, check=True)
    return (folder / name).read_bytes()


def verdict_and_truth(user, python, folder, layout):
    runpath, tags, inner_runpath, is_needed, has_deep = layout
    deep = link(folder, "libdeep.so", "int deep(void) { return 1; }", "", "enable")
    calls = "int deep(void); int foo(void) { return deep(); }"
    foo = link(folder, "libfoo.so", calls, inner_runpath, "enable", "-ldeep")
    source = module("_C", "foo()", "int foo(void);")
    files = {
        "mine/__init__.py": "from . import _C",
        "mine/_C.so": link(folder, "_C.so", source, runpath, tags, *["-lfoo"] * is_needed),
        "mine/lib/libfoo.so": foo,
        **({"mine/lib/libdeep.so": deep} if has_deep else {}),
    }
    wheel = pure_wheel(folder, "mine", files=files)
    zipfile.ZipFile(wheel).extractall(folder / "site")
    judged = user("inspect", wheel, f"--against={python}", "--json")
    imported = user.run(sys.executable, "-Sc", "import mine", cwd=folder / "site")
    assert json.loads(judged.out)["loads"] == (not judged.status)
    return not judged.status, not imported.status


@pytest.mark.parametrize("step", [5, pytest.param(1, marks=pytest.mark.slow)])
def test_the_verdict_is_that_of_a_real_import(user, tmp_path, step):
    python = virtualenv(tmp_path / "venv")
    truths = set()
    for number, layout in enumerate(LAYOUTS[::step]):
        verdict, truth = verdict_and_truth(user, python, tmp_path / str(number), layout)
        assert verdict == truth, layout
        truths.add(truth)
    assert truths == {True, False}
