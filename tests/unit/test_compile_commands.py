"""compile_commands.json, which builds with different work folders share."""

import json
from concurrent.futures import ThreadPoolExecutor

from kernsmith.toolchain.tools import compile_commands
from kernsmith.toolchain.tools.compile_commands import CompileCommand


def test_builds_that_write_at_once_keep_each_others_entries(tmp_path):
    sources = sorted(tmp_path / f"{number}.c" for number in range(100))

    def build(source):
        source.touch()
        compile_commands.write(tmp_path, [CompileCommand(str(tmp_path), str(source), ["cc"])])

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(build, sources))
    entries = json.loads((tmp_path / "compile_commands.json").read_text())
    assert [entry["file"] for entry in entries] == list(map(str, sources))


def test_an_entry_of_the_users_stays_and_the_file_is_no_longer_ours_to_delete(tmp_path):
    path = tmp_path / "compile_commands.json"
    ours = [CompileCommand(str(tmp_path), str(tmp_path / name), ["cc"]) for name in ("a.c", "b.c")]
    assert compile_commands.write(tmp_path, ours) == path
    mine = {"directory": str(tmp_path), "file": "b.c", "command": "cc -DMINE b.c"}
    path.write_text(json.dumps([*json.loads(path.read_text()), mine]), encoding="utf-8-sig")
    assert compile_commands.write(tmp_path, ours) is None
    assert [entry["file"] for entry in json.loads(path.read_text())] == ["b.c", ours[0].file]

    half_edited = path.read_text()[:-3]
    path.write_text(half_edited)
    compile_commands.write(tmp_path, ours)
    assert path.read_text() == half_edited
