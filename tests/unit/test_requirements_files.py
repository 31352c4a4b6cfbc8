"""Requirements files, read beside pip's own parser where that is installed."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import write

from kernsmith.builds.installer.wanted import Wanted, logical_lines
from kernsmith.core.errors import SettingError
from kernsmith.toolchain.python import direct_url

QUICK = settings(derandomize=True, max_examples=300, deadline=None, database=None)


@QUICK
@given(st.lists(st.sampled_from(["six", "==1", " ", "#", " # c", "\\\n", "\n", "\r\n", "-r x"])))
def test_lines_are_joined_and_stripped_as_pip_does(parts):
    req_file = pytest.importorskip("pip._internal.req.req_file", reason="pip is not installed")
    text = "".join(parts)
    assert [line for _, line in logical_lines(text)] == [
        line for _, line in req_file.preprocess(text)
    ]


@QUICK
@given(st.text("ab ./-@;=[]#'\":\\\nrce", max_size=25))
def test_any_text_is_read_or_refused_with_a_fix(tmp_path_factory, text):
    path = tmp_path_factory.getbasetemp() / "any.txt"
    path.write_text(text)
    try:
        Wanted("3.11.0").read(path)
    except SettingError as error:
        assert error.fix


def test_each_kind_of_line(tmp_path, monkeypatch):
    monkeypatch.setenv("HOST", "127.0.0.1")
    text = """\ufeff-i http://${HOST}/simple
--extra-index-url=http://${HOST}/more
--pre
--no-binary a_b
A_b[x]>=1 ; python_version >= "3" --hash=sha256:00
old ; python_version < "3"
-e ./here[dev]
named @ git+file:///repo@v1#subdirectory=sub
wheels/w-1-py3-none-any.whl
"""
    wanted = Wanted("3.11.0")
    wanted.read(write(tmp_path, {"r.txt": text}) / "r.txt")
    assert wanted.requirements == [
        "A_b[x]>=1",
        f"w @ {tmp_path.as_uri()}/wheels/w-1-py3-none-any.whl",
    ]
    assert wanted.hashes == {"a-b": ("00",)} and wanted.no_binary == {"a-b"}
    assert [(each.name, each.text, each.extras, each.is_editable) for each in wanted.sources] == [
        ("", "./here", "[dev]", True),
        ("named", "git+file:///repo@v1#subdirectory=sub", "", False),
    ]
    assert wanted.indexes.env()["UV_DEFAULT_INDEX"] == "http://127.0.0.1/simple"


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("-r r.txt", "includes itself"),
        ("\nsix==", "line 2"),
        ("--nope", "--nope"),
        ("-r no", "not a file"),
    ],
)
def test_a_wrong_line_is_named(tmp_path, text, words):
    with pytest.raises(SettingError, match=words):
        Wanted("3.11.0").read(write(tmp_path, {"r.txt": text}) / "r.txt")


@pytest.mark.parametrize("url", ["", "git+file:///r@abc#subdirectory=a/b", "file:///x-1.tar.gz"])
def test_an_origin_reads_back(tmp_path, url):
    info = write(tmp_path / "x-1.dist-info", {"RECORD": "x.py,,\n"})
    direct_url.write(info, url)
    assert direct_url.read(info) == (url, False)
    assert ("direct_url.json" in (info / "RECORD").read_text()) == bool(url)
