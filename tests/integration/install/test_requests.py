"""`install` asks uv the user's own question, and builds every source that it comes to."""

import hashlib
import http.server
import re
import shutil
import sys

import pytest
from install_support import Target, links, torch_on
from projects import (
    Index,
    pure_project,
    pure_wheel,
    setup_project,
)
from support import (
    script,
    serving,
    write,
)
from upstreams import commit

slow = pytest.mark.slow


def test_a_projects_sources_table_is_obeyed(user, index, target):
    index.wheel("ks_dep", "9")
    pure_project(user.cwd / "dep", "ks_dep", code="WHERE = 'own'")
    table = '[project]\nname = "ks_app"\nversion = "1.0"\ndependencies = ["ks_dep"]\n'
    table += '[tool.uv.sources]\nks_dep = { path = "dep" }\n'
    pure_project(user.cwd, "ks_app", requires=["ks_dep"], tail=table)
    user("install", ".").ok()
    assert target.value("ks_dep.WHERE") == "own"


def test_torch_stays_and_holds_the_others_to_their_bounds(user, index, target):
    for version, bound in (("1", "2.14.*"), ("2", "2.16.*")):
        torch_on(index, bound.replace("*", "0"))
        index.wheel("ks_addon", version, [f"torch=={bound}"])
    target.uv_install("torch==2.14.0")
    user("install", "ks_addon").ok()
    assert target.frozen() == ["ks-addon==1", "torch==2.14.0"]
    user("install", "ks_addon==2").fails("Your torch 2.14.0 stays")
    user("install", "-U", "ks_addon", "torch").ok()
    assert target.frozen() == ["ks-addon==2", "torch==2.16.0"]


@pytest.mark.slow
def test_a_dependency_at_a_git_url_is_built_for_the_archs(user, tmp_path, target):
    tree = setup_project(tmp_path / "tiny")
    commit(tree)
    app = pure_wheel(tmp_path, "ks_app", requires=[f"tiny @ git+{tree.as_uri()}"])
    assert list(user("install", app, "--arch=9.0").ok().archs.values()) == [["sm_90"]]
    assert target.frozen()[1].startswith(f"tiny @ git+{tree.as_uri()}@")


@pytest.mark.parametrize(
    ("flags", "setting", "status"),
    [(["--dry-run"], "", 0), (["--only-binary=:all:"], "", 1), ([], "no-build = true", 1)],
)
def test_no_code_runs_in_a_dry_run_or_where_builds_are_forbidden(
    user, index, target, trap, flags, setting, status
):
    index.wheel("ks_app", requires=["ks_dep"])
    index.sdist("ks_dep", before=trap[0])
    write(user.cwd, {"uv.toml": setting})
    outcome = user("install", "ks_app", *flags)
    assert outcome.status == status and "ks-dep" in outcome.text
    assert not trap[1].exists() and target.frozen() == []


def test_a_dry_run_tells_sources_from_wheels(user, tmp_path, index, target):
    index.wheel("ks_a")
    index.sdist("ks_b")
    local = '[project]\nname = "ks_local"\nversion = "1.0"'
    write(user.cwd, {"local/pyproject.toml": local})
    wheel = pure_wheel(tmp_path, "ks_file")
    out = user("install", "ks_a", "ks_b", "./local", wheel, "--dry-run").ok().out
    planned = dict(re.findall(r"(?m)^  (ks-\w+) .*to (build|install)", out))
    assert planned == {
        "ks-a": "install",
        "ks-b": "build",
        "ks-local": "build",
        "ks-file": "install",
    }


@slow
def test_a_dry_run_foresees_what_is_built_again(user, tmp_path, target):
    project = setup_project(tmp_path / "ks_tiny")
    install = ["install", project, "--arch=8.9"]
    user(*install).ok()
    assert "No package would change" in user(*install, "--dry-run").ok().out
    for flag in ("--arch=9.0", "--local-version"):
        assert re.search("ks-tiny .*to build", user(*install, flag, "--dry-run").ok().out)
    assert user(*install, "--local-version").ok().compiled == []
    assert [info.name for info in target.site.glob("ks_tiny-*")] == ["ks_tiny-1.0+cu130.dist-info"]
    assert "Nothing to do" in user(*install, "--local-version").ok().out
    write(project, {"added.txt": ""})
    assert re.search("ks-tiny .*to build", user(*install, "--dry-run").ok().out)


