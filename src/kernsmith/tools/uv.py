"""uv, which makes virtualenvs, resolves requirements and calls build backends."""

import os
from pathlib import Path

from kernsmith.runtime import process
from kernsmith.runtime.process import Command

_PIPS_NAMES = {"PIP_INDEX_URL": "UV_DEFAULT_INDEX", "PIP_EXTRA_INDEX_URL": "UV_EXTRA_INDEX_URL"}


def uv(offline: bool) -> Command:
    command: Command = process.own_program("uv")[["--offline"] * offline]
    if not any(name.startswith("UV_") and "INDEX" in name for name in os.environ):
        command = command.with_env(
            **{uv: url for pip, uv in _PIPS_NAMES.items() if (url := os.environ.get(pip))}
        )
    # A project's pin of uv is for its own commands, and would stop ours wherever uv can see it.
    files = (
        folder / name
        for folder in (Path.cwd(), *Path.cwd().parents)
        for name in ("uv.toml", "pyproject.toml")
    )
    is_pinned = any(
        os.access(file, os.R_OK) and b"required-version" in file.read_bytes() for file in files
    )
    return command.with_cwd("/") if is_pinned else command
