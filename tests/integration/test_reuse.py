"""A wheel is reused only if its build would read the same again, and a rebuild says what has changed."""

import json
import shutil
import subprocess
from pathlib import Path

import pytest
from projects import (
    KERNEL,
    answer,
    c_project,
    cmake_project,
    members,
    pure_wheel,
    shared_library,
    value_in,
)
from support import clean_env, declare, needs, release, script, write
from upstreams import commit, git

OUTSIDE = {"value.h": "#include <outside.h>\n"}


def build(user, *flags, source="mine", **env):
    return user("wheel", source, "--arch=8.0", *flags, **env).ok()


def rebuilt(user, value, cause, *flags, pattern="*/_C*.so", **env):
    """The next build gives `value` and names the cause, and the one after it has nothing to do."""
    outcome = build(user, *flags, **env)
    assert value_in(user, outcome.wheel, pattern) == value
    assert str(cause) in outcome.report["results"]["rebuilt"]
    assert f"Building again: {outcome.report['results']['rebuilt']}." in outcome.out
    assert build(user, *flags, **env).report["results"]["reused"] == "last build"


def as_a_colleague(user, tmp_path, source="mine", **env):
    """Build a copy of the user's folder, from the same store but with another home."""
    theirs = shutil.copytree(user.cwd, tmp_path / "colleague/work", symlinks=True)
    home = {"KERNSMITH_HOME": clean_env(theirs.parent)["KERNSMITH_HOME"], "CCACHE_DIR": None}
    return build(user, source=source, cwd=theirs, **home, **env)


@pytest.fixture
def shared(user, tmp_path):
    user.env["KERNSMITH_STORE"] = tmp_path / "store"


def test_a_header_that_a_one_step_nvcc_reads_is_an_input(user, tmp_path):
    nvcc = "$CUDA_HOME/bin/nvcc -shared -Xcompiler=-fPIC k.cu -o mine/libk.so"
    kernel = '#include <outside.h>\nextern "C" int entry() { return VALUE; }\n' + KERNEL
    before = f"'bdist_wheel' in __import__('sys').argv and output('{nvcc} -I{tmp_path}/include')"
    c_project(user.cwd / "mine", before, {"k.cu": kernel}, 'package_data={"": ["*.so"]},')
    header = write(tmp_path, {"include/outside.h": "#define VALUE 1"}) / "include/outside.h"
    build(user)
    header.write_text("#define VALUE 2")
    rebuilt(user, 2, header, pattern="*/libk.so")


@pytest.mark.parametrize(
    ("folder", "flags"), [("prefix/include", []), ("my-packages/x", ["--store=none"])]
)
@pytest.mark.slow
def test_a_header_in_the_compilers_prefix_or_beside_packages_is_an_input(
    user, tmp_path, folder, flags
):
    for name in ("gcc", "g++"):
        script(tmp_path / "prefix/bin" / name, f'exec {shutil.which(name)} "$@"')
    user.env |= {"CXX": tmp_path / "prefix/bin/g++", "CPATH": tmp_path / folder}
    c_project(user.cwd / "mine", files=OUTSIDE)
    header = write(tmp_path / folder, {"outside.h": "#define VALUE 1"}) / "outside.h"
    build(user, *flags)
    header.write_text("#define VALUE 2")
    rebuilt(user, 2, header, *flags)


@needs("make")
@pytest.mark.slow
def test_a_variable_that_a_makefile_reads_and_another_cc_cause_a_build(user, tmp_path):
    makefile = "all:\n\t@echo -DVALUE=$(LEVEL)+MORE\n"
    more = {"Makefile": makefile, "value.h": "#ifndef MORE\n#define MORE 0\n#endif\n"}
    c_project(user.cwd / "mine", "flags.append(output('make'))", more)
    build(user, LEVEL=1)
    rebuilt(user, 2, "$LEVEL", LEVEL=2)
    other = script(tmp_path / "cc", f'exec {shutil.which("gcc")} -DMORE=10 "$@"')
    rebuilt(user, 12, "a compiler", LEVEL=2, CC=other)


