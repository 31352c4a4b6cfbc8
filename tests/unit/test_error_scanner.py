"""Which lines of a build's output are its first real error."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kernsmith.core.runtime.error_scanner import ErrorScanner

PROBE = "p.c:1:10: fatal error: probed.h: No such file or directory\ncompilation terminated.\n"
TRACEBACK = 'Traceback (most recent call last):\n  File "{}", line 3, in <module>\n    work()\n{}\n'
CALLED = TRACEBACK.format(
    "<string>", "subprocess.CalledProcessError: Command 'make' returned non-zero"
)
MAKE = "make: *** [Makefile:2: a] Error 1\n"
CYTHON = (
    "Error compiling Cython file:\n-----\nx = long\n    ^\n-----\n\nold.pyx:1:4: undeclared name\n"
)


def first_error(output):
    evidence = ErrorScanner()
    for line in output.splitlines(keepends=True):
        evidence.feed(line)
    evidence.disregard([PROBE])
    return evidence.first_error or evidence.tail.splitlines()


@pytest.mark.parametrize(
    ("output", "first"),
    [
        ("make: swig: No such file or directory\n" + MAKE + CALLED, "make: swig"),
        ("the licence has run out\n" + MAKE + CALLED, "the licence"),
        ("make: *** No rule to make target 'a'.  Stop.\n" + CALLED, "make: *** No rule"),
        (TRACEBACK.format("gen.py", "KeyError: 'k'") + CALLED, 'File "gen.py"'),
        (CYTHON + TRACEBACK.format("<string>", "Cython.CompileError: old.pyx"), "old.pyx:1:4"),
        (
            "CMake Error at a:1 (message):\n  no\n" + TRACEBACK.format("a", "RuntimeError: x"),
            "CMake Error",
        ),
        ("../meson.build:5:2: ERROR: Dependency not found\n", "../meson.build"),
        ("Please set FOO\n", "Please set FOO"),
        ('    4 |   puts("error: not one");\na.f:9: Error: the one\n' + MAKE, "a.f:9"),
    ],
)
def test_the_innermost_tools_words_come_before_a_probes_and_a_wrappers(output, first):
    assert first_error(PROBE + output)[0].startswith(first)


def test_a_command_that_looks_like_a_probe_counts_if_the_build_ends_on_it():
    assert "probed.h" in first_error(PROBE + CALLED)[0]


@settings(derandomize=True, max_examples=100, deadline=None)
@given(
    st.lists(st.sampled_from([PROBE, CALLED, MAKE, CYTHON, "FAILED: a\n"]) | st.text(), max_size=60)
)
def test_any_output_gives_a_few_short_lines(parts):
    evidence = ErrorScanner()
    for part in parts:
        evidence.feed(part + "\n")
    assert len(evidence.first_error) < 40 and all(len(line) < 1100 for line in evidence.first_error)
