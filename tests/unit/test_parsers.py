"""Every parser: its known cases, and properties over generated input."""

import contextlib
import email
import shlex
import struct

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kernsmith.artifacts.binaries import fatbin as fatbins
from kernsmith.artifacts.publish.metadata import amended
from kernsmith.builds.targets import declarations as targets
from kernsmith.core import arch
from kernsmith.core.arch import Arch, Version
from kernsmith.core.compilers import parse_depfile
from kernsmith.core.errors import SettingError
from kernsmith.core.runtime import machine, process
from kernsmith.core.runtime.diagnose import Diagnosis, causes
from kernsmith.core.runtime.redact import redact
from kernsmith.core.settings import config, values
from kernsmith.core.settings.projects import ProjectTable
from kernsmith.recipes.cccl.options import Shard, Span, infix
from kernsmith.sources.repository import GitSource
from kernsmith.toolchain.python import interpreter, requirements
from kernsmith.toolchain.tools import cmake, ninja

seeded = settings(derandomize=True, max_examples=150, deadline=None, database=None)
KNOWN = st.sampled_from([arch.parse(name)[0] for name in arch.SUPPORT])
ARCHS = st.lists(
    st.builds(lambda known, ptx: Arch(known.number, known.suffix, ptx=ptx), KNOWN, st.booleans()),
    min_size=1,
).map(arch.merge)
NAMES = st.from_regex(r"[A-Z][A-Z_]{0,8}", fullmatch=True)


@pytest.mark.parametrize(
    "typed",
    ["8.0,9.0a", ";8.0;;9.0a;", " '8.0'  \"9.0A\" ", "80 90a", "SM_80, sm_90a",
     "compute_80;compute_90a", "90a-real;80-real", "[8.0, 9.0a]", "8.0\r\n9.0a 8.0"],
)  # fmt: skip
def test_a_list_as_people_type_it_is_read(typed):
    assert arch.parse(typed) == [Arch(80), Arch(90, "a")]


@pytest.mark.parametrize(
    ("consumer", "spelled"),
    [
        ("torch", "8.0;9.0a;12.0+PTX"),
        ("cmake", "80-real;90a-real;120"),
        ("flashinfer", "8.0 9.0a 12.0"),
    ],
)
def test_a_list_is_spelled_for_each_tool(consumer, spelled):
    assert arch.spell(arch.parse("12.0 + ptx, 9.0a, 80"), consumer) == spelled


def test_names_and_groups_expand_to_their_archs():
    in_13 = arch.available_in(Version(13, 0))
    assert arch.spell(arch.parse("Ampere;Hopper")) == "8.0;8.6+PTX;9.0+PTX"
    assert arch.spell(arch.parse("all-major", in_13)) == "7.5;8.0;9.0;10.0;11.0;12.0+PTX"
    assert arch.parse("native", native=lambda: [Arch(89)]) == [Arch(89)]
    assert arch.parse("120-virtual")[0].codes() == ["compute_120"]


@pytest.mark.parametrize("text", ["", ";", "9", "9.00", "90f", "8.9a", "sm90x", "all", "native"])
def test_bad_lists_are_refused(text):
    with pytest.raises(SettingError):
        arch.parse(text)


@pytest.mark.parametrize(
    ("code", "gpu", "runs"),
    [("8.0", 86, True), ("8.6", 80, False), ("8.0", 90, False), ("8.0+PTX", 120, True),
     ("9.0a+PTX", 100, False), ("10.0a", 103, False), ("10.0f", 103, True),
     ("10.0f+PTX", 120, False), ("10.0f", 101, False), ("10.0+PTX", 90, False)],
)  # fmt: skip
def test_each_kind_of_code_runs_on_the_gpus_that_nvidia_says(code, gpu, runs):
    assert arch.parse(code)[0].runs_on(gpu) is runs


@seeded
@given(ARCHS)
def test_arch_spellings_round_trip(archs):
    assert arch.parse(arch.spell(archs, "torch")) == archs
    assert arch.parse(arch.spell(archs, "cmake"), cmake=True) == archs


@seeded
@given(st.text() | st.text("0123456789./+-_;, afsmptxgf:"))
def test_any_text_gives_a_value_or_a_clear_error(text):
    parsers = [arch.parse, arch.parse_rocm, arch.parse_corex, Version.parse, Shard.parse, infix]
    parsers += [values.count, values.boolean, values.words, values.names, values.git_ref]
    for parse in parsers:
        try:
            assert parse(text) is not None
        except SettingError as error:
            assert error.message and error.fix


@seeded
@given(st.integers(0, 99), st.integers(0, 99), st.integers(0, 99))
def test_versions_are_numbers(major, minor, patch):
    assert Version.parse(f"{major}.{minor}.{patch}") == (major, minor)


