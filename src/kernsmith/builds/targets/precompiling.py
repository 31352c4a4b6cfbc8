"""A precompiled torch/extension.h, which makes each later edit of a binding twice as quick.

No compile waits for it to be made. gcc takes it whenever it is there.
"""

import os
import re
import subprocess
from dataclasses import dataclass, field
from pathlib import Path

from kernsmith.builds.targets.commands import TargetCommands
from kernsmith.compile.graph import Graph, Node
from kernsmith.compile.launcher.protocol import LEAN
from kernsmith.core.fingerprint import DiskSnapshot
from kernsmith.core.runtime import process, storage
from kernsmith.core.runtime.console import in_ci
from kernsmith.core.runtime.process import Command

_STARTS_WITH_TORCH = re.compile(
    rb"(?:\s|//[^\n]*\n|/\*(?:[^*]|\*(?!/))*\*/)*#\s*include\s*<torch/extension\.h>"
)


@dataclass
class Precompiler:
    """Adds a precompiled header to the sources of a graph that start with torch/extension.h."""

    graph: Graph
    wanted: bool | None  # True: as part of the build. None: after it, in the background.
    headers: dict[str, Node] = field(default_factory=dict)  # By the object that each serves.
    stale: list[Node] = field(default_factory=list)

    def with_header(
        self, commands: TargetCommands, identity: str, command: Command, source: Path, output: str
    ) -> Command:
        """Return the command for a source, changed to take the precompiled header if it can."""
        if not source.is_file() or not _STARTS_WITH_TORCH.match(source.read_bytes()):
            return command
        runner = self.graph.launcher.environment.runner
        folder = commands.built.with_name("pch")
        runner.do(
            storage.write, folder / "torch/extension.h", "#include_next <torch/extension.h>\n"
        )
        header = commands.spell(folder / "torch/extension.h")
        precompiled = f"{header}.gch"
        make = command["-x", "c++-header", "-w", header]
        action = "precompile torch/extension.h"
        self.graph.add_step(commands.target.name, action, identity, make, precompiled, ())
        self.headers[output] = self.graph.nodes[precompiled]
        if self.wanted is None and not in_ci():
            runner.show_planned(f"make {precompiled}", make)
        if not self.wanted:
            del self.graph.nodes[precompiled]
        compiler, *arguments = process.argv_of(command)
        return process.program(compiler)[f"-I{commands.spell(folder)}", "-fpch-deps", arguments]

    def outdated(self) -> dict[str, Node]:
        """Return the graph's outdated steps, and remove any stale header: gcc would trust it."""
        if self.wanted and self.headers:  # Or two compilers would write one file.
            self.graph.launcher.wait_for_background()
        outdated = self.graph.outdated()
        needed = {node.step.output: node for name, node in self.headers.items() if name in outdated}
        if needed:
            self.graph.launcher.wait_for_background()
            self.stale = [node for node in needed.values() if not node.step.is_done(DiskSnapshot())]
        for node in self.stale:
            Path(node.step.output).unlink(missing_ok=True)
        return outdated

    def start_in_background(self) -> None:
        """Start making a header that the build went without, at the lowest priority."""
        launcher = self.graph.launcher
        if not self.stale or self.wanted is not None or in_ci():
            return
        if any(entry.output in self.headers and LEAN in entry.tags for entry in launcher.journal()):
            return  # Lean headers are quicker still.
        launcher.environment.runner.say(
            "Precompiling torch/extension.h in the background; --no-pch turns that off."
        )
        with storage.locked(launcher.path, lambda: None) as lock:
            started = process.start(
                self.graph.launched(self.stale[0]).with_cwd(self.graph.cwd),
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                pass_fds=[lock],
                start_new_session=True,
            )
        os.setpriority(os.PRIO_PROCESS, started.pid, 19)
