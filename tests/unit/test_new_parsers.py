"""Properties of the parsers behind lean headers, lock files, index settings and kernel figures."""

import json
import struct
from pathlib import Path

from hypothesis import given, settings
from hypothesis import strategies as st

from kernsmith.artifacts.binaries.kernels import attributes_of
from kernsmith.compile.launcher.lean.declarations import FUNCTION, TYPE, scan
from kernsmith.core.settings.indexes import Index, as_url, local_path
from kernsmith.sources import naming
from kernsmith.toolchain.tools import pylock

QUICK = settings(derandomize=True, max_examples=150, deadline=None, database=None)
NAMES = st.from_regex(r"x[a-z0-9_]{0,6}", fullmatch=True)
FORMS = {
    "inline int NAME(int a = (1), char b = '}') { if (a) { return 1; } return \"{\"[0]; }": FUNCTION,
    "template <class T, int N = 3> std::vector<T> NAME(const T& value);": FUNCTION,
    "struct NAME final : Base<int> { void member() {} };": TYPE,
    "enum class NAME : int { one };": TYPE,
}


@QUICK
@given(st.lists(st.tuples(st.lists(NAMES, max_size=2), NAMES, st.sampled_from(list(FORMS)))))
def test_each_declaration_is_found_in_its_namespace(declared):
    code = ""
    for namespace, name, form in declared:
        opening = "".join(f"namespace {part} {{ " for part in namespace)
        code += f"{opening}{form.replace('NAME', name)}{'}' * len(namespace)}\n"
    found = {(each.namespace, each.name, each.kind) for each in scan(code)}
    assert {(tuple(namespace), name, FORMS[form]) for namespace, name, form in declared} <= found


@QUICK
@given(st.text("{}();<>:=, aT\"'", max_size=40))
def test_the_scanner_ends_on_any_text(code):
    assert all(isinstance(declaration.name, str) for declaration in scan(code))


@QUICK
@given(
    st.lists(st.tuples(st.integers(0, 255), st.integers(0, 2**32 - 1), st.integers(0, 2**32 - 1)))
)
def test_a_cubins_attributes_read_back(records):
    unsized = struct.pack("<BBH", 3, 0x1B, 0xFF)
    data = b"".join(unsized + struct.pack("<BBHII", 4, kind, 8, *rest) for kind, *rest in records)
    assert list(attributes_of(data)) == [((kind, symbol), value) for kind, symbol, value in records]


@QUICK
@given(st.text("ab #%?é", min_size=1, max_size=8))
def test_a_path_survives_as_an_index_and_in_a_lock_file(tmp_path_factory, name):
    base = tmp_path_factory.getbasetemp()
    assert local_path(as_url(name, base)) == base / name
    assert local_path(Index.parse(f"mine={name}", base).url) == base / name
    (base / "pylock.toml").write_text(
        f'[[packages]]\nname = "x"\nsdist.path = {json.dumps(name)}\n', "utf-8"
    )
    [package] = pylock.read(base / "pylock.toml")
    assert package.sdist.file_name == name


@QUICK
@given(NAMES, NAMES, NAMES)
def test_a_repository_has_one_work_folder_whatever_its_ref(repository, other, ref):
    def key(name, suffix=""):
        return naming.project_key(f"git+ssh://git@localhost/{name}{suffix}", Path("/nowhere"))

    assert key(repository, f"@{ref}") == key(repository)
    assert (key(repository) == key(other)) == (repository == other)
