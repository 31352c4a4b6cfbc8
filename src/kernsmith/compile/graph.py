"""Compiles and links of kernsmith's own. Their records say which are due; ninja schedules those."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from kernsmith.compile.history import History
from kernsmith.compile.launching import Launcher
from kernsmith.launcher.inputs import Disk
from kernsmith.launcher.step import PARTIAL, Step
from kernsmith.runtime import process, storage
from kernsmith.runtime.process import Command
from kernsmith.tools import ninja

_LONGEST_LINE = 1 << 16  # Linux takes 128 KiB in one argument, and ninja passes a line as one.


@dataclass(frozen=True)
class Node:
    target: str
    action: str
    identity: str
    command: Command
    step: Step
    inputs: Sequence[str]


@dataclass
class Graph:
    launcher: Launcher
    cwd: Path
    nodes: dict[str, Node] = field(default_factory=dict)  # By output, each after its inputs.

    def compile(
        self, target: str, identity: str, command: Command, source: str, output: str
    ) -> None:
        command = command["-c", source, "-MD", "-MF", f"{output}.d", "-o", output]
        self._add(target, f"compile {Path(source).name}", identity, command, ())

    def make(
        self,
        target: str,
        action: str,
        identity: str,
        command: Command,
        output: str,
        inputs: Sequence[str],
    ) -> None:
        """For an output that others may read as soon as it has its name."""
        tool, *arguments = process.describe(command)[0]
        if sum(map(len, arguments)) > _LONGEST_LINE:
            text = "\n".join(re.sub(r"([\\\s'\"])", r"\\\1", word) for word in arguments)
            self.launcher.environment.runner.do(storage.write, self.cwd / f"{output}.rsp", text)
            command = process.program(tool)[f"@{output}.rsp"]
        self._add(target, action, identity, command["-o", output + PARTIAL], inputs)

    def _add(
        self, target: str, action: str, identity: str, command: Command, inputs: Sequence[str]
    ) -> None:
        argv = process.describe(command)[0]
        step = Step(str(self.launcher.folder), identity, argv, str(self.cwd))
        self.nodes[step.name] = Node(target, action, identity, command, step, inputs)

    def due(self) -> dict[str, Node]:
        disk, due = Disk(), {}
        for output, node in self.nodes.items():
            if any(each in due for each in node.inputs) or not node.step.is_done(disk):
                due[output] = node
        return due

    def write(self, path: Path, due: dict[str, Node]) -> None:
        """Write the ninja file, and remove what is `due`, so that ninja makes it."""
        runner, edges = self.launcher.environment.runner, []
        for output, node in self.nodes.items():
            runner.foresee(f"make {output}", node.command)
            command = self.launcher.command(node.identity, node.target)[node.step.argv]
            edges.append(ninja.Edge(f"{node.target}: {node.action}", command, output, node.inputs))
        for node in due.values():
            runner.do(Path(node.step.output).unlink, missing_ok=True)
        history = History(self.launcher)
        edges.sort(key=lambda edge: -history.seconds(edge.output))  # ninja keeps this order.
        runner.do(ninja.write, path, edges)
