"""Check and publish a declared target, with the checks that its kind adds."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

from kernsmith.artifacts.binaries import binary
from kernsmith.artifacts.publish.publisher import Publisher
from kernsmith.artifacts.verify.checks import Check, Expectations
from kernsmith.builds.targets.commands import TargetCommands, built_file
from kernsmith.builds.targets.target import TORCH_EXTENSION, TORCH_LIBRARY
from kernsmith.builds.workarounds import header_packages
from kernsmith.core.errors import CheckError
from kernsmith.toolchain.environment import BuildEnvironment
from kernsmith.toolchain.python import interpreter


def publish(publisher: Publisher, commands: TargetCommands, check: Check | None) -> None:
    """Publish a target that has been built, if it passes the usual checks and the caller's."""
    environment = publisher.environment
    target = commands.target
    tools = commands.toolchain
    codes = tools.codes if "cuda" in target.languages else []
    if "cuda" in target.languages and not codes:
        environment.runner.warn(
            f"{tools.kind}'s device code is undocumented, so its arch is unchecked"
        )
    provided = [*commands.provided, *environment.options.provided]
    expected = Expectations(codes, bool(codes), target.exports, provided)
    # These come first, so that the checks find them where the loader will.
    for library in _supplied_libraries(commands):
        publisher.publish_copy(library, str(Path(target.output).with_name(library.name)))
    kind_check = target.kind, partial(_check_kind, environment, commands)
    publisher.publish_library(commands.built, expected, target.output, check, kind_check)


def _supplied_libraries(commands: TargetCommands) -> list[Path]:
    """Return those of the workaround's libraries that the target loads."""
    if not any(package.libraries for package in commands.supplied):
        return []
    return header_packages.needed_by(binary.read(commands.built).elf.needed, commands.supplied)


def _check_kind(
    environment: BuildEnvironment, commands: TargetCommands, built: Path
) -> Sequence[str]:
    target = commands.target
    if target.kind == TORCH_EXTENSION and not binary.read(built).is_module:
        raise CheckError(
            f"{built.name} doesn't export PyInit_{target.name}",
            f'Give it a PYBIND11_MODULE(TORCH_EXTENSION_NAME, m), or write kind = "{TORCH_LIBRARY}".',
            cause="It is no Python module. With only TORCH_LIBRARY, it is for torch.ops.load_library.",
        )
    if target.kind != TORCH_LIBRARY or not environment.python or commands.provided:
        return []
    folders = list(target.library_dirs)
    folders += [built_file(commands.work, other).parent for other in commands.dependencies]
    folders += [path.parent for path in target.library_files]
    folders += [package.lib for package in commands.supplied]
    listing = built.with_name("ops.txt")
    load = interpreter.script(environment.python.executable, "load_library.py")[built, listing]
    environment.runner.run(
        f"Load {built.name}", load.with_env(**commands.toolchain.loader_env(folders))
    )
    ops = listing.read_text().split()
    if not ops:
        raise CheckError(f"{built.name} registers no op", "Define its ops with TORCH_LIBRARY.")
    environment.runner.say(f"{built.name} registers {', '.join(ops)}.")
    return [f"op {name}" for name in ops]
