"""What a recipe asks of one wheel's build, and what it gets back."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from kernsmith.builds.plan import Plan
from kernsmith.builds.wheels.options import WheelOptions
from kernsmith.builds.wheels.project import Project
from kernsmith.builds.workarounds.header_packages import SuppliedPackage
from kernsmith.compile.tracing import Trace
from kernsmith.core.runtime.diagnose import CommandError
from kernsmith.core.settings.projects import ProjectConfig
from kernsmith.sources.base import WorkingCopy
from kernsmith.toolchain.environment import BuildEnvironment


@dataclass
class Discovered:
    """What a project's backend has revealed, and its standard files didn't say."""

    wants_torch: bool = False
    metadata: bytes = b""
    extra_requirements: list[str] | None = None
    # Those of `WorkingCopy.sparse` that it reads.
    large_files: list[str] = field(default_factory=list)


@dataclass(frozen=True, kw_only=True)
class WheelSpec:
    """How a caller wants one project built, beyond what the user's options say."""

    defines: Mapping[str, str] = field(default_factory=dict)  # For CMake.
    undeclared_imports: Sequence[str] = ()  # The wheel is made to require those that it imports.
    # It is someone else's project: our archs replace those that it hard-codes, and it is always copied.
    is_third_party: bool = False
    checks_only: bool = False  # Everything but the compiles, and no wheel.
    is_editable: bool = False  # By PEP 660, in the user's own folder.
    may_be_pure: bool = False  # It is wanted even if it has nothing to compile.
    project_config: ProjectConfig | None = None  # In place of the table's and the flags'.
    # Beside those, from uv's settings.
    extra_config: ProjectConfig = field(default_factory=ProjectConfig)
    lends_packages: bool = False  # It may import the target's, as under --no-build-isolation.
    describes_only: bool = False  # It ends once the backend has given the metadata.
    discovered: Discovered | None = None  # Filled in, so that a later call needn't ask again.

    def own_config(self, options: WheelOptions) -> ProjectConfig:
        """Return the project's settings that hold whatever the table says."""
        return self.project_config or options.own_config.over(self.extra_config)


@dataclass(frozen=True)
class BuiltWheel:
    """A wheel as its backend has left it, with how it was built."""

    path: Path | None  # None after a check.
    project: Project
    project_config: ProjectConfig
    plan: Plan
    environment: BuildEnvironment
    supplied: Sequence[SuppliedPackage]  # The packages that a workaround has given it.
    copy: WorkingCopy
    trace: Trace | None  # An editable project has none, since its wheel is never reused.
    edited: Mapping[bytes, bytes]  # The former content of each file that a workaround has changed.
    # The error of a compile or a link that failed, though the backend went on.
    swallowed: CommandError | None = None
