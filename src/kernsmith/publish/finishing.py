"""Make a wheel's name and metadata tell the truth about it."""

import re
import zipfile
from pathlib import Path

from kernsmith.binaries import contents, loader, wheelfile
from kernsmith.binaries.binary import Binary
from kernsmith.environment import Environment
from kernsmith.errors import CheckError
from kernsmith.python import requirements, virtualenv
from kernsmith.runtime import process, storage


def local_version(environment: Environment) -> str:
    """Such as cu130torch2.16."""
    tools, torch = environment.toolchain, environment.torch
    rocm = ".".join(re.findall(r"\d+", tools.version)[:2])
    gpu = f"cu{tools.cuda.major}{tools.cuda.minor}" if tools.cuda else f"rocm{rocm}"
    return gpu + (f"torch{torch.release}" if torch else "")


def finish(environment: Environment, local: str, manylinux: bool, built: Path) -> Path:
    """A wheel that calls torch's C++ interface is pinned to the torch that it was built against."""
    wheel, folder = wheelfile.read(built), environment.work / "finished" / built.name
    has_binaries = any(re.search(r"\.so(\.|$)", name) for name in wheel.files)
    inside = contents.inspect(built) if has_binaries else []
    torch = environment.torch or (environment.python and environment.python.torch)
    pin = torch.release if torch and any(each.elf.calls_torch for each in inside) else None
    is_undeclared = not pin and not any(map(requirements.is_torch, wheel.requires))
    more = ["torch"] * (is_undeclared and any(each.elf.links_torch for each in inside))
    more += ["setuptools"] * bool(pin and _imports_torchs_builder(built))
    version = wheel.version
    if local and local not in version:
        version += ("." if "+" in version else "+") + local
    if pin or more or version != wheel.version:
        built = wheelfile.amend(environment.runner, wheel, folder, version, pin, more)
    if manylinux and inside:
        has_dependencies = bool(wheel.requires or pin or more)
        built = _repair(environment, built, inside, folder / "repaired", has_dependencies)
    return built


def _imports_torchs_builder(wheel: Path) -> bool:
    """That imports setuptools, which not every torch requires."""
    with zipfile.ZipFile(wheel) as archive:
        sources = (name for name in archive.namelist() if name.endswith(".py"))
        return any(b"torch.utils.cpp_extension" in archive.read(name) for name in sources)


def _repair(
    environment: Environment,
    wheel: Path,
    inside: list[Binary],
    folder: Path,
    has_dependencies: bool,
) -> Path:
    """auditwheel bundles each library that neither a dependency nor the driver brings."""
    runner, offline = environment.runner, environment.options.offline
    venv = virtualenv.choose(environment.work / "auditwheel", None, None, offline)
    virtualenv.fill(runner, venv, None, ["auditwheel>=6.3", "patchelf"])
    needed = {name for each in inside for name in each.elf.needed}
    sites = environment.sites * has_dependencies
    patterns = ("*/lib/*.so*", "nvidia/*/lib/*.so*")
    brought = {path.name for site in sites for pattern in patterns for path in site.glob(pattern)}
    is_left_out = loader.matching(
        *loader.DRIVER, *environment.options.provided, "libc10*", "libtorch*"
    )
    excluded = sorted(name for name in needed if name in brought or is_left_out(name))
    toolkit = environment.toolchain.runtime(for_torch=False)[0][::2]
    env = venv.env() | wheelfile.steady_time() | environment.toolchain.loader_env(toolkit)
    repair = process.program(venv.python)["-m", "auditwheel", "repair", "--plat=auto"]
    command = repair["--only-plat", [f"--exclude={name}" for name in excluded]]
    command = command["--wheel-dir", storage.emptied(folder), wheel]
    runner.run("Give it a manylinux tag", command.with_env(**env))
    if not (repaired := next(folder.glob("*manylinux*.whl"), None)):
        raise CheckError(
            f"no manylinux tag is true of {wheel.name}",
            "Build on an older system, or drop --manylinux.",
        )
    return repaired