def test_a_new_release_of_a_build_requirement_causes_a_build(user, tmp_path):
    user.env["UV_FIND_LINKS"] = tmp_path / "links"
    system = {"pyproject.toml": '[build-system]\nrequires = ["setuptools", "ks_tool"]\n'}
    c_project(user.cwd / "mine", "from ks_tool import flags", system)
    pure_wheel(tmp_path / "links", "ks_tool", "1", files={"ks_tool.py": "flags = ['-DVALUE=1']"})
    build(user)
    pure_wheel(tmp_path / "links", "ks_tool", "2", files={"ks_tool.py": "flags = ['-DVALUE=2']"})
    rebuilt(user, 2, "the build requirement ks-tool")


@needs("pkg-config")
@pytest.mark.slow
def test_a_package_that_pkg_config_comes_to_find_causes_a_build(user, tmp_path):
    user.env["PKG_CONFIG_PATH"] = tmp_path
    c_project(user.cwd / "mine", "flags += output('pkg-config --cflags ks_package').split()")
    build(user)
    write(tmp_path, {"ks_package.pc": "Name: k\nDescription: k\nVersion: 1\nCflags: -DVALUE=2\n"})
    rebuilt(user, 2, "")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("search", "file"),
    [
        (
            "find_package(KsThing QUIET)\nset(FOUND ${KsThing_FOUND})",
            "lib/cmake/KsThing-1/KsThingConfig.cmake",
        ),
        ("find_library(FOUND ksthing)", "lib/libksthing.so"),
        ("find_path(FOUND ksthing.h)", "include/ksthing.h"),
        ("include(CheckIncludeFile)\ncheck_include_file(ksthing.h FOUND)", "include/ksthing.h"),
    ],
)
def test_what_cmake_comes_to_find_causes_a_build(user, tmp_path, search, file):
    prefix = write(tmp_path / "prefix", {"lib/cmake/other/x": "", "include/other.h": ""})
    user.env |= {"CMAKE_PREFIX_PATH": prefix, "CPATH": prefix / "include"}
    cmake = f"gpu_library(gpu 80)\n{search}\nif(FOUND)\nadd_definitions(-DMORE=2)\nendif()\nlibrary(a a.c)"
    files = {"a.c": "#ifndef MORE\n#define MORE 0\n#endif\nint entry(void) { return MORE; }"}
    write(user.cwd / "mine", cmake_project(cmake, files))
    build(user)
    write(prefix, {"lib/libunrelated.so": "", "lib/cmake/Unrelated/x": ""})
    assert build(user).report["results"]["reused"] == "last build"
    write(prefix, {file: ""})
    rebuilt(user, 2, prefix, pattern="*/liba.so")


@pytest.mark.slow
def test_a_header_that_a_failed_probe_lacked_causes_a_build_when_it_appears(user, tmp_path):
    user.env["CPATH"] = tmp_path
    probe = "flags += ['-DVALUE=2'] * bool(output('$CC -c probe.c && echo yes'))"
    c_project(user.cwd / "mine", probe, {"probe.c": "#include <ksthing.h>\n"})
    build(user)
    write(tmp_path, {"ksthing.h": ""})
    rebuilt(user, 2, tmp_path / "ksthing.h")


@pytest.mark.slow
@pytest.mark.parametrize(
    "reading",
    [
        "dict(os.environ).get('MINE_VALUE', 0)",
        "sum(int(v) for k, v in os.environ.items() if k.startswith('MINE_'))",
        "output('echo $MINE_VALUE') or 0",
        "output('echo $((MINE_VALUE + 0))')",
        "output('env | grep ^MINE_')[-1:] or 0",
        "output('perl generator.pl') or 0",
        """output('python -I -c "import os; print(os.getenv(\\\\"MINE_VALUE\\\\", 0))"')""",
    ],
)
def test_each_way_to_read_a_variable_makes_it_an_input(user, reading):
    c_project(
        user.cwd / "mine",
        f"flags.append('-DVALUE=%s' % ({reading}))",
        {"generator.pl": "print $ENV{MINE_VALUE};"},
    )
    build(user)
    assert ("reused" in build(user, UNRELATED=1).report["results"]) != ("env |" in reading)
    rebuilt(user, 2, "$MINE_VALUE", MINE_VALUE=2)