def test_only_binary_is_an_exception_to_no_binary(user, index, target, trap):
    index.wheel("ks_app")
    index.sdist("ks_app", before=trap[0])
    write(user.cwd, {"r.txt": "--no-binary :all:\n--only-binary ks_app\nks_app"})
    user("install", "-r", "r.txt").ok()
    assert not trap[1].exists()


@pytest.mark.parametrize("place", ["nowhere", "constraint", "fragment", "git"])
def test_a_missing_or_wrong_hash_stops_all_before_any_code_runs(
    user, tmp_path, index, target, trap, place
):
    sdist = index.sdist("ks_app", before=trap[0])
    commit(pure_project(tmp_path / "repo", "ks_app", before=trap[0]))
    wrong = f"--hash=sha256:{'0' * 64}"
    lines = {
        "nowhere": "--require-hashes\nks_app==1.0",
        "constraint": "ks_app",
        "fragment": f"ks_app @ {sdist.as_uri()}#sha512={'0' * 128}",
        "git": f"ks_app @ git+{(tmp_path / 'repo').as_uri()} {wrong}",
    }
    write(user.cwd, {"r.txt": lines[place], "c.txt": f"ks_app==1.0 {wrong}"})
    user("install", "-r", "r.txt", *["-c", "c.txt"] * (place == "constraint")).fails("ash")
    assert not trap[1].exists() and target.frozen() == []


@pytest.mark.parametrize("variable", ["PIP_CONSTRAINT", "UV_CONSTRAINT"])
def test_a_constraint_in_a_variable_is_obeyed(user, index, target, variable):
    for version in "12":
        index.wheel("ks_dep", version)
    index.sdist("ks_app", requires=["ks_dep"], needs=["ks_dep==2"])
    user("install", "ks_app", **{variable: write(user.cwd, {"c.txt": "ks_dep<2"}) / "c.txt"}).ok()
    assert target.frozen() == ["ks-app==1.0", "ks-dep==1"]


def test_prefer_binary_takes_an_older_wheel_and_runs_no_sdist(user, index, target, trap):
    index.wheel("ks_app", "1")
    index.sdist("ks_app", "2", before=trap[0])
    write(user.cwd, {"r.txt": "--prefer-binary\nks_app"})
    user("install", "-r", "r.txt").ok()
    assert target.frozen() == ["ks-app==1"] and not trap[1].exists()


def test_uvs_own_settings_hold_and_reach_the_build(user, index, target):
    for version in "12":
        index.wheel("ks_dep", version, files={"ks_dep.py": f"V = {version}"})
    seen = "[__import__('ks_dep').V, os.environ['MODE'], config_settings]"
    during = f"files['ks_app.py'] = 'SEEN = %r' % {seen}"
    static = '[project]\nname = "ks_app"\nversion = "1.0"\ndependencies = ["ks_dep"]\n'
    index.sdist("ks_app", requires=["ks_dep"], during=during, tail=static)
    settings = """
        [tool.uv]
        constraint-dependencies = ["ks_dep<2"]
        exclude-newer-package = { other = "2020-01-01" }
        extra-build-dependencies = { ks_app = [{ requirement = "ks_dep", match-runtime = true }] }
        extra-build-variables = { ks_app = { MODE = "fast" } }
        config-settings = { level = "3" }
    """
    write(user.cwd, {"pyproject.toml": settings})
    user("install", "ks_app").ok()
    assert target.value("ks_app.SEEN") == "[1, 'fast', {'level': '3'}]"


