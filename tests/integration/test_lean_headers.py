"""Lean headers may never change behaviour. Each trap here compiles either way, and would differ.

The traps are set in a torch of a few lines, so that each takes a second with the real compiler.
"""

import sys

import pytest
from projects import noted, settled, setup_project
from support import declare, python_with_torch, script, write

from kernsmith.compile.launcher import search_paths
from kernsmith.compile.launcher.command import CompilerCommand
from kernsmith.compile.launcher.lean import shims
from kernsmith.compile.launcher.lean.selection import Roots, Selection

CORE = """
    namespace at {
    struct Tensor {};
    template <class T> struct caster { static const int value = 0; };
    template <class T> int cast(T) { return caster<T>::value; }
    inline int choose(long) { return 0; }
    template <class T> int operator+(T, long) { return 0; }
    template <class T> int describe(const T&) { return 0; }
    template <class T> int show(T value) { return describe(value); }
    inline int& registered() { static int count; return count; }
    }
"""
NAMED = "_is_named_by_user"
UNNAMED = "_acts_unnamed"
# What a header that the source seems not to need holds, what the source prints, and the guard.
TRAPS = {
    "a macro that #if tests": ("#define HAS_IT 1", "\n#if HAS_IT\n1\n#else\n0\n#endif\n", NAMED),
    "a macro behind another": (
        "#define HAS_IT 1",
        "\n#define MINE HAS_IT\n#if MINE\n1\n#else\n0\n#endif\n",
        NAMED,
    ),
    "a specialization, as a caster is": (
        "namespace at { template <> struct caster<Tensor> { static const int value = 1; }; }",
        "at::cast(at::Tensor{})",
        UNNAMED,
    ),
    "a better overload": (
        "namespace at { inline int choose(int) { return 1; } }",
        "at::choose(5)",
        "both",
    ),
    "an operator": (
        "namespace at { inline int operator+(Tensor, int) { return 1; } }",
        "at::Tensor{} + 5",
        UNNAMED,
    ),
    "an overload that only a template calls": (
        "namespace at { inline int describe(const Tensor&) { return 1; } }",
        "at::show(at::Tensor{})",
        UNNAMED,
    ),
    "a registration": (
        "namespace at { static int done = ++registered(); }",
        "at::registered()",
        UNNAMED,
    ),
    "an overload behind a using-directive": (
        "namespace at { inline int choose(int) { return 1; } }",
        "[] { using namespace at; return choose(5); }()",
        "both",
    ),
    "a name that a template tests for": (
        "namespace at { inline int extra(Tensor) { return 1; } }",
        "[](auto t) { if constexpr (requires { extra(t); }) return 1; else return 0; }(at::Tensor{})",
        NAMED,
    ),
}


def printed_when_lean(user, header, expression, first="", then=""):
    torch = user.cwd / "include"
    once = "#pragma once\n#include <ATen/core.h>\n"
    files = {
        "include/torch/extension.h": once
        + first
        + "#include <ATen/trap.h>\n#include <ATen/unused.h>\n",
        "include/ATen/core.h": "#pragma once\n" + CORE,
        "include/ATen/trap.h": f"{once}{header}\n",
        "include/ATen/unused.h": once + "namespace at { struct Unused {}; }\n",
        "m.cpp": f"#include <torch/extension.h>\n{then}int main() {{ return {expression}; }}\n",
    }
    write(user.cwd, files)
    argv = ["g++", "-std=c++20", f"-I{torch}", "-c", f"{user.cwd}/m.cpp", "-o", f"{user.cwd}/m.o"]
    command = CompilerCommand(argv)
    roots = Roots(str(torch), "", search_paths.of(command, str(user.cwd)))
    lean = shims.choose(command, roots, f"{user.cwd}/lean")
    lean.write()
    if flaw := lean.flaw():
        return flaw
    read = user.run(*shims.applied_to(argv, lean.folder), "-H").ok().err
    assert f"{torch}/ATen/unused.h" not in read
    user.run("g++", "m.o", "-o", "m").ok()
    return user.run("./m").status


