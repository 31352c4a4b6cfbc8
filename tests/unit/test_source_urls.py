"""Paths and repositories keep their meaning as URLs."""

import json
from pathlib import Path

from hypothesis import given, settings
from hypothesis import strategies as st

from kernsmith.core.settings.indexes import Index, as_url, local_path
from kernsmith.sources import naming
from kernsmith.toolchain.tools import pylock

QUICK = settings(derandomize=True, max_examples=150, deadline=None, database=None)
NAMES = st.from_regex(r"x[a-z0-9_]{0,6}", fullmatch=True)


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
