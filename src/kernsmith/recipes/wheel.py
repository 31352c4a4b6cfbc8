"""A wheel of any GPU project: a folder, an sdist, a git URL or a requirement."""

from kernsmith.builds.build import Build
from kernsmith.builds.installer import finishing, summary
from kernsmith.builds.installer.preparing import Preparation
from kernsmith.builds.installer.wanted import Wanted, WantedSource
from kernsmith.builds.wheels import foreign
from kernsmith.builds.wheels.builder import WheelSpec
from kernsmith.core.errors import SettingError, origin
from kernsmith.recipes.options import AnyWheelOptions
from kernsmith.toolchain.python import interpreter


def run(build: Build, options: AnyWheelOptions) -> None:
    """Build a wheel of any GPU project. This runs the project's code."""
    plan = foreign.plan(build, options)
    if options.has_many:
        _build_many(build, options)
        return
    if not options.source:
        fix = "Name a folder, an sdist, git+URL@ref or a requirement."
        raise SettingError("no project is named", fix)
    with origin(options.sources["source"]):
        source = foreign.source_named(
            build, options, plan, options.source, options.base_of("source")
        )
    foreign.run(build, options, plan, source, WheelSpec(is_foreign=True, checks_only=options.check))


def _build_many(build: Build, options: AnyWheelOptions) -> None:
    """Build each project that is named, and those in the files that have no wheel that will do."""
    python = interpreter.find(build.runner, options)
    wanted = Wanted(python.full_version)
    wanted.read_all(options.requirement, options.constraint)
    for text in filter(None, [options.source, *options.more_sources]):
        wanted.sources.append(WantedSource(text, options.base_of("source")))
    for source in wanted.sources:
        source.is_editable = False
    prepared = Preparation(
        build, options, python, wanted, installs=False, checks_only=options.check
    )
    try:
        prepared.run()
    finally:
        summary.describe(build.report, prepared)
    summary.require_all_ready(prepared, "")
    if options.check:
        build.runner.outcome = "checked"
    elif options.install and not options.dry_run:
        finishing.install(build, python, prepared)
        finishing.check_loads(build, python, prepared)
