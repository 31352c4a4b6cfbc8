"""Check and publish a declared target, with the checks that its kind adds."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

from kernsmith.artifacts.binaries import binary
from kernsmith.artifacts.publish.publisher import Publisher
from kernsmith.artifacts.verify.checks import Promise
from kernsmith.builds.targets.commands import TargetCommands, built_file
from kernsmith.core.errors import CheckError
from kernsmith.core.settings.targets import TORCH_EXTENSION, TORCH_LIBRARY
from kernsmith.toolchain.environment import BuildEnvironment
from kernsmith.toolchain.python import interpreter


def publish(publisher: Publisher, commands: TargetCommands) -> None:
    """Publish a target that has been built."""
    environment = publisher.environment
    target = commands.target
    tools = commands.toolchain
    codes = tools.codes if "cuda" in target.languages else []
    if "cuda" in target.languages and not codes:
        environment.runner.warn(
            f"{tools.kind}'s device code is undocumented, so its arch is unchecked"
        )
    provided = [*commands.provided, *environment.options.provided]
    promise = Promise(codes, bool(codes), target.exports, provided)
    check = partial(_check_kind, environment, commands)
    publisher.publish_library(commands.built, promise, target.output, check, check_key=target.kind)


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
