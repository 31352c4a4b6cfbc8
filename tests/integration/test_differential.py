"""Random edits, and after each, an incremental build beside a clean one with no cache.

KERNSMITH_TEST_STEPS sets the steps for the targets and for the wheel, as in [950, 50], and
KERNSMITH_TEST_SEED picks other edits.
"""

import itertools
import json
import os
import shutil
import subprocess

import pytest
from hypothesis import HealthCheck, Phase, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, rule, run_state_machine_as_test
from projects import cmake_project
from support import REPO, needs, script, write

pytestmark = needs("ccache")
STEPS = json.loads(os.environ.get("KERNSMITH_TEST_STEPS", "[14, 4]"))
SEED = int(os.environ.get("KERNSMITH_TEST_SEED", "0"))
VALUE = st.integers(1, 4)  # Few, so that edits often come back to what the cache has seen.
WHEN = st.sampled_from(["now", "same", "older"])
PLACES = ["", "first/", "second/", "path-x/", "path-y/"]
SOURCE = """#include "v.h"
#if __has_include(<extra.h>)
int extra_{name} = 1;
#endif
#include <of_the_compiler.h>
int compiler_{name} = OF_THE_COMPILER;
int part(void);
{declare}
int {name}(void) {{ return V + 10 * {value} + 100 * D + 1000 * part() + {call}; }}
"""


def source(name, value):
    uses = (
        {"declare": "int base(void);", "call": "base()"}
        if name == "top"
        else {"declare": "", "call": 0}
    )
    return SOURCE.format(name=name, value=value, **uses)


class Differs(AssertionError):
    pass


