"""`install --repair` builds what was built before."""

import json

import pytest
from install_support import links
from projects import (
    Index,
    c_project,
)
from support import (
    release,
    write,
)

slow = pytest.mark.slow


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
def test_a_repair_of_a_url_with_a_login_takes_that_from_netrc(user, tmp_path, target, guarded):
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
