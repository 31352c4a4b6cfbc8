"""A wheel of any GPU project: a folder, an sdist, a git URL or a requirement."""

from pathlib import Path

from kernsmith.builds.build import Build
from kernsmith.builds.context import BuildContext
from kernsmith.builds.installer import finishing, summary
from kernsmith.builds.installer.preparing import Preparation
from kernsmith.builds.installer.wanted import Wanted, WantedSource
from kernsmith.builds.wheels import foreign, job
from kernsmith.builds.wheels.builder import WheelSpec
from kernsmith.core.errors import SettingError, origin
from kernsmith.recipes.options import AnyWheelOptions
from kernsmith.toolchain.python import interpreter


def wheel(build: Build[AnyWheelOptions]) -> None:
    """Build a wheel of any GPU project. This runs the project's code."""
    options = build.options
    context = build.context
    plan = job.plan(context, options, foreign.default_archs())
    if options.has_many:
        _build_many(context, options)
        return
    if not options.source:
        fix = "Name a folder, an sdist, git+URL@ref or a requirement."
        raise SettingError("no project is named", fix)
    with origin(options.origins["source"]):
        source = foreign.source_named(
            context, options, plan, options.source, options.base_of("source")
        )
    spec = WheelSpec(is_foreign=True, checks_only=options.check)
    plan = job.run(context, options, plan, source, spec)
    if options.install and not options.check:
        wheels = [Path(artifact.path) for artifact in build.report.artifacts]
        job.install(context, plan, dict.fromkeys(wheels, source.direct_url))


def _build_many(context: BuildContext, options: AnyWheelOptions) -> None:
    """Build each project that is named, and those in the files that have no wheel that will do."""
    python = interpreter.find(context.runner, options)
    wanted = Wanted(python.full_version)
    wanted.read_all(options.requirement, options.constraint)
    for text in filter(None, [options.source, *options.more_sources]):
        wanted.sources.append(WantedSource(text, options.base_of("source")))
    for source in wanted.sources:
        source.is_editable = False
    prepared = Preparation(
        context, options, python, wanted, installs=False, checks_only=options.check
    )
    try:
        prepared.run()
    finally:
        summary.describe(context.report, prepared)
    summary.require_all_ready(prepared, "")
    if options.check:
        context.runner.outcome = "checked"
    elif options.install and not options.dry_run:
        finishing.install(context, python, prepared)
        finishing.check_loads(context, python, prepared)
