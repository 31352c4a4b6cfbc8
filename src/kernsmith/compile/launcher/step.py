"""One compile or link, and the memo of its last run."""

import os
from collections.abc import Sequence

from kernsmith.compile.launcher.command import OBJECT, CompilerCommand
from kernsmith.compile.launcher.protocol import PARTIAL, LauncherFolder, light_dataclass
from kernsmith.core import fingerprint
from kernsmith.core.compilers import compiler_variables
from kernsmith.core.fingerprint import DiskSnapshot, Inputs, Memo


@light_dataclass
class StepResult:
    """What the memo of a step holds."""

    output: str
    size_and_mtime: fingerprint.Signature  # Of the output, as the step left it.
    depfile: bytes
    search_path: list[str]  # The folders that the compiler searched by itself.
    tags: list[str]


class Step:
    """A command in a folder, with the tools of one `identity`.

    An identity is WHAT:WHERE. The first part is the same wherever the tools are installed, so that
    it can go into the cache's key. The second tells two installations apart.
    """

    def __init__(
        self, folder: LauncherFolder, identity: str, command: CompilerCommand, cwd: str
    ) -> None:
        self.folder = folder
        self.identity = identity
        self.command = command
        self.cwd = cwd
        self.name = command.output.removesuffix(PARTIAL)
        self.output = os.path.join(cwd, self.name)
        # A project may compile one source to one path twice, with other flags. Each has its memo.
        variant = fingerprint.digest(command.argv)
        self.stem = f"{folder.steps}/{fingerprint.digest(self.output)}-{variant}"
        self.log = f"{self.stem}.log"
        self.kept_object = f"{self.stem}.kept"
        self.depfile = (command.compiles and command.depfile) or f"{self.stem}.d"
        self.variables = compiler_variables(links=not command.compiles)
        self.memo = Memo(f"{self.stem}.memo", identity, self.variables, cwd)
        self.search_path: list[str] = []  # The launcher asks the compiler for it.

    @property
    def keeps_object(self) -> bool:
        """Whether a copy of the output can stand in for the next run, in a new build folder."""
        return self.command.mode == OBJECT and not self.command.has_side_outputs

    @property
    def label(self) -> str:
        """What tells its ticket from those of other builds, and names its source."""
        return f"{self.folder.path}/{os.path.basename(self.command.sources[0])}"

    def is_done(self, disk: DiskSnapshot) -> bool:
        """Tell whether the output is there, and running the step again would give the same."""
        remembered = self.memo.recall(disk)
        if not remembered:
            return False
        return StepResult(**remembered.result).size_and_mtime == disk.signature(self.output)[:2]

    def remember(self, inputs: Inputs, depfile: bytes, tags: Sequence[str]) -> None:
        """Record that the output, as it is now, was made from these inputs."""
        result = StepResult(
            output=self.output,
            size_and_mtime=fingerprint.signature(self.output)[:2],
            depfile=depfile,
            search_path=self.search_path,
            tags=list(tags),
        )
        self.memo.remember(inputs, **vars(result))
