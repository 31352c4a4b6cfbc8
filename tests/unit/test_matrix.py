"""How a table becomes cells, and how nox runs one."""

import json
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import write

from kernsmith.cli.matrix_cells import Matrix
from kernsmith.core.errors import SettingError


def cells_of(root, table):
    write(root, {"pyproject.toml": f"[tool.kernsmith.matrix]\n{table}"})
    return {cell.name: cell for cell in Matrix(root).cells}


def test_a_build_is_multiplied_only_by_the_axes_that_it_uses(tmp_path):
    table = 'builds = ["build_ex", "flashinfer_wheel"]\ntorch = [2.8, 2.14]\nref = ["main", "a/b"]'
    assert list(cells_of(tmp_path, table)) == [
        "build_ex",
        *(f"flashinfer_wheel-torch{v}-ref{r}" for v in ("2.8", "2.14") for r in ("main", "a_b")),
    ]


def test_include_and_exclude_work_as_in_githubs_matrices(tmp_path):
    table = """builds = ["wheel"]
    arch = [8.0, 9.0]
    compress = [true, false]
    exclude = [{arch = 8.0, compress = true}]
    include = [{jobs = 1}, {arch = 9.0, jobs = 2}, {arch = 12.0}, {session = "mine", size = 3}]"""
    assert {name: cell.added for name, cell in cells_of(tmp_path, table).items()} == {
        "wheel-arch8.0-no-compress": {"jobs": "1"},
        "wheel-arch9.0-compress": {"jobs": "2"},
        "wheel-arch9.0-no-compress": {"jobs": "2"},
        "wheel-arch12.0": {},
        "mine-size3": {},
    }


def test_a_version_is_taken_as_written_and_names_stay_short_unless_they_clash(tmp_path):
    cells = cells_of(tmp_path, 'builds = ["wheel"]\ntorch = ["2.8.0", "2.9.0", "2.9.1"]')
    assert list(cells) == ["wheel-torch2.8", "wheel-torch2.9.0", "wheel-torch2.9.1"]
    assert "--torch=2.8.0" in cells["wheel-torch2.8"].arguments(tmp_path)
    assert "--torch=2.8.0" not in cells["wheel-torch2.8"].arguments(tmp_path, ["--torch", "2.9"])
    assert list(
        cells_of(
            tmp_path, 'builds = ["wheel"]\ntorch = ["2.9", "2.9.1"]\nexclude = [{torch = 2.9}]'
        )
    )


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ('archs = ["8.0"]', "unknown key"),
        ('output-dir = ["a"]', "sets output-dir"),
        ("cuda = [12.8]\nexclude = [{cuda = 12.9}]", "on no axis"),
        ('include = ["a"]', "must be a table"),
        ('include = [{build = "mine"}]', "names no build"),
    ],
)
def test_a_fault_in_the_table_is_named(tmp_path, line, cause):
    with pytest.raises(SettingError, match=cause):
        cells_of(tmp_path, f'builds = ["wheel"]\n{line}')


@given(st.sets(st.text("aA/_ -.+;", min_size=1, max_size=4).map("x{}x".format), min_size=1))
def test_each_cell_has_a_plain_name_of_its_own(tmp_path_factory, refs):
    table = f'builds = ["flashinfer_wheel"]\nref = {json.dumps(sorted(refs))}'
    cells = cells_of(tmp_path_factory.mktemp("matrix"), table)
    assert {cell.values["ref"] for cell in cells.values()} == refs
    assert all(set("/ +;").isdisjoint(name) for name in cells)


NOXFILE = """
    from dataclasses import dataclass
    import nox, kernsmith

    kernsmith.matrix_sessions()

    @dataclass(frozen=True)
    class Mine(kernsmith.Options):
        size: int = 0

    @nox.session(venv_backend="none")
    def mine(session):
        with kernsmith.building(session, options=Mine) as build:
            print("size", build.options.size)

    @nox.session(venv_backend="none")
    def deaf(session):
        pass
"""


def test_nox_runs_ones_own_session_for_each_cell_and_keeps_the_longer_names(user):
    nox = [sys.executable, "-m", "nox", "--no-venv"]
    write(user.cwd, {"noxfile.py": NOXFILE})
    cells_of(user.cwd, 'sessions = ["mine", "deaf"]\nsize = [1, 2]')
    ran = user.run(*nox, "-s", "matrix", "--", "--dry-run").fails("deaf started no build")
    assert "size 1" in ran.out and "size 2" in ran.out
    assert "matrix(mine-size2): success" in ran.err

    write(user.cwd, {"a.c": ""})
    target = '[tool.kernsmith.targets.a]\nkind = "c-library"\nsources = ["a.c"]'
    cells_of(user.cwd, f'builds = ["build_ex"]\ntorch = [2.8, 2.14]\n{target}')
    listed = user.run(*nox, "--list", "-s", "matrix").ok().out
    assert "* matrix(build_ex)" in listed and "- matrix(build_ex-torch2.8)" in listed
    user.run(*nox, "-s", "matrix(build_ex-torch2.8)", "--", "--dry-run").ok()
    assert (user.cwd / "dist/build_ex-torch2.8/report.json").exists()


def test_a_token_in_a_stores_url_is_no_part_of_a_cells_name(tmp_path):
    table = 'builds = ["wheel"]\nstore = ["https://localhost/wheels?t=hunter2hunter2"]'
    assert list(cells_of(tmp_path, table)) == ["wheel-storehttps_localhost_wheels"]


def test_a_cell_is_impossible_if_only_another_cuda_has_its_arch(tmp_path):
    table = 'builds = ["wheel"]\ncuda = [12.8, 13.0]\narch = ["7.0", "9.0a", "native", "8.8.8"]'
    conflicts = {name: cell.conflict for name, cell in cells_of(tmp_path, table).items()}
    assert {name: why for name, why in conflicts.items() if why} == {
        "wheel-cuda13.0-arch7.0": "CUDA 13.0 can't compile for 7.0"
    }


def test_a_flag_that_replaces_an_axis_is_noticed(tmp_path):
    table = 'builds = ["wheel"]\ncuda = [13.0]\ncompress = [true]'
    [cell] = cells_of(tmp_path, table).values()
    assert cell.overridden_by(["--cuda-version=12.8", "--no-compress"]) == ["cuda", "compress"]
    assert cell.overridden_by(["--arch", "8.9"]) == []
