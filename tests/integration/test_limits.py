"""Large and odd input. Each command runs with 600 MB of memory and little processor time."""

import gzip
import io
import json
import re
import shlex
import tarfile
import zipfile

import pytest
from projects import pure_wheel
from support import KERNSMITH, declare, snapshot, virtualenv, write

from kernsmith.artifacts.publish import ledger
from kernsmith.core import limits
from kernsmith.core.runtime import storage

GIB = limits.GIB
MIB = limits.MIB


def capped(user, *arguments, seconds=15):
    """Run kernsmith. The kernel ends it at the caps, and it may write no file of 100 MB."""
    caps = ["prlimit", f"--data={600 * MIB}", f"--cpu={seconds}", f"--fsize={100 * MIB}"]
    outcome = user.run(*caps, *KERNSMITH, *arguments)
    assert "Traceback" not in outcome.err, outcome.err[-3000:]
    return outcome


def sdist_of_zeros(folder, files, size):
    """A true tar.gz, which is quick to make since gzip's streams can be joined."""
    zeros = gzip.compress(bytes(64 * MIB), 1 if size < GIB else 9)
    path = folder / "bomb-1.0.tar.gz"
    with path.open("wb") as archive:
        for number in range(files):
            member = tarfile.TarInfo(f"bomb-1.0/{number}.c")
            member.size = size
            archive.write(gzip.compress(member.tobuf()) + zeros * (size // (64 * MIB)))
        archive.write(gzip.compress(bytes(1024)))
    return path


def wheel_that_declares(folder, member, size):
    """zipfile and uv go by the size that a member declares, so the bytes needn't be there."""
    path = pure_wheel(folder, "bomb", files={"bomb/data": "0"})
    with zipfile.ZipFile(path, "a") as wheel:
        wheel.getinfo(member).file_size = size
        wheel.writestr("bomb/__init__.py", "")
    return path


def large_files(folder):
    return [path for path in folder.rglob("*") if path.is_file() and path.stat().st_size > 5 * MIB]


@pytest.mark.parametrize("command", ["wheel", "install"])
@pytest.mark.parametrize("is_remote", [False, True])
def test_an_sdist_of_40_gib_is_refused_and_leaves_nothing(
    user, tmp_path, server, command, is_remote
):
    sdist = sdist_of_zeros(tmp_path, 1, 40 * GIB)
    source = f"{server}/{sdist.name}" if is_remote else sdist
    python = virtualenv(tmp_path / "venv")
    capped(user, command, source, f"--python={python}", "--arch=8.9").fails("unpacks to 40 GiB")
    assert large_files(tmp_path) == [sdist]
    assert not list(tmp_path.glob("kernsmith-home/sdists/*/"))


@pytest.mark.slow
def test_an_sdist_of_many_parts_is_refused_long_before_its_end(user, tmp_path):
    sdist = sdist_of_zeros(tmp_path, 40, GIB)
    capped(user, "wheel", sdist, "--arch=8.9", seconds=25).fails("the limit for an archive")


@pytest.mark.parametrize("way", ["install", "requirements", "inspect", "against", "index"])
@pytest.mark.parametrize(
    ("member", "size", "words"),
    [
        ("bomb/data", 40 * GIB, "unpacks to 40 GiB"),
        ("bomb-1.0.dist-info/METADATA", 700 * MIB, "700 MiB"),
    ],
)
def test_a_wheel_past_a_limit_is_refused_on_every_way_in(user, tmp_path, way, member, size, words):
    wheel = wheel_that_declares(tmp_path / "my wheels", member, size)
    python = virtualenv(tmp_path / "venv")
    write(user.cwd, {"r.txt": f"bomb @ {wheel.as_uri()} ; python_version > '3'\n"})
    arguments = {
        "install": ["install", wheel, f"--python={python}"],
        "requirements": ["install", "-r", "r.txt", f"--python={python}"],
        "inspect": ["inspect", wheel],
        "against": ["inspect", wheel, f"--against={python}"],
        "index": ["index", wheel, "--output-dir=site"],
    }[way]
    before = snapshot(tmp_path / "venv")
    capped(user, *arguments).fails(words, "the limit")
    assert snapshot(tmp_path / "venv") == before
    assert not list(user.cwd.glob("site/*"))


@pytest.mark.parametrize("name", ["bomb-1.0.zip", "bomb-1.0-py3-none-any.whl"])
def test_a_zip_whose_compression_has_no_bound_is_refused(user, tmp_path, name):
    with zipfile.ZipFile(tmp_path / name, "w", zipfile.ZIP_BZIP2) as archive:
        archive.writestr("bomb-1.0/setup.py", "")
    python = virtualenv(tmp_path / "venv")
    for command in ("install", "wheel" if name.endswith(".zip") else "inspect"):
        flags = [] if command == "inspect" else [f"--python={python}", "--arch=8.9"]
        capped(user, command, tmp_path / name, *flags).fails("can't be bounded")


def test_an_sdist_that_is_cut_short_leaves_nothing(user, tmp_path):
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w:gz") as tar:
        tar.add(__file__, "cut-1.0/setup.py")
    (tmp_path / "cut-1.0.tar.gz").write_bytes(packed.getvalue()[:-400])
    capped(user, "wheel", tmp_path / "cut-1.0.tar.gz", "--arch=8.9").fails("is damaged")
    assert not list(tmp_path.glob("kernsmith-home/sdists/*/"))


def test_an_sdist_whose_folders_are_nested_too_deeply_is_refused(user, tmp_path):
    with tarfile.open(tmp_path / "deep-1.0.tar.gz", "w:gz") as tar:
        tar.add(__file__, "d/" * 1500 + "k.cu")
    capped(user, "wheel", tmp_path / "deep-1.0.tar.gz", "--arch=8.9").fails("nested too deeply")


def chain(key, length):
    tables = (
        f'[tool.kernsmith.targets.t{number}]\nkind = "c-library"\nsources = ["a.c"]\n'
        + (f'{key} = ["t{number - 1}"]\n' if number else "")
        for number in range(length)
    )
    return "".join(tables)


@pytest.mark.parametrize(
    "text",
    [
        "[tool.kernsmith]\narch = " + "[" * 3000 + "]" * 3000,
        "[tool.kernsmith.targets.a]\n" + "flags." * 30000 + "c = 1",
        chain("depends", 1200),
        chain("extends", 1200),
    ],
    ids=["arrays", "tables", "depends", "extends"],
)
def test_settings_that_are_nested_too_deeply_are_refused(user, text):
    write(user.cwd, {"pyproject.toml": text, "a.c": "int a;"})
    capped(user, "build", "--dry-run").fails("nested too deeply", f"{limits.NESTING} levels")


def test_requirements_files_that_are_nested_too_deeply_are_refused(user, tmp_path):
    write(user.cwd, {f"{number}.txt": f"-r {number + 1}.txt\n" for number in range(1200)})
    python = virtualenv(tmp_path / "venv")
    capped(user, "install", "-r", "0.txt", f"--python={python}").fails("nested too deeply")


def test_forty_targets_that_each_extend_the_two_before_build_within_the_caps(user):
    tables = ""
    for number in range(40):
        parents = json.dumps([f"t{other}" for other in range(max(0, number - 2), number)])
        tables += (
            f'[tool.kernsmith.targets.t{number}]\ndefines = ["D{number}"]\nextends = {parents}\n'
        )
    source = "#if defined(D0) && defined(D20) && defined(D39)\nint all;\n#else\n#error\n#endif\n"
    declare(user.cwd, {"a.c": source}, kind="c-library", more=f'extends = ["t39"]\n{tables}')
    capped(user, "build").ok()


def test_clean_reads_the_record_of_many_files_once(user):
    work = user.cwd / ".kernsmith/build"
    storage.claim(work)
    files = write(user.cwd / "out", {f"{number}.so": "" for number in range(5000)})
    entry = ledger.Published(storage.sha256(files / "0.so"), str(work), str(user.cwd))
    ledger.write(work, {str(path): entry for path in files.iterdir()})
    assert capped(user, "clean", "--dry-run", seconds=8).ok().out.count("would remove") == 5001


@pytest.mark.parametrize(
    "record",
    ['{"gpu": "../../outside"}', '{"gpu": ["cu130"], "archs": 5}', "[" * 3000, '{"gpu": "<b>"}'],
    ids=["a path", "other types", "nested", "markup"],
)
def test_a_wheels_record_names_no_folder_of_an_index(user, tmp_path, record):
    files = {"odd.py": "", "odd-1.0.dist-info/kernsmith.json": record}
    wheel = pure_wheel(tmp_path / "wheels", "odd", files=files)
    capped(user, "index", wheel, "--output-dir=deep/site").ok()
    assert list(user.cwd.rglob("*.whl")) == [user.cwd / "deep/site/files/any" / wheel.name]


def test_a_base_url_is_published_without_its_login_and_stays_one_word(user, tmp_path):
    wheel = pure_wheel(tmp_path / "wheels", "plain")
    base = 'https://me:hunter2@localhost/a b&c"d'
    said = user("index", wheel, "--output-dir=site", f"--base-url={base}").ok()
    assert not any(b"hunter2" in content for content in snapshot(user.cwd / "site").values())
    words = shlex.split(re.search("pip install .*", said.out)[0])
    assert words[2:] == ["--extra-index-url", "https://localhost/a%20b&c%22d/any/", "plain==1.0"]
    assert "'https://localhost/a%20b&c%22d/any/'" in said.out
