"""Sorting a script's flags by the stage that takes each."""

from hypothesis import given, settings
from hypothesis import strategies as st

from kernsmith.builds.targets.command_flags import SortedFlags
from kernsmith.builds.targets.target import LinkFlag
from kernsmith.core import arch
from kernsmith.core.errors import SettingError

quick = settings(derandomize=True, deadline=None, max_examples=100)
names = st.from_regex(r"[A-Z]{1,3}", fullmatch=True)


@quick
@given(st.lists(st.sampled_from([*arch.SUPPORT, "80+PTX", "120-virtual"]), min_size=1, max_size=4))
def test_the_flags_that_we_write_for_archs_read_back_as_those_archs(listed):
    archs = arch.parse(" ".join(listed))
    flags = SortedFlags.of("nvcc", arch.nvcc_flags(archs))
    assert flags.archs == archs and flags.by_stage == {}


@quick
@given(st.lists(st.tuples(st.sampled_from(["-l", "-Wl,--", "-D", "-U"]), names), max_size=8))
def test_libraries_and_macros_keep_their_order(pairs):
    words = [start + name for start, name in pairs]
    flags = SortedFlags.of("gcc", words)
    linked = [item.word if isinstance(item, LinkFlag) else f"-l{item}" for item in flags.libraries]
    assert linked == [word for word in words if word.startswith(("-l", "-W"))]
    assert flags.by_stage.get("c", []) == [word for word in words if word.startswith(("-D", "-U"))]


@quick
@given(
    st.sampled_from(["gcc", "nvcc", "corex"]),
    st.lists(
        st.sampled_from(["-I", "-D", "-Xlinker", "-Xcompiler", "-arch", "-gencode", "-std", "-O"])
        | st.text(st.characters(codec="utf-8", exclude_characters="\0"), max_size=6),
        max_size=5,
    ),
)
def test_any_words_are_sorted_or_refused_with_a_fix(compiler, words):
    try:
        assert SortedFlags.of(compiler, words).compiler == compiler
    except SettingError as error:
        assert error.fix
