"""kernsmith run: become any command, with a toolkit, a compiler cache and a job budget."""

import errno
import os
import shlex
import shutil
import signal
import sys
from collections.abc import Mapping, Sequence
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

from kernsmith.builds import running_program
from kernsmith.builds.running_program import RunOptions
from kernsmith.cli import flags
from kernsmith.core.errors import KernsmithError, SettingError
from kernsmith.core.runtime.console import Console
from kernsmith.core.runtime.redact import redact
from kernsmith.core.runtime.report import Report, check_replaceable
from kernsmith.core.runtime.runner import DryRunner, Runner
from kernsmith.core.settings import resolving
from kernsmith.recipes import OPTIONS_BY_NAME

# As a shell has them.
EXIT_CANT_RUN = 126
EXIT_NOT_FOUND = 127


def main(words: Sequence[str], **layout: Any) -> int:
    """Replace this process with the command after `--`. Return a status only if that doesn't happen."""
    own, command = _split(list(words))
    given = flags.parse("kernsmith run", RunOptions, own, more_usage=" -- COMMAND...", **layout)
    if not sys.stderr:  # It is closed, and will be again for the program.
        sys.stderr = open(os.devnull, "w")  # noqa: SIM115
    if not command or not command[0]:
        raise SettingError("no command is named", "Write it after --, as in: kernsmith run -- make")
    inherited = _environment_at_start()
    options = resolving.resolve(
        "run", RunOptions, resolving.Invocation(given, Path.cwd()), OPTIONS_BY_NAME
    )
    with redirect_stdout(sys.stderr):  # Standard output is the program's.
        variables = _prepare(options, command[0])
    if options.dry_run:
        settings = (f"{name}={value}" for name, value in variables.items())
        print(redact(shlex.join(["env", *settings, *command])))
        return 0
    environment = {
        name: text for name, text in (inherited | variables).items() if variables.get(name) != ""
    }
    return _become(command, environment)


def _split(words: list[str]) -> tuple[list[str], list[str]]:
    """Return our options, and the command. With no option, the `--` between them may be left out."""
    if words and not words[0].startswith("-"):
        return [], words
    end = words.index("--") if "--" in words else len(words)
    return words[:end], words[end + 1 :]


def _prepare(options: RunOptions, program: str) -> dict[str, str]:
    console = Console()
    report = Report("run")
    runner = DryRunner(console, report) if options.dry_run else Runner(console, report)
    if options.report:
        check_replaceable(options.report)
    try:
        variables = running_program.variables_for(runner, options, program)
        report.status = runner.outcome
    finally:
        console.close()
        if options.report:
            report.write(options.report)
    return variables


def _environment_at_start() -> dict[str, str]:
    """Return the caller's own. In the C locale, Python adds LC_CTYPE to its copy."""
    entries = os.fsdecode(Path("/proc/self/environ").read_bytes()).split("\0")
    has_locale = any(entry.startswith("LC_CTYPE=") for entry in entries)
    return {name: text for name, text in os.environ.items() if has_locale or name != "LC_CTYPE"}


def _become(command: list[str], environment: Mapping[str, str]) -> int:
    sys.stderr.flush()
    # Python ignores these, and the program would inherit that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execvpe(command[0], command, environment)
    except OSError as error:
        if error.errno == errno.ENOEXEC:  # A script with no #! line, which a shell would run.
            script = shutil.which(command[0], path=environment.get("PATH"))
            return _become(["/bin/sh", script or command[0], *command[1:]], environment)
        Console().error(KernsmithError(f"{command[0]}: {error.strerror}", "Check the command."))
        return EXIT_NOT_FOUND if isinstance(error, FileNotFoundError) else EXIT_CANT_RUN
