"""What every part of one running build shares: its runner, its options and its folders."""

import re
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from kernsmith.artifacts.publish.ledger import Ledger
from kernsmith.artifacts.publish.publisher import Publisher
from kernsmith.builds import scrubbing
from kernsmith.builds.plan import Needs, Plan, Workspace, make_plan
from kernsmith.compile import database
from kernsmith.core.runtime import storage
from kernsmith.core.runtime.report import Report
from kernsmith.core.runtime.runner import Runner
from kernsmith.core.settings.fields import declared
from kernsmith.core.settings.options import Options
from kernsmith.toolchain.environment import BuildEnvironment

_CLOCK_TICK_NS = 10**7  # A file's time stamp lags by up to this.


@dataclass(frozen=True)
class BuildContext:
    """What the steps of one running build share. Its work folder is locked. Users get a `Build` instead."""

    runner: Runner
    options: Options
    workspace: Workspace
    ledger: Ledger
    own_folders: list[Path]  # The work folders of this build that no session writes in.

    @property
    def work(self) -> Path:
        return self.workspace.folder

    @property
    def output_dir(self) -> Path:
        """The folder that checked files are copied to."""
        return self.workspace.output_dir

    @property
    def report(self) -> Report:
        return self.runner.report

    def plan(self, needs: Needs) -> Plan:
        """Make every choice and check, and download nothing."""
        return make_plan(self.runner, self.options, self.workspace, needs)

    def publisher(self, environment: BuildEnvironment) -> Publisher:
        """Return what checks this environment's files, and copies them to the output folder."""
        return Publisher(environment, self.ledger, self.output_dir)

    def write_compile_commands(
        self, environment: BuildEnvironment, folder: Path, compiles: list[database.CompileCall]
    ) -> None:
        """Write a folder's compile_commands.json, and note it for `kernsmith clean`."""
        if written := database.write(environment, folder, compiles):
            self.ledger.note(written, storage.sha256(written))

    def part(self, name: str, options: Options, unsafe: str = "") -> "BuildContext":
        """Return the context for one kind of step, with the options that it takes.

        A user's session may put anything in the work folder, so each kind gets a hidden folder
        there, or in the user's cache if its tools can't take the `unsafe` characters in that path.
        """
        workspace = self.workspace
        if not self.options.command_name:
            folder = usable_folder(self.work / f".{name}", options.root, unsafe)
            session = workspace.session if _can_take(workspace.session, unsafe) else None
            self.runner.do(storage.claim, folder)
            self.own_folders.append(folder)
            workspace = replace(workspace, folder=folder, session=session)
        return replace(self, options=options, workspace=workspace)


def work_folder(name: str, options: Options) -> Path:
    """Return the work folder of a build, which moves to the user's cache if the usual won't do."""
    own = None if options.work_dir else options.usual_work_folder()
    folder_name = re.sub(r"[^\w.-]+", "-", name).strip("-.")
    folder = own or (options.work_dir or options.root / ".kernsmith") / folder_name
    return usable_folder(folder, options.root, options.unsafe_characters, folder_name)


def usable_folder(folder: Path, root: Path, unsafe: str, name: str = "") -> Path:
    """Return `folder` or, if its path has an `unsafe` character, one in the user's cache."""
    if _can_take(folder, unsafe):
        return folder
    name = name or folder.name.lstrip(".")
    moved = storage.cached_work(root) / f"{name}-{storage.digest(folder)}"
    storage.check_path(moved, unsafe, name)
    return moved


def _can_take(path: Path | None, unsafe: str) -> bool:
    return not any(letter in str(path) for letter in unsafe)


@contextmanager
def opened(
    runner: Runner,
    options: Options,
    work: Path,
    session: Path | None = None,
    *,
    only_prepares: bool = False,
    slots: Path | None = None,
) -> Iterator[BuildContext]:
    """Lock a work folder and the `session`'s virtualenv, and record what is published from there."""
    output_dir = options.output_folder(work)
    settled = {"work_dir": work, "output_dir": output_dir}
    for name in declared(type(options)):
        runner.note_setting(name, settled.get(name, getattr(options, name)), options.origins[name])
    if not _can_take(session, options.unsafe_characters):
        session = None
    with ExitStack() as held:
        held.enter_context(runner.working_in(work))
        if session:
            held.enter_context(runner.lock(session, "another session"))
        ledger = Ledger(work, options.root)
        held.callback(runner.do, ledger.save)
        own_folders = [work] if options.command_name else []
        started_ns = time.time_ns() - _CLOCK_TICK_NS

        @held.callback
        def scrub() -> None:
            if runner.report.steps:
                runner.do(scrubbing.scrub, own_folders, runner.report, started_ns)

        workspace = Workspace(work, output_dir, session, only_prepares, slots)
        yield BuildContext(runner, options, workspace, ledger, own_folders)
