"""`Build.publish` and `Build.copy`: put a file that a command has made in the output folder."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from kernsmith.artifacts.binaries import binary, contents
from kernsmith.artifacts.publish import publisher as publishing
from kernsmith.artifacts.verify.checks import Check, CheckResult, Expectations
from kernsmith.builds.context import BuildContext
from kernsmith.builds.toolbox import Toolbox
from kernsmith.core.errors import CheckError, SettingError


@dataclass(frozen=True, kw_only=True)
class PublishRequest:
    """The arguments of `Build.publish`."""

    files: Sequence[Path]  # One library or program, or wheels that are installed together.
    name: str
    exports: Sequence[str]
    provided: Sequence[str]
    codes: Sequence[str] | None
    check: Check | None
    local_version: str | bool
    manylinux: bool


def publish(context: BuildContext, toolbox: Toolbox, request: PublishRequest) -> Path:
    """Check and publish the files, and return the first one's place. A dry run does neither."""
    built = request.files[0]
    name = request.name
    if name and len(request.files) > 1 and not name.endswith("/"):
        problem = f"name={name!r} can't name {len(request.files)} wheels"
        raise SettingError(problem, 'Drop it, or name a subfolder, as in name="cu130/".')
    # A file that another tool has compiled must hold the archs that were asked for, too.
    asks_for_archs = context.options.arch and built.is_file()
    if asks_for_archs and contents.codes(contents.inspect(built)):
        toolbox.with_device_compiler()
    publisher = toolbox.publisher()
    codes = request.codes
    if codes is None:
        codes = publisher.environment.toolchain.codes if toolbox.expects_archs else []
    expected = Expectations(
        codes=codes,
        needs_code=bool(request.codes),
        exports=request.exports,
        provided=[*request.provided, *context.options.provided],
    )
    if context.options.dry_run:
        place = publishing.place_for(context.output_dir, built, name)
        context.runner.say(f"Would check {built.name}, and publish it as {place}.")
        return place
    if built.suffix != ".whl":
        return publisher.publish_library(built, expected, name, request.check)
    from kernsmith.artifacts.publish import metadata  # Only a wheel pays for this.

    label = request.local_version or ""
    if label is True:
        label = metadata.local_version(toolbox.with_device_compiler())
    return publisher.publish_wheels(
        request.files,
        expected,
        metadata.Amendments(label),
        name=name,
        check=request.check,
        manylinux=request.manylinux,
    )


def copy(context: BuildContext, file: Path, name: str) -> Path:
    """Publish a file that is no binary, and return its place."""
    place = publishing.place_for(context.output_dir, file, name)
    if context.options.dry_run:
        context.runner.say(f"Would copy {file} to {place}.")
        return place
    if not file.is_file():
        raise CheckError(f"{file} is no file", "Name one file that exists.")
    with file.open("rb") as opened:
        if binary.is_binary(opened.read(8)) or file.suffix == ".whl":
            raise SettingError(f"{file} can be checked", "Pass it to build.publish.")
    context.report.note_artifact(context.ledger.publish(file, place, CheckResult(), is_ours=False))
    return place