@pytest.mark.slow
def test_a_program_on_path_that_is_run_with_no_environment_is_an_input(user, tmp_path):
    tool = user.put_on_path("ks-tool", f"/bin/cat {tmp_path}/value")
    write(tmp_path, {"value": "1"})
    c_project(
        user.cwd / "mine", "flags.append('-DVALUE=' + output('env -i $(command -v ks-tool)'))"
    )
    build(user)
    write(tmp_path, {"value": "2"})
    rebuilt(user, 2, tmp_path / "value")
    script(tool, "echo 3")
    rebuilt(user, 3, "the program ks-tool")


def test_an_edit_is_named_and_an_undone_one_comes_from_the_store(user):
    tree = c_project(user.cwd / "mine", files={"value.h": "#define VALUE 1"})
    assert "rebuilt" not in build(user).report["results"]
    write(tree, {"value.h": "#define VALUE 2"})
    rebuilt(user, 2, "value.h has changed")
    write(tree, {"value.h": "#define VALUE 1"})
    assert build(user).report["results"]["reused"] == "store"


def test_a_colleague_with_other_commits_around_a_subfolder_compiles_nothing(user, tmp_path, shared):
    repo = write(user.cwd / "repo", {"common/value.h": "#define VALUE 1", "README": ""})
    c_project(repo / "mine", files={"value.h": '#include "../common/value.h"'})
    commit(repo, "v1")
    build(user, source="repo/mine")
    write(repo, {"README": "more"})
    commit(repo, "v2")
    write(repo, {"untracked": ""})
    theirs = {"UNRELATED": "1", "CI": "true", "TERM": "dumb", "MAX_JOBS": "1", "MAKEFLAGS": "-j3"}
    assert (
        as_a_colleague(user, tmp_path, "repo/mine", **theirs).report["results"]["reused"] == "store"
    )
    write(repo, {"common/value.h": "#define VALUE 2"})
    again = build(user, source="repo/mine")
    assert (
        value_in(user, again.wheel) == 2 and "common/value.h" in again.report["results"]["rebuilt"]
    )


@pytest.mark.slow
def test_a_file_in_the_home_folder_is_each_persons_own(user, tmp_path, shared):
    c_project(user.cwd / "mine", "flags.append('-DVALUE=' + output('cat ~/value'))")
    homes = write(tmp_path, {"one/value": "1", "two/value": "2", "three/value": "1"})
    user.env["UV_CACHE_DIR"] = user.run("uv", "cache", "dir").ok().out.strip()
    build(user, HOME=homes / "one")
    assert value_in(user, build(user, HOME=homes / "two").wheel) == 2
    assert build(user, HOME=homes / "three").report["results"]["reused"] == "store"


@pytest.mark.parametrize(
    "why",
    [
        "used the network",
        *(pytest.param(why, marks=pytest.mark.slow) for why in ("traced", "fetched")),
    ],
)
def test_what_cant_be_accounted_for_is_never_reused(user, tmp_path, server, why):
    write(tmp_path, {"dependency/value": "1", "static.c": "int main() { return getchar() - 48; }"})
    commit(tmp_path / "dependency")
    subprocess.run(["gcc", "-w", "-static", "static.c", "-o", "static"], cwd=tmp_path, check=True)
    readings = {
        "used the network": "__import__('urllib.request').request.build_opener("
        f"__import__('urllib').request.ProxyHandler({{}})).open('{server}/dependency/value').read().decode()",
        "traced": f"output('{tmp_path}/static < {tmp_path}/dependency/value; echo $?')",
        "fetched": f"output('rm -rf d; git clone -q {tmp_path}/dependency d; cat d/value')",
    }
    c_project(user.cwd / "mine", f"flags.append('-DVALUE=' + {readings[why]})")
    assert why in build(user).out.partition("The wheel won't be reused: its build ")[2]
    assert not list(Path(user.env["KERNSMITH_HOME"]).glob("store/*/*"))
    commit(write(tmp_path / "dependency", {"value": "2"}))
    again = build(user)
    assert value_in(user, again.wheel) == 2 and why in again.report["results"]["rebuilt"]


