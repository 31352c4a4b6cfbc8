"""A precompiled torch/extension.h, which makes each later edit of a binding twice as quick.

No compile waits for it to be made. gcc takes it whenever it is there.
"""

import os
import re
import subprocess
from dataclasses import dataclass, field
from pathlib import Path

from kernsmith.compile.graph import Graph, Node
from kernsmith.launcher.inputs import Disk
from kernsmith.runtime import process, storage
from kernsmith.runtime.console import in_ci
from kernsmith.runtime.process import Command
from kernsmith.targets.flags import Flags, built_file

_STARTS_WITH_TORCH = re.compile(
    rb"(?:\s|//[^\n]*\n|/\*(?:[^*]|\*(?!/))*\*/)*#\s*include\s*<torch/extension\.h>"
)


@dataclass
class Precompiler:
    graph: Graph
    wanted: bool | None  # True: as part of the build. None: after it, in the background.
    headers: dict[str, Node] = field(default_factory=dict)  # By the object that each serves.
    outdated: list[Node] = field(default_factory=list)

    def serve(
        self, flags: Flags, identity: str, command: Command, source: Path, output: str
    ) -> Command:
        """The command for that source, which takes the header if it can."""
        if not source.is_file() or not _STARTS_WITH_TORCH.match(source.read_bytes()):
            return command
        folder = built_file(flags.work, flags.target).with_name("pch")
        header = flags.near(folder / "torch/extension.h")
        write = (folder / "torch/extension.h", "#include_next <torch/extension.h>\n")
        self.graph.launcher.environment.runner.do(storage.write, *write)
        make = command["-x", "c++-header", "-w", header]
        self.graph.make(
            flags.target.name, "precompile torch/extension.h", identity, make, f"{header}.gch", ()
        )
        self.headers[output] = self.graph.nodes[f"{header}.gch"]
        if self.wanted is None and not in_ci():
            self.graph.launcher.environment.runner.foresee(f"make {header}.gch", make)
        if not self.wanted:
            del self.graph.nodes[f"{header}.gch"]
        compiler, *arguments = process.describe(command)[0]
        return process.program(compiler)[f"-I{flags.near(folder)}", "-fpch-deps", arguments]

    def due(self) -> dict[str, Node]:
        """The graph's. gcc takes a stale header on trust, so any that these need is removed."""
        if self.wanted and self.headers:  # Or two compilers would write one file.
            self.graph.launcher.wait_for_background()
        due = self.graph.due()
        if needed := {node.step.output: node for name, node in self.headers.items() if name in due}:
            self.graph.launcher.wait_for_background()
            self.outdated = [node for node in needed.values() if not node.step.is_done(Disk())]
        for node in self.outdated:
            Path(node.step.output).unlink(missing_ok=True)
        return due

    def start_in_background(self) -> None:
        launcher, quiet = self.graph.launcher, subprocess.DEVNULL
        if not self.outdated or self.wanted is not None or in_ci():
            return
        launcher.environment.runner.say(
            "Precompiling torch/extension.h in the background; --no-pch turns that off."
        )
        node = self.outdated[0]
        with storage.locked(launcher.folder, lambda: None) as lock:
            command = launcher.command(node.identity, node.target)[node.step.argv].with_cwd(
                self.graph.cwd
            )
            started = process.start(
                command, stdout=quiet, stderr=quiet, pass_fds=[lock], start_new_session=True
            )
        os.setpriority(os.PRIO_PROCESS, started.pid, 19)
