"""kernsmith index."""

import hashlib
import json
import re
import sys
import zipfile

import pytest
from support import release, snapshot, write

from kernsmith.core.runtime import storage


def wheel(folder, version, body="", python=">=3.10"):
    folder.mkdir(exist_ok=True)
    path = folder / f"my_ops-{version}-py3-none-any.whl"
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("my_ops.py", body)
        metadata = f"Name: my_ops\nVersion: {version}\nRequires-Python: {python}\n"
        archive.writestr(f"my_ops-{version}.dist-info/METADATA", metadata)
    return path


def test_pages_have_hashes_and_metadata_and_a_name_keeps_its_bytes(user):
    first = wheel(user.cwd / "a", "1.0+cu130torch2.16", python='>=3.10"><script>')
    user("index", "a", "--output-dir=site").ok()
    wheel(user.cwd / "b", "1.0+cu128torch2.8")
    user("index", "b", "--output-dir=site").ok()
    page = (user.cwd / "site/cu130-torch2.16/my-ops/index.html").read_text()
    assert f"#sha256={hashlib.sha256(first.read_bytes()).hexdigest()}" in page
    assert "data-core-metadata" in page and "<script>" not in page and "cu128" not in page
    wheel(user.cwd / "c", "1.0+cu130torch2.16", "other = 1")
    user("index", "c", "--output-dir=site").fails(first.name)
    assert next(user.cwd.glob(f"site/**/{first.name}")).read_bytes() == first.read_bytes()


def index(user, *arguments):
    return user("index", *arguments, "--output-dir=site")


def test_a_work_folder_is_not_searched(user):
    sound = wheel(user.cwd / "dist", "1.0")
    work = write(user.cwd / "work", {storage.MARKER: ""})
    wheel(work / "dist", "2.0")
    (work / sound.name).mkdir()
    index(user, ".").ok()
    assert [path.name for path in user.cwd.glob("site/**/*.whl")] == [sound.name]


@pytest.mark.parametrize(("old", "new"), [(b"sound", b"worse"), ("é".encode(), b"\xff\xfe")])
def test_a_damaged_wheel_is_refused_and_does_not_bar_the_sound_one(user, old, new):
    path = wheel(user.cwd / "a", "1.0", "sound = 1")
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr("é.txt", "")
    whole = path.read_bytes()
    path.write_bytes(whole.replace(old, new))
    index(user, "a").fails(path.name)
    path.write_bytes(whole)
    index(user, "a").ok()


def test_a_projects_own_local_version_does_not_file_it(user):
    wheel(user.cwd / "a", "1.0+cu121.cu130")
    assert index(user, "a").ok().out.splitlines()[-1].startswith("cu130: ")


def test_the_base_url_is_remembered(user):
    wheel(user.cwd / "a", "1.0")
    index(user, "a", "--base-url=http://127.0.0.1/wheels").ok()
    assert "http://127.0.0.1/wheels/any/" in index(user, "a").ok().out


def test_another_tools_report_is_passed_over(user):
    path = wheel(user.cwd / "a", "1.0")
    write(path.parent, {"report.json": json.dumps({"artifacts": [{"name": path.name}]})})
    index(user, "a").ok()


LISTS_OPENED_FILES = """
import runpy, sys
sys.addaudithook(lambda event, arguments: event == "open" and print("opened", arguments[0]))
runpy.run_module("kernsmith", run_name="__main__")
"""


def test_adding_a_wheel_reads_none_of_the_others(user):
    old = wheel(user.cwd / "a", "1.0")
    index(user, "a").ok()
    new = wheel(user.cwd / "b", "2.0")
    added = user.run(sys.executable, "-c", LISTS_OPENED_FILES, "index", "b", "--output-dir=site")
    opened = [line for line in added.ok().out.splitlines() if line.startswith("opened")]
    assert any(new.name in line for line in opened) and not any(old.name in line for line in opened)


def test_a_cuda_that_pypis_torch_lacks_gets_its_own_torch_first(user):
    wheel(user.cwd / "a", "1.0+cu128torch2.11")
    assert "--torch-backend cu128 'torch==2.11.*'" in index(user, "a").ok().out


def test_an_index_that_0_2_0_wrote_opens_whole(user):
    for version in ("1.0+cu130torch2.16", "1.0+cu128torch2.8", "1.0"):
        wheel(user.cwd / "a", version)
    command = [sys.executable, "-m", "kernsmith", "index", "a", "--output-dir=site"]
    user.run(*command, "--base-url=http://127.0.0.1/w", PYTHONPATH=release("3e07e2e")).ok()
    before = snapshot(user.cwd / "site")
    wheel(user.cwd / "b", "2.0+cu130torch2.16")
    assert "http://127.0.0.1/w/cu128-torch2.8/" in index(user, "b").ok().out
    after = snapshot(user.cwd / "site")
    for name, content in before.items():
        if name.endswith("my-ops/index.html"):
            assert set(re.findall(rb'href="[^"]+"', content)) <= set(
                re.findall(rb'href="[^"]+"', after[name])
            )
        elif not name.endswith(".html"):
            assert after[name] == content
