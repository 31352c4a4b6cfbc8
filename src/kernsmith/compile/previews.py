"""Set the launcher up to preprocess someone else's compiles, and read what `--check` has found.

Under `--check`, each of the project's compiles is preprocessed and then fails, so that the build is
never handed an object that isn't real. It goes on as far as its own tool can.
"""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from kernsmith.compile.failures import output_of
from kernsmith.compile.launcher.protocol import CHECKED, UMBRELLAS, JournalEntry, LauncherSettings
from kernsmith.compile.launcher_setup import Launcher
from kernsmith.core.runtime import storage
from kernsmith.core.runtime.diagnose import CommandError, Diagnosis
from kernsmith.toolchain.environment import BuildEnvironment


def tell_probes_apart(
    environment: BuildEnvironment, settings: LauncherSettings, project: Path, *, margin_ns: int = 0
) -> None:
    """Have the launcher take what lies now in the `project` or the work folder for its own sources.

    A file's time lags by up to a tick of the clock. A command that writes one at once needs a margin.
    """
    folders = (environment.work, project)
    settings.project_folders = [os.path.join(path.resolve(), "") for path in folders]
    settings.started_ns = time.time_ns() - margin_ns


def set_up(
    environment: BuildEnvironment, settings: LauncherSettings, project: Path, *, checks_only: bool
) -> None:
    """Let the launcher preview the project's own sources."""
    tell_probes_apart(environment, settings, project)  # The tree may have been copied again.
    settings.checks_only = checks_only
    for name in UMBRELLAS if environment.torch else ():
        # A source gets only the macros which it is likely to test.
        text = "#include <c10/macros/Macros.h>\n#include <torch/version.h>\n"
        if name in ("torch/extension.h", "torch/python.h"):
            text += "#include <Python.h>\n"
        storage.write(Path(Launcher(environment).folder.empty_umbrellas, name), text)


def checked(environment: BuildEnvironment) -> list[JournalEntry]:
    """Return the compiles that were preprocessed in place of being run."""
    journal = Launcher(environment).journal()
    return list({entry.stem: entry for entry in journal if entry.how == CHECKED}.values())


@contextmanager
def checking(environment: BuildEnvironment) -> Iterator[None]:
    """Run a build under `--check`. Its failure is an error only if the check didn't cause it."""
    runner = environment.runner
    try:
        yield
    except CommandError as error:
        if error.is_machines_fault or not checked(environment):
            raise
        runner.report.mark_failed_steps("checked")
    entries = runner.do(checked, environment) or []
    for entry in entries:
        if entry.status:
            diagnosis = Diagnosis()
            diagnosis.blame(output_of(entry))
            raise CommandError(f"{Path(entry.sources[0]).name} doesn't preprocess", diagnosis)
    results = runner.report.results
    results["checked"] = [source for entry in entries for source in entry.sources]
    results["unchecked"] = ["the code itself", "the links", "the import"] if entries else []
