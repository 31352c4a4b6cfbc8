"""The real import is the oracle: on a generated wheel, "will load" and "won't" must both be true."""

import json
import random
import sys

import pytest
from projects import module, pure_wheel, shared_library, unpacked
from support import virtualenv, write

WHEELS_AT_ONCE = 25


def mostly(dice, usual, *others):
    """Most wheels should have one fault or none, since one fault hides another."""
    return usual if dice.random() < 0.85 else dice.choice(others)


def search_flags(dice, right):
    entry = mostly(dice, right, "", "$ORIGIN/elsewhere", "$ORIGIN/../x:" + right, "lib")
    kind = dice.choice(["--enable-new-dtags", "--disable-new-dtags"])  # RUNPATH, or RPATH.
    return [f"-Wl,{kind}", *([f"-Wl,-rpath,{entry}"] if entry else [])]


def version_flags(folder, version):
    write(folder, {"versions": f"{version} {{ global: *; }};"})
    return ["-Wl,--version-script=versions"] if version else []


def call_into(dice, number, depth):
    """Return the declaration, the call and the flags with which a file uses the next library."""
    if number == depth:
        return "", "0", []
    name = f"f{number}"
    flags = mostly(dice, ["-Wl,--no-as-needed", f"-l{number}"], [])
    if dice.random() < 0.2:
        return f"int {name}(void) __attribute__((weak));", f"{name} ? {name}() : 0", flags
    return f"int {name}(void);", f"{name}()", flags


def generate(dice, folder, name):
    """A module, and a chain of libraries in which each calls the next."""
    files = {f"{name}/__init__.py": dice.choice(["from . import _C", ""])}
    depth = dice.randrange(4)
    for number in reversed(range(depth)):
        declared, call, flags = call_into(dice, number + 1, depth)
        flags += search_flags(dice, dice.choice(["$ORIGIN", "${ORIGIN}", ""]))
        file = f"lib{number}.so"
        source = f"{declared} int f{number}(void) {{ return {call}; }}"
        version = dice.choice(["", "V1"])
        # What is shipped may be another build than the one that its user is linked against.
        shipped = mostly(dice, source, source.replace(f"f{number}(", "other("))
        shipped_version = mostly(dice, version, "V2")
        content = shared_library(
            folder, file, shipped, *flags, *version_flags(folder, shipped_version)
        )
        shared_library(folder, file, source, *flags, *version_flags(folder, version))
        if place := mostly(dice, "lib/", "lib/", "other/", None):
            files[f"{name}/{place}{file}"] = content
    declared, call, flags = call_into(dice, 0, depth)
    source = module(mostly(dice, "_C", "_C", "_D"), call, declared)
    flags += search_flags(dice, "$ORIGIN/lib")
    file = dice.choice(["_C.so", "_C.abi3.so", f"_C.{sys.implementation.cache_tag}-PLATFORM.so"])
    file = file.replace("PLATFORM", sys.implementation._multiarch)
    files[f"{name}/{file}"] = shared_library(folder, "_C.so", source, *flags)
    return pure_wheel(folder.parent / "wheels", name, files=files)


@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 20))]
)
def test_the_verdict_is_that_of_a_real_import(user, tmp_path, seed):
    dice = random.Random(seed)
    imports = {}
    for name in (f"p{number}" for number in range(WHEELS_AT_ONCE)):
        site = unpacked(generate(dice, tmp_path / name, name), tmp_path / name / "site")
        imports[name] = user.run(sys.executable, "-Sc", f"import {name}._C", cwd=site)
    python = virtualenv(tmp_path / "venv")
    judged = json.loads(user("inspect", tmp_path / "wheels", f"--against={python}", "--json").out)

    assert len(judged["packages"]) == WHEELS_AT_ONCE
    for package in judged["packages"]:
        real = imports[package["name"]]
        assert bool(package["faults"]) == bool(real.status), (package, real.err)
    assert {bool(real.status) for real in imports.values()} == {True, False}
