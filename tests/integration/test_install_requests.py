"""`install` asks uv the user's own question, builds every source, and changes all or nothing."""

import base64
import hashlib
import http.server
import json
import re
import shutil
import signal
import subprocess
import sys

import pytest
from projects import (
    KERNEL,
    Index,
    c_project,
    module,
    pure_project,
    pure_wheel,
    setup_project,
    shared_library,
)
from support import (
    KERNSMITH,
    needs,
    release,
    script,
    serving,
    snapshot,
    virtualenv,
    wait_until,
    write,
)
from upstreams import UV, commit

slow = pytest.mark.slow
TORCH = {"torch/__init__.py": "", "torch/version.py": "__version__ = '{0}'\ncuda = '13.0'\n"}


class Target:
    def __init__(self, user, folder):
        self.user = user
        self.python = virtualenv(folder)
        [self.site] = folder.glob("lib/*/site-packages")

    def frozen(self):
        return self.user.run(UV, "pip", "freeze", "--python", self.python).ok().out.splitlines()

    def value(self, expression):
        code = f"import {expression.partition('.')[0]}; print({expression})"
        return self.user.run(self.python, "-IBc", code).ok().out.strip()

    def uv_install(self, *arguments):
        self.user.run(UV, "pip", "install", "--python", self.python, *arguments).ok()


@pytest.fixture
def index(user, tmp_path):
    """The only index that the user's settings lead to."""
    made = Index(tmp_path / "index")
    user.env["UV_DEFAULT_INDEX"] = made.url
    return made


@pytest.fixture
def target(user, tmp_path):
    user.env |= {"VIRTUAL_ENV": tmp_path / "venv", "TORCH_CUDA_ARCH_LIST": "8.0"}
    return Target(user, tmp_path / "venv")


@pytest.fixture
def trap(tmp_path):
    """Code for a backend, and the file that it leaves if it runs."""
    return f"open({str(tmp_path / 'ran')!r}, 'w')", tmp_path / "ran"


def torch_on(index, version):
    files = {name: text.format(version) for name, text in TORCH.items()}
    return index.wheel("torch", version, files=files)


def links(user, tmp_path):
    """A folder of packages beside PyPI, from which a setup.py gets its setuptools."""
    folder = Index(tmp_path / "links")
    user.env["UV_INDEX"] = folder.url
    return folder


# uv is asked the user's own question.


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
def test_a_constraint_in_a_variable(user, index, target, variable):
    for version in "12":
        index.wheel("ks_dep", version)
    index.sdist("ks_app", requires=["ks_dep"], needs=["ks_dep==2"])
    user("install", "ks_app", **{variable: write(user.cwd, {"c.txt": "ks_dep<2"}) / "c.txt"}).ok()
    assert target.frozen() == ["ks-app==1.0", "ks-dep==1"]


def test_prefer_binary(user, index, target, trap):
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
def test_a_private_index_in_a_file_that_is_easily_missed(user, tmp_path, target, place):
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
def guarded(tmp_path):
    """The address of a server for `tmp_path`, which wants the login me:hunter2hunter2."""

    class Guarded(http.server.SimpleHTTPRequestHandler):
        def send_head(self):
            self.directory = str(tmp_path)
            wanted = f"Basic {base64.b64encode(b'me:hunter2hunter2').decode()}"
            return (
                super().send_head()
                if self.headers["Authorization"] == wanted
                else self.send_error(401)
            )

        def log_message(self, *_):
            pass

    with serving(Guarded) as address:
        yield address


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


def test_an_sdist_that_uv_downloads_in_every_run(user, tmp_path, target, uncached):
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


def test_files_and_urls_as_people_have_them(user, tmp_path, index, target, server, guarded):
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


def test_a_lock_with_groups_and_a_wheel_by_url(user, tmp_path, index, target):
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


# "Already installed" means all that was asked.


@slow
def test_other_archs_are_built_though_the_version_is_installed(user, tmp_path, target):
    links(user, tmp_path).pack(setup_project(tmp_path / "ks_tiny"), "ks_tiny")
    user("install", "ks_tiny").ok()
    assert "Nothing to do" in user("install", "ks_tiny").ok().out
    assert list(user("install", "ks_tiny", "--arch=9.0").ok().archs.values()) == [["sm_90"]]
    assert list(user("install", "--repair", "--arch=12.0").ok().archs.values()) == [["sm_120"]]


@slow
def test_a_published_wheel_for_other_archs_with_no_sdist_gets_a_warning(user, tmp_path, target):
    built = user("wheel", setup_project(tmp_path / "ks_tiny"), "--no-local-version").wheel
    links(user, tmp_path).add(built)
    [warning] = user("install", "ks_tiny", "--arch=9.0").ok().report["warnings"]
    assert "no code for the GPU (9.0)" in warning


