"""uv, which makes virtualenvs, resolves requirements and calls build backends."""

from kernsmith.runtime import process
from kernsmith.runtime.process import Command


def uv(offline: bool) -> Command:
    return process.own_program("uv")[["--offline"] * offline]