@pytest.mark.parametrize("place", ["the target's pip.conf", "XDG_CONFIG_DIRS"])
def test_a_private_index_in_a_file_that_is_easily_missed_is_used(user, tmp_path, target, place):
    private = Index(tmp_path / "private")
    private.wheel("ks_tool")
    private.sdist("ks_app", needs=["ks_tool"])
    if place == "XDG_CONFIG_DIRS":
        write(tmp_path, {"xdg/uv/uv.toml": f'index-url = "{private.url}"'})
    else:
        write(tmp_path, {"venv/pip.conf": f"[global]\nindex-url = {private.url}"})
    variables = {
        "VIRTUAL_ENV": None,
        "XDG_CONFIG_DIRS": tmp_path / "xdg",
        "XDG_CONFIG_HOME": tmp_path,
    }
    user("install", "ks_app", f"--python={target.python}", **variables).ok()


def test_a_files_index_replaces_those_of_pip_conf_for_builds_too(user, tmp_path, target):
    extra, private = Index(tmp_path / "extra"), Index(tmp_path / "private")
    for place, version in ((extra, "9"), (private, "1")):
        place.wheel("ks_tool", version, files={"ks_tool.py": f"V = {version}"})
        during = "files['ks_app.py'] = 'V = %d' % __import__('ks_tool').V"
        place.sdist("ks_app", version, needs=["ks_tool"], during=during)
    write(tmp_path, {"venv/pip.conf": f"[global]\nextra-index-url = {extra.url}"})
    write(user.cwd, {"r.txt": f"--index-url {private.url}\nks_app"})
    user("install", "-r", "r.txt").ok()
    assert (target.frozen(), target.value("ks_app.V")) == (["ks-app==1"], "1")


@pytest.fixture
def uncached(tmp_path):
    """The URL of `tmp_path`, on a server that lets nothing be kept."""

    class Forgetful(http.server.SimpleHTTPRequestHandler):
        def __init__(self, *arguments):
            super().__init__(*arguments, directory=tmp_path)

        def end_headers(self):
            self.send_header("Cache-Control", "no-store")
            super().end_headers()

    with serving(Forgetful) as address:
        yield f"http://{address}"


def test_an_sdist_that_uv_downloads_in_every_run_is_installed_once(
    user, tmp_path, target, uncached
):
    links(user, tmp_path).wheel("ks_dep", "1")
    # As in older sdists, only setup.py tells of the dependency.
    setup = "from setuptools import setup\nsetup(name='ks_old', version='1', install_requires=['ks_dep'])\n"
    info = "Metadata-Version: 1.1\nName: ks_old\nVersion: 1\n"
    write(tmp_path / "ks_old-1", {"setup.py": setup, "PKG-INFO": info, "ks_old.py": "VALUE = 1\n"})
    shutil.make_archive(tmp_path / "flat" / "ks_old-1", "gztar", tmp_path, "ks_old-1")
    command = ["install", "ks_old", f"--find-links={uncached}/flat/"]
    user(*command).ok()
    assert target.value("ks_old.VALUE") == "1"
    assert target.frozen() == ["ks-dep==1", "ks-old==1"]
    assert "Nothing to do" in user(*command).ok().out


@pytest.mark.slow
def test_a_package_that_imports_pkg_resources_gets_it(user, target):
    setup_project(user.cwd / "mine", {"mine/__init__.py": "import pkg_resources\nVALUE = 1\n"})
    command = ["install", "./mine", "setuptools"]
    user(*command).ok()
    assert target.value("mine.VALUE") == "1"
    assert "Nothing to do" in user(*command).ok().out


def test_requirements_files_and_urls_install_as_people_have_them(
    user, tmp_path, index, target, server, guarded
):
    for version in "12":
        index.wheel("ks_a", version)
    one, two = pure_wheel(tmp_path, "ks_b"), pure_wheel(tmp_path, "ks_c")
    lines = f"{server}/{one.name}?download=true\r\nhttp://me:${{TOKEN}}@{guarded}/{two.name}\r\n"
    (user.cwd / "windows.txt").write_text(lines, encoding="utf-16")
    write(tmp_path, {"remote.txt": "ks_a", "pins.txt": "ks_a<2"})
    files = ["-r", f"{server}/remote.txt", "-c", f"{server}/pins.txt", "-r", "windows.txt"]
    user("install", *files, TOKEN="hunter2hunter2").ok()
    assert [line.split()[0] for line in target.frozen()] == ["ks-a==1", "ks-b", "ks-c"]


