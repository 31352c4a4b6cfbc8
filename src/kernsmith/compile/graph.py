"""Compiles and links of kernsmith's own. Their memos say which must run, and ninja schedules those."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from kernsmith.compile.history import History
from kernsmith.compile.launcher.command import CompilerCommand
from kernsmith.compile.launcher.protocol import PARTIAL
from kernsmith.compile.launcher.step import Step
from kernsmith.compile.launcher_setup import Launcher
from kernsmith.core.fingerprint import DiskSnapshot
from kernsmith.core.runtime import process, storage
from kernsmith.core.runtime.process import Command
from kernsmith.toolchain.tools import ninja

_LONGEST_LINE = 1 << 16  # Linux takes 128 KiB in one argument, and ninja passes a line as one.


@dataclass(frozen=True)
class Node:
    """One step of the graph."""

    target: str
    action: str  # What ninja prints for it.
    command: Command
    step: Step
    inputs: Sequence[str]  # The outputs of other nodes that it needs.


@dataclass
class Graph:
    """Steps that run in one folder."""

    launcher: Launcher
    cwd: Path
    nodes: dict[str, Node] = field(default_factory=dict)  # By output, each after its inputs.

    def add_compile(
        self, target: str, identity: str, command: Command, source: str, output: str
    ) -> None:
        """Add a compile, from its command up to the input and the outputs."""
        command = command["-c", source, "-MD", "-MF", f"{output}.d", "-o", output]
        self._add(target, f"compile {Path(source).name}", identity, command, ())

    def add_step(
        self,
        target: str,
        action: str,
        identity: str,
        command: Command,
        output: str,
        inputs: Sequence[str],
    ) -> None:
        """Add a step whose output gets its name only once it is whole, such as a link."""
        tool, *arguments = process.argv_of(command)
        if sum(map(len, arguments)) > _LONGEST_LINE:
            text = "\n".join(re.sub(r"([\\\s'\"])", r"\\\1", word) for word in arguments)
            self.launcher.environment.runner.do(storage.write, self.cwd / f"{output}.rsp", text)
            command = process.program(tool)[f"@{output}.rsp"]
        self._add(target, action, identity, command["-o", output + PARTIAL], inputs)

    def _add(
        self, target: str, action: str, identity: str, command: Command, inputs: Sequence[str]
    ) -> None:
        parsed = CompilerCommand(process.argv_of(command))
        step = Step(self.launcher.folder, identity, parsed, str(self.cwd))
        self.nodes[step.name] = Node(target, action, command, step, inputs)

    def outdated(self) -> dict[str, Node]:
        """Return the steps that must run: their inputs have changed, or are about to."""
        disk = DiskSnapshot()
        outdated: dict[str, Node] = {}
        for output, node in self.nodes.items():
            if any(name in outdated for name in node.inputs) or not node.step.is_done(disk):
                outdated[output] = node
        return outdated

    def launched(self, node: Node) -> Command:
        """Return a node's command with the launcher in front."""
        return self.launcher.command(node.step.identity, node.target)[node.step.command.argv]

    def write(self, path: Path, outdated: dict[str, Node]) -> None:
        """Write the ninja file, and remove the `outdated` outputs, so that ninja makes them."""
        runner = self.launcher.environment.runner
        edges = []
        for output, node in self.nodes.items():
            runner.show_planned(f"make {output}", node.command)
            description = f"{node.target}: {node.action}"
            edges.append(ninja.Edge(description, self.launched(node), output, node.inputs))
        for node in outdated.values():
            runner.do(Path(node.step.output).unlink, missing_ok=True)
        history = History(self.launcher.path)
        edges.sort(key=lambda edge: -history.seconds(edge.output))  # ninja keeps this order.
        runner.do(ninja.write, path, edges)
