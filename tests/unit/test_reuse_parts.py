"""The parts of a wheel's record that need no build."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kernsmith.artifacts.publish.store import Store, StoreEntry
from kernsmith.builds.reuse import git_use
from kernsmith.builds.reuse.portable_paths import PortablePaths
from kernsmith.builds.reuse.record import BuildKey, Input, InputKind, InputRecord
from kernsmith.compile import tracing
from kernsmith.compile.launcher import computed_includes
from kernsmith.compile.tracing import Program
from kernsmith.core.runtime import storage
from kernsmith.core.runtime.redact import redact, secrets_in

QUICK = settings(derandomize=True, max_examples=100, deadline=None, database=None)
TEXT = st.text(st.characters(codec="utf-8", exclude_characters="\0"))
NAME = st.from_regex(r"[a-z]{1,6}", fullmatch=True)


@QUICK
@given(st.lists(st.tuples(st.sampled_from([1, 2]), TEXT)), st.binary(max_size=9))
def test_each_read_in_a_trace_goes_to_its_program(reads, unfinished):
    log = "x1 /bin/one\0x2 /bin/two\0" + "".join(f"r{number} {path}\0" for number, path in reads)
    programs = tracing.parse(log.encode() + unfinished.replace(b"\0", b""))
    for number, program in enumerate(programs, 1):
        assert program.read == {path for reader, path in reads if reader == number}


@QUICK
@given(st.lists(NAME, max_size=3))
def test_a_path_means_the_same_under_another_home(parts):
    mine = PortablePaths({"{home}": ["/home/me"], "{tree}": ["/home/me/project"]})
    theirs = PortablePaths({"{home}": ["/u/them"], "{tree}": ["/src/x"]})
    rest = "".join(f"/{part}" for part in parts)
    assert theirs.locate(mine.spell(f"/home/me/project{rest}")) == f"/src/x{rest}"
    assert theirs.locate(mine.spell(f"/home/merlin{rest}")) == f"/home/merlin{rest}"
    assert mine.spell_in(f"-I/home/me{rest} /home/me") == theirs.spell_in(
        f"-I/u/them{rest} /u/them"
    )


@QUICK
@given(st.dictionaries(st.tuples(st.sampled_from(InputKind), TEXT, st.tuples(TEXT)), TEXT))
def test_a_record_comes_back_from_json(answers):
    record = InputRecord({Input(*question): answer for question, answer in answers.items()})
    assert (
        InputRecord.from_plain(json.loads(json.dumps(record.as_plain()))).answers == record.answers
    )


@QUICK
@given(
    st.lists(NAME, min_size=1, max_size=3),
    st.sampled_from(["<%s>", '"%s"', "TEXT(%s)"]),
    st.booleans(),
)
def test_a_header_is_found_behind_any_macro(parts, form, is_flag):
    name = "/".join(parts) + ".h"
    asking = b"#define HAS(x) __has_include(x)\n#if HAS(OUTER) && 1\n#define OUTER INNER\n"
    defining = b"" if is_flag else f"#define INNER {form % name}\n".encode()
    assert computed_includes.is_used_in(asking)
    assert name in computed_includes.sought([asking, defining], [f"INNER={form % name}"] * is_flag)


@QUICK
@given(
    st.from_regex(r"[A-Za-z0-9]{8,20}", fullmatch=True),
    st.sampled_from(["-DTOKEN=%s", "a://b:%s@c/", "x?key=%s&y"]),
)
def test_what_is_hidden_is_what_is_scrubbed(secret, form):
    assert secrets_in({"steps": [["cc", form % secret]]}) == {secret}
    assert secret not in redact(f"https://h/{form % secret}")


def test_a_key_names_what_differs():
    before = BuildKey.of({"--patch": [], "the Python": 11}, {"a.c": "1", "gone.c": "1"})
    after = BuildKey.of({"--patch": ["x"], "the Python": 11}, {"a.c": "1", "new.c": "1"})
    assert after.changes_from(before) == ["--patch", "new.c", "gone.c"]


@pytest.mark.parametrize(
    ("commands", "subjects", "is_known"),
    [
        (["--version"], set(), True),
        (["-c a=b describe --tags"], {"history"}, True),
        (["rev-list origin/main..HEAD"], {"history", "remotes"}, True),
        (["config --get remote.origin.url"], {"history", "remote.origin.url"}, True),
        (["-C ../elsewhere describe"], {"history"}, False),
        (["clone URL", "checkout v1"], {"history"}, False),
        (["clone URL", f"checkout {'a' * 40}"], {"history"}, True),
    ],
)
def test_what_git_is_asked_decides_the_inputs(commands, subjects, is_known):
    programs = [Program("/bin/git", "/tree", ["git", *command.split()]) for command in commands]
    inputs, unknown = git_use.inputs_of(programs, ["/tree"])
    assert ({each.subject for each in inputs}, not unknown) == (subjects, is_known)


def test_a_store_gives_the_newest_entry_first_and_overwrites_none(tmp_path):
    store = Store(tmp_path / "store")
    wheel = tmp_path / "a-1-py3-none-any.whl"
    for number in range(11):
        wheel.write_text(str(number))
        store.add(
            "key",
            StoreEntry(file_name=wheel.name, sha256=storage.sha256(wheel), record={}),
            wheel,
            pytest.fail,
        )
    (store.place / "v2/key/4/entry.json").write_text("{")
    store = Store(store.place)
    entries = store.entries("key", pytest.fail)
    found = [
        entry and store.wheel_of("key", entry, tmp_path, pytest.fail).read_text()
        for entry in entries
    ]
    assert found == ["10", "9", "8", "7", "6", "5", None, "3", "2", "1", "0"]
    assert list(store.entries("other", pytest.fail)) == []
