"""A third-party project: its source, its work folder and its default archs."""

from pathlib import Path

from kernsmith.builds.context import BuildContext
from kernsmith.builds.plan import Plan
from kernsmith.builds.wheels import job
from kernsmith.builds.wheels.options import ThirdPartyOptions
from kernsmith.core import arch
from kernsmith.core.runtime import storage
from kernsmith.sources import naming
from kernsmith.sources.base import Source
from kernsmith.sources.requirement import RequirementSource
from kernsmith.toolchain.cuda import archs
from kernsmith.toolchain.cuda.archs import ArchPolicy
from kernsmith.toolchain.tools.uv import Uv

NAME_FILE = "project.txt"  # In a work folder, for `kernsmith clean` to list it by.


def work_folder_name(text: str, base: Path) -> str:
    """Return the name of a work folder for this project alone."""
    return f"wheel-{storage.digest(naming.project_key(text, base))}"


def default_archs() -> ArchPolicy:
    """Return the policy of building for the visible GPUs, or else for a release's."""
    default = archs.visible_or_oldest if archs.visible() else archs.supported_of(arch.RELEASE)
    return ArchPolicy(default)


def source_named(
    context: BuildContext, options: ThirdPartyOptions, plan: Plan, text: str, base: Path
) -> Source:
    """Return the source that the text names or, for a requirement, that the table has for it."""
    version = plan.target_python.full_version
    uv = Uv.of(options)
    source = naming.parse(text, base, uv, version, job.own_files(context))
    other = options.project_table.config_for(source.name).source
    if other and isinstance(source, RequirementSource):
        context.runner.say(f"The table of projects has {other} as the source of {source.name}.")
        name = source.name
        source = naming.parse(other, options.root, uv, version, job.own_files(context))
        source.name = name
    context.runner.do(storage.write, context.work / NAME_FILE, source.name)
    return source
