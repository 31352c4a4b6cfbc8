"""Which error calls for which workaround, and when the loop of attempts ends.

tests/integration/test_workarounds.py and test_old_projects.py show that each one mends a real build.
"""

import re
from dataclasses import dataclass, replace
from pathlib import Path
from types import SimpleNamespace

import pytest
from support import REPO, write

from kernsmith.builds.workarounds import attempts, older_cuda
from kernsmith.builds.workarounds.attempts import AttemptFailed, StartAgain
from kernsmith.builds.workarounds.base import Failure, Workaround
from kernsmith.builds.workarounds.registry import WORKAROUNDS
from kernsmith.compile.launcher import source_fixes
from kernsmith.core.arch import Version
from kernsmith.core.runtime.runner import quiet_runner

# A Python that can import nothing.
BARE_PYTHON = SimpleNamespace(version=Version(3, 11), executable=Path("/bin/false"))
NO_FILE = "k.cu:1:10: fatal error: {}: No such file or directory"


def called_for(error, **more):
    usual = {"all_errors": error, "cuda": Version(13, 0), "python": BARE_PYTHON}
    failure = Failure(error=error, **usual | more)
    return [each.name for kind in WORKAROUNDS for each in kind.matches(failure)]


@pytest.mark.parametrize(
    ("error", "name"),
    [
        (NO_FILE.format("curand_kernel.h"), "cuda-libraries"),
        ("/usr/bin/ld: cannot find -lcublasLt: No such file or directory", "cuda-libraries"),
        ("/usr/bin/ld: cannot find -lcuda: No such file or directory", "driver-stub"),
        (NO_FILE.format("Eigen/Dense"), "header-packages"),
        ("Could NOT find BLAS (missing: BLAS_LIBRARIES)", "header-packages"),
        ('meson.build:4:7: ERROR: Dependency "openblas" not found', "header-packages"),
        ("ld: _C.so: hidden symbol `_Z1kIfEvPT_' isn't defined", "template-stubs"),
        ('k.cu(5): error: namespace "cub" has no member "Max"', "older-cccl"),
        (NO_FILE.format("nvToolsExt.h"), "old-nvtx"),
        ("ld: b.o:(.bss+0x0): multiple definition of `count'", "common-variables"),
        ("pybind11/cast.h:446:36: error: invalid use of type 'PyFrameObject'", "newer-pybind11"),
        ("ModuleNotFoundError: No module named 'pkg_resources'", "older-setuptools"),
        ("error in old setup command: use_2to3 is invalid.", "older-setuptools"),
        ("ModuleNotFoundError: No module named 'yaml'", "undeclared-packages"),
        ("Compatibility with CMake < 3.5 has been removed from CMake.", "older-cmake"),
        ("old.pyx:3:4: undeclared name not builtin: long", "older-cython"),
    ],
)
def test_an_error_calls_for_its_workaround_and_no_other(error, name):
    assert called_for(error) == [name]


@pytest.mark.parametrize(
    "error",
    [
        'k.cu(3): error: expected a ";"',
        NO_FILE.format("mine.h"),
        "ModuleNotFoundError: No module named 'cv2'",  # It has rival packages.
        "/usr/bin/ld: cannot find -lcudamine",
    ],
)
def test_the_projects_own_mistake_calls_for_none(error):
    assert called_for(error) == []


def test_use_2to3_gets_no_old_setuptools_where_that_cant_run():
    python = SimpleNamespace(version=Version(3, 12), executable=Path("/bin/false"))
    assert called_for("use_2to3 is invalid.", python=python) == []


def test_a_cap_is_dropped_only_if_torch_is_why_it_cant_be_met():
    capped = {"build_requires": ["setuptools<60"]}
    assert called_for("No solution found: torch depends on setuptools>=77", **capped) == [
        "tool-caps"
    ]
    assert called_for("No solution found: there is no version of setuptools", **capped) == []


def test_our_answers_about_the_gpu_are_blamed_only_if_they_can_be_the_cause():
    asked = {"asked-about-gpu"}
    assert called_for("KeyError: 89", notes=asked) == ["no-gpu-answers"]
    assert called_for("error: x", notes=asked, compile_failed=True) == []
    assert called_for("error: x", notes={*asked, "made-up-gpu"}, compile_failed=True) != []


def test_an_authors_toolkit_is_replaced_only_if_the_error_concerns_cuda(tmp_path):
    write(tmp_path, {"Makefile": "NVCC = /usr/local/cuda-9.2/bin/nvcc"})
    missing = "make: /usr/local/cuda-9.2/bin/nvcc: No such file or directory"
    assert called_for(missing, tree=tmp_path) == ["toolkit-folder"]
    assert called_for("make: *** No rule to make target 'a.o'", tree=tmp_path) == []


