"""After any change, a build gives what a clean one with no cache would."""

import os
import shutil
import zipfile

import pytest
from projects import answer, cmake_project, settled, wheel_of
from support import append, declare, needs, script, write
from upstreams import commit

pytestmark = needs("ccache")
ENTRY = "#include <v.h>\nint entry(void) { return V; }\n"
USES_PART = "int part(void);\nint entry(void) { return part(); }\n"


@pytest.fixture(autouse=True)
def cached(user):
    user.env["KERNSMITH_CACHE"] = "ccache"


def target(user, source, more="", **files):
    declare(user.cwd, {"a.c": source}, kind="c-library", more=more)
    settled(user.cwd, {"a.c": source, **files})


def built(user, *flags, **env):
    user("build-ex", *flags, **env).ok()
    return answer(user, "build/one.so")


def archive(user, path, value, when=1_000_000_000):
    write(user.cwd, {"part.c": f"int part(void) {{ return {value}; }}"})
    (user.cwd / path).parent.mkdir(exist_ok=True)
    user.run("sh", "-c", f"gcc -fPIC -c part.c && rm -f {path} && ar rcs {path} part.o").ok()
    os.utime(user.cwd / path, (when, when))


@pytest.mark.parametrize("cleans", [False, True])
def test_a_header_that_shadows_another_or_is_asked_for_causes_a_compile(user, cleans):
    source = ENTRY.replace("V;", "V + W;").replace(
        "\n", '\n#if __has_include("w.h")\n#define W 10\n#else\n#define W 0\n#endif\n', 1
    )
    target(user, source, 'includes = ["first", "second"]', **{"second/v.h": "#define V 1"})
    assert built(user) == 1
    for name, text, wanted in (
        ("first/v.h", "#define V 2", 2),
        ("second/w.h", "", 12),
        ("second/w.h", None, 2),
    ):
        (user.cwd / name).unlink() if text is None else settled(user.cwd, {name: text})
        assert not cleans or user("clean").ok()
        assert built(user) == wanted
    write(user.cwd, {"second/unrelated.h": "", "notes.txt": ""})
    assert user("build-ex").ok().compiled == []


def test_a_source_that_changes_during_its_compile_never_reaches_the_cache(user, tmp_path):
    swap = """case "$*" in *" -c "*) if [ -e swap ]; then
        cp -p a.c kept; echo 'int entry(void) { return 666; }' > a.c; gcc "$@"; cp -p kept a.c; exit
    fi ;; esac; exec gcc "$@"
    """
    user.env["CC"] = script(tmp_path / "cc", swap)
    target(user, "int entry(void) { return 1; }", swap="")
    warnings = user("build-ex").ok().err
    (user.cwd / "swap").unlink()
    assert built(user) == 1
    user("clean").ok()
    assert built(user) == 1 and "a.c changed while" in warnings


@pytest.mark.parametrize(
    "more", ['flags.link = ["lib/libpart.a"]', 'libraries = ["part"]\nlibrary-dirs = ["lib"]']
)
def test_a_changed_archive_is_linked_again_however_it_is_named(user, more):
    target(user, USES_PART, more)
    for value in (1, 2):
        archive(user, "lib/libpart.a", value, when=1_000_000_000 - value)
        assert built(user) == value
    (user.cwd / "lib/libpart.a").unlink()
    user("build-ex").fails("part")


@pytest.mark.parametrize("flag", ["@it", "-Wl,--script=it", "-Wl,--version-script=it"])
def test_a_file_that_a_link_reads_causes_a_link_when_it_changes(user, flag):
    text = {
        "@it": "-Wl,--defsym=NAME=one",
        "-Wl,--script=it": "SECTIONS { NAME = one; } INSERT AFTER .text;",
        "-Wl,--version-script=it": "NAME { global: one; };",
    }[flag]
    target(user, "int one(void) { return 1; }", f'flags.link = ["{flag}"]')
    for name in ("before", "after"):
        settled(user.cwd, {"it": text.replace("NAME", name)})
        user("build-ex").ok()
        assert name in user.run("nm", "-D", "build/one.so").out


@pytest.mark.parametrize(
    ("name", "when", "first"),
    [
        pytest.param("a.c", 1_000_000_000, [], id="the same size and mtime"),
        pytest.param("a.c", 1, ["--target=other"], id="older, after a build of another target"),
        pytest.param("env/site-packages/torch/v.h", 1, [], id="older, in site-packages"),
    ],
)
def test_an_edit_that_no_time_stamp_shows_is_compiled(user, name, when, first):
    more = 'includes = ["env/site-packages/torch"]\n'
    more += '[tool.kernsmith.targets.other]\nkind = "c-library"\nsources = ["b.c"]'
    files = {"env/site-packages/torch/v.h": "#define V 1", "b.c": "int b;"}
    target(user, ENTRY.replace("V;", "V * 1;"), more, **files)
    assert built(user) == 1
    if first:
        write(user.cwd, {"b.c": "int c;"})
        user("build-ex", *first).ok()
    settled(user.cwd, {name: (user.cwd / name).read_text().replace("1", "2")}, when)
    assert built(user) == 2


