"""A failed build leads with the first real error of the innermost tool, known cause or not."""

import re

import pytest
from projects import KERNEL, c_project, module, pure_wheel, setup_project, shared_library
from support import KERNSMITH, declare, virtualenv
from upstreams import UV

WHEEL = ("wheel", "mine", "--arch=8.9")
PROBE = "open('probe.c', 'w').write('#include <probed.h>'); output('cc -c probe.c')\n"


def evidence(outcome):
    """The quoted lines of the last screen."""
    outcome.fails()
    return re.findall(r"^  \| (.*)", outcome.err[outcome.err.index("error: ") :], re.M)


def runs(command):
    return f"subprocess.run({command!r}, shell=True, check=True)"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("before", "files", "first"),
    [
        (runs("make"), {"Makefile": "a:\n\tnosuchtool x\n"}, "nosuchtool: No such file"),
        (runs("make"), {"Makefile": "a:\n\t@echo the license has run out; false\n"}, "has run out"),
        (runs("make"), {"Makefile": "a: gone.txt\n"}, "No rule to make target 'gone.txt'"),
        (runs("python gen.py"), {"gen.py": "{}['key']\n"}, "KeyError: 'key'"),
        (
            runs("cmake -P s.cmake"),
            {"s.cmake": 'message(FATAL_ERROR "no good")', "x/CMakeLists.txt": ""},
            "no good",
        ),
        (
            "if os.system('cc -c bad.c'): raise RuntimeError('it broke')",
            {"bad.c": "int a = ;"},
            "bad.c:1",
        ),
        (
            "try: import ks_absent\nexcept ImportError: raise RuntimeError('see README')",
            {},
            "ks_absent",
        ),
        ("print 'old'", {}, "Missing parentheses"),
        ("raise SystemExit('Please set FOO')", {}, "Please set FOO"),
    ],
    ids=[
        "program",
        "script",
        "rule",
        "python",
        "cmake",
        "own exception",
        "chain",
        "python 2",
        "exit",
    ],
)
def test_the_innermost_tools_error_comes_first(user, before, files, first):
    c_project(user.cwd / "mine", PROBE + before, files)
    shown = evidence(user(*WHEEL))
    assert first in "\n".join(shown[:5])
    assert not any("probed.h" in line for line in shown[:1])


@pytest.mark.slow
def test_an_exception_comes_with_its_line(user):
    c_project(user.cwd / "mine", "import helper", {"helper.py": "\nversion = ''.split()[3]\n"})
    shown = evidence(user(*WHEEL))
    assert shown[0].startswith('File "helper.py", line 2') and "IndexError" in shown[2]


SWALLOWS = """
class Forgiving(build_ext):
    def run(self):
        try:
            super().run()
        except Exception as error:
            print("Going on without the extension:", error)
            self.extensions = []
build_ext = Forgiving
"""


@pytest.mark.parametrize(
    ("command", "source"),
    [
        ("wheel", "k.cu"),
        ("install", "m.c"),
        pytest.param("install -e", "k.cu", marks=pytest.mark.slow),
    ],
)
def test_an_error_that_setup_py_swallows_still_fails_the_build(user, tmp_path, command, source):
    files = {source: "int a = ;\n"}
    setup_project(user.cwd / "mine", {"mine/__init__.py": "", **files}, before=SWALLOWS)
    failed = user(
        *command.split(), "./mine", "--arch=8.9", f"--python={virtualenv(tmp_path / 'venv')}"
    )
    failed.fails("went on without it", "expected")


@pytest.mark.slow
def test_a_swallowed_error_gets_its_workaround(user):
    setup_project(
        user.cwd / "mine", {"k.cu": "#include <glm/vec2.hpp>\n" + KERNEL}, before=SWALLOWS
    )
    assert list(user(*WHEEL).ok().archs.values()) == [["sm_89"]]


@pytest.mark.slow
def test_an_optional_file_that_fails_is_a_warning(user):
    setup_project(
        user.cwd / "mine", {"extra.c": "int a = ;"}, before=PROBE + "output('cc -c extra.c')"
    )
    [warning] = [text for text in user(*WHEEL).ok().report["warnings"] if "went on" in text]
    assert "extra.c:1" in warning


def warnings(megabytes):
    return f'#warning {"w" * 400} "error: not one"\n' * (megabytes * 1300)


@pytest.mark.parametrize("way", ["wheel", "build"])
def test_one_error_among_megabytes_of_warnings_comes_first(user, way):
    # The preprocessor's messages keep their order, and are quick to make.
    source = warnings(2) + "#error the only one\n" + warnings(1)
    if way == "wheel":
        c_project(user.cwd / "mine", files={"value.h": source})
    else:
        declare(user.cwd, {"a.c": source}, kind="c-library")
    assert "the only one" in evidence(user(*(WHEEL if way == "wheel" else ["build"])))[0]


def test_a_quoted_line_of_a_megabyte_costs_no_more_than_its_length(user):
    word = "a:1: error cub::x://"  # It starts a match of several of our patterns.
    long_line = f'const char* text = "{word * (1_000_000 // len(word))}" oops;\n'
    c_project(user.cwd / "mine", files={"value.h": long_line})
    failed = user.run("prlimit", "--cpu=10", *KERNSMITH, *WHEEL)
    assert "value.h:1" in evidence(failed)[0]
    assert len(failed.err) < 20_000


@pytest.fixture
def hidden(user, tmp_path):
    """A wheel with its own libcurand, and an older one on LD_LIBRARY_PATH."""
    soname = "-Wl,-soname,libcurand.so.10"
    old = tmp_path / "old"
    shared_library(old, "libcurand.so.10", "void first(void) {}", soname)
    new = shared_library(tmp_path / "new", "libcurand.so.10", "void later(void) {}", soname)
    flags = ["-l:libcurand.so.10", "-Wl,--enable-new-dtags,-rpath,$ORIGIN/nvidia/cu13/lib"]
    source = module("uses", "later()", "void later(void);")
    uses = shared_library(tmp_path / "new", "uses.so", source, *flags)
    user.env["LD_LIBRARY_PATH"] = old
    return pure_wheel(
        tmp_path, "uses", files={"uses.so": uses, "nvidia/cu13/lib/libcurand.so.10": new}
    )


def test_a_library_that_ld_library_path_hides_is_named_and_the_fix_works(user, tmp_path, hidden):
    python = virtualenv(tmp_path / "venv")
    words = ["LD_LIBRARY_PATH", "old/libcurand.so.10", "nvidia/cu13/lib/libcurand.so.10"]
    for command in (["install", hidden, "--python"], ["inspect", hidden, "--against"]):
        assert "kernsmith wheel" not in user(*command, python).fails(*words).err
    user("install", hidden, "--python", python, LD_LIBRARY_PATH=None).ok()
    user("inspect", "--against", python).fails(*words)
    assert user.run(python, "-c", "import uses").status
    user.run(python, "-c", "import uses", LD_LIBRARY_PATH=None).ok()


@pytest.mark.slow
def test_a_hidden_library_is_named_when_a_dependencys_import_fails(user, tmp_path, hidden):
    python = virtualenv(tmp_path / "venv")
    user.run(UV, "pip", "install", "--python", python, hidden).ok()
    setup_project(user.cwd / "mine", {"mine/__init__.py": "import uses\n"}, requires=["uses"])
    user(*WHEEL, f"--python={python}").fails("out of LD_LIBRARY_PATH", "old/libcurand.so.10")
