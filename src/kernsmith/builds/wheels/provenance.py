"""Check where a wheel's GPU code came from. A backend exits 0 for a CPU build and a download too."""

import glob
import re
import zipfile
from collections.abc import Callable, Collection, Sequence
from pathlib import Path

from kernsmith.artifacts.binaries.binary import Binary
from kernsmith.builds.wheels.project import Project
from kernsmith.builds.wheels.spec import BuiltWheel
from kernsmith.compile.launcher.command import CompilerCommand
from kernsmith.compile.launcher.protocol import JournalEntry
from kernsmith.core.errors import CheckError
from kernsmith.core.runtime.diagnose import CommandError
from kernsmith.core.runtime.runner import Runner
from kernsmith.core.settings.projects import ProjectConfig

_SWITCH = re.compile("CUDA|GPU|FORCE|EXT|ACCELERATOR|BUILD_OPS")
_NO_SWITCH = re.compile(
    "HOME|PATH|ARCH|FLAGS|VERSION|SKIP|DISABLE|NO_|VISIBLE|ROOT|DIR|^FORCE_CUDA$"
)


class NoGpuCode(CheckError):
    """A project that has GPU sources, and a wheel without their code."""


def compiled_gpu_code(journal: Sequence[JournalEntry]) -> bool:
    """Tell whether any command of a build has compiled a CUDA or HIP source."""
    return any(
        CompilerCommand(entry.argv).is_cuda or (entry.sources and entry.argv[0].endswith("hipcc"))
        for entry in journal
    )


def how_to_turn_on(project: Project) -> str:
    """Name the switches in a project's build files that may turn its GPU build on."""
    read = re.findall(r"""(?:getenv\(|environ(?:\.get\(|\[))\s*["'](\w+)""", project.script)
    flags = sorted(set(re.findall(r"""["'](--[\w-]*(?:cuda|gpu)[\w-]*)["']""", project.script)))
    lists = [*project.folder.glob("CMakeLists.txt"), *project.folder.glob("*/CMakeLists.txt")]
    cmake_text = "\n".join(path.read_text(errors="replace") for path in lists)
    options = re.findall(r"(?i)option\(\s*(\w*(?:CUDA|GPU)\w*)[^)]*\bOFF\s*\)", cmake_text)
    variables = sorted(
        {name for name in read if _SWITCH.search(name) and not _NO_SWITCH.search(name)}
    )

    table = f"[tool.kernsmith.projects.{project.name}]"
    advice = []
    if variables:
        advice.append(
            f"Its setup.py reads {', '.join(variables)}: set the right one in the environment, "
            f'or under {table} as env = {{ {variables[0]} = "1" }}.'
        )
    if flags:
        advice.append(f"Its setup.py takes {', '.join(flags)}: pass --setup-args={flags[0]}.")
    if options:
        advice.append(f"CMake has {', '.join(options[:5])}: pass --cmake-args=-D{options[0]}=ON.")
    general = f'Set what turns its GPU build on, under {table} as env = {{ NAME = "1" }}.'
    return " ".join(advice) or general


def no_gpu_code(what: str, project: Project, journal: Sequence[JournalEntry]) -> NoGpuCode:
    """Return the error, with the cause that the journal shows."""
    if compiled_gpu_code(journal):
        return NoGpuCode(
            f"{what} holds no GPU code",
            "Add what it built to the wheel: with CMake, by install(TARGETS ...).",
            cause="The build compiled CUDA sources, but the backend didn't pack the result.",
        )
    cause = "The project's build left its GPU sources out, and built for the CPU or pure Python."
    return NoGpuCode(f"{what} holds no GPU code", how_to_turn_on(project), cause=cause)


def check_swallowed(
    built: BuiltWheel, libraries: Sequence[Binary], warn: Callable[[str], None]
) -> None:
    """Raise the error that the backend has shrugged off, if that has cost the GPU code. Else warn."""
    error = built.swallowed
    if not error:
        return
    has_gpu_code = any(library.codes or library.has_unread_device_code for library in libraries)
    if not has_gpu_code and should_have_gpu_code(built.project, built.project_config):
        raise error
    first_line = error.details.partition("\n")[0]
    warn(f"{error.message}: {first_line}")


def blamed_on_swallowed(built: BuiltWheel, error: CommandError) -> CommandError:
    """Return the error that the backend has shrugged off, if an import now fails for lack of a module."""
    lacks_module = re.search("No module named|cannot import name", error.details)
    return built.swallowed if built.swallowed and lacks_module else error


def require_compiled_here(
    wheel: Path,
    libraries: Sequence[Binary],
    journal: Sequence[JournalEntry],
    project: Project,
    original: Path,
    provided: Collection[str],
) -> None:
    """Refuse GPU code that the backend has downloaded, or has taken from the `original` tree."""
    compiled_any = compiled_gpu_code(journal)
    made = {Path(entry.output).name.partition(".")[0] for entry in journal}
    for library in libraries:
        name = Path(library.name).name
        if not (library.codes or library.has_unread_device_code) or name in provided:
            continue
        is_linked_here = name.partition(".")[0] in made
        if not compiled_any or (not is_linked_here and _lies_in(original, wheel, library.name)):
            raise CheckError(
                f"the GPU code of {library.name} was not compiled in this build",
                "Remove it from the tree, or pass --provided with its name. "
                f"Or: {how_to_turn_on(project)}",
                cause="The project downloaded it, or found it in its tree, "
                "or ran a compiler of its own.",
            )


def _lies_in(tree: Path, wheel: Path, member: str) -> bool:
    with zipfile.ZipFile(wheel) as archive:
        content = archive.read(member)
    namesakes = filter(Path.is_file, tree.rglob(glob.escape(Path(member).name)))
    return any(path.read_bytes() == content for path in namesakes)


def native_code_warning(wheel: Path, journal: Sequence[JournalEntry]) -> str:
    """Return a warning if any file was compiled for this very processor, and otherwise ""."""
    for entry in journal:
        if any(re.search(r"-m(arch|cpu)=native", word) for word in entry.argv):
            name = entry.subject
            risk = f"{wheel.name} may crash on another processor"
            return f"{name} is compiled with -march=native, so {risk}"
    return ""


def should_have_gpu_code(project: Project, project_config: ProjectConfig) -> bool:
    """Tell whether a wheel without GPU code is a fault: unless the table knows, by the sources."""
    if project_config.gpu_code is not None:
        return project_config.gpu_code
    return any(project.folder.rglob("*.cu")) or any(project.folder.rglob("*.hip"))


def compiles_at_run_time(
    project: Project, project_config: ProjectConfig, packed: Sequence[str]
) -> bool:
    """Tell whether a pure wheel is meant to be so, though its source has GPU files."""
    if project_config.gpu_code is not None or not should_have_gpu_code(project, project_config):
        return False
    builds_extensions = re.search(r"Extension|nvcc|cmake", project.script, re.I)
    is_packed = any(name.endswith((".cu", ".hip")) for name in packed)
    return is_packed or not (builds_extensions or project.uses_scikit_build)


def note_run_time_compiles(runner: Runner, project: Project) -> None:
    """Say what such a package will need."""
    runner.say(
        f"Note: the build of {project.name} compiles none of its GPU sources. "
        "If it does that at run time, start your program with `kernsmith run --`, which lends it a toolkit."
    )


def pure_python(project: Project) -> CheckError:
    """Return the error for a project that rightly has nothing to compile."""
    problem = f"{project.name} is pure Python, so its wheel holds no GPU code"
    return CheckError(problem, "Install it with pip, or with `kernsmith install`.")
