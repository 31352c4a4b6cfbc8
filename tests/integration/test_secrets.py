"""A secret in the settings or in a checkout's config is not passed on."""

import stat
import zipfile
from pathlib import Path

from projects import setup_project
from support import virtualenv, write
from upstreams import commit, git

SECRET = "hunter2hunter2"
URL = f"https://me:{SECRET}@127.0.0.1/deps"
TABLE = f"""
[tool.kernsmith.projects.mine]
env = {{ HF_TOKEN = "{SECRET}", MIRROR = "{URL}", MAX_TOKEN = "64" }}
"""


def test_no_file_that_a_build_writes_holds_a_secret(user):
    tree = setup_project(
        user.cwd / "mine", before=f"assert len(os.environ['HF_TOKEN']) == {len(SECRET)}"
    )
    commit(tree)
    git(tree, "config", "remote.origin.url", URL)
    git(tree, "config", "http.https://127.0.0.1/.extraheader", f"AUTHORIZATION: basic {SECRET}")
    git(tree, "config", f"url.{URL}.insteadOf", "deps:")
    write(user.cwd, {"pyproject.toml": TABLE})
    flags = ["--arch=8.9", f"-Cpassword={SECRET}", "--verbose"]
    variables = {"CMAKE_ARGS": f"-DDEPS={URL} -DAPI_KEY={SECRET}", "ONLY_HERE": SECRET}
    built = user("wheel", "mine", *flags, **variables).ok()

    assert SECRET not in built.text + str(built.report)
    home = Path(user.env["KERNSMITH_HOME"])
    for path in filter(Path.is_file, [*home.rglob("*"), built.wheel]):
        assert SECRET.encode() not in path.read_bytes(), path
        assert SECRET.encode().hex().encode() not in path.read_bytes(), path
    with zipfile.ZipFile(built.wheel) as wheel:
        content = b"".join(map(wheel.read, wheel.namelist()))
    assert SECRET.encode() not in content and b'"MAX_TOKEN": "64"' in content
    [copy] = home.rglob("source/mine")
    assert stat.S_IMODE(copy.parent.stat().st_mode) == 0o700


def test_a_repair_names_the_setting_whose_secret_it_lacks(user, tmp_path):
    python = f"--python={virtualenv(tmp_path / 'venv')}"
    setup_project(user.cwd / "mine")
    user("install", "./mine", "--arch=8.9", f"-Cpassword={SECRET}", python).ok()
    next(tmp_path.glob("venv/lib/*/site-packages/mine/_C*.so")).unlink()
    user("install", "--repair", python).fails("password=***", "isn't recorded")