def lock_of(*packages, python=">=3.8", head=""):
    return (
        f'lock-version = "1.0"\ncreated-by = "test"\nrequires-python = "{python}"\n{head}\n'
        + "".join(packages)
    )


def locked(file, more=""):
    digest = hashlib.sha256(file.read_bytes()).hexdigest()
    place = f'{{ path = "{file}", hashes = {{ sha256 = "{digest}" }} }}'
    kind = f"archive = {place}" if more == "archive" else f"{more}\nwheels = [{place}]"
    return f'[[packages]]\nname = "{file.name.partition("-")[0]}"\nversion = "1.0"\n{kind}\n'


def test_a_lock_with_groups_and_a_wheel_by_url_installs(user, tmp_path, index, target):
    index.wheel("ks_unlocked")
    by_url = locked(pure_wheel(tmp_path, "ks_a", requires=["ks_unlocked"]), "archive")
    in_group = locked(pure_wheel(tmp_path, "ks_b"), "marker = \"'dev' in dependency_groups\"")
    write(user.cwd, {"pylock.toml": lock_of(by_url, in_group, head='dependency-groups = ["dev"]')})
    user("install", "-r", "pylock.toml").ok()
    assert [line.split()[0] for line in target.frozen()] == ["ks-a"]
    user("install", "-r", "pylock.toml", "--group=dev").ok()
    assert len(target.frozen()) == 2


def test_a_lock_that_doesnt_fit_is_refused(user, tmp_path, index, target):
    wheel = index.wheel("ks_a")
    foreign = shutil.copy(wheel, tmp_path / "ks_a-1.0-cp39-cp39-win_amd64.whl")
    for lock in (lock_of(locked(foreign)), lock_of(locked(wheel), python="==3.8.*")):
        write(user.cwd, {"pylock.toml": lock})
        user("install", "-r", "pylock.toml").fails()
    assert target.frozen() == []


def test_a_frozen_torch_names_its_index(user, index, target):
    torch_on(index, "2.16.0")
    write(user.cwd, {"r.txt": "torch==2.16.0+cu132"})
    user("install", "-r", "r.txt").fails("--torch-backend=cu132")


@slow
@pytest.mark.parametrize(("flags", "pin"), [([], "1.0"), (["--local-version"], "1.0+cu130")])
def test_pip_freeze_of_our_environment_installs_again(user, tmp_path, target, flags, pin):
    links(user, tmp_path).pack(setup_project(tmp_path / "ks_tiny"), "ks_tiny")
    user("install", "ks_tiny", *flags).ok()
    frozen = user.run(sys.executable, "-m", "pip", "--python", target.python, "freeze").ok().out
    assert frozen.replace("_", "-") == f"ks-tiny=={pin}\n"
    write(user.cwd, {"frozen.txt": frozen})
    other = Target(user, tmp_path / "other")
    assert user("install", "-r", "frozen.txt", f"--python={other.python}").ok().compiled == []
    assert other.value("ks_tiny._C.__name__") == "ks_tiny._C"


def test_a_venv_in_the_folder_is_the_target(user, index):
    index.wheel("ks_a")
    target = Target(user, user.cwd / ".venv")
    user("install", "ks_a").ok()
    assert target.frozen() == ["ks-a==1.0"]


def test_what_cant_be_installed_is_called_by_its_name(user, tmp_path, target):
    write(user.cwd, {"environment.yml": "name: x", "uv.lock": "", "ops/setup.py": ""})
    user("install", "-r", "environment.yml").fails("conda environment")
    user("install", "-r", "uv.lock").fails("uv export")
    user("install", ".").fails(f"kernsmith install {user.cwd}/ops")
    old = script(tmp_path / "python3.7", '[ "$1" = --version ] && echo Python 3.7.17')
    user("install", "six", f"--python={old}").fails("Python 3.7", "3.8 or later")
