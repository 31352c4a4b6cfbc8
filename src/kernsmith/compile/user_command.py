"""Run any command with a build's tools, and with its compiles going through the launcher."""

import os
import re
from collections.abc import Collection
from pathlib import Path

from kernsmith.compile import jobs, previews
from kernsmith.compile.launcher.protocol import RUN_FOLDER, LauncherSettings
from kernsmith.compile.launcher_setup import Launcher
from kernsmith.compile.run import Compilation, apply_budget, run_compilation, start_cache
from kernsmith.core import fingerprint, limits
from kernsmith.core.runtime import process, storage
from kernsmith.core.runtime.process import Command
from kernsmith.toolchain.environment import BuildEnvironment


class CommandOutputs:
    """What one of a session's commands has compiled and linked in earlier runs, and with which tools.

    make and ninja go by time stamps and command lines. Neither shows another toolkit behind the same
    path, or the archs that the launcher puts in.
    """

    def __init__(self, environment: BuildEnvironment, command_key: object) -> None:
        self._environment = environment
        self._path = environment.work / "products" / f"{storage.digest(command_key)}.json"
        tools = environment.toolchain
        self._tools = storage.digest(
            environment.identity, tools.arch_names, bool(environment.options.arch)
        )
        stored = storage.read_json(self._path)
        self.are_stale = stored.get("tools", self._tools) != self._tools
        self._files: dict[str, list[int]] = stored.get("files", {})

    def drop_if_stale(self) -> None:
        """Delete those that were made with other tools, and that nobody has changed since."""
        if not self.are_stale:
            return
        for path, size_and_mtime in self._files.items():
            if list(fingerprint.signature(path)[:2]) == size_and_mtime:
                os.unlink(path)
        self._files = {}

    def record(self) -> None:
        """Add what the command has just made."""
        for entry in Launcher(self._environment).journal():
            path = os.path.join(entry.cwd, entry.output)
            if entry.verb != "run" and not entry.status and os.path.isfile(path):
                self._files[path] = list(fingerprint.signature(path)[:2])
        storage.write_json(self._path, {"tools": self._tools, "files": self._files})


def run(
    environment: BuildEnvironment,
    name: str,
    command: Command,
    kept: Collection[str],
    products: CommandOutputs,
) -> None:
    """Run a command as a step. The variables in `kept`, and those that it sets, aren't replaced.

    If the user has named archs, each nvcc that it starts compiles for those.
    """
    variables, settings = _set_up(Launcher(environment), environment.options.root)
    kept = {*kept, *process.variables_set_by(command)}
    variables = {name: value for name, value in variables.items() if name not in kept}
    job = Compilation(
        name=name,
        command=lambda _: command.with_env(**variables),
        settings=settings,
        gib_each=_gib_each(environment),
        is_users=True,
        kept_variables=kept,
    )
    environment.runner.do(products.drop_if_stale)
    try:
        run_compilation(environment, job)
    finally:
        environment.runner.do(products.record)


def variables_for_program(environment: BuildEnvironment, run_folder: Path) -> dict[str, str]:
    """Return the variables for a program that runs on its own, with kernsmith gone by then.

    All that changes from run to run lies in `run_folder`, so that no compiler's command does.
    """
    launcher = Launcher(environment, run_folder)
    # With no base, the cache's key is the same whichever folder a JIT compiles in.
    variables, settings = _set_up(launcher, environment.work / "no-base")
    settings.announces_fixes = True
    settings.usual_peak = int(_gib_each(environment) * limits.GIB)
    cluster_cores = start_cache(environment)
    budget = jobs.choose_budget(environment, [settings.usual_peak], cluster_cores)
    limits_memory = not (cluster_cores or environment.options.jobs)
    variables |= apply_budget(launcher, settings, budget, limits_memory=limits_memory)
    shared = Launcher(environment)
    if not os.path.exists(shared.folder.settings):  # For a child that drops its environment.
        environment.runner.do(shared.configure, settings)
    return variables | {RUN_FOLDER: str(run_folder)}


def _set_up(launcher: Launcher, base: Path) -> tuple[dict[str, str], LauncherSettings]:
    """Return the variables and the launcher's settings that any command of the user's gets."""
    options = launcher.environment.options
    variables = launcher.wrap_compilers()
    inherited = os.environ.get("MAKEFLAGS", "")
    # Not by default: many a Makefile is right only when it runs one command at a time.
    if options.jobs and not re.search(r"(^|\s)(-j|--jobs)", inherited):
        variables["MAKEFLAGS"] = f"{inherited} -j{options.jobs}".strip()
    settings = launcher.settings(base, sets_archs=bool(options.arch))
    settings.fixes_sources = options.workarounds
    previews.tell_probes_apart(launcher.environment, settings, Path("/"), margin_ns=10**7)
    return variables, settings


def _gib_each(environment: BuildEnvironment) -> float:
    return jobs.TORCH_GIB if environment.torch else jobs.PLAIN_GIB
