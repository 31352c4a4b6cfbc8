"""A project is built in a copy, which must be the user's tree in all that a build can see."""

import os
import shutil

import pytest
from projects import KERNEL, members, noted, setup_project
from support import needs, write
from upstreams import commit, git

slow = pytest.mark.slow


def build(user, source="mine"):
    return user("wheel", source, "--arch=8.9")


def test_no_link_leads_a_write_out_of_the_copy(user):
    code = "open('link', 'w').write('rewritten'); raise SystemExit('far enough')"
    tree = setup_project(user.cwd / "mine", {"own.txt": "mine"}, before=code)
    (tree / "link").symlink_to(tree / "own.txt")
    build(user).fails()
    assert (tree / "own.txt").read_text() == "mine"


@slow
def test_an_old_object_is_older_than_its_source_in_the_copy_too(user):
    code = "note('stale', os.path.getmtime('helper.o') + 100 < os.path.getmtime('helper.c'))"
    tree = setup_project(user.cwd / "mine", {"helper.c": "", "helper.o": ""}, before=code)
    os.utime(tree / "helper.o", (10**9, 10**9))
    assert noted(build(user).wheel, "stale")


@slow
def test_a_deleted_folder_is_gone_from_the_copy(user):
    code = "note('there', os.path.isdir('optional'))"
    tree = setup_project(user.cwd / "mine", {"optional/x": ""}, before=code)
    assert noted(build(user).wheel, "there")
    shutil.rmtree(tree / "optional")
    assert not noted(build(user).wheel, "there")


@slow
def test_an_empty_folder_is_copied(user):
    tree = setup_project(user.cwd / "mine", before="pathlib.Path('empty/x').touch()")
    (tree / "empty").mkdir()
    build(user).ok()


@slow
def test_a_subpackage_in_which_cmake_once_ran_is_kept(user):
    setup_project(user.cwd / "mine", {"mine/sub/__init__.py": "", "mine/sub/CMakeCache.txt": ""})
    assert "mine/sub/__init__.py" in members(build(user).wheel)


@slow
@pytest.mark.parametrize("start", ["../..", "{cwd}"])
def test_a_subpackage_that_is_a_link_is_packed_and_watched(user, start):
    tree = setup_project(user.cwd / "mine")
    (tree / "mine/sub").symlink_to(start.format(cwd=user.cwd) + "/shared")
    for text in ("a = 1", "a = 2"):
        write(user.cwd, {"shared/__init__.py": text})
        assert members(build(user).wheel)["mine/sub/__init__.py"] == text.encode()


GIT_VERSIONING = """
    [build-system]
    requires = ["setuptools", "setuptools-git-versioning"]
    [tool.setuptools-git-versioning]
    enabled = true
"""


@slow
@pytest.mark.parametrize("source", ["mine", "git+{cwd}/mine@v1.2.0"])
def test_any_tool_gets_the_version_from_git(user, source):
    files = {"pyproject.toml": GIT_VERSIONING, ".gitignore": "*.egg-info\nbuild\n"}
    commit(setup_project(user.cwd / "mine", files, before="del more['version']"), "v1.2.0")
    assert build(user, source.format(cwd=user.cwd.as_uri())).wheel.name.startswith("mine-1.2.0+cu")


@slow
def test_setup_py_may_ask_git(user):
    code = "note('head', output('git rev-parse HEAD', check=True).stdout.strip())"
    head = commit(setup_project(user.cwd / "mine", before=code))
    assert noted(build(user).wheel, "head") == head


POETRY = """
    [build-system]
    requires = ["poetry-core"]
    build-backend = "poetry.core.masonry.api"
    [tool.poetry]
    name = "mine"
    version = "1.0"
    build = { script = "make.py", generate-setup-file = false }
    include = [{ path = "mine/libk.so", format = "wheel" }]
"""
MAKE = """
    import subprocess
    subprocess.run("nvcc -shared -Xcompiler=-fPIC k.cu -o mine/libk.so".split(), check=True)
"""


@slow
def test_poetry_leaves_out_what_git_ignores(user):
    files = {"pyproject.toml": POETRY, "make.py": MAKE, "k.cu": KERNEL, "mine/__init__.py": ""}
    files |= {".gitignore": "local_settings.py\n", "mine/local_settings.py": "secret = 1"}
    commit(write(user.cwd / "mine", files), ignored=False)
    assert sorted(members(build(user).wheel)) == ["mine/__init__.py", "mine/libk.so"]


@slow
def test_a_short_hash_with_setuptools_scm_gets_the_tags_version(user):
    config = '[build-system]\nrequires = ["setuptools", "setuptools-scm"]\n[tool.setuptools_scm]\n'
    tree = setup_project(
        user.cwd / "mine", {"pyproject.toml": config}, before="del more['version']"
    )
    short = commit(tree, "v1.2.0")[:9]
    commit(tree)
    assert build(user, f"git+{tree.as_uri()}@{short}").wheel.name.startswith("mine-1.2.0+cu")


@slow
def test_a_subdirectory_reaches_a_submodule_outside_it(user, tmp_path):
    commit(write(tmp_path / "headers", {"shared.h": KERNEL}))
    repo = tmp_path / "repo"
    setup_project(repo / "mine", {"k.cu": '#include "../third/shared.h"\n'})
    commit(repo)
    git(repo, "submodule", "add", tmp_path / "headers", "third")
    commit(repo)
    build(user, f"git+{repo.as_uri()}@main#subdirectory=mine").ok()


def test_two_repositories_behind_one_login_have_two_work_folders(user):
    urls = [f"git+ssh://git@127.0.0.1/{name}.git" for name in ("one", "two")]
    plans = [user("wheel", url, "--arch=8.9", "--dry-run").ok() for url in urls]
    assert plans[0].setting("work_dir") != plans[1].setting("work_dir")


IN_A_TEMPORARY_FOLDER = """
import sys, tempfile
if "bdist_wheel" in sys.argv:
    with tempfile.TemporaryDirectory() as folder:
        os.mkdir(f"{folder}/objects")
        pathlib.Path(folder, "objects/flags.rsp").write_text("-DFROM_THE_FILE=1")
        nvcc = "$CUDA_HOME/bin/nvcc --options-file objects/flags.rsp -o objects/extra.o"
        output(f"{nvcc} -c {os.path.abspath('extra.cu')}", cwd=folder, check=True)
"""


@pytest.mark.parametrize(
    "cache", [pytest.param("ccache", marks=needs("ccache")), pytest.param("none", marks=slow)]
)
def test_a_build_in_a_temporary_folder_compiles_once_and_leaves_nothing(user, tmp_path, cache):
    tree = setup_project(user.cwd / "mine", before=IN_A_TEMPORARY_FOLDER)
    write(tree, {"extra.cu": "int value = FROM_THE_FILE;\n"})
    temporary = tmp_path / "temporary"
    temporary.mkdir()
    built = user("wheel", "mine", "--arch=8.9", f"--cache={cache}", TMPDIR=temporary).ok()
    assert built.out.count("files] extra.cu in ") == 1
    assert not list(temporary.glob("tmp*/objects"))
