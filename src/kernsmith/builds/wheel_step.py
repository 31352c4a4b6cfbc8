"""`Build.wheel`: one project's wheel, as a step among others."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kernsmith.builds.context import BuildContext
from kernsmith.builds.plan import Plan
from kernsmith.builds.toolbox import Toolbox
from kernsmith.builds.wheels import job, third_party
from kernsmith.builds.wheels.options import (
    UNSAFE_FOR_BACKENDS,
    CMakeOptions,
    ThirdPartyOptions,
    WheelOptions,
)
from kernsmith.builds.wheels.spec import WheelSpec
from kernsmith.core.errors import require_known
from kernsmith.core.runtime import storage
from kernsmith.core.settings import resolving
from kernsmith.core.settings.values import absolute
from kernsmith.sources import naming
from kernsmith.sources.base import Source
from kernsmith.sources.folder import FolderSource
from kernsmith.sources.repository import GitSource
from kernsmith.toolchain.tools.uv import Uv

_KEYWORDS = (
    *("cmake_args", "config_setting", "setup_args", "patch", "rocm"),
    *("local_version", "manylinux", "check", "store"),
)


@dataclass(frozen=True, kw_only=True)
class WheelRequest:
    """The arguments of `Build.wheel`, and what the build has fetched."""

    source: str | Path | Source
    defines: Mapping[str, str]
    undeclared_imports: Sequence[str]
    as_is: bool
    keywords: Mapping[str, Any]
    fetched: Sequence[Source]


@dataclass(frozen=True)
class MadeWheel:
    """A published wheel, with what installing it takes. After a dry run or a check it isn't there."""

    path: Path
    plan: Plan
    url: str  # Its source's, as pip records it.


def build_wheel(whole: BuildContext, toolbox: Toolbox, request: WheelRequest) -> MadeWheel:
    """Build, check and publish a project's wheel, unless the last one is still right."""
    require_known("wheel() has no keyword", request.keywords, _KEYWORDS)
    kind = WheelOptions if request.as_is else ThirdPartyOptions
    options = resolving.derive(whole.options, kind, request.keywords)
    named = request.source.name if isinstance(request.source, Source) else str(request.source)
    folder_name = f"wheel-{storage.digest(naming.project_key(named, Path.cwd()))}"
    context = whole.part(folder_name, options, UNSAFE_FOR_BACKENDS)
    if toolbox.arch_policy and options is whole.options:
        plan = toolbox.gpu_plan
    else:
        plan = job.plan(context, options, toolbox.arch_policy or third_party.default_archs())
    source = _source(context, options, plan, request)
    if isinstance(source, FolderSource) and isinstance(options, CMakeOptions) and not source.url:
        context.runner.note_setting("source", source.folder, options.origins["source"])
    spec = WheelSpec(
        defines=request.defines,
        undeclared_imports=request.undeclared_imports,
        is_third_party=not request.as_is,
        checks_only=options.check,
    )
    with context.runner.reporting_apart():
        plan = job.run(context, options, plan, source, spec)
        made = [Path(artifact.path) for artifact in context.report.artifacts]
    path = made[0] if made else context.output_dir / f"{source.name}.whl"
    return MadeWheel(path, plan, source.direct_url)


def _source(
    context: BuildContext, options: WheelOptions, plan: Plan, request: WheelRequest
) -> Source:
    named = request.source
    if isinstance(named, Source):
        return named
    if isinstance(named, Path):
        folder = absolute(named, Path.cwd())
        is_unfetched = options.dry_run and request.fetched and not folder.exists()
        if folder.is_dir() or is_unfetched:
            clones = [source for source in request.fetched if isinstance(source, GitSource)]
            url = next(filter(None, (clone.url_of(folder) for clone in clones)), "")
            return FolderSource(folder, job.own_files(context), options.offline, url=url)
        named = str(folder)
    if isinstance(options, ThirdPartyOptions):
        return third_party.source_named(context, options, plan, named, Path.cwd())
    version = plan.target_python.full_version
    return naming.parse(named, Path.cwd(), Uv.of(options), version, job.own_files(context))
