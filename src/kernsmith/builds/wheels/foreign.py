"""Build anybody's project, from the text that names it: from the store if it is there."""

from pathlib import Path

from kernsmith.builds.build import Build
from kernsmith.builds.plan import Plan
from kernsmith.builds.wheels import job
from kernsmith.builds.wheels.builder import ProjectBuilder, WheelSpec
from kernsmith.builds.wheels.options import ForeignOptions
from kernsmith.builds.wheels.stored import StoredWheel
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


def plan(build: Build, options: ForeignOptions) -> Plan:
    """Choose the tools, for the visible GPUs or else for a release's."""
    default = archs.visible_or_oldest if archs.visible() else archs.supported_of(arch.RELEASE)
    return job.plan(build, options, lambda _: ArchPolicy(default))


def source_named(
    build: Build, options: ForeignOptions, plan: Plan, text: str, base: Path
) -> Source:
    """Return the source that the text names or, for a requirement, that the table has for it."""
    version = plan.target_python.full_version
    uv = Uv.of(options)
    source = naming.parse(text, base, uv, version, job.own_files(build))
    other = options.project_table.facts(source.name).source
    if other and isinstance(source, RequirementSource):
        build.runner.say(f"The table of projects has {other} as the source of {source.name}.")
        name = source.name
        source = naming.parse(other, options.root, uv, version, job.own_files(build))
        source.name = name
    build.runner.do(storage.write, build.work / NAME_FILE, source.name)
    return source


def run(build: Build, options: ForeignOptions, plan: Plan, source: Source, spec: WheelSpec) -> None:
    """Check the project, if that is all that is asked for. Otherwise get its wheel."""
    if spec.checks_only:
        ProjectBuilder(source, plan, options, spec).build()
        if not options.dry_run:
            build.runner.outcome = "checked"
        return
    stored = StoredWheel(build, options, plan, source, spec) if options.chosen_store else None
    job.run(build, options, plan, source, spec, stored)
