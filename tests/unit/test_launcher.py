"""What the launcher does to a command, and what it reads of one."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kernsmith.compile.launcher import command, nvcc_stages, rewrite
from kernsmith.compile.launcher.command import CompilerCommand
from kernsmith.compile.launcher.input_scan import InputScan
from kernsmith.compile.launcher_setup import requested_arch
from kernsmith.core.arch import Arch
from kernsmith.core.compilers import format_depfile, parse_depfile, parse_search_path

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
    rewritten, _ = rewrite.set_archs(CompilerCommand(argv), [requested_arch(Arch(89))])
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
def test_the_mode_and_the_output_of_a_command_are_recognised(line, mode, output):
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


def test_a_stamp_ignores_how_the_depfile_spells_a_path(tmp_path):
    """ccache plays a depfile back with relative paths in place of the compiler's own."""
    (tmp_path / "build").mkdir()
    (tmp_path / "a.h").write_text('#if 0\n#include "unread.h"\n#endif\n')
    (tmp_path / "unread.h").touch()

    def stamp(header):
        return InputScan([f"{tmp_path}/{header}"], [str(tmp_path)]).unseen_by_cache

    with_it = stamp("a.h")
    assert with_it == stamp("build/../a.h")
    (tmp_path / "unread.h").unlink()
    assert with_it != stamp("a.h")


@seeded
@given(
    st.lists(st.sampled_from(["#$ ", "cicc ", "gcc -c -o ", "A=", '"', "\n", "rm /t/"]) | st.text())
)
def test_a_dry_run_is_read_only_if_it_ends_in_one_compile_for_the_host(pieces):
    script = nvcc_stages.parse("".join(pieces), "/t")
    assert script is None or script.stages[-1].kind == "host"


@seeded
@given(st.lists(st.from_regex(r"[\w/. #$]*\w", fullmatch=True), max_size=5))
def test_a_depfile_is_read_as_it_was_written(paths):
    assert parse_depfile(format_depfile("a.o", paths)) == paths
