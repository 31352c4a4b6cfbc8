"""Patterns of source files."""

import glob
import tempfile
from pathlib import Path

from hypothesis import given, settings
from hypothesis import strategies as st

from kernsmith.builds.targets import patterns

FOLDERS = st.lists(st.sampled_from(["a", "b", ".hidden", "x[1]"]), max_size=3)
PARTS = st.lists(st.sampled_from(["a", "*", "**"]), max_size=3)


@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.lists(FOLDERS, max_size=5), PARTS)
def test_a_tree_without_links_gives_what_glob_gives(folders, parts):
    pattern = "/".join([*parts, "*.c"])
    with tempfile.TemporaryDirectory() as root:
        for folder in folders:
            Path(root, *folder).mkdir(parents=True, exist_ok=True)
            Path(root, *folder, "k.c").touch()
        expected = set(glob.glob(pattern, root_dir=root, recursive=True))
        assert sorted(patterns.expand(pattern, Path(root))) == sorted(expected)


def test_links_are_followed_but_not_in_circles(tmp_path):
    for name in ("src/a.c", "other/b.c"):
        (tmp_path / name).parent.mkdir()
        (tmp_path / name).touch()
    for link, target in {"one": ".", "two": ".", "more": "../other"}.items():
        (tmp_path / "src" / link).symlink_to(target)
    assert sorted(patterns.expand("src/**/*.c", tmp_path)) == ["src/a.c", "src/more/b.c"]
    assert len(patterns.expand(f"{tmp_path}/src/**/*.c", Path("/"))) == 2
