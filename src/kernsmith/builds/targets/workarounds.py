"""The header packages that declared targets have missed, for as long as they would miss them again."""

from collections.abc import Sequence
from pathlib import Path

from kernsmith.builds.targets.target import Target
from kernsmith.builds.workarounds.base import AttemptSetup, Failure, Workaround
from kernsmith.builds.workarounds.compile_errors import SuppliedHeaders
from kernsmith.builds.workarounds.header_packages import SuppliedPackage
from kernsmith.compile.graph import Graph
from kernsmith.compile.launcher.logs import for_diagnosis
from kernsmith.core.compilers import compiler_variables
from kernsmith.core.fingerprint import Inputs, Memo
from kernsmith.core.runtime import storage
from kernsmith.toolchain.environment import BuildEnvironment
from kernsmith.toolchain.tools.uv import Uv


class TargetWorkarounds:
    """The workarounds of one graph.

    Each is remembered with the inputs of the compiles that called for it. So it ends when they are
    edited or the header is installed, and an edit to another file costs no failed attempt.
    """

    def __init__(self, environment: BuildEnvironment, targets: Sequence[Target]) -> None:
        self._environment = environment
        self._memos = {
            target.name: Memo(
                environment.work / "supplies" / storage.digest(target.name),
                target,
                environment.identity,
                compiler_variables(),
            )
            for target in targets
        }
        self._causes: dict[str, Inputs] = {}  # By the target's name.
        self._failed_outputs: dict[str, set[str]] = {}
        self.in_force: list[Workaround] = []
        for name, memo in self._memos.items():
            if remembered := memo.recall():
                self._causes[name] = remembered.inputs
                self.in_force += [
                    SuppliedHeaders(package, name) for package in remembered.result["packages"]
                ]

    def _of(self, target: str) -> list[SuppliedHeaders]:
        supplied = (each for each in self.in_force if isinstance(each, SuppliedHeaders))
        return [each for each in supplied if each.target == target]

    def packages(self) -> dict[str, list[SuppliedPackage]]:
        """Download the packages that are in force, and return them by the target's name."""
        packages = {}
        for name in self._memos:
            setup = AttemptSetup(self._environment.runner, Uv.of(self._environment.options))
            for workaround in self._of(name):
                workaround.apply(setup)
            packages[name] = setup.supplied
        return packages

    def failures_in(self, graph: Graph) -> list[Failure]:
        """Return the failed compiles that call for a package, one for each."""
        failures = {}
        for output, node in graph.nodes.items():
            if Path(node.step.log).exists() and not Path(node.step.output).exists():
                failure = Failure(error=for_diagnosis(node.step.log), target=node.target)
                for workaround in SuppliedHeaders.matches(failure):
                    if workaround not in failures:
                        failures[workaround] = failure
                        self._failed_outputs.setdefault(node.target, set()).add(output)
        return list(failures.values())

    def remember(self, graph: Graph) -> None:
        """Keep the new workarounds of each target whose failed compiles have since gone through."""
        for name, outputs in self._failed_outputs.items():
            causes = self._causes.get(name, Inputs())
            results = [graph.nodes[output].step.memo.recall() for output in outputs]
            for remembered in filter(None, results):
                causes.update(remembered.inputs)
            if all(results):
                self._memos[name].remember(
                    causes, packages=[each.package for each in self._of(name)]
                )
