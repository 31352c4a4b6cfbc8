"""Install wheels into a user's Python, without touching its torch."""

import os
from collections.abc import Sequence
from pathlib import Path

from kernsmith.core.runtime.process import Command
from kernsmith.core.runtime.runner import Runner
from kernsmith.toolchain.python.interpreter import Python
from kernsmith.toolchain.python.virtualenv import LEAVE_TORCH
from kernsmith.toolchain.tools.uv import Uv


def _may_break_system() -> bool:
    values = (os.environ.get(f"{tool}_BREAK_SYSTEM_PACKAGES", "") for tool in ("PIP", "UV"))
    return any(value.lower() in ("1", "true", "yes", "on") for value in values)


def check_installable(runner: Runner, python: Python) -> None:
    """Refuse a Python that is read-only, or whose packages belong to the operating system."""
    fix = "Name a virtualenv with --python, or pass --no-install."
    if not python.writable:
        runner.missing(f"can't install into {python}: it is read-only", fix)
    elif python.managed and not _may_break_system():
        runner.missing(f"can't install into {python}: the OS manages its packages", fix)


def install_command(uv: Uv, python: Python) -> Command:
    command = uv.pip("install")["--python", python.executable]
    return command["--break-system-packages"] if _may_break_system() else command


def install(
    runner: Runner, uv: Uv, python: Python, wheels: Sequence[Path], torch: str | None
) -> None:
    """Install wheels with their dependencies. `torch` is the requirement for a Python with none."""
    command = install_command(uv, python)
    for wheel in wheels:
        command = command["--reinstall-package", wheel.name.partition("-")[0]]
    if uv.offline:
        command = command["--no-deps"]
    elif python.torch:
        command = command[LEAVE_TORCH]
    elif torch:
        command = command[torch]
    runner.run(f"Install into {python.executable}", command[wheels])