def test_a_patch_reaches_an_installed_package_and_none_of_its_dependencies(user, index, target):
    index.sdist("ks_dep", code="V = 1\n")
    index.sdist("ks_app", requires=["ks_dep"], code="V = 1\n")
    index.wheel("ks_app", requires=["ks_dep"])
    write(
        user.cwd,
        {"fix.patch": "--- a/src/ks_app.py\n+++ b/src/ks_app.py\n@@ -1 +1 @@\n-V = 1\n+V = 2\n"},
    )
    target.uv_install("--no-deps", "ks_app")
    user("install", "ks_app", "--patch=fix.patch").ok()
    assert (target.value("ks_app.V"), target.value("ks_dep.V")) == ("2", "1")
    assert "Nothing to do" in user("install", "ks_app", "--patch=fix.patch").ok().out


def test_an_install_whose_import_fails_fails_again(user, index, target):
    index.sdist("ks_app", code="raise ValueError('broken')")
    for _ in range(2):
        user("install", "ks_app").fails("broken")
        assert target.frozen() == []


def test_a_package_that_has_lost_a_file_is_installed_again(user, index, target):
    pure_project(user.cwd / "app", "ks_app", code="V = 1")
    user("install", "./app").ok()
    assert user("install", "./app").ok().report["steps"] == []
    (target.site / "ks_app.py").unlink()
    user("install", "./app").ok()
    assert target.value("ks_app.V") == "1"


def test_a_release_that_is_passed_over_gets_a_warning(user, index, target):
    index.wheel("ks_app", "1")
    index.wheel("ks_app", "2", link_attributes='data-requires-python="&gt;=3.6.x.y"')
    assert "no valid bound" in user("install", "ks_app").ok().report["warnings"][0]


# It builds against, and checks against, what will be installed.


def test_a_package_that_compiles_at_run_time_gets_a_note(user, index, target):
    write(pure_project(user.cwd / "app", "ks_app"), {"src/kernel.cu": KERNEL})
    assert "at run time" in user("install", "./app").ok().out


@pytest.mark.parametrize("other", ["ks_dep", "./dep"])
def test_a_build_may_import_what_is_listed_beside_it(user, index, target, other):
    index.wheel("ks_dep")
    pure_project(user.cwd / "dep", "ks_dep")
    index.sdist("ks_app", before="import ks_dep")
    user("install", "ks_app", other).ok()


def test_a_build_gets_the_numpy_that_will_be_installed(user, index, target):
    index.wheel("oldest_supported_numpy", requires=["numpy==1"])
    for version in "123":
        index.wheel("numpy", version, files={"numpy.py": f"V = {version}"})
    during = "files['ks_app.py'] = 'V = %d' % __import__('numpy').V"
    index.sdist("ks_app", requires=["numpy"], needs=["oldest-supported-numpy"], during=during)
    user("install", "ks_app", "numpy==2").ok()
    assert target.value("ks_app.V") == "2"


@pytest.mark.parametrize(("bound", "version"), [("==1", "1"), pytest.param("", "2", marks=slow)])
def test_a_build_requirement_is_another_of_the_sources_if_that_suits(
    user, index, target, bound, version
):
    index.wheel("ks_gen", "1", files={"ks_gen.py": "V = 1"})
    pure_project(user.cwd / "gen", "ks_gen", "2", code="V = 2")
    during = "files['ks_app.py'] = 'V = %d' % __import__('ks_gen').V"
    pure_project(user.cwd / "app", "ks_app", needs=[f"ks_gen{bound}"], during=during)
    user("install", "./app", "./gen").ok()
    assert (target.value("ks_app.V"), target.value("ks_gen.V")) == (version, "2")


def test_an_editable_hatchling_project_must_import(user, target):
    table = '[build-system]\nrequires = ["hatchling"]\nbuild-backend = "hatchling.build"\n'
    table += '[project]\nname = "ks_app"\nversion = "1"\n'
    write(
        user.cwd / "app",
        {"pyproject.toml": table, "ks_app/__init__.py": "raise ValueError('broken')"},
    )
    user("install", "-e", "app").fails("broken")
    assert target.frozen() == []
    write(user.cwd / "app", {"ks_app/__init__.py": ""})
    user("install", "-e", "app").ok()
    assert target.frozen() == [f"-e {(user.cwd / 'app').as_uri()}"]


def test_what_the_host_provides_is_excused_to_the_end(user, index, target):
    index.sdist("ks_app", code="import host_program")
    user("install", "ks_app", "--provided=host*").ok()
    assert "Nothing to do" in user("install", "ks_app", "--provided=host*").ok().out


# The last step can be undone.


