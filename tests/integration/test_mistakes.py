"""Input is checked where it enters, and a failure's summary leads with its real cause."""

import shutil

import pytest
from projects import KERNEL, cmake_project, setup_project
from support import declare, needs, write

slow = pytest.mark.slow


def build(user, *flags, **env):
    return user("wheel", "mine", "--arch=8.9", *flags, **env)


def test_two_defines_in_one_string_are_refused(user):
    source = "int entry(void) { return A + B; }"
    declare(user.cwd, {"a.c": source}, kind="c-library", more='defines = "A B"')
    user("build-ex").fails("'A B' is not one define")


def test_a_malformed_requirement_is_refused(user):
    setup_project(user.cwd / "mine")
    write(user.cwd, {"pyproject.toml": '[tool.kernsmith.projects.mine]\nrequires = ["six=1.16"]'})
    build(user, "--offline").fails("'six=1.16' is not a requirement")


def test_a_variable_may_name_a_cuda_source(user):
    table = '[tool.kernsmith.targets.one]\nkind = "executable"\nsources = ["${KERNEL}"]'
    write(user.cwd, {"k.cu": KERNEL + "\nint main() {}\n", "pyproject.toml": table})
    assert user("build", "--arch=8.9", KERNEL="k.cu").ok().archs == {"one": ["sm_89"]}


@slow
def test_a_pyproject_in_utf_16_builds(user):
    setup_project(user.cwd / "mine")
    (user.cwd / "pyproject.toml").write_text('[tool.kernsmith]\narch = "8.0"', encoding="utf-16")
    assert list(user("wheel", "mine").ok().archs.values()) == [["sm_80"]]


@slow
@pytest.mark.parametrize(
    ("table", "words"), [("mien]", "projects.mien"), ('mine]\nenv = { A = "{arch}" }', "{archs}")]
)
def test_a_misspelling_in_the_table_of_projects_gets_a_warning(user, table, words):
    setup_project(user.cwd / "mine", {"k.cu": "#error far enough"})
    write(user.cwd, {"pyproject.toml": f"[tool.kernsmith.projects.{table}"})
    assert any(words in warning for warning in build(user).fails().report["warnings"])


def test_an_exception_in_setup_py_leads_the_summary(user):
    code = "print('error: only a probe')\nraise LookupError('my own words')"
    setup_project(user.cwd / "mine", before=code)
    error = build(user).fails().report["error"]
    assert error["details"].endswith("in <module>\nLookupError: my own words")


def test_a_missing_tmpdir_is_named(user):
    declare(user.cwd, {"k.cu": KERNEL})
    user("build-ex", TMPDIR=user.cwd / "absent").fails("TMPDIR")


@pytest.fixture
def full_folder(user, tmp_path):
    folder = tmp_path / "full"
    folder.mkdir()
    if user.run("mount", "-t", "tmpfs", "-o", "size=4k", "none", folder).status:
        pytest.skip("mounting a small file system takes root")
    (folder / "filler").write_bytes(bytes(4096))
    yield folder
    user.run("umount", folder)


@needs("ccache")
@pytest.mark.parametrize("variable", ["TMPDIR", "CCACHE_DIR"])
def test_a_full_folder_is_named_and_ccache_is_not_blamed(user, full_folder, variable):
    declare(user.cwd, {"k.cu": KERNEL})
    failed = user("build-ex", "--cache=ccache", **{variable: full_folder}).fails("full", variable)
    assert "doesn't work with" not in failed.err


@slow
def test_a_library_that_cmake_does_not_install_is_named_with_the_fix(user):
    files = cmake_project("gpu_library(gpu 80)")
    files["CMakeLists.txt"] = files["CMakeLists.txt"].replace("install(", "# install(")
    write(user.cwd / "mine", files)
    build(user).fails("install(TARGETS")


@slow
def test_a_probe_that_failed_earlier_is_not_blamed(user):
    probe = "open('probe.c', 'w').write('#include <nccl.h>'); os.system('$CC -c probe.c')"
    setup_project(user.cwd / "mine", before=probe, libraries=["nowhere"])
    error = build(user).fails("-lnowhere").report["error"]
    assert "nccl" not in str(error) and "headers" not in str(error)


@slow
def test_an_ignored_error_in_the_projects_own_file_hides_no_later_one(user):
    ignored = "os.system('$CC -c extra.c')"
    files = {"extra.c": "#include <nccl.h>\n"}
    setup_project(user.cwd / "mine", files, before=ignored, libraries=["nowhere"])
    details = build(user).fails().report["error"]["details"]
    assert "nccl.h" in details and "-lnowhere" in details


@slow
def test_an_empty_submodule_in_a_zip_is_named(user):
    files = {".gitmodules": '[submodule "cutlass"]\npath = third/cutlass\nurl = ../cutlass\n'}
    tree = setup_project(user.cwd / "mine", {**files, "k.cu": '#include "third/cutlass/a.h"\n'})
    (tree / "third/cutlass").mkdir(parents=True)
    archive = shutil.make_archive(user.cwd / "mine-main", "zip", user.cwd, "mine")
    user("wheel", archive, "--arch=8.9").fails("The submodule third/cutlass is empty")