def test_a_link_to_system_headers_that_comes_to_lead_elsewhere_causes_a_compile(user):
    """gcc lists such a header by its real path, where that is shorter."""
    link = user.cwd / "a-long-name"
    more = f'flags.c = ["-isystem", "{link}"]'
    target(user, ENTRY, more, **{"1/v.h": "#define V 1", "2/v.h": "#define V 2"})
    for value in (1, 2, 1):
        link.unlink(missing_ok=True)
        link.symlink_to(str(value))
        assert built(user) == value


@pytest.mark.parametrize(("name", "wanted"), [("C_INCLUDE_PATH", 21), ("LIBRARY_PATH", 12)])
def test_the_variables_that_compilers_read_cause_a_compile_when_they_change(user, name, wanted):
    source = "#include <v.h>\n" + USES_PART.replace("return", "return V +")
    headers = {"x/v.h": "#define V 10", "y/v.h": "#define V 20"}
    target(user, source, 'libraries = ["part"]', **headers)
    archive(user, "x/libpart.a", 1)
    archive(user, "y/libpart.a", 2)
    user.env |= {"C_INCLUDE_PATH": "x", "LIBRARY_PATH": "x"}
    assert built(user) == 11
    assert built(user, **{name: "y"}) == wanted


def test_a_define_means_the_same_to_every_compiler(user):
    text = r'"a$x-b, `c` \\ \"d\" $(e)\n"'
    files = {"a.c": "const char* c(void) { return TEXT; }\n"}
    files["b.cu"] = (
        '#include <cstring>\nextern "C" const char* c();\n'
        'extern "C" int entry() { return strcmp(c(), TEXT); }\n'
    )
    declare(user.cwd, files, more=f"defines = ['TEXT={text}']")
    assert built(user) == 0


@pytest.fixture
def wheel_value(user, tmp_path):
    """Builds a wheel, and gives what its library returns and what was compiled."""
    cmake = """
        gpu_library(gpu 80)
        option(BIG "" OFF)
        library(value a.c)
        target_include_directories(value PRIVATE first second)
        target_compile_definitions(value PRIVATE "ADD=0${ADD}" BIG=$<BOOL:${BIG}>)
    """
    files = {"a.c": ENTRY.replace("V;", "V + ADD + 100 * BIG;"), "second/v.h": "#define V 1"}
    files[".gitignore"] = "second/"
    settled(user.cwd, cmake_project(cmake, files, '[tool.scikit-build.cmake.define]\nADD = "5"'))

    def value(source="."):
        outcome = wheel_of(user, "--arch=8.0", f"--source={source}").ok()
        zipfile.ZipFile(outcome.report["artifacts"][0]["path"]).extractall(tmp_path / "site")
        return answer(user, tmp_path / "site/small/libvalue.so"), outcome.compiled

    return value


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "old", "new", "wanted"),
    [
        ("pyproject.toml", 'ADD = "5"', "", 1),
        ("CMakeLists.txt", '"" OFF', '"" ON', 106),
        ("a.c", "V +", "2 +", 7),
        ("first/v.h", "", "#define V 3", 8),
    ],
)
def test_a_wheel_follows_each_kind_of_change(user, wheel_value, name, old, new, wanted):
    assert wheel_value()[0] == 6
    text = (user.cwd / name).read_text() if old else ""
    settled(user.cwd, {name: text.replace(old, new)}, when=1)
    assert wheel_value() == (wanted, ["a.c"])
    assert wheel_of(user, "--arch=8.0", "--source=.").ok().report["steps"] == []


@pytest.mark.slow
def test_a_copied_tree_has_what_git_ignores_and_each_files_mode(user, wheel_value, tmp_path):
    commit(source := shutil.copytree(user.cwd, tmp_path / "copy[1]"), ignored=False)
    assert wheel_value(source)[0] == 6
    (source / "small/__init__.py").chmod(0o755)
    wheel_value(source)
    [wheel] = user.cwd.glob("dist/*.whl")
    assert zipfile.ZipFile(wheel).getinfo("small/__init__.py").external_attr >> 16 & 0o100


def test_an_error_stops_the_rest_of_its_target(user, tmp_path):
    slow = 'case "$*" in *slow.c*) sleep 600 ;; esac; exec gcc "$@"'
    files = {"slow.c": "int slow;", "bad.c": "#include <boost/absent_everywhere.hpp>\n"}
    declare(user.cwd, files, kind="c-library")
    append(
        user.cwd / "pyproject.toml",
        '[tool.kernsmith.targets.other]\nkind = "c-library"\nsources = ["ok.c"]',
    )
    write(user.cwd, {"ok.c": "int ok;"})
    failed = user("build-ex", "--jobs=2", CC=script(tmp_path / "cc", slow)).fails("system package")
    assert list(failed.archs) == ["other.so"]