@pytest.mark.slow
def test_a_clone_at_a_commit_is_accounted_for(user, tmp_path):
    dependency = write(tmp_path / "dependency", {"value": "1"})
    commit(dependency)
    pin = git(dependency, "rev-parse", "HEAD").strip()
    c_project(
        user.cwd / "mine",
        f"output('rm -rf d; git clone {dependency.as_uri()} d; git -C d checkout {pin}')",
    )
    build(user)
    assert build(user).report["results"]["reused"] == "last build"


@pytest.mark.slow
def test_a_large_ignored_file_is_copied_only_if_the_build_reads_it(user):
    before = "flags.append('-DVALUE=' + (output('head -c1 $WEIGHTS </dev/null') or '0'))"
    tree = c_project(user.cwd / "mine", before, {".gitignore": "*.ckpt\n"})
    with (tree / "huge.ckpt").open("wb") as file:
        file.truncate(1 << 40)  # Copying or hashing this would never end.
    (tree / "small.ckpt").write_text("2" * (2 << 20))
    commit(tree, ignored=False)
    assert "starts again" not in build(user).out
    rebuilt(user, 2, "$WEIGHTS", WEIGHTS="small.ckpt")
    (tree / "small.ckpt").write_text("3" * (2 << 20))
    rebuilt(user, 3, "small.ckpt", WEIGHTS="small.ckpt")


@needs("ccache")
@pytest.mark.parametrize(
    "asking",
    [
        "#define NAME <optional.h>\n#if __has_include(NAME)",
        "#define TEXT(x) #x\n#define HAS(x) __has_include(TEXT(x))\n#if HAS(optional.h)",
    ],
)
def test_a_header_that_a_macro_has_named_causes_a_compile_when_it_appears(user, asking):
    code = f"{asking}\nint entry(void) {{ return 2; }}\n#else\nint entry(void) {{ return 1; }}\n#endif\n"
    declare(
        user.cwd,
        {"a.c": code, "include/other.h": ""},
        kind="c-library",
        more='includes = ["include"]',
    )
    user("build").ok()
    write(user.cwd, {"include/optional.h": ""})
    user("clean").ok()
    assert answer(user, user("build").wheel) == 2


def test_a_skipped_target_that_has_an_old_library_is_named(user):
    hopper = (
        '[tool.kernsmith.targets.hopper]\nkind = "cuda-library"\nsources = "a.cu"\narch = "9.0"'
    )
    declare(user.cwd, {"a.cu": KERNEL}, more=hopper)
    user("build", "--arch=9.0", "--target=hopper").ok()
    [warning] = user("build", "--arch=8.0").ok().report["warnings"]
    assert str(user.cwd / "build/hopper.so") in warning and "stale" in warning


def test_a_rebuilt_local_wheel_that_a_target_requires_is_installed_again(user, tmp_path):
    def wheel(value):
        return pure_wheel(tmp_path, "ks_dep", files={"ks_dep/dep.h": f"#define VALUE {value}"})

    table = f'requires = ["ks_dep @ {wheel(1).as_uri()}"]\nincludes = ["${{package:ks_dep}}"]'
    code = "#include <dep.h>\nint entry(void) { return VALUE; }"
    declare(user.cwd, {"a.c": code}, kind="c-library", more=table)
    assert answer(user, user("build").wheel) == 1
    wheel(2)
    assert answer(user, user("build").wheel) == 2


@pytest.mark.slow
def test_clean_finds_the_store_of_0_3_0(user):
    c_project(user.cwd / "mine")
    build(user, PYTHONPATH=release("15226cb"))
    [entry] = Path(user.env["KERNSMITH_HOME"]).glob("store/v1/mine/*")
    assert "reused" not in build(user).report["results"]
    user("clean", "mine").ok()
    assert not entry.exists() and not list(entry.parents[2].glob("v2/*"))


def library_that_returns(folder, value):
    shared_library(folder, "libks.so", f"int get(void) {{ return {value}; }}")


def link_to_version(folder, value):
    write(folder, {f"sdk-{value}/x": ""})
    (folder / "sdk").unlink(missing_ok=True)
    (folder / "sdk").symlink_to(f"sdk-{value}")


