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
