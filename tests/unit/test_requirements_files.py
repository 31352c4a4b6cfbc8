"""The options of a requirements file, read beside pip's own parser where that is installed."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import write

from kernsmith.builds.installer.file_options import FileOptions, logical_lines
from kernsmith.toolchain.python import direct_url
from kernsmith.toolchain.python.installed import Installed
from kernsmith.toolchain.tools.uv import Uv

QUICK = settings(derandomize=True, max_examples=300, deadline=None, database=None)


def options_in(path):
    found = FileOptions()
    found.read(Uv(path.parent), path.as_uri())
    return found


@QUICK
@given(
    st.lists(st.sampled_from(["six", "==1", " ", "#x", " # c\n", " \\\n ", "\n", "\r\n", "-r x"]))
)
def test_lines_are_joined_and_stripped_as_pip_does(parts):
    req_file = pytest.importorskip("pip._internal.req.req_file", reason="pip is not installed")
    text = "".join(parts).replace("#x", "#x\n")
    ours = [line.split() for line in logical_lines(text) if line.strip()]
    assert ours == [line.split() for _, line in req_file.preprocess(text)]


@QUICK
@given(st.text("ab ./-@;=[]#'\":\\\nrcif", max_size=25))
def test_no_text_stops_the_reading_before_uv_has_its_say(tmp_path_factory, text):
    path = tmp_path_factory.getbasetemp() / "any.txt"
    path.write_text(text.replace("://", ""))
    assert options_in(path).settings.keys() <= {"index-url", "find-links"}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_the_options_of_a_file_and_of_those_it_includes_are_read(tmp_path, monkeypatch, encoding):
    monkeypatch.setenv("HOST", "127.0.0.1")
    text = "-i http://${HOST}/simple\r\n--pre\r\n-r more/r.txt\r\ntiny==1.0+cu130  # ours\r\n"
    write(tmp_path, {"more/r.txt": "--prefer-binary\n-f wheels\n-r ../r.txt", "more/wheels/x": ""})
    (tmp_path / "r.txt").write_text(text, encoding=encoding, newline="")
    found = options_in(tmp_path / "r.txt")
    assert found.settings == {
        "index-url": "http://127.0.0.1/simple",
        "prefer-binary": "1",
        "find-links": (tmp_path / "more/wheels").as_uri(),
    }
    assert found.local_pins == {"tiny": ("1.0", "cu130")}


@pytest.mark.parametrize("url", ["", "git+file:///r@abc#subdirectory=a/b", "file:///x-1.tar.gz"])
def test_an_origin_reads_back(tmp_path, url):
    info = write(tmp_path / "x-1.dist-info", {"RECORD": "x.py,,\n"})
    direct_url.write(info, url)
    assert direct_url.read(info) == (url, False)
    assert ("direct_url.json" in (info / "RECORD").read_text()) == bool(url)


def test_a_package_stays_intact_under_another_version(tmp_path):
    write(tmp_path, {"x-1+cu130.dist-info/RECORD": '"a,b.py",,\n', "a,b.py": ""})
    renamed = Installed(tmp_path / "x-1+cu130.dist-info").rewrite({"METADATA": b"Version: 1"}, "1")
    assert renamed.version == "1" and renamed.is_intact()
    assert list(renamed.hashes()) == ["a,b.py", "x-1.dist-info/METADATA"]
