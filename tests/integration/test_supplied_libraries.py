"""A library whose headers kernsmith supplies also links, and loads wherever the result goes."""

import shutil
import sys
from pathlib import Path

import pytest
from projects import KERNEL, answer, members, setup_project, unpacked
from support import declare, needs, write

pytestmark = [
    needs("micromamba"),
    pytest.mark.skipif(Path("/usr/include/glog").exists(), reason="this machine has its own glog"),
]
LOGS = '#include <glog/logging.h>\nextern "C" int entry() { LOG(INFO) << "logged"; return 7; }\n'


@pytest.mark.parametrize("more", ["", 'libraries = ["glog"]\noutput = "lib/libone.so"'])
def test_a_target_that_logs_with_glog_takes_the_library_along(user, tmp_path, more):
    program = '[tool.kernsmith.targets.demo]\nkind = "executable"\nsources = "m.c"\ndepends = "one"'
    declare(user.cwd, {"a.cpp": LOGS}, kind="c-library", more=f"{more}\n{program}")
    write(user.cwd, {"m.c": "int entry(void);\nint main(void) { return entry() != 7; }\n"})
    built = user("build").ok()
    assert {"libglog.so.1", "libgflags.so.2.2"} < built.archs.keys()
    again = user("build").ok()
    assert again.compiled == [] and again.archs == built.archs and again.report["warnings"] == []
    moved = shutil.copytree(user.cwd / "build", tmp_path / "moved")
    user("clean").ok()
    assert answer(user, next(moved.rglob("*one.so"))) == 7
    assert "logged" in user.run(moved / "demo").ok().err
    assert str(tmp_path / "kernsmith-home") not in user.run("ldd", moved / "demo").ok().out
    assert not [path for path in (user.cwd / "build").rglob("*") if path.is_file()]


def test_a_target_that_only_includes_the_header_gets_no_library(user):
    declare(user.cwd, {"a.cpp": "#include <glog/platform.h>\nint a;\n"}, kind="c-library")
    assert list(user("build").ok().archs) == ["one.so"]


def test_a_wheel_that_links_glog_holds_it(user, tmp_path):
    setup_project(user.cwd / "tiny", {"k.cu": LOGS + KERNEL}, libraries=["glog"])
    wheel = user("wheel", "tiny", "--arch=8.0").wheel
    assert "tiny.libs/libglog.so.1" in members(wheel)
    site = unpacked(wheel, tmp_path / "site")
    user.run(sys.executable, "-c", "import tiny", cwd=site).ok()
    assert answer(user, next(site.glob("tiny/_C*.so"))) == 7
