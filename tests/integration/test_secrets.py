"""A secret in the settings, the environment or the tree is neither saved nor passed on."""

import base64
import stat
import zipfile
from pathlib import Path

from projects import KERNEL, cmake_project, pure_wheel, setup_project
from support import declare, virtualenv, write
from upstreams import commit, git

SECRET = "hunter2hunter2"
PLACES = """
    table_env table_url table_requires table_cmake table_setting flag_setting flag_cmake flag_setup
    variable_cmake variable_url variable_flags variable_token variable_plain index_variable index_file
    remote header instead_of ignored_file hidden_file target_define source_url
""".split()


def secret(place):
    assert place in PLACES
    return f"{SECRET}{PLACES.index(place):02}"


def url(place, path="/deps"):
    return f"https://me:{secret(place)}@127.0.0.1{path}"


def files_holding(folders, secrets):
    """The place of each secret that is in any file, as it is or as a tool may spell it."""
    found = set()
    for path in (path for folder in folders for path in folder.rglob("*") if path.is_file()):
        content = path.read_bytes()
        if zipfile.is_zipfile(path) and path.suffix == ".whl":
            with zipfile.ZipFile(path) as wheel:
                content = b"".join(map(wheel.read, wheel.namelist()))
        for place, text in secrets.items():
            spellings = [
                text.encode(),
                text.encode().hex().encode(),
                base64.b64encode(f"me:{text}".encode()),
            ]
            found |= {(place, str(path)) for spelling in spellings if spelling in content}
    return found


def test_no_file_that_a_build_writes_holds_a_secret(user, tmp_path, server):
    helper = pure_wheel(tmp_path / "links", "ks_helper")
    settings = f"""
        env = {{ HF_TOKEN = "{secret("table_env")}", MIRROR = "{url("table_url")}", MAX_TOKEN = "64" }}
        requires = ["ks_helper @ {server}/links/{helper.name}?token={secret("table_requires")}"]
        cmake-args = ["-DAPI_KEY={secret("table_cmake")}"]
    """
    target = f"""
        defines = ["TOKEN={secret("target_define")}"]
        [tool.kernsmith.projects.mine]
        {settings}
        config-settings = ["password={secret("table_setting")}"]
        [tool.kernsmith.projects.small]
        {settings}
    """
    declare(user.cwd, {"a.cu": KERNEL}, more=target)
    before = "print(os.environ['GITHUB_TOKEN'], open('.env').read()[:1], dict(os.environ)['PLAIN'][:1])\n"
    before += "import sys; sys.argv = [word for word in sys.argv if 'token' not in word]  # --token"
    tree = setup_project(user.cwd / "mine", {".gitignore": ".env\n"}, before=before)
    write(tree, {".env": secret("ignored_file")})
    commit(tree, ignored=False)
    git(tree, "config", "remote.origin.url", url("remote"))
    git(tree, "config", "http.https://127.0.0.1/.extraheader", f"AUTHORIZATION: {secret('header')}")
    git(tree, "config", f"url.{url('instead_of')}.insteadOf", "deps:")
    cmake = cmake_project("gpu_library(gpu 80)\nlibrary(a a.c)", {"a.c": "int a;"})
    write(user.cwd / "small", cmake | {".netrc": secret("hidden_file")})
    write(
        tmp_path,
        {
            "config/uv/uv.toml": f'[[index]]\nname = "mine"\nexplicit = true\nurl = "{url("index_file")}"'
        },
    )
    user.env |= {
        "CMAKE_ARGS": f"-DPASSWORD={secret('variable_cmake')} -DDEPS={url('variable_url')}",
        "CFLAGS": f"-DSECRET={secret('variable_flags')}",
        "GITHUB_TOKEN": secret("variable_token"),
        "PLAIN": secret("variable_plain"),
        "UV_INDEX_MINE_PASSWORD": secret("index_variable"),
        "XDG_CONFIG_HOME": tmp_path / "config",
        "TORCH_CUDA_ARCH_LIST": "8.0",
        "KERNSMITH_STORE": tmp_path / "store",
        "TMPDIR": write(tmp_path / "tmp", {"empty": ""}),
    }
    python = virtualenv(tmp_path / "venv")
    of_setup = [
        f"-Cpassword={secret('flag_setting')}",
        f"--setup-args=--token={secret('flag_setup')}",
    ]
    runs = [
        user("install", "./mine", *of_setup, f"--python={python}", "--verbose").ok(),
        user("wheel", "small", f"--cmake-args=-DTOKEN={secret('flag_cmake')}", "--verbose").ok(),
        user("build", "--verbose").ok(),
        user("wheel", f"git+{url('source_url', ':1/mine.git')}", "--offline").fails(),
    ]

    assert SECRET not in "".join(run.text + str(run.report) for run in runs)
    home = Path(user.env["KERNSMITH_HOME"])
    written = [home / "work", *(tmp_path / name for name in ("store", "tmp", "ccache", "venv"))]
    written += [user.cwd / name for name in (".kernsmith", "dist", "build")]
    assert files_holding(written, {place: secret(place) for place in PLACES}) == set()
    assert SECRET not in (user.cwd / "compile_commands.json").read_text()
    assert files_holding(written, {"no secret": '"MAX_TOKEN": "64"'})
    [copy] = home.rglob("source/mine")
    assert stat.S_IMODE(copy.parent.stat().st_mode) == 0o700
    assert user("build").ok().compiled == []


def test_a_repair_names_the_setting_whose_secret_it_lacks(user, tmp_path):
    python = f"--python={virtualenv(tmp_path / 'venv')}"
    setup_project(user.cwd / "mine")
    user("install", "./mine", "--arch=8.9", f"-Cpassword={SECRET}", python).ok()
    next(tmp_path.glob("venv/lib/*/site-packages/mine/_C*.so")).unlink()
    user("install", "--repair", python).fails("password=***", "isn't recorded")