class Edits(RuleBasedStateMachine):
    """What happens to any tree."""

    def __init__(self, user, folder):
        super().__init__()
        self.user, self.root, self.env = user, folder / "tree", {"C_INCLUDE_PATH": "path-x"}
        self.define, self.level, self.steps = 1, 1, 0
        write(self.root, {f"{name}.c": source(name, 1) for name in ("base", "top", "side")})
        write(self.root, {"path-x/v.h": "#define V 7", "path-y/v.h": "#define V 8", "flags": ""})
        (self.root / "path-by-link").symlink_to("path-x")
        for number in (1, 2):
            header = f"#define OF_THE_COMPILER {number}"
            write(folder, {f"toolkit{number}/include/of_the_compiler.h": header})
        self.toolkit = folder / "toolkit"
        self.toolkit.write_text(f"{folder}/toolkit1/")
        self.env["CC"] = script(folder / "cc", f'exec gcc -B"$(cat {self.toolkit})" "$@"')
        self.put_archive("lib", 1, "now")
        self.describe()
        self.compare()

    def put(self, name, data, when):
        path = self.root / name
        before = path.stat().st_mtime_ns if path.exists() else 10**18
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(data if isinstance(data, bytes) else data.encode())
        if when != "now":
            os.utime(path, ns=(before, before - 10**12 * (when == "older")))

    def put_archive(self, folder, value, when):
        scratch = write(
            self.root.parent / "scratch", {"p.c": f"int part(void) {{ return {value}; }}"}
        )
        subprocess.run("gcc -fPIC -c p.c && ar rcsD p.a p.o", shell=True, cwd=scratch, check=True)
        self.put(f"{folder}/libpart.a", (scratch / "p.a").read_bytes(), when)

    def compare(self, *flags):
        """Both builds happen at the same path, so that their bytes may be compared."""
        self.steps += 1
        incremental = self.build(*flags, KERNSMITH_CACHE="ccache")
        aside = self.root.rename(self.root.with_name("aside"))
        built = shutil.ignore_patterns(".kernsmith", "build", "dist")
        shutil.copytree(aside, self.root, symlinks=True, ignore=built)
        clean = self.build(*flags, KERNSMITH_CACHE="none")
        shutil.rmtree(self.root)
        aside.rename(self.root)
        if incremental != clean:
            raise Differs(incremental, clean)
        return str(clean)

    def run(self, *flags, **env):
        paths = {name: value and self.root / value for name, value in self.env.items()}
        return self.user(*self.command, *flags, cwd=self.root, **paths, **env)

    def build(self, *flags, **env):
        artifacts = self.run(*flags, **env).ok().report["artifacts"]
        return {os.path.basename(each["path"]): each["sha256"] for each in artifacts}

    @rule(name=st.sampled_from(["base", "top", "side"]), value=VALUE, when=WHEN)
    def edit_source(self, name, value, when):
        self.put(f"{name}.c", source(name, value), when)
        self.compare()

    @rule(place=st.sampled_from(PLACES), value=VALUE, when=WHEN)
    def put_header(self, place, value, when):
        self.put(f"{place}v.h", f"#define V {value}", when)
        self.compare()

    @rule(name=st.sampled_from(["v.h", "first/v.h", "second/v.h", "early/libpart.a"]))
    def remove(self, name):
        (self.root / name).unlink(missing_ok=True)
        self.compare()

    @rule(place=st.sampled_from(PLACES[1:]))
    def toggle_optional_header(self, place):
        path = self.root / place / "extra.h"
        path.unlink() if path.exists() else self.put(f"{place}extra.h", "", "older")
        self.compare()

    @rule(folder=st.sampled_from(["lib", "early"]), value=VALUE, when=WHEN)
    def replace_archive(self, folder, value, when):
        self.put_archive(folder, value, when)
        self.compare()

    @rule(define=VALUE, level=st.integers(0, 2))
    def change_flags(self, define, level):
        self.define, self.level = define, level
        self.describe()
        self.compare()

    @rule(value=VALUE, when=WHEN)
    def edit_file_of_flags(self, value, when):
        self.put("flags", f"-Wl,--defsym=mark={value}", when)
        self.compare()

    @rule(folder=st.sampled_from(["path-x", "path-y"]))
    def redirect_link(self, folder):
        (self.root / "path-by-link").unlink(missing_ok=True)
        (self.root / "path-by-link").symlink_to(folder)
        self.compare()

    @rule(name=st.sampled_from(["notes.txt", "base.c", "flags"]))
    def touch(self, name):
        (self.root / name).touch()
        self.compare()

    @rule(number=st.sampled_from([1, 2]))
    def swap_toolkit(self, number):
        """One name and one command line, with other implicit headers."""
        self.toolkit.write_text(f"{self.toolkit}{number}/")
        self.compare()

    @rule(name=st.sampled_from(["base.c", "v.h"]))
    def fail_twice_and_mend(self, name):
        path = self.root / name
        before = path.read_bytes() if path.exists() else None
        self.put(name, "#error broken", "same")
        for _ in range(2 * (self.root.parent.name != "idle")):
            self.run(KERNSMITH_CACHE="ccache").fails("broken")
        path.unlink() if before is None else self.put(name, before, "same")
        self.compare()

    @rule()
    def change_nothing(self):
        self.compare()

    @rule(folder=st.sampled_from(["path-x", "path-y", "path-by-link"]))
    def change_variable(self, folder):
        self.env["C_INCLUDE_PATH"] = folder
        self.compare()

    @rule(flags=st.sampled_from([[], ["--keep-artifacts"]]))
    def clean(self, flags):
        self.user("clean", *flags, cwd=self.root).ok()
        self.compare()


class Targets(Edits):
    command = ("build", "--offline")

    def describe(self):
        shared = f"""
            [tool.kernsmith.targets.shared]
            kind = "c-library"
            includes = ["first", "second"]
            defines = ["D={self.define}"]
            libraries = ["part"]
            library-dirs = ["early", "lib"]
            flags = {{ c = ["-O{self.level}"], link = ["@flags"] }}
        """
        own = '[tool.kernsmith.targets.{0}]\nextends = "shared"\nsources = ["{0}.c"]\n'.format
        write(
            self.root,
            {
                "pyproject.toml": shared
                + own("base")
                + own("side")
                + own("top")
                + 'depends = ["base"]'
            },
        )

    @rule(
        name=st.sampled_from(["base", "top", "side"]),
        place=st.sampled_from(PLACES),
        value=VALUE,
        when=WHEN,
    )
    def edit_and_build_one(self, name, place, value, when):
        self.put(f"{place}v.h", f"#define V {value}", when)
        self.compare(f"--target={name}")


