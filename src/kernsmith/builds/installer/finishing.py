"""Put the prepared wheels into the target, and check that it loads."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from kernsmith import probes
from kernsmith.artifacts.binaries import binary, wheelfile
from kernsmith.artifacts.verify.import_trial import STRAY_NAMES
from kernsmith.artifacts.verify.imports import ImportResult
from kernsmith.artifacts.verify.packages import Target
from kernsmith.builds.context import BuildContext
from kernsmith.builds.installer.packages import Package
from kernsmith.builds.installer.preparing import Preparation
from kernsmith.core.errors import CheckError
from kernsmith.core.runtime import machine, process, storage
from kernsmith.core.settings.projects import normal_name
from kernsmith.toolchain.python import direct_url, installing, interpreter
from kernsmith.toolchain.python.interpreter import Python


def install(context: BuildContext, python: Python, prepared: Preparation) -> None:
    """Change the target, in one step that a signal doesn't cut short."""
    lines = prepared.lines()
    if not lines:
        return
    file = context.work / "install.txt"
    storage.write(file, "\n".join([*lines, ""]))
    command = installing.install_command(prepared.uv, python)["--no-deps", "-r", file.as_uri()]
    for package in prepared.ready:
        command = command["--reinstall-package", package.name]
    with _signals_put_off(), context.runner.console.mode(hushed=not context.options.verbose):
        context.runner.run(f"Install into {python.executable}", command)
        installed = direct_url.installed_packages(python.packages)
        for package in prepared.ready:
            is_editable = package.wanted.is_editable
            direct_url.write(installed[package.name], package.url, is_editable=is_editable)
        for release in prepared.published:
            if not release.direct_url:
                direct_url.write(installed[release.name], "")


@contextmanager
def _signals_put_off() -> Iterator[None]:
    numbers = [signal.SIGINT, signal.SIGTERM, signal.SIGHUP]
    if threading.current_thread() is not threading.main_thread():
        numbers = []
    handlers = {number: signal.signal(number, signal.SIG_IGN) for number in numbers}
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)


def check_loads(context: BuildContext, python: Python, prepared: Preparation) -> None:
    """Import what was built, and judge the other packages that were named or have changed."""
    with context.runner.stage("Check that the environment loads"):
        after = interpreter.describe(python.executable)
        _import_built(context, after, prepared.ready)
        ours = prepared.names
        has_new_torch = bool(python.torch) and after.torch != python.torch
        broken = {}
        for verdict in Target(after).judge_installed(
            _worth_judging(after, ours, everything=has_new_torch)
        ):
            if verdict.faults:
                broken[normal_name(verdict.name)] = verdict.faults[0][1].problem
    fix = "Run `kernsmith install --repair`."
    for name in sorted(broken.keys() - ours):
        context.runner.warn(f"{name} won't load with the new torch: {broken[name]}. {fix}")
    if asked_for := sorted(broken.keys() & ours):
        details = "\n".join(f"{name}: {broken[name]}" for name in asked_for)
        raise CheckError(f"{', '.join(asked_for)} won't load in {after}", fix, details=details)


def _worth_judging(python: Python, ours: set[str], *, everything: bool) -> list[str]:
    """Leave out torch and NVIDIA's libraries, which every other judgement loads anyway."""
    names = set(direct_url.installed_packages(python.packages)) if everything else ours
    return [
        name for name in names if name != "torch" and not name.startswith(("nvidia-", "triton"))
    ]


def _import_built(context: BuildContext, python: Python, packages: list[Package]) -> None:
    names = [name for package in packages for name in _top_level_names(package)]
    if not names:
        return
    request = context.work / "imports.json"
    storage.write_json(request, {"names": names})
    command = process.program(python.executable)["-I", probes.path("import_installed.py"), request]
    context.runner.run("Import what was built", command.with_cwd(context.work))
    for name, fields in storage.read_json(request).items():
        result = ImportResult(**fields)
        if result.needs_gpu and not machine.gpus():
            context.runner.say(f"not checked: import {name}: it needs a GPU")
        elif result.missing_module.partition(".")[0] not in context.options.provided:
            raise result.as_error(f"`import {name}` fails in {python}")


def _top_level_names(package: Package) -> list[str]:
    assert package.wheel
    wheel = wheelfile.read(package.wheel)
    if package.wanted.is_editable:  # Its files are elsewhere.
        names = (wheel.dist_info_file("top_level.txt") or b"").decode().split()
    else:
        paths = [binary.installed_name(path) for path in wheel.files]
        names = [
            path.partition("/")[0] for path in paths if path.partition("/")[2] == "__init__.py"
        ]
        names += [
            path.partition(".")[0]
            for path in paths
            if "/" not in path and path.endswith((".py", ".so")) and not path.startswith("lib")
        ]
    return [name for name in names if name.isidentifier() and not STRAY_NAMES.fullmatch(name)]
