"""The folder of links in which a wheel is tried."""

from types import SimpleNamespace

from support import write

from kernsmith.python import clean_site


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
    python = SimpleNamespace(full_version="3.12.0")
    assert clean_site.link_requirements(["kit"], python, [site], links) == []
    assert {link.name: link.readlink() for link in links.iterdir()} == {
        name: site / name for name in ("kit", "kit-1.dist-info")
    }