class Wheel(Edits):
    command = ("kernels-wheel", "--source=.", "--arch=8.0")

    def describe(self):
        cmake = f"""
            gpu_library(gpu 80)
            set(LEVEL {self.level} CACHE STRING "")
            library(all_three base.c top.c side.c)
            target_include_directories(all_three PRIVATE first second)
            target_compile_options(all_three PRIVATE -O${{LEVEL}} -DD=0${{D}})
            target_link_directories(all_three PRIVATE early lib)
            target_link_libraries(all_three part)
            target_link_options(gpu PRIVATE -Wl,--discard-all)
            target_link_options(all_three PRIVATE @${{CMAKE_SOURCE_DIR}}/flags)
        """
        defines = f'[tool.scikit-build.cmake.define]\nD = "{self.define}"' * (self.define % 2)
        write(self.root, cmake_project(cmake, pyproject=defines))


class Enough(BaseException):
    pass


def explore(machine, user, tmp_path, steps):
    """Make that many comparisons, in short runs, since hypothesis gives each only some rules."""
    made, runs, trees = itertools.count(), itertools.count(), set()

    class Counted(machine):
        def compare(self, *flags):
            if self.root.parent.name == "idle":
                return
            if next(made) >= steps:
                raise Enough
            trees.add(super().compare(*flags))

    def start():
        # A batch's first example is the simplest, one rule again and again, so it builds nothing.
        folder = tmp_path / str(next(runs)) / ("run" if next(tries) else "idle")
        return Counted(user, folder)

    chosen = settings(
        max_examples=9,  # From 10 on, it begins with more such simple ones.
        stateful_step_count=min(steps, 20),
        deadline=None,
        database=None,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )
    with pytest.raises(Enough):
        for batch in itertools.count():
            tries = itertools.count()
            run_state_machine_as_test(seed(SEED * 1000 + batch)(start), settings=chosen)
    print(f"{steps} steps gave {len(trees)} different results")
    assert len(trees) > 1


@pytest.mark.parametrize(("machine", "steps"), list(zip([Targets, Wheel], STEPS, strict=True)))
def test_an_incremental_build_equals_a_clean_one(user, tmp_path, machine, steps):
    explore(machine, user, tmp_path, steps)


MECHANISMS = {
    "watching where headers are sought": (
        "compile/launcher/input_scan.py",
        "self.inputs.watch(folder, set(by_first_part), present)",
        "pass",
    ),
    "the stamp of a cache hit": (
        "compile/launcher/caching.py",
        'if entry.how == "hit":',
        "if False:",
    ),
    "the ctime in a signature": (
        "core/fingerprint.py",
        "if disk.signature(path) != known:",
        "if known and disk.signature(path)[:2] != known[:2]:",
    ),
    "the compiler's own search path": (
        "core/compilers.py",
        'return [line[1:] for line in listing.splitlines() if line.startswith(" ")]',
        "return []",
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("mechanism", MECHANISMS)
def test_the_comparison_fails_without_any_one_mechanism(user, tmp_path, mechanism):
    name, old, new = MECHANISMS[mechanism]
    file = shutil.copytree(REPO / "src", tmp_path / "src") / "kernsmith" / name
    assert old in file.read_text()
    file.write_text(file.read_text().replace(old, new))
    user.env["PYTHONPATH"] = tmp_path / "src"
    with pytest.raises(Differs):
        explore(Targets, user, tmp_path, 400)
