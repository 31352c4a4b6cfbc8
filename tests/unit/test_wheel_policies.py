"""The rules of a wheel's build that need no compiler: its archs, its inputs and its excuses."""

import pytest
from support import write

from kernsmith.artifacts.verify import imports
from kernsmith.builds.reuse import variables
from kernsmith.builds.reuse.record import InputKind
from kernsmith.builds.wheels import provenance
from kernsmith.builds.wheels.project import Project
from kernsmith.compile.failures import FailedCommands
from kernsmith.compile.launcher.command import CompilerCommand
from kernsmith.compile.launcher.protocol import JournalEntry
from kernsmith.compile.launcher.rewrite import set_archs
from kernsmith.compile.launcher_setup import requested_arch
from kernsmith.compile.tracing import Program, Trace
from kernsmith.core import arch
from kernsmith.core.settings.projects import ProjectConfig
from kernsmith.sources.base import WorkingCopy
from kernsmith.toolchain.python import target_versions


@pytest.mark.parametrize(
    ("own", "wanted", "codes"),
    [
        ("sm_70 sm_75", "8.9", "sm_89"),
        ("sm_70", "8.0;12.0+PTX", "sm_80 sm_120 compute_120"),
        ("sm_90a", "8.9", "sm_90a"),  # It may use Hopper's own instructions.
        ("sm_90a sm_100a", "10.0", "sm_100a"),
        ("sm_80 sm_90a", "9.0+PTX", "sm_90a compute_80"),  # PTX with a suffix runs on no later GPU.
    ],
)
def test_a_projects_archs_give_way_unless_they_are_for_one_gpu(own, wanted, codes):
    flags = [f"-gencode=arch=compute_{code[3:]},code={code}" for code in own.split()]
    archs = [requested_arch(each) for each in arch.parse(wanted)]
    argv, _ = set_archs(CompilerCommand(["nvcc", "-c", "k.cu", *flags]), archs)
    assert [word.partition(",code=")[2] for word in argv[3:]] == codes.split()


def variables_of(*programs, tree="/nowhere"):
    inputs = variables.read_by(programs, str(tree))
    return {each.subject for each in inputs if each.kind == InputKind.VARIABLE}


def test_make_depends_on_the_variables_that_its_makefile_names(tmp_path):
    write(tmp_path, {"Makefile": "ifdef FAST\nall:\n\tcc $(MY_FLAGS) -j$(MAX_JOBS)\nendif"})
    names = variables_of(Program("/usr/bin/make", read={str(tmp_path / "Makefile")}))
    assert {"FAST", "MY_FLAGS", "CFLAGS"} <= names
    assert "MAX_JOBS" not in names


def test_ci_is_an_input_only_if_the_project_itself_reads_it(tmp_path):
    script = tmp_path / "setup.py"
    python = Program("/usr/bin/python3", read={str(script)}, python_variables={"CI", "MINE"})
    script.write_text("import os; os.getenv('MINE')")
    assert variables_of(python, tree=tmp_path) & {"CI", "MINE"} == {"MINE"}
    script.write_text("import os; os.getenv('CI')")
    assert "CI" in variables_of(python, tree=tmp_path)


def test_a_large_file_is_copied_if_it_was_read_or_if_nobody_can_tell(tmp_path):
    copy = WorkingCopy(tmp_path, tmp_path, sparse={"data.bin", "weights.bin"})
    programs = [
        Program("/usr/bin/cat", read={str(tmp_path / "data.bin")}),
        Program("/usr/bin/git", read={str(tmp_path / "weights.bin")}),
    ]
    assert copy.sparse_among(Trace(programs, 0, tmp_path, "").opened_files([])) == ["data.bin"]
    assert len(copy.sparse_among(Trace([], 0, tmp_path, "").opened_files([]))) == 2


def compiled(source, status, *, is_own=True):
    names = {"sources": [source], "output": f"{source}.o", "stem": "", "cwd": "/"}
    return JournalEntry(verb="compile", argv=["cc"], status=status, is_own=is_own, **names)


def test_only_an_own_file_that_never_compiles_counts_as_a_swallowed_error():
    journal = [
        compiled("probe.c", 1, is_own=False),
        compiled("retried.c", 1),
        compiled("retried.c", 0),
    ]
    assert FailedCommands(journal).swallowed() is None
    error = FailedCommands([*journal, compiled("k.cu", 1)]).swallowed()
    assert error.message.startswith("k.cu doesn't compile")


@pytest.mark.parametrize(
    ("script", "packed", "is_meant"),
    [
        ("setup()", [], True),
        ("setup(ext_modules=[CUDAExtension()])", [], False),  # It has fallen back to pure Python.
        ("setup(ext_modules=[CUDAExtension()])", ["mine/k.cu"], True),
    ],
)
def test_a_pure_wheel_is_meant_if_it_ships_its_kernels_or_declares_no_extension(
    tmp_path, script, packed, is_meant
):
    project = Project.read(write(tmp_path, {"setup.py": script, "k.cu": ""}))
    assert provenance.compiles_at_run_time(project, ProjectConfig(), packed) == is_meant


def test_the_advice_for_a_cpu_build_names_the_projects_switch_and_not_its_paths(tmp_path):
    script = "os.getenv('WITH_CUDA'); os.getenv('CUDA_HOME'); os.getenv('NO_CUDA')"
    advice = provenance.how_to_turn_on(Project.read(write(tmp_path, {"setup.py": script})))
    assert advice.startswith("Its setup.py reads WITH_CUDA:")


def test_an_import_that_only_lacked_a_dependency_is_tried_again_in_the_whole_environment():
    reasons = {"a": "it needs yaml", "b": "it needs a GPU", "c": "it needs host from its host"}
    unchecked = [imports.excused(module, reason) for module, reason in reasons.items()]
    assert imports.excused_for_good(unchecked) == ["b", "c"]


def test_a_build_gets_the_targets_own_version_where_its_bounds_allow_that(tmp_path):
    installed = ("numpy-2.1.0", "cython-0.29.0", "setuptools-60.0")
    write(tmp_path, {f"{name}.dist-info/METADATA": "" for name in installed})
    needs = ["numpy>=1.20", "cython>=3", "setuptools"]
    assert target_versions.pins(needs, [str(tmp_path)]) == ["numpy==2.1.0"]