@pytest.mark.parametrize("trap", TRAPS)
def test_a_trap_is_caught_and_only_by_its_guard(user, monkeypatch, trap):
    header, expression, guard = TRAPS[trap]
    assert printed_when_lean(user, header, expression) == 1

    is_named = Selection._is_named_by_user
    if guard != UNNAMED:
        monkeypatch.setattr(
            Selection,
            NAMED,
            lambda self, file: "trap" not in file.path[-7:] and is_named(self, file),
        )
    if guard != NAMED:
        monkeypatch.setattr(Selection, UNNAMED, lambda *_: False)
    unguarded = printed_when_lean(user, header, expression)
    if "macro" in trap:  # A second guard then sends the file back to the full headers.
        assert "would be preprocessed differently" in unguarded
    else:
        assert unguarded == 0


@pytest.mark.parametrize("macro", ["PYBIND11_VERSION_MAJOR", "ANY_OTHER"])
def test_a_header_among_the_compilers_own_never_takes_another_branch(user, monkeypatch, macro):
    adapts = f"#ifdef {macro}\nint has = 1;\n#else\nint has = 0;\n#endif\n"
    write(user.cwd, {"system/adapts.h": adapts})
    monkeypatch.setenv("CPLUS_INCLUDE_PATH", f"{user.cwd}/system")
    user.env["CPLUS_INCLUDE_PATH"] = f"{user.cwd}/system"
    result = printed_when_lean(user, f"#define {macro} 2", "has", then="#include <adapts.h>\n")
    assert result in (1, f"{user.cwd}/system/adapts.h would be preprocessed differently")


@pytest.mark.slow
def test_a_header_that_pragma_once_took_for_its_twin_may_be_read(user):
    stub = "#pragma once\nstruct Stub;\n"
    settled(user.cwd / "include", {"torch/stub.h": stub, "ATen/stub.h": stub})
    write(user.cwd, {"include/torch/first.h": "#include <torch/stub.h>\n"})
    header = "#include <ATen/stub.h>\n#define HAS_IT 1"
    assert printed_when_lean(user, header, "HAS_IT", first="#include <torch/first.h>\n") == 1


BINDING = """
    #include <torch/extension.h>
    std::vector<torch::Tensor> twice(torch::Tensor x, std::optional<torch::Tensor> y, at::ScalarType type) {
      return {torch::add(x, y.value_or(x)).to(type)};
    }
    PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) { m.def("twice", &twice); }
"""


@pytest.mark.slow
def test_a_real_binding_keeps_its_casters(user):
    declare(user.cwd, {"b.cpp": BINDING}, kind="torch-extension")
    built = user("build", "--arch=8.0", f"--python={sys.executable}", "--no-pch").ok()
    assert built.report["headers"] == {"lean": 1} and "lean headers: 1 of 1" in built.out
    call = "import torch, one; print(one.twice(torch.ones(1), None, torch.int32))"
    output = user.run(sys.executable, "-c", call, cwd=user.cwd / "build").ok().out
    assert output == "[tensor([2], dtype=torch.int32)]\n"


COMPILES_THRICE = """
import torch
objects = []
for define in ("UNREAD=1", "UNREAD=2", "READ=3"):
    output(f"$CXX -I{torch.__path__[0]}/include -D{define} -c twin.cpp", check=True)
    objects.append(pathlib.Path("twin.o").read_bytes())
note("same", [made == objects[0] for made in objects])
"""
TWIN = "#include <torch/extension.h>\n#ifdef READ\nint read = READ;\n#endif\nat::Tensor twin;\n"


@pytest.mark.slow
def test_a_file_compiles_once_for_defines_that_it_never_reads(user, tmp_path):
    python = python_with_torch(tmp_path / "venv", "2.11.0", "13.0")
    [torch] = tmp_path.glob("venv/lib/*/site-packages/torch")
    umbrella = "#include <ATen/core.h>\n#include <ATen/unused.h>\n"
    headers = {"torch/extension.h": umbrella, "ATen/core.h": CORE, "ATen/unused.h": "struct U {};"}
    settled(torch / "include", headers)
    counting = f'case "$*" in *"-c twin.cpp"*) echo >> {tmp_path}/calls;; esac; exec g++ "$@"'
    setup_project(user.cwd / "mine", {"twin.cpp": TWIN}, before=COMPILES_THRICE)
    cxx = script(tmp_path / "counting-g++", counting)
    built = user("wheel", "mine", "--arch=8.9", f"--python={python}", CXX=cxx)
    assert noted(built.wheel, "same") == [True, True, False]
    assert (tmp_path / "calls").read_text() == "\n\n"