def test_what_cuda_13_has_removed_needs_cuda_12_only_under_13():
    error = 'k.cu(9): error: class "cudaDeviceProp" has no member "clockRate"'
    failure = Failure(error=error, cuda=Version(13, 0))
    assert "CUDA 13 has changed" in older_cuda.why_needed(failure)
    assert not older_cuda.why_needed(replace(failure, cuda=Version(12, 8)))


@pytest.mark.parametrize(
    ("error", "has_torch", "tags"),
    [
        ('k.cu(2): error: identifier "uint32_t" is undefined', False, ["standard-headers:cstdint"]),
        ('k.cu(4): error: namespace "thrust" has no member "sort"', False, ["thrust-headers:sort"]),
        (NO_FILE.format("THC/THC.h"), True, ["torch-1-names"]),
        ('k.cu(7): error: identifier "CHECK_EQ" is undefined', True, ["torch-1-names:checks"]),
        ('k.cu(7): error: identifier "CHECK_EQ" is undefined', False, []),
        ('error: identifier "cudaThreadSynchronize" is undefined', False, ["renamed-cuda-calls"]),
        ('k.cu(3): error: "nvtx3::scoped_range" is ambiguous', False, ["own-nvtx"]),
        ("error: #error Thrust requires at least C++17.", False, ["cxx-standard:17"]),
        ("error: #error Thrust requires at least C++17.", True, []),  # torch sets the standard.
        ("a.c:3:9: error: unused variable 'x' [-Werror=unused-variable]", False, ["no-werror"]),
        ("a.c:3:9: warning: 'uint32_t' is undefined", False, []),
    ],
)
def test_a_failed_compile_gets_the_flags_for_its_error(tmp_path, error, has_torch, tags):
    (tmp_path / "log").write_text(error + "\n")
    assert list(source_fixes.for_failure(str(tmp_path / "log"), has_torch=has_torch)) == tags


def test_the_manual_lists_each_workaround():
    listed = re.findall(r"(?m)^\| `([\w-]+)` \|", (REPO / "docs/workarounds.md").read_text())
    names = {kind.name for kind in WORKAROUNDS} | {tag.split(":")[0] for tag in source_fixes.FIXES}
    assert names <= set(listed)


@dataclass(frozen=True)
class Sure(Workaround):
    """Answers the error that is its own name."""

    name = "sure"

    @classmethod
    def matches(cls, failure):
        if cls.name in failure.error.split():
            yield cls()

    def apply(self, setup):
        pass

    def sentence(self):
        return "It helps."


class Guess(Sure):
    name = "guess"
    is_guess = True


class Afresh(Sure):
    name = "afresh"
    starts_afresh = True


def attempts_at(*outcomes):
    """Run the loop. Each outcome is an error's text, an exception, or None for a success.

    Return the names in force at each attempt, the error that is left, and those that are reported.
    """
    runner = quiet_runner()
    in_force, seen, pending = [], [], list(outcomes)

    def attempt():
        seen.append([each.name for each in in_force])
        outcome = pending.pop(0)
        if isinstance(outcome, str):
            raise AttemptFailed([Failure(error=outcome)])
        if outcome:
            raise outcome

    left = None
    try:
        attempts.run(runner, attempt, [Guess, Afresh, Sure], in_force)
    except AttemptFailed as failed:
        left = failed.failures[0].error
    return seen, left, list(runner.report.workarounds)


def test_a_workaround_is_tried_once():
    assert attempts_at("sure", "sure again") == ([[], ["sure"]], "sure again", ["sure"])


def test_a_guess_waits_until_nothing_sure_fits():
    seen, left, _ = attempts_at("guess sure", "guess sure", None)
    assert seen == [[], ["sure"], ["sure", "guess"]] and left is None


def test_a_guess_that_gets_no_further_is_withdrawn_and_the_first_error_stands():
    assert attempts_at("guess", "another error") == ([[], ["guess"]], "guess", [])


def test_another_toolkit_drops_the_earlier_workarounds_and_they_may_come_back():
    seen, _, _ = attempts_at("sure", "afresh", "sure", None)
    assert seen == [[], ["sure"], ["afresh"], ["afresh", "sure"]]


def test_starting_again_adds_no_workaround():
    assert attempts_at(StartAgain(), None) == ([[], []], None, [])
