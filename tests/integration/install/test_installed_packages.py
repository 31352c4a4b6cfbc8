"""What is installed counts only if it is all that was asked for. A build sees what will be installed."""

import pytest
from install_support import links
from projects import (
    KERNEL,
    pure_project,
    setup_project,
)
from support import (
    write,
)

slow = pytest.mark.slow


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