def file_that_says(folder, value):
    write(folder, {"value": str(value) * value})


READINGS = {
    "a generator's library": (
        "output('$CC main.c -L$OUT -lks -Wl,-rpath,$OUT -o $TMPDIR/main; $TMPDIR/main; echo $?')",
        library_that_returns,
    ),
    "ctypes": ("__import__('ctypes').CDLL(OUT + '/libks.so').get()", library_that_returns),
    "a link's target": ("os.path.realpath(OUT + '/sdk')[-1]", link_to_version),
    "readlink": ("output('readlink $OUT/sdk')[-1]", link_to_version),
    "a file that is open for writing too": ("open(OUT + '/value', 'r+').read(1)", file_that_says),
    "a file's size": ("os.path.getsize(OUT + '/value')", file_that_says),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", READINGS)
def test_each_way_to_read_a_file_makes_it_an_input(user, tmp_path, name):
    reading, change = READINGS[name]
    outside = user.env["OUT"] = tmp_path / "outside"
    before = f"OUT = os.environ['OUT']\nflags.append('-DVALUE=%s' % {reading})"
    c_project(user.cwd / "mine", before, {"main.c": "int get(void); int main() { return get(); }"})
    change(outside, 1)
    build(user)
    change(outside, 2)
    rebuilt(user, 2, outside)


@pytest.mark.slow
def test_a_wheel_that_holds_a_path_under_home_is_each_persons_own(user, tmp_path, shared):
    c_project(
        user.cwd / "mine", "pathlib.Path('mine/sdk.py').write_text(repr(output('echo ~/sdk')))"
    )
    user.env["UV_CACHE_DIR"] = user.run("uv", "cache", "dir").ok().out.strip()
    build(user, HOME=tmp_path / "one")
    assert b"two/sdk" in members(build(user, HOME=tmp_path / "two").wheel)["mine/sdk.py"]


@pytest.mark.slow
def test_a_fresh_clone_of_a_setuptools_scm_project_compiles_nothing(user, tmp_path, shared):
    system = '[build-system]\nrequires = ["setuptools", "setuptools-scm"]\n[tool.setuptools_scm]\n'
    tree = c_project(user.cwd / "mine", files={"pyproject.toml": system})
    write(tree, {"setup.py": (tree / "setup.py").read_text().replace('version="1.0",', "")})
    commit(tree, "v1.2")
    build(user)
    git(tmp_path, "clone", "--quiet", tree, "clone/mine")
    theirs = build(user, cwd=tmp_path / "clone", GIT_PAGER="cat")
    assert theirs.report["results"]["reused"] == "store" and "1.2" in theirs.wheel.name


@pytest.mark.slow
def test_a_search_up_to_the_root_is_no_input(user, tmp_path):
    search = (
        "[[path.is_dir() for path in folder.iterdir()] for folder in pathlib.Path.cwd().parents]"
    )
    c_project(user.cwd / "mine", search)
    build(user)
    write(tmp_path, {"unrelated": ""})
    assert build(user).report["results"]["reused"] == "last build"


def test_bytecode_that_appears_beside_a_module_builds_nothing(user, tmp_path):
    cache = tmp_path / "library" / "__pycache__"
    cache.parent.mkdir()
    # Python asks so before it writes the bytecode of what it has imported.
    c_project(user.cwd / "mine", before=f"os.path.isdir({str(cache)!r})")
    user("wheel", "mine", "--arch=8.9").ok()
    cache.mkdir()
    assert "Nothing to build" in user("wheel", "mine", "--arch=8.9").ok().out


def test_a_wheel_for_this_very_processor_is_not_taken_on_another(user, tmp_path, shared):
    c_project(user.cwd / "mine", "flags += ['-march=native', '-DVALUE=1']")
    build(user)
    # There is only one processor here, so the stored record is given another.
    [file] = (tmp_path / "store").rglob("entry.json")
    entry = json.loads(file.read_text())
    [processor] = [each for each in entry["record"]["answers"] if each[0] == "processor"]
    processor[-1] = "another"
    file.write_text(json.dumps(entry))
    assert "but the processor differs here" in as_a_colleague(user, tmp_path).out
