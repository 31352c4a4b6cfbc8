"""Give a wheel a manylinux tag, with auditwheel."""

from pathlib import Path

from kernsmith.artifacts.binaries import binary, contents, loader, wheelfile
from kernsmith.artifacts.publish.metadata import steady_time
from kernsmith.core.errors import CheckError
from kernsmith.core.runtime import process, storage
from kernsmith.toolchain.environment import BuildEnvironment
from kernsmith.toolchain.python.virtualenv import Venv, VenvContents, activated
from kernsmith.toolchain.tools.uv import Uv


def repair(environment: BuildEnvironment, wheel: Path) -> tuple[Path, set[str]]:
    """Bundle each library that neither a dependency nor the driver brings.

    Return the repaired wheel, and the paths of all that auditwheel may have bundled.
    """
    folder = storage.emptied(environment.work / "repaired" / wheel.name)
    names = list(contents.unpack_binaries(wheel, folder / "unpacked"))
    if not names:
        return wheel, set()
    tools = environment.toolchain
    toolkit_folders = [path for path in tools.runtime(for_torch=False)[0] if path.name != "stubs"]
    search = loader.Loader([*toolkit_folders, *loader.library_path()])
    needed = set()
    for name in names:
        elf = binary.read(folder / "unpacked" / name).elf
        needed.update(elf.needed)
        search.open(elf)

    runner = environment.runner
    venv = Venv.choose(environment.work / "auditwheel", Uv.of(environment.options), None)
    venv.fill(runner, VenvContents(["auditwheel>=6.3", "patchelf"]))
    excluded = [f"--exclude={name}" for name in _left_out(environment, wheel, needed)]
    command = process.program(venv.python)["-m", "auditwheel", "repair", "--plat=auto"]
    command = command["--only-plat", excluded, "--wheel-dir", folder, wheel]
    env = activated([venv.path / "bin"]) | steady_time() | tools.loader_env(toolkit_folders)
    runner.run("Give it a manylinux tag", command.with_env(**env))
    repaired = next(folder.glob("*manylinux*.whl"), None)
    if not repaired:
        fix = "Build on an older system, or drop --manylinux."
        raise CheckError(f"no manylinux tag is true of {wheel.name}", fix)
    return repaired, search.consulted


def _left_out(environment: BuildEnvironment, wheel: Path, needed: set[str]) -> list[str]:
    """Return those of the `needed` libraries that the user's machine will have."""
    patterns = [*loader.DRIVER, *environment.options.provided, "libc10*", "libtorch*"]
    if wheelfile.read(wheel).metadata.requires:
        for site in (*environment.sites, *environment.library_sites):
            brought = [*site.glob("*/lib/*.so*"), *site.glob("nvidia/*/lib/*.so*")]
            patterns += [path.name for path in brought]
    return sorted(filter(loader.matching(*patterns), needed))
