"""`Build.library` and its kin record targets here, and `Build.make` builds them."""

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from kernsmith.artifacts.verify.checks import Check
from kernsmith.builds.context import BuildContext
from kernsmith.builds.targets import builder, declarations, recording
from kernsmith.builds.targets.options import TargetOptions
from kernsmith.builds.targets.target import KINDS, TargetDeclaration
from kernsmith.builds.workarounds import header_packages
from kernsmith.core.errors import SettingError, require_known
from kernsmith.core.runtime.process import Command
from kernsmith.core.settings import resolving
from kernsmith.toolchain.cuda.archs import ArchPolicy
from kernsmith.toolchain.tools import compile_commands


class RecordedTargets:
    """The targets of one build, whether its session or its pyproject.toml declares them."""

    def __init__(self, context: BuildContext) -> None:
        self._context = context
        self._declarations: dict[str, TargetDeclaration] = {}
        self._outputs: set[Path] = set()  # Of each target that `make` has known of.
        self.sources: set[Path] = set()  # Likewise.
        self._pending: set[str] = set()
        self._are_incomplete = False  # A dry run can't know them all, and so plans none.

    def record(
        self, kind: str, output: str, command: Command, sources: Any, keys: Mapping[str, Any]
    ) -> None:
        """Record a target of the session's."""
        name, declaration = recording.declare(kind, output, command, sources, keys)
        if (
            self._context.options.dry_run
            and self._context.report.steps
            and not declaration.table["sources"]
        ):
            self._context.runner.warn(
                f"a dry run can't show the compiles: it hasn't made {name}'s sources"
            )
            self._are_incomplete = True
            return
        if name in self._declarations:
            earlier = self._declarations[name].where
            problem = f"{declaration.where} and {earlier} are both named {name}"
            raise SettingError(problem, "Give one of them another output, or another name=.")
        self._add({name: declaration})

    def record_declared(self, kinds: Collection[str]) -> None:
        """Record the targets of pyproject.toml. Those of `kinds`, or all, are built by default."""
        require_known("there is no kind of target", kinds, KINDS)
        tables = self._context.options.pyproject.get("targets", {})
        self._add(declarations.from_pyproject(tables, kinds or KINDS))

    def _add(self, more: Mapping[str, TargetDeclaration]) -> None:
        self._declarations |= more
        self._pending |= more.keys()

    @property
    def are_pending(self) -> bool:
        """Whether some were recorded after the last `make`."""
        return bool(self._pending)

    def make(
        self, check: Check | None, policy: ArchPolicy | None, *, follows_other_steps: bool
    ) -> list[Path]:
        """Build the targets that are new since the last call, or all if none is, and return their files."""
        candidates = self._pending or set(self._declarations)
        self._pending = set()
        if self._are_incomplete:
            return []
        options = resolving.derive(self._context.options, TargetOptions, {})
        known = declarations.parse(self._declarations, options.root)
        self._outputs |= {self._context.output_dir / target.output for target in known.values()}
        self.sources |= {source for target in known.values() for source in target.sources}
        selection = builder.MakeRequest(
            known=known,
            candidates=candidates,
            arch_policy=policy,
            check=check,
            follows_other_steps=follows_other_steps,
        )
        return builder.build_targets(self._context.part("targets", options), options, selection)

    def warn_of_orphans(self) -> None:
        """Warn of each file in the output folder that an earlier run made, and nothing now does."""
        context = self._context
        if context.options.dry_run:
            return  # It publishes nothing, so a file that a step only copies would seem left over.
        if not context.options.command_name:
            return  # A session may publish other files in another block, or with other options.
        current = self._outputs | {Path(artifact.path) for artifact in context.report.artifacts}
        for path in sorted(set(map(Path, context.ledger.entries)) - current):
            is_supplied = path.name in header_packages.SONAMES
            is_database = path.name == compile_commands.FILE_NAME
            is_output = path.is_relative_to(context.output_dir) and path.exists()
            if is_output and not is_supplied and not is_database:
                context.runner.warn(
                    f"no target builds {path} any more. Delete it, or run `kernsmith clean`"
                )
