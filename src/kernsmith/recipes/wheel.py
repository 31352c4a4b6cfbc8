"""A wheel of any GPU project: a folder, an sdist, a git URL or a requirement."""

from pathlib import Path

from kernsmith.builds.build import Build
from kernsmith.builds.context import BuildContext
from kernsmith.builds.installer import installing
from kernsmith.builds.installer.request import InstallRequest, line_for
from kernsmith.builds.wheels import job, third_party
from kernsmith.builds.wheels.spec import WheelSpec
from kernsmith.core.errors import SettingError, origin
from kernsmith.recipes.options import AnyWheelOptions
from kernsmith.sources import naming
from kernsmith.toolchain.python import interpreter, requirements
from kernsmith.toolchain.python.installing import check_installable


def wheel(build: Build[AnyWheelOptions]) -> None:
    """Build a wheel of any GPU project. This runs the project's code."""
    options = build.options
    context = build.context
    plan = job.plan(context, options, third_party.default_archs())
    if options.has_many:
        _build_many(context, options)
        return
    if not options.source:
        fix = f"Name {naming.FORMS}."
        raise SettingError("no project is named", fix)
    with origin(options.origins["source"]):
        source = third_party.source_named(
            context, options, plan, options.source, options.base_of("source")
        )
    spec = WheelSpec(is_third_party=True, checks_only=options.check)
    plan = job.run(context, options, plan, source, spec)
    if options.install and not options.check:
        wheels = [Path(artifact.path) for artifact in build.report.artifacts]
        job.install(context, plan, dict.fromkeys(wheels, source.direct_url))


def _build_many(context: BuildContext, options: AnyWheelOptions) -> None:
    """Build each project that is named, and those in the files that have no wheel that will do."""
    python = interpreter.find(context.runner, options)
    base = options.base_of("source")
    texts = [text for text in (options.source, *options.more_sources) if text]
    paths = [naming.existing_path(text, base) for text in texts]
    lines = [line_for(str(path or text), base) for path, text in zip(paths, texts, strict=True)]
    names = [requirements.name_of(line) for line in lines if "://" not in line]
    request = InstallRequest(options, python, lines)
    installing.build_wheels(context, request, names)
    if options.check:
        context.runner.outcome = "checked"
    elif options.install:
        check_installable(context.runner, python)
        installing.install(context, request, built=names)