@seeded
@given(st.lists(st.tuples(NAMES, st.text(), st.sampled_from(["-D{}=", "-D{}:STRING=", "-D {}="]))))
def test_cmake_defines_in_any_form_are_read(settings_given):
    line = " ".join(form.format(name) + shlex.quote(value) for name, value, form in settings_given)
    assert cmake.defines(values.words(line)) == {name: value for name, value, _ in settings_given}


@seeded
@given(st.dictionaries(NAMES, st.text("ab =:/[]#")))
def test_a_cmake_cache_reads_back(tmp_path_factory, entries):
    folder = tmp_path_factory.getbasetemp()
    lines = (f"//About {name}:BOOL=x\n{name}:PATH={value}\n" for name, value in entries.items())
    (folder / "CMakeCache.txt").write_text("".join(lines))
    assert cmake.read_cache(folder) == entries


@seeded
@given(st.lists(st.from_regex(r"[a-z]{1,6}(>=\d)?", fullmatch=True)))
def test_a_requirements_file_reads_back_with_those_it_includes(tmp_path_factory, needs):
    folder = tmp_path_factory.getbasetemp()
    (folder / "inner.txt").write_text("".join(f" {need}  # why\r\n\n" for need in needs))
    (folder / "outer.txt").write_text("# a comment\n--pre\n-r inner.txt\n")
    assert requirements.read(folder / "outer.txt") == needs


def fatbin(images):
    body = b""
    for image in images:
        flags = {"": 0, "a": 1 << 20, "f": 1 << 21}[image.suffix] | 0x11
        body += struct.pack("<HHIQ12xI8xQ16x", 1 + image.cubin, 0x101, 64, 8, image.number, flags)
        body += bytes(8)
    return struct.pack("<IHHQ", 0xBA55ED50, 1, 16, len(body)) + body


@seeded
@given(st.lists(st.lists(KNOWN, min_size=1)), st.integers(0, 9))
def test_fat_binaries_round_trip(units, padding):
    data = bytes(padding).join(map(fatbin, units))
    assert [unit.archs for unit in fatbins.parse(data, 0, len(data))] == units


@seeded
@given(st.integers(0, 159), st.integers(0, 255))
def test_a_damaged_fat_binary_ends_the_walk(position, value):
    data = bytearray(fatbin([Arch(80), Arch(90)]))
    data[position] = value
    with contextlib.suppress(ValueError):
        assert sum(len(unit.archs) for unit in fatbins.parse(bytes(data), 0, len(data))) <= 2


@seeded
@given(st.lists(st.integers(50, 129), max_size=4), st.sets(st.integers(0, 3)), st.text("ab \n,."))
def test_only_the_visible_gpus_of_a_listing_count(capabilities, visible, noise):
    rows = (f"{i}, GPU-x, {c // 10}.{c % 10}, 580.1, A, B\n" for i, c in enumerate(capabilities))
    found = machine.parse_gpus(f"{noise}\n{''.join(rows)}", ",".join(map(str, visible)))
    assert [gpu.capability for gpu in found] == [
        c for i, c in enumerate(capabilities) if i in visible
    ]


@seeded
@given(st.text(), st.text())
def test_a_probes_answer_is_found_amid_noise(before, after):
    assert interpreter.parse_answer(f'{before}\nkernsmith-answer {{"a": 1}}\n{after}') == {"a": 1}
    assert interpreter.parse_answer(before) is None


@seeded
@given(st.text("abcXYZ09-_.~%@:!", max_size=20), st.text("abc '\"\n"))
def test_credentials_are_redacted(noise, around):
    text = f"{around} https://{noise}SECRET@localhost/a.git?private_token=SECRET {around}"
    assert "SECRET" not in redact(text) and "localhost/a.git" in redact(text)


def test_a_value_is_hidden_by_its_name_unless_it_is_short_or_code():
    assert redact("-DAPI_KEY=0123456789 HF_TOKEN='hf_abcdefgh'") == "-DAPI_KEY=*** HF_TOKEN='***'"
    plain = "-DPER_TOKEN=1 TOKENIZER=sentencepiece token=sample_logits(x)"
    assert redact(plain) == plain


def test_a_password_may_hold_a_slash_but_a_port_is_no_password():
    assert redact("https://me:a/b@localhost/x") == "https://***@localhost/x"
    assert redact("https://localhost:8080/x@v1") == "https://localhost:8080/x@v1"


def test_flashinfers_failed_download_is_explained():
    diagnosis = Diagnosis()
    diagnosis.feed("AssertionError: Failed to get checksums.txt from 1e49deb/fmha/trtllm-gen/\n")
    assert "without 10.0a" in diagnosis.cause().fix


@seeded
@given(st.lists(st.text("abc []/1:")), st.lists(st.text()))
def test_the_first_error_is_found_in_any_output(before, after):
    diagnosis = Diagnosis()
    for line in [
        *before,
        "FAILED: [code=2] x.o ",
        "echo error: no",
        "x.cu(3): error: boom",
        *after,
    ]:
        diagnosis.feed(line + "\n")
    assert diagnosis.first_error[0] == diagnosis.by_output["x.o"] == "x.cu(3): error: boom"