def test_a_wheel_that_wont_load_leaves_the_working_one(user, tmp_path, index, target):
    shared_library(tmp_path / "c", "libgone.so", "int gone(void) { return 1; }")
    source = module("ks_app", "gone()", "int gone(void);")
    index.wheel("ks_app", "1")
    index.wheel(
        "ks_app", "2", files={"ks_app.so": shared_library(tmp_path / "c", "m.so", source, "-lgone")}
    )
    target.uv_install("ks_app==1")
    before = snapshot(target.site)
    user("install", "-U", "ks_app").fails("libgone.so", "unchanged")
    assert snapshot(target.site) == before


@needs("unshare")
def test_a_full_disk_leaves_the_old_version(user, tmp_path, index):
    if user.run("unshare", "-rm", "mount", "-t", "tmpfs", "none", user.cwd).status:
        pytest.skip("this machine allows no private mounts")
    index.wheel("ks_app", "1")
    index.wheel("ks_app", "2", files={"ks_app/large.py": "#" * (8 << 20)})
    steps = "mkdir v; mount -t tmpfs -o size=4m none v; uv venv -q v; uv pip install -q -p v ks_app==1; "
    steps += "kernsmith install -U ks_app --python v; status=$?; ls -A v/lib/*/site-packages; exit $status"
    failed = user.run("unshare", "-rm", "sh", "-c", steps).fails("No space left", "unchanged")
    assert [name for name in failed.out.splitlines() if name.startswith(("ks_", ".k"))] == [
        "ks_app-1.dist-info",
        "ks_app.py",
    ]


