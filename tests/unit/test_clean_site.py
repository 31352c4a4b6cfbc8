"""The folder of links in which a wheel is tried."""

from types import SimpleNamespace

import pytest
from support import write

from kernsmith.toolchain.python import clean_site

PYTHON = SimpleNamespace(full_version="3.12.0")


def site_with(folder, packages):
    """Make a site from a table of each "name-version" and what it requires."""
    for release, needs in packages.items():
        name, version = release.split("-")
        fields = [f"Name: {name}", f"Version: {version}"]
        fields += [f"Requires-Dist: {need}" for need in needs]
        files = {
            f"{release}.dist-info/METADATA": "\n".join(fields),
            f"{release}.dist-info/RECORD": f"{release}.dist-info/RECORD,,\n",
        }
        write(folder, files)
    return folder


def linked_and_absent(tmp_path, needs, *tables):
    sites = [site_with(tmp_path / f"site{number}", table) for number, table in enumerate(tables)]
    links = tmp_path / "links"
    links.mkdir()
    absent = clean_site.link_requirements(needs, PYTHON, sites, links)
    return sorted(link.stem for link in links.iterdir()), absent


def test_only_a_packages_own_top_folders_are_linked(tmp_path):
    subfolders = [f"kit/part{number}" for number in range(50)]  # As triton 3.3 lists them.
    files = {
        **{f"{folder}/__init__.py": "" for folder in ["kit", *subfolders, "stranger"]},
        "kit-1.dist-info/METADATA": "Name: kit\nVersion: 1\n",
        "kit-1.dist-info/RECORD": "kit-1.dist-info/RECORD,,\n../../bin/kit,,\n/etc/kit.conf,,\n",
        "kit-1.dist-info/top_level.txt": "\n".join(["kit", *subfolders]),
    }
    site = write(tmp_path / "site", files)
    links = tmp_path / "links"
    links.mkdir()
    assert clean_site.link_requirements(["kit"], PYTHON, [site], links) == []
    assert {link.name: link.readlink() for link in links.iterdir()} == {
        name: site / name for name in ("kit", "kit-1.dist-info")
    }


@pytest.mark.parametrize(
    "needs",
    [["kit>=4", "kit<5"], ["kit<5", "kit>=4"], ["kit", "strict"], ["loose", "strict"]],
    ids=" ".join,
)
def test_a_package_meets_every_requirement_that_names_it(tmp_path, needs):
    users = {"kit-5": [], "loose-1": ["kit"]}
    downloaded = {"kit-4": [], "strict-1": ["kit<5"]}
    linked, absent = linked_and_absent(tmp_path, needs, users, downloaded)
    assert [release for release in linked if release.startswith("kit")] == ["kit-4"]
    assert absent == []


def test_a_version_that_the_wheel_rules_out_is_absent_whoever_else_would_take_it(tmp_path):
    needs = ["loose", "kit>=4", "kit<5"]
    linked, absent = linked_and_absent(tmp_path, needs, {"kit-5": [], "loose-1": ["kit"]})
    assert linked == ["loose-1"]
    assert absent == ["kit>=4", "kit<5"]


def test_the_version_that_is_chosen_brings_its_own_requirements(tmp_path):
    users = {"kit-5": ["new"], "new-1": [], "hub-2": []}
    downloaded = {"kit-4": ["hub<2"], "hub-1": [], "strict-1": ["kit<5"]}
    linked, _ = linked_and_absent(tmp_path, ["hub", "kit", "strict"], users, downloaded)
    assert linked == ["hub-1", "kit-4", "strict-1"]


def test_a_bound_for_another_python_does_not_count(tmp_path):
    needs = ["kit", "kit<5; python_version < '3.9'"]
    assert linked_and_absent(tmp_path, needs, {"kit-5": []}, {"kit-4": []}) == (["kit-5"], [])


def test_a_site_whose_packages_disagree_is_taken_as_it_is(tmp_path):
    users = {"kit-5": [], "strict-1": ["kit<5"]}
    assert linked_and_absent(tmp_path, ["kit", "strict"], users) == (["kit-5", "strict-1"], [])
