"""A wheel of any GPU project: a folder, an sdist, a git URL or a requirement."""

from dataclasses import dataclass
from pathlib import Path

from kernsmith import arch
from kernsmith.errors import SettingError, origin
from kernsmith.lifecycle.build import Build
from kernsmith.lifecycle.recipe import recipe
from kernsmith.runtime import storage
from kernsmith.settings.options import option, switch
from kernsmith.sources import naming
from kernsmith.toolchain.cuda import archs
from kernsmith.toolchain.cuda.archs import ArchPolicy
from kernsmith.tools import cmake
from kernsmith.tools.uv import Uv
from kernsmith.wheels import job
from kernsmith.wheels.builder import WheelSpec
from kernsmith.wheels.options import WheelOptions


@dataclass(frozen=True)
class AnyWheelOptions(WheelOptions):
    """The options of `kernsmith wheel`."""

    source: str | None = option(
        "SOURCE", "A folder, an sdist, git+URL@ref or a requirement", positional=True
    )
    local_version: bool = switch(
        "Add CUDA and torch to the version, as in +cu130torch2.16", default=True
    )
    check: bool = switch("Fetch, configure and preprocess, but compile nothing", in_config=False)

    @property
    def base(self) -> Path:
        """Where a relative path in `source` starts."""
        return self.root if self.sources["source"].kind == "config" else self.started_in


def _work_folder(options: AnyWheelOptions) -> Path:
    """Return a folder for this project alone, outside every tree."""
    key = naming.project_key(options.source or "", options.base)
    return storage.cached_work(options.root) / f"wheel-{storage.digest(key)}"


@recipe(AnyWheelOptions, work_folder=_work_folder, unsafe=cmake.UNSAFE + " &|()<>#")
def wheel(build: Build, options: AnyWheelOptions) -> None:
    """Build a wheel of any GPU project. This runs the project's code."""
    default = archs.visible_or_oldest if archs.visible() else archs.supported_of(arch.RELEASE)
    plan = job.plan(build, options, lambda _: ArchPolicy(default))
    if not options.source:
        fix = "Name a folder, an sdist, git+URL@ref or a requirement."
        raise SettingError("no project is named", fix)
    version = plan.target_python.full_version
    with origin(options.sources["source"]):
        source = naming.parse(
            options.source, options.base, Uv.of(options), version, job.own_files(build)
        )
    job.run(build, options, plan, source, WheelSpec(is_foreign=True, checks_only=options.check))
