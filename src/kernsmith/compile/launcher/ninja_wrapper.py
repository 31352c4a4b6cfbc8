"""Stand in front of the ninja that someone else's build runs.

A file with a missing header may wait an hour for its turn. So each compile in the graph is previewed
first, and ninja is asked for those that fail before any other. A preview only changes the order: the
verdict is that of the real compile, after whatever ninja must generate for it.
"""

import argparse
import os
import re
import shlex
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor

from kernsmith.compile.launcher import protocol
from kernsmith.compile.launcher.protocol import LauncherFolder, LauncherSettings

_SHELL_OPERATORS = {"&&", "||", ";", "|", ">", "<"}


def main(folder: str, ninja: str, *arguments: str) -> int:
    """Take the launcher's folder, the real ninja and its arguments, and return an exit status."""
    # An older ninja from PyPI is a Python script, which this variable would lead back here.
    os.environ.pop(protocol.NINJA_WRAPPER, None)
    settings = LauncherFolder(folder).read_settings()
    request = _plain_build(arguments)
    if request and settings.checks_only:
        arguments = (*arguments, "-k", "0")
    elif request and not os.environ.get(protocol.PREVIEWED):
        graph = NinjaFile(ninja, request.C, request.f)
        compiles, other_commands = graph.commands(request.targets, settings)
        if os.environ.get(protocol.PREVIEW):  # The caller wants no more than the answers.
            graph.preview(compiles, settings, os.environ[protocol.PREVIEW])
            return 1
        faulty = []
        if len(compiles) <= settings.jobs and request.k is None:
            # No file waits for its turn, so each shows its own fault as soon as a preview would.
            # But ninja would then wait for the others to end.
            os.environ[protocol.STOP_FILE] = f"{LauncherFolder(folder).failed}/ninja-{os.getpid()}"
        else:
            faulty = graph.faulty_objects(compiles, settings)
        if faulty:
            status = subprocess.call([*graph.ninja, "-j", str(settings.jobs), *faulty])
            if status:
                return status
        if not other_commands and len(compiles) > settings.jobs:
            # The launcher holds them to the budget, and lets the longest go first.
            arguments = (*arguments, "-j", str(4 * settings.jobs))
            os.environ[protocol.BATCH_STARTED] = str(time.monotonic())
    os.execvp(ninja, [ninja, *arguments])


def _plain_build(arguments: tuple[str, ...]) -> argparse.Namespace | None:
    """Read the arguments of a build. Return None for a tool, a question or a probe of CMake's."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    parser.add_argument("-C", default=".")
    parser.add_argument("-f", default="build.ninja")
    for option in ("-j", "-k", "-l"):
        parser.add_argument(option)
    parser.add_argument("-v", "--verbose", action="store_true")
    try:
        request, rest = parser.parse_known_args(arguments)
    except argparse.ArgumentError:
        return None
    is_probe = re.search(protocol.PROBE_FOLDER, os.path.abspath(request.C))
    if is_probe or any(word.startswith("-") for word in rest):
        return None
    request.targets = rest
    return request


class NinjaFile:
    def __init__(self, ninja: str, folder: str, file: str) -> None:
        self.folder = folder
        self.ninja = [ninja, "-C", folder, "-f", file]

    def _ask(self, *tool: str) -> str:
        return os.fsdecode(subprocess.run([*self.ninja, "-t", *tool], capture_output=True).stdout)

    def commands(
        self, targets: list[str], settings: LauncherSettings
    ) -> tuple[list[list[str]], int]:
        """Return the compiles that the targets need, and the count of their other commands."""
        lines = self._ask("commands", *targets).splitlines()
        compiles = list(filter(None, (_lone_compile(line, settings) for line in lines)))
        return compiles, len(lines) - len(compiles)

    def preview(self, compiles: list[list[str]], settings: LauncherSettings, answers: str) -> None:
        """Have the launcher preview these compiles, and answer in that file."""
        variables = os.environ | {protocol.PREVIEW: answers}

        def run(argv: list[str]) -> None:
            subprocess.run(argv, cwd=self.folder, env=variables, capture_output=True)

        with ThreadPoolExecutor(settings.jobs) as pool:
            list(pool.map(run, compiles))

    def faulty_objects(self, compiles: list[list[str]], settings: LauncherSettings) -> list[str]:
        """Return the objects whose sources don't preprocess."""
        with tempfile.NamedTemporaryFile() as answers:
            self.preview(compiles, settings, answers.name)
            faults = protocol.read_preview_faults(answers.name)
        if not faults:
            return []
        outputs = {line.rpartition(": ")[0] for line in self._ask("targets", "all").splitlines()}
        # A graph may generate a header without saying who needs it, and rely on the usual order.
        generated = {os.path.basename(output) for output in outputs}
        return [
            output
            for output, header in faults.items()
            if output in outputs and os.path.basename(header) not in generated
        ]


def _lone_compile(line: str, settings: LauncherSettings) -> list[str]:
    """Return the words of a command that only compiles, and does so through the launcher."""
    try:
        words = shlex.split(line)
    except ValueError:
        return []
    if {"-c", "-dc"}.isdisjoint(words) or not _SHELL_OPERATORS.isdisjoint(words):
        return []
    return words if words[0] in settings.wrappers else []