@seeded
@given(st.lists(st.text("a $;{}>'\"\\", min_size=1), min_size=1))
def test_commands_come_back_out_of_a_ninja_file(tmp_path_factory, argv):
    path = tmp_path_factory.getbasetemp() / "graph.ninja"
    ninja.write(path, [ninja.Edge("what", process.program("cc").with_env(A="1")[argv], "o $:ut")])
    listing = process.capture(process.own_program("ninja")["-f", path, "-t", "commands"])
    assert shlex.split(listing.out) == ["cc", *argv]


@seeded
@given(st.lists(st.text("a/.$# é", min_size=1).map("/{}.h".format)))
def test_a_compilers_and_a_linkers_depfile_read_back(paths):
    escaped = [path.replace("$", "$$").replace(" ", "\\ ").replace("#", "\\#") for path in paths]
    assert parse_depfile("a:b.o : " + " \\\n ".join(escaped) + "\n\nphony.h:\n") == paths
    assert (
        parse_depfile("a.so: \\\n  " + " \\\n  ".join(paths) + "\n\nx:\n", is_escaped=False)
        == paths
    )


VALUES = st.recursive(
    st.text(max_size=5) | st.integers() | st.booleans() | st.sampled_from(["a.cu", *targets.KINDS]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from("cx"), inner),
    max_leaves=3,
)


@seeded
@given(
    st.dictionaries(st.sampled_from(["kind", "sources", "flags", "arch", "output", "x"]), VALUES)
)
def test_any_declaration_gives_a_target_or_a_clear_error(tmp_path_factory, changes):
    table = {"kind": "cuda-library", "sources": ["a.cu"], **changes}
    try:
        assert targets.parse(
            targets.from_pyproject({"one": table}), tmp_path_factory.getbasetemp()
        )["one"].sources
    except SettingError as error:
        assert "pyproject.toml" in error.message


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, encoding, newline):
    text = "[tool.kernsmith]\ncuda-version = 12.10  # é\n"
    (tmp_path / "pyproject.toml").write_text(text, encoding, newline=newline)
    assert config.load(tmp_path) == {"cuda-version": "12.10"}


@seeded
@given(st.sets(st.text()), st.integers(1, 9))
def test_shards_are_disjoint_and_complete(names, total):
    for name in names:
        assert sum(Shard(number, total).holds(name) for number in range(1, total + 1)) == 1


@pytest.mark.parametrize("cause", causes(), ids=lambda cause: cause.text[:30])
def test_each_cause_is_found_in_its_line_of_real_output(cause):
    diagnosis = Diagnosis()
    diagnosis.feed(f"{cause.seen}\n")
    assert diagnosis.cause() == cause


REFS = st.from_regex(r"\w(\w|[./-]\w){0,8}", fullmatch=True)


@seeded
@given(REFS, REFS, st.sampled_from(["https://h/a.git", "ssh://git@h/a", "git@h:a", "file:///a"]))
def test_ranges_and_git_sources_read_back(good, bad, url):
    assert Span.parse(f"{good}..{bad}") == (good, bad)
    assert GitSource.parse(f"git+{url}@{good}#subdirectory={bad}") == GitSource(url, good, bad)


@seeded
@given(st.text(alphabet="git+@#:/.=a-\n"), st.sampled_from([Span.parse, GitSource.parse]))
def test_any_range_or_source_gives_a_value_or_a_clear_error(text, parse):
    with contextlib.suppress(SettingError):
        parsed = parse(text)
        assert all(parsed if parse == Span.parse else [parsed.repo, parsed.ref, parsed.subfolder])


@seeded
@given(st.lists(st.sampled_from(["six", "torch", "torch>=2", "torchvision"])), st.text("a:\n "))
def test_metadata_gains_one_pin_and_loses_nothing(needs, body):
    head = "Name: a\nVersion: 1\n" + "".join(f"Requires-Dist: {each}\n" for each in needs)
    after = email.message_from_string(amended(f"{head}\n{body}", "1+x", Version(2, 8), []))
    others = [each for each in needs if each in ("six", "torchvision")]
    assert after.get_all("Requires-Dist") == [*others, "torch==2.8.*"]
    assert requirements.pinned_torch(after.get_all("Requires-Dist")) == "2.8"
    assert requirements.pinned_torch(needs) == ""
    assert (after["Version"], after.get_payload()) == ("1+x", body)


def test_one_process_sees_each_edit_and_no_other_callers_settings(tmp_path):
    for jobs in (1, 2):
        (tmp_path / "pyproject.toml").write_text(f"[tool.kernsmith]\njobs = {jobs}\n")
        assert config.load(tmp_path) == {"jobs": jobs}
    assert ProjectTable({"mine": {"requires": ["six"]}}, tmp_path).config_for("mine").requires
    assert not ProjectTable({}, tmp_path).config_for("mine").requires
