"""A session's own class of options."""

import enum
import sys
from dataclasses import dataclass, field, make_dataclass
from pathlib import Path
from typing import Literal

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import write

import kernsmith
from kernsmith.cli import flags
from kernsmith.core.settings.fields import declared
from kernsmith.core.settings.resolving import Invocation, resolve


class Colour(enum.Enum):
    RED = enum.auto()
    BLUE = enum.auto()


@dataclass(frozen=True)
class Mine(kernsmith.Options):
    ref: str = "main"
    tile: int = 64
    scale: float | None = None
    debug: bool = False
    data: Path | None = None
    sizes: tuple[int, ...] = ()
    config: Literal["Debug", "Release"] = "Release"
    colour: Colour = Colour.RED
    sources: list[str] = field(default_factory=list)
    level: int = kernsmith.option("N", "How hard to try, up to 100%", default=1, env="MY_LEVEL")
    cuda_version: str = "12.8"


def settle(kind, words, folder=Path("/"), **defaults):
    given = flags.parse("mine", kind, words) | {"root": "/"}
    return resolve("mine", kind, Invocation(given, folder, defaults=defaults), {})


def test_each_field_is_a_flag_of_its_type(tmp_path):
    words = "--ref v1 --tile 8 --scale .5 --debug --data d --sizes 1 --sizes 2 --config Debug"
    options = settle(Mine, [*words.split(), "--colour=blue", "--sources=a b"], tmp_path)
    assert (options.ref, options.tile, options.scale, options.debug) == ("v1", 8, 0.5, True)
    assert (options.data, options.sizes, options.sources) == (tmp_path / "d", (1, 2), ("a b",))
    assert (options.config, options.colour) == ("Debug", Colour.BLUE)


def test_a_flag_beats_a_variable_a_keyword_and_the_fields_default(monkeypatch):
    assert (settle(Mine, []).level, settle(Mine, [], level=2).level) == (1, 2)
    monkeypatch.setenv("MY_LEVEL", "3")
    assert (settle(Mine, [], level=2).level, settle(Mine, ["--level=4"]).level) == (3, 4)


def test_a_restated_common_option_keeps_its_parser(monkeypatch):
    monkeypatch.delenv("CUDA_VERSION", raising=False)
    assert settle(Mine, []).cuda_version == (12, 8)
    assert settle(Mine, ["--cuda-version=13.0"]).cuda_version == (13, 0)


@pytest.mark.parametrize(
    ("word", "message"),
    [("--tile=x", "--tile: can't read 'x'"), ("--config=debug", "not a choice")],
)
def test_a_bad_value_is_refused_by_its_flag(word, message):
    with pytest.raises(kernsmith.KernsmithError, match=message):
        settle(Mine, [word])


def test_a_field_with_no_default_is_required():
    kind = make_dataclass("Needy", [("ref", str)], bases=(kernsmith.Options,), frozen=True)
    assert settle(kind, ["--ref=v1"]).ref == "v1"
    with pytest.raises(kernsmith.KernsmithError, match="needs --ref"):
        settle(kind, [])


@pytest.mark.parametrize(
    ("name", "kind", "message"), [("origins", str, "uses itself"), ("table", dict, "no flag can")]
)
def test_a_field_that_cant_be_a_flag_is_refused(name, kind, message):
    fields = [(name, kind, field(default=None))]
    with pytest.raises(kernsmith.KernsmithError, match=message):
        declared(make_dataclass("Odd", fields, bases=(kernsmith.Options,), frozen=True))


def test_a_class_that_is_no_dataclass_is_refused():
    class Plain(kernsmith.Options):
        ref: str = "main"

    with pytest.raises(kernsmith.KernsmithError, match="ref is no flag"):
        declared(Plain)


@settings(derandomize=True, deadline=None, max_examples=50)
@given(st.text(), st.lists(st.integers(), max_size=3))
def test_any_value_comes_through_as_it_was_typed(text, sizes):
    options = settle(Mine, [f"--ref={text}", *(f"--sizes={size}" for size in sizes)])
    assert (options.ref, options.sizes) == (text, tuple(sizes))


def test_own_options_are_flags_under_nox_and_invoke(user):
    shared = """
        from __future__ import annotations
        from dataclasses import dataclass
        from pathlib import Path
        import kernsmith, nox

        @dataclass(frozen=True)
        class Mine(kernsmith.Options):
            tile: int = 64
            data: Path | None = None

        def show(build):
            'Say the tile.'
            print(f"tile={build.options.tile + 1}")
    """
    session = """
        @nox.session(venv_backend="none")
        def mine(session):
            with kernsmith.building(session, options=Mine) as build:
                show(build)
    """
    task = "\n        show = kernsmith.task(show, options=Mine)\n"
    write(user.cwd, {"noxfile.py": shared + session, "tasks.py": shared + task})
    for words in ("nox -- --tile 8", "invoke show --tile 8", "invoke show -- --tile 8"):
        assert "tile=9" in user.run(sys.executable, "-m", *words.split()).ok().out
    assert "Default: 64" in user.run(sys.executable, "-m", "nox", "--", "--help").ok().out
