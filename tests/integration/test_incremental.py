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
def test_a_header_that_shadows_another_or_is_asked_for(user, cleans):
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
    assert "a.c changed while" in user("build-ex").ok().err
    (user.cwd / "swap").unlink()
    assert built(user) == 1
    user("clean").ok()
    assert built(user) == 1


def test_archives_however_they_are_named(user):
    for more in ('flags.link = ["lib/libpart.a"]', 'libraries = ["part"]\nlibrary-dirs = ["lib"]'):
        target(user, USES_PART, more)
        for value in (1, 2):
            archive(user, "lib/libpart.a", value, when=1_000_000_000 - value)
            assert built(user) == value
    (user.cwd / "lib/libpart.a").unlink()
    user("build-ex").fails("-lpart")


def test_a_version_script_and_a_file_of_flags(user):
    more = 'flags.link = ["-Wl,--version-script=v.map", "@linking"]'
    files = {"v.map": "{ global: *; };", "linking": "-Wl,--defsym=entry=one"}
    target(user, "int one(void) { return 1; }\nint two(void) { return 2; }", more, **files)
    assert built(user) == 1
    settled(user.cwd, {"linking": "-Wl,--defsym=entry=two"})
    assert built(user) == 2
    settled(user.cwd, {"v.map": "{ global: entry; local: *; };"})
    assert built(user) == 2 and "one" not in user.run("nm", "-D", "build/one.so").out.split()


def test_an_edit_that_keeps_the_size_and_the_mtime(user):
    other = '\n[tool.kernsmith.targets.other]\nkind = "c-library"\nsources = ["b.c"]'
    header = "env/site-packages/torch/v.h"
    target(
        user,
        ENTRY,
        'includes = ["env/site-packages/torch"]' + other,
        **{header: "#define V 1", "b.c": "int b;"},
    )
    assert built(user) == 1
    settled(user.cwd, {header: "#define V 2"})
    assert built(user) == 2
    settled(user.cwd, {"a.c": ENTRY.replace("V;", "7;"), "b.c": "int c;"}, when=1)
    user("build-ex", "--target=other").ok()
    assert built(user) == 7


def test_the_variables_that_compilers_read(user):
    source = ENTRY.replace(
        "int entry(void) { return V", "int part(void);\nint entry(void) { return V + part()"
    )
    target(
        user, source, 'libraries = ["part"]', **{"x/v.h": "#define V 10", "y/v.h": "#define V 20"}
    )
    archive(user, "x/libpart.a", 1)
    archive(user, "y/libpart.a", 2)
    for headers, libraries, wanted in (("x", "x", 11), ("y", "x", 21), ("y", "y", 22)):
        assert built(user, C_INCLUDE_PATH=headers, LIBRARY_PATH=libraries) == wanted


def test_a_define_means_the_same_to_every_compiler(user):
    text = r'"a$x-b, `c` \\ \"d\" $(e)\n"'
    files = {"a.c": "const char* c(void) { return TEXT; }\n"}
    files["b.cu"] = (
        '#include <cstring>\nextern "C" const char* c();\n'
        'extern "C" int entry() { return strcmp(c(), TEXT); }\n'
    )
    declare(user.cwd, files, more=f"defines = ['TEXT={text}']")
    assert built(user) == 0


def test_a_wheel_follows_each_kind_of_change(user, tmp_path):
    cmake = """
        gpu_library(gpu 80)
        option(BIG "" OFF)
        library(value a.c)
        target_include_directories(value PRIVATE first second)
        target_compile_definitions(value PRIVATE "ADD=0${ADD}" BIG=$<BOOL:${BIG}>)
    """
    files = {
        "a.c": ENTRY.replace("V;", "V + ADD + 100 * BIG;"),
        "second/v.h": "#define V 1",
        ".gitignore": "second/",
    }
    root = settled(
        user.cwd, cmake_project(cmake, files, '[tool.scikit-build.cmake.define]\nADD = "5"')
    )

    def value(source="."):
        outcome = wheel_of(user, "--arch=8.0", f"--source={source}").ok()
        zipfile.ZipFile(outcome.report["artifacts"][0]["path"]).extractall(tmp_path / "site")
        return answer(user, tmp_path / "site/small/libvalue.so"), outcome.compiled

    def edit(name, old, new):
        settled(root, {name: (root / name).read_text().replace(old, new)}, when=1)

    assert value() == (6, ["a.c", "compile gpu"])
    assert wheel_of(user, "--arch=8.0", "--source=.").ok().report["steps"] == []
    edit("pyproject.toml", 'ADD = "5"', "")
    edit("CMakeLists.txt", '"" OFF', '"" ON')
    assert value() == (101, ["a.c"])
    edit("a.c", "100 *", "200 *")
    assert value()[0] == 201
    copied = shutil.copytree(
        root, tmp_path / "copy[1]", ignore=shutil.ignore_patterns(".kernsmith", "dist")
    )
    commit(write(copied, {"second/v.h": "#define V 3"}), ignored=False)
    assert value(copied)[0] == 203
    settled(root, {"first/v.h": "#define V 2"})
    user("clean").ok()
    assert value()[0] == 202


def test_an_error_stops_the_rest_of_its_target(user, tmp_path):
    slow = 'case "$*" in *slow.c*) sleep 600 ;; esac; exec gcc "$@"'
    files = {"slow.c": "int slow;", "bad.c": "#include <glog/logging.h>\n"}
    declare(user.cwd, files, kind="c-library")
    append(
        user.cwd / "pyproject.toml",
        '[tool.kernsmith.targets.other]\nkind = "c-library"\nsources = ["ok.c"]',
    )
    write(user.cwd, {"ok.c": "int ok;"})
    failed = user("build-ex", "--jobs=2", CC=script(tmp_path / "cc", slow)).fails("system package")
    assert list(failed.archs) == ["other.so"]
