"""Find the installed packages that won't load, and how to build each again as it was built."""

from dataclasses import dataclass, field
from pathlib import Path

from kernsmith.artifacts.publish import record as records
from kernsmith.artifacts.publish.record import BuildRecord
from kernsmith.artifacts.verify.packages import PackageVerdict, Target
from kernsmith.builds.context import BuildContext
from kernsmith.builds.installer.wanted import WantedSource
from kernsmith.core.errors import KernsmithError
from kernsmith.core.runtime import machine, storage
from kernsmith.core.settings.indexes import local_path
from kernsmith.core.settings.projects import ProjectFacts, normal_name
from kernsmith.sources import naming
from kernsmith.toolchain.python import direct_url
from kernsmith.toolchain.python.interpreter import Python
from kernsmith.toolchain.tools.uv import Uv


@dataclass
class Repairs:
    """What is broken in one Python."""

    sources: list[WantedSource] = field(default_factory=list)
    hopeless: dict[str, str] = field(default_factory=dict)  # Why each can't be built again.


def find(context: BuildContext, python: Python) -> Repairs:
    """Judge every package, as `inspect --against` does."""
    repairs = Repairs()
    installed = direct_url.installed_packages(python.packages)
    for verdict in Target(python).judge_installed():
        name = normal_name(verdict.name)
        if not verdict.faults:
            continue
        if name not in installed:
            repairs.hopeless[name] = f"it lies outside {python.packages}"
            continue
        file = installed[name] / records.FILE_NAME
        record = BuildRecord.loads(file.read_bytes()) if file.is_file() else None
        source = _source_of(context, verdict, installed[name], record)
        if record and record.hidden_settings:
            repairs.hopeless[name] = (
                f"{source.reason}; and it was built with {record.hidden_settings[0]}, whose secret "
                f"isn't recorded. Run `kernsmith install {source.text}` with that setting"
            )
        elif problem := _why_unavailable(context, python, source):
            repairs.hopeless[name] = f"{source.reason}; and {problem}"
        else:
            repairs.sources.append(source)
    return repairs


def _source_of(
    context: BuildContext, verdict: PackageVerdict, info: Path, record: BuildRecord | None
) -> WantedSource:
    name = normal_name(verdict.name)
    version = verdict.version.partition("+")[0]
    url, is_editable = direct_url.read(info)
    if url.endswith(".whl") and record and record.source:
        url = record.source
    elif url.endswith(".whl") and not record:
        url = ""
    source = WantedSource(
        url or f"{name}=={version}",
        context.options.root,
        name,
        is_editable=is_editable,
        reason=verdict.faults[0][1].problem,
        version="" if is_editable else version,
    )
    if record:
        source.facts = _facts_of(record, context.work / "patches" / name)
        if not context.options.arch and not machine.gpus():
            source.arch = ";".join(record.archs)
    return source


def _facts_of(record: BuildRecord, folder: Path) -> ProjectFacts:
    patches = [folder / str(number) / Path(name).name for number, name in enumerate(record.patches)]
    for path, text in zip(patches, record.patches.values(), strict=True):
        storage.write(path, text)
    return ProjectFacts(
        env=record.env,
        requires=tuple(record.requires),
        patches=tuple(patches),
        cmake_args=tuple(record.cmake_args),
        config_settings=tuple(record.config_settings),
        setup_args=tuple(record.setup_args),
    )


def _why_unavailable(context: BuildContext, python: Python, wanted: WantedSource) -> str:
    """Say why its source can't be had, or return ""."""
    if wanted.text.endswith(".whl"):
        return f"it came as {wanted.text}, which doesn't say where its source is"
    if wanted.text.startswith("file:") and not local_path(wanted.text).exists():
        return f"its source, {local_path(wanted.text)}, is gone"
    if "://" in wanted.text or context.options.dry_run:
        return ""
    try:
        source = naming.parse(wanted.text, wanted.base, Uv.of(context.options), python.full_version)
        source.identity(context.runner, context.work)
    except KernsmithError as error:
        return error.message
    return ""
