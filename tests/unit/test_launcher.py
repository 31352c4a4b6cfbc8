"""What the launcher does to a command, and when it lets one start."""

import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kernsmith.compile.launcher import command, rewrite, slots
from kernsmith.compile.launcher.command import CompilerCommand
from kernsmith.compile.launcher.survey import Survey
from kernsmith.compile.launcher_setup import wanted_arch
from kernsmith.core.arch import Arch
from kernsmith.core.compilers import parse_search_path

seeded = settings(derandomize=True, max_examples=150, deadline=None, database=None)
OURS = ["--generate-code=arch=compute_89,code=sm_89"]
SPELLINGS = ["-arch=sm_{0}", "-arch sm_{0}", "-gencode arch=compute_{0},code=sm_{0}"]
THEIRS = st.builds(str.format, st.sampled_from(SPELLINGS), st.sampled_from([70, 80, 90, 120]))
OTHER = st.from_regex(r"-D[A-Z]=\w{1,3}|\w+\.cu", fullmatch=True)


@seeded
@given(st.lists(THEIRS | OTHER))
def test_any_spelling_of_archs_gives_way_and_the_rest_stays(parts):
    rest = [part for part in parts if not part.startswith(("-arch", "-gencode"))]
    argv = ["nvcc", *(word for part in parts for word in part.split(" "))]
    rewritten, _ = rewrite.set_archs(CompilerCommand(argv), [wanted_arch(Arch(89))])
    assert rewritten == ["nvcc", *rest, *OURS]


@pytest.mark.parametrize(
    ("line", "mode", "output"),
    [
        ("cc -c src/a.c", command.OBJECT, "a.o"),
        ("cc -ob.o -c a.c -include x.h -I inc", command.OBJECT, "b.o"),
        ("nvcc -c k.cu -o=x.o", command.OBJECT, "x.o"),
        ("nvcc --device-c k.cu -odir out -Xcompiler -c", command.OBJECT, "out/k.o"),
        ("nvcc -lineinfo -shared k.cu", command.LINK, "a.out"),
        ("cc -c a.c b.c", command.BATCH, ""),
        ("cc -x c -c - -o a.o", command.OTHER, "a.o"),
        ("nvcc -ptx k.cu", command.OTHER, ""),
        ("cc --version", command.OTHER, ""),
    ],
)
def test_the_mode_and_the_output_of_a_command(line, mode, output):
    parsed = CompilerCommand(line.split())
    assert (parsed.mode, parsed.output) == (mode, output)


@seeded
@given(st.sampled_from(["gcc", "nvcc"]), st.lists(st.text("-=ocIx.u", min_size=1)))
def test_parsing_loses_no_word(program, words):
    assert CompilerCommand([program, *words]).without() == [program, *words]


@seeded
@given(st.lists(st.text("/a b.", min_size=1)))
def test_a_search_path_is_read_from_the_verbose_output(folders):
    listing = "".join(f" {folder}\n" for folder in folders)
    output = f" cc1 -v\n#include <...> search starts here:\n{listing}End of search list.\n other\n"
    assert parse_search_path(output) == folders


@seeded
@given(st.sampled_from(["11", "14", "1z", "17", "20", "23"]), st.sampled_from(["c", "gnu"]))
def test_a_standard_is_raised_and_never_lowered(year, dialect):
    [word], _ = command.raise_standard([f"-std={dialect}++{year}"], "20")
    assert word == f"-std={dialect}++{'23' if year == '23' else '20'}"


@pytest.mark.parametrize(("jobs", "need", "starts"), [(2, 4, True), (2, 5, False), (1, 1, False)])
def test_a_compile_waits_for_a_job_and_for_memory(tmp_path, jobs, need, starts):
    slots.admit(str(tmp_path), jobs, 10, 6)
    second = f"from kernsmith.compile.launcher.slots import *; admit({str(tmp_path)!r}, {jobs}, 10, {need})"
    if starts:
        subprocess.run([sys.executable, "-c", second], check=True, timeout=60)
    else:
        with pytest.raises(subprocess.TimeoutExpired):
            subprocess.run([sys.executable, "-c", second], timeout=1)


def test_a_stamp_ignores_how_the_depfile_spells_a_path(tmp_path):
    """ccache plays a depfile back with relative paths in place of the compiler's own."""
    (tmp_path / "build").mkdir()
    (tmp_path / "a.h").write_text('#if 0\n#include "unread.h"\n#endif\n')
    (tmp_path / "unread.h").touch()

    def stamp(header):
        return Survey([f"{tmp_path}/{header}"], [str(tmp_path)]).unseen_by_cache

    with_it = stamp("a.h")
    assert with_it == stamp("build/../a.h")
    (tmp_path / "unread.h").unlink()
    assert with_it != stamp("a.h")