def test_an_interrupt_in_the_last_check_leaves_the_old_version(user, tmp_path, index, target):
    waits = "import sys, time\nif sys.prefix.endswith('stage'): "
    waits += f"open({str(tmp_path / 'checking')!r}, 'w'); time.sleep(60)"
    index.wheel("ks_app", "1")
    index.sdist("ks_app", "2", code=waits)
    target.uv_install("ks_app==1")
    process = subprocess.Popen(
        [*KERNSMITH, "install", "-U", "ks_app"],
        cwd=user.cwd,
        env=user.environment(),
        # A shell's background job ignores Ctrl-C, and its children would too.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    wait_until((tmp_path / "checking").exists, 90)
    process.send_signal(signal.SIGINT)
    assert process.wait() != 0 and target.frozen() == ["ks-app==1"]


KILLED_AT_A_MOVE = """
import os, shutil, sys
from kernsmith.__main__ import main
moves = iter(range(int(sys.argv.pop())))
move = shutil.move
shutil.move = lambda *paths: os._exit(9) if next(moves, None) is None else move(*paths)
main()
"""


@pytest.mark.parametrize("moves", [2, 9, 15])
def test_a_change_that_was_killed_midway_is_undone(user, index, target, moves):
    for version in "12":
        index.wheel(
            "ks_app",
            version,
            files={f"ks_app/{name}.py": version for name in ("a", "b", f"v{version}")},
        )
    target.uv_install("ks_app==1")
    before = snapshot(target.site)
    assert (
        user.run(sys.executable, "-c", KILLED_AT_A_MOVE, "install", "-U", "ks_app", moves).status
        == 9
    )
    user("install", "ks_app==1").ok()
    assert snapshot(target.site) == before


def test_a_cpu_twin_doesnt_overwrite_the_gpu_package(user, index, target):
    for name in ("ks_runtime", "ks_runtime_gpu"):
        index.wheel(name, files={"ks_runtime.py": f"NAME = {name!r}"})
    index.wheel("ks_app", requires=["ks_runtime"])
    target.uv_install("ks_runtime_gpu")
    user("install", "ks_app").fails("both own ks_runtime.py", "--excludes")
    write(user.cwd, {"twins.txt": "ks_runtime"})
    user("install", "ks_app", "--excludes=twins.txt").ok()
    assert target.value("ks_runtime.NAME") == "ks_runtime_gpu"


# --repair builds what was built before.


def break_library(target):
    next(target.site.glob("ks_tiny/_C*.so")).unlink()


@slow
def test_a_repair_goes_back_to_the_index_that_a_file_named(user, tmp_path, target, trap):
    private = Index(tmp_path / "private")
    private.pack(c_project(tmp_path / "ks_tiny", files={"ks_tiny/own.py": "'private'"}), "ks_tiny")
    links(user, tmp_path).sdist("ks_tiny", before=trap[0])
    write(user.cwd, {"r.txt": f"--extra-index-url {private.url}\nks_tiny"})
    user("install", "-r", "r.txt", UV_INDEX=None).ok()
    break_library(target)
    user("install", "--repair").ok()
    assert list(target.site.glob("ks_tiny/_C*.so")) and not trap[1].exists()

    # 0.3.0 saved no origin.
    break_library(target)
    next(target.site.glob("ks_tiny-*/kernsmith-origin.json")).unlink()
    user("install", "--repair").fails("isn't the one that was installed", "--index-url")
    assert not trap[1].exists()
    user("install", "--repair", f"--index={private.url}").ok()


@slow
def test_a_repair_names_a_variable_that_the_build_read(user, target):
    c_project(user.cwd / "ks_tiny", "flags.append('-DVALUE=' + os.environ.get('LEVEL', '0'))")
    user("install", "./ks_tiny", LEVEL=2).ok()
    break_library(target)
    user("install", "--repair").fails("$LEVEL", "isn't set")
    user("install", "--repair", LEVEL=2).ok()


@slow
def test_a_repair_of_a_url_with_a_login(user, tmp_path, target, guarded):
    sdist = Index(tmp_path / "index").pack(c_project(tmp_path / "ks_tiny"), "ks_tiny")
    user("install", f"http://me:hunter2hunter2@{guarded}/{sdist.relative_to(tmp_path)}").ok()
    recorded = json.loads(next(target.site.glob("ks_tiny-*/direct_url.json")).read_text())
    assert recorded["url"].startswith(f"http://{guarded}/") and recorded["archive_info"]["hashes"]
    break_library(target)
    netrc = (
        write(tmp_path, {"netrc": "machine 127.0.0.1 login me password hunter2hunter2"}) / "netrc"
    )
    user("install", "--repair", NETRC=netrc, UV_NO_CACHE=1).ok()


@slow
def test_a_repair_reads_what_0_3_0_has_installed(user, tmp_path, target):
    links(user, tmp_path).pack(
        c_project(tmp_path / "ks_tiny", files={"ks_tiny/own.py": "1"}), "ks_tiny"
    )
    write(
        user.cwd, {"fix.patch": "--- /dev/null\n+++ b/ks_tiny/patched.py\n@@ -0,0 +1 @@\n+pass\n"}
    )
    user("install", "ks_tiny", "--patch=fix.patch", PYTHONPATH=release("15226cb")).ok()
    break_library(target)
    user("install", "--repair").ok()
    assert (
        list(target.site.glob("ks_tiny/_C*.so")) and (target.site / "ks_tiny/patched.py").exists()
    )


# What is in the target stays as uv would leave it.


@pytest.mark.parametrize("installer", ["uv", pytest.param("kernsmith", marks=slow)])
def test_a_package_from_a_folder_is_never_swapped_for_an_indexs(user, index, target, installer):
    index.wheel("ks_lib", "9")
    index.wheel("ks_app", requires=["ks_lib"])
    tree = pure_project(user.cwd / "lib", "ks_lib", code="V = 1")
    target.uv_install(tree) if installer == "uv" else user("install", tree).ok()
    write(tree, {"src/ks_lib.py": "V = 2"})
    user("install", "ks_app").ok()
    assert target.value("ks_lib.V") == "1"
    user("install", "ks_lib").ok()
    assert target.frozen() == ["ks-app==1.0", f"ks-lib @ {tree.as_uri()}"]


@slow
def test_an_editable_projects_new_dependency_is_installed(user, tmp_path, target):
    links(user, tmp_path).wheel("ks_dep")
    keywords = "install_requires=open('needs.txt').read().split(),"
    tree = c_project(user.cwd / "mine", files={"needs.txt": ""}, keywords=keywords)
    user("install", "-e", "mine").ok()
    write(tree, {"needs.txt": "ks_dep"})
    user("install", "-e", "mine").ok()
    assert "ks-dep==1.0" in target.frozen()


def test_scripts_bytecode_and_removals(user, tmp_path, index):
    files = {
        "ks_a.py": "def main(): print('ran')",
        "ks_a-1.0.dist-info/entry_points.txt": "[console_scripts]\nks-a = ks_a:main",
    }
    index.wheel("ks_a", files=files)
    index.wheel("ks_b")
    user.run(UV, "venv", "--relocatable", f"--python={sys.executable}", "first").ok()
    install = "echo ks_b | kernsmith install -r - --python first"
    user.run("sh", "-c", install).ok()
    exact = ["install", "ks_a", "--exact", "--python=first"]
    for flags in (["--dry-run"], []):
        assert re.search("ks-b 1.0 +removed", user(*exact, *flags, UV_COMPILE_BYTECODE=1).ok().out)
    moved = (user.cwd / "first").rename(tmp_path / "moved")
    assert list(moved.rglob("ks_a.*.pyc")) and user.run(moved / "bin/ks-a").ok().out == "ran\n"


def test_uvs_setting_for_another_place_is_refused(user, index, target):
    write(user.cwd, {"uv.toml": '[pip]\ntarget = "elsewhere"'})
    user("install", "ks_a").fails("`target`")
