"""`kernsmith run`: prepare what a session's own commands get, for a program that takes our place."""

import os
import re
import shutil
import time
from dataclasses import dataclass, replace
from pathlib import Path

from kernsmith.builds import context as contexts
from kernsmith.builds.toolbox import Toolbox
from kernsmith.builds.wheels.options import UNSAFE_FOR_BACKENDS
from kernsmith.compile import user_command
from kernsmith.compile.launcher.protocol import RUN_FOLDER
from kernsmith.compile.launcher_setup import Launcher
from kernsmith.core.errors import SettingError
from kernsmith.core.runtime import storage, threads
from kernsmith.core.runtime.runner import Runner
from kernsmith.core.settings.fields import declared
from kernsmith.core.settings.options import Options, dashed, detected
from kernsmith.toolchain.environment import BuildEnvironment

# What a program has started in the background may go on compiling for so long after its end.
_GRACE_SECONDS = 600
_REPLACED = "replaced.json"
_WHY_NOT = {
    "torch": "The program imports its own torch. Name that Python with --python.",
    "output_dir": "Drop it: the program decides where its files go.",
    "provided": "Drop it: nothing is checked or published.",
}


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class RunOptions(Options):
    """The options of `kernsmith run`."""

    command_name = "run"
    unsafe_characters = UNSAFE_FOR_BACKENDS

    def usual_work_folder(self) -> Path:
        """Return one for all trees, as a JIT's own cache is."""
        return storage.user_cache() / "run"

    def output_folder(self, work: Path) -> Path:
        """Return the work folder, since nothing is published."""
        return work


def variables_for(runner: Runner, options: RunOptions, program: str) -> dict[str, str]:
    """Download and lay out the tools, and return the variables to run `program` with.

    No lock is held afterwards. An empty value stands for a variable to unset.
    """
    for name, fix in _WHY_NOT.items():
        if options.from_flag(name):
            raise SettingError(f"`kernsmith run` takes no --{dashed(name)}", fix)
    options = _for_program(options, program)
    work = contexts.work_folder("run", options)
    with threads.caching_calls(), contexts.opened(runner, options, work) as context:
        environment = Toolbox(context).for_program()
        runs = Launcher(environment).path / "runs"
        runner.do(_remove_ended, runs)
        own = runs / f"{os.uname().nodename}-{os.getpid()}"  # The program will have this number.
        variables = user_command.variables_for_program(environment, own)
        runner.do(storage.write_json, own / _REPLACED, _replaced(environment, variables))
        return variables


def _replaced(environment: BuildEnvironment, variables: dict[str, str]) -> dict[str, list[str]]:
    """Return each variable's new value, and the value that a kernsmith within the program is to see."""
    options = environment.options
    before = {name: os.environ.get(name, "") for name in variables}
    if options.arch:
        before |= {
            name: variables[name] for name in declared(Options)["arch"].env if name in variables
        }
    if options.cuda_home or options.cuda_version:
        before["CUDA_HOME"] = str(environment.toolchain.home)
    return {name: [variables[name], before[name]] for name in variables}


def leave_outer_run() -> None:
    """Undo what a `kernsmith run` around this process has set, which would pass for the user's choice."""
    folder = os.environ.get(RUN_FOLDER)
    replaced = storage.read_json(Path(folder, _REPLACED)) if folder else {}
    for name, (ours, before) in replaced.items():
        value = os.environ.get(name, "")
        if value == ours:
            value = before
        elif name == "PATH":  # The program has added to it.
            added = set(ours.split(":")) - set(before.split(":"))
            value = ":".join(entry for entry in value.split(":") if entry not in added)
        if value:
            os.environ[name] = value
        else:
            os.environ.pop(name, None)


def live_programs(work: Path) -> list[str]:
    """Return the process numbers of the programs that run with the tools in a work folder."""
    return [run.name.rpartition("-")[2] for run in work.glob("*/launcher/runs/*") if _is_live(run)]


def _is_live(run: Path) -> bool:
    host, _, process = run.name.rpartition("-")
    return host == os.uname().nodename and os.path.exists(f"/proc/{process}")


def _for_program(options: RunOptions, program: str) -> RunOptions:
    """Take the program's own Python for the target, if it is one or lies in a virtualenv."""
    options = replace(options, torch=None)
    path = Path(shutil.which(program) or "").absolute()
    is_python = re.fullmatch(r"python[\d.]*", path.name)
    is_in_virtualenv = "/" in program and (path.parent.parent / "pyvenv.cfg").exists()
    if options.from_flag("python") or not (is_python or is_in_virtualenv):
        return options
    origins = {**options.origins, "python": detected("the command")}
    return replace(options, python=path if is_python else path.with_name("python"), origins=origins)


def _remove_ended(runs: Path) -> None:
    """Delete the folders of this machine's programs that have ended."""
    for folder in runs.glob("*"):
        has_ended = folder.name.rpartition("-")[0] == os.uname().nodename and not _is_live(folder)
        last_used = max(path.stat().st_mtime for path in (folder, *folder.iterdir()))
        if has_ended and time.time() - last_used > _GRACE_SECONDS:
            storage.remove(folder)
