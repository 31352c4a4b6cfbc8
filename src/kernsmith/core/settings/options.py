"""Declare each option once, as a field of a frozen dataclass, and those that every build has."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Literal, NamedTuple, TypeVar

from kernsmith.core.arch import NamedVersion, Version
from kernsmith.core.errors import SettingError
from kernsmith.core.settings.values import boolean, count, names, one_of, program

if TYPE_CHECKING:
    from kernsmith.core.settings.indexes import Indexes

T = TypeVar("T")


class SettingSource(NamedTuple):
    """Where a setting came from, such as a flag or a variable."""

    kind: Literal["flag", "variable", "config", "detected", "default"]
    label: str

    def __str__(self) -> str:
        return self.label


DEFAULT = SettingSource("default", "default")


def detected(how: str = "") -> SettingSource:
    """Return the source of a setting that kernsmith worked out by itself."""
    return SettingSource("detected", f"detected: {how}" if how else "detected")


def variable(name: str) -> SettingSource:
    """Return the source of a setting that an environment variable gave."""
    return SettingSource("variable", f"${name}")


def agreed(
    said: Mapping[SettingSource, T], show: Callable[[T], str]
) -> tuple[T, SettingSource] | None:
    """Return the first of several settings of one thing, which must agree but for their PTX."""
    if not said:
        return None
    first_source, first_value = next(iter(said.items()))
    for source, value in said.items():
        if show(value).replace("+PTX", "") != show(first_value).replace("+PTX", ""):
            raise SettingError(
                f"{first_source} says {show(first_value)}, but {source} says {show(value)}",
                "Keep one of them, or make them agree.",
            )
    return first_value, first_source


@dataclass(frozen=True)
class Option:
    """One option's declaration, from which its flag, its variables, its key and its docs come."""

    help: str
    metavar: str  # Empty for an on/off switch.
    parse: Callable[[str], Any] | None  # None until `declared` has told it from the type.
    env: tuple[str, ...] = ()
    repeats: bool = False  # Several flags, or a TOML list, add up.
    is_list: bool = False  # Each flag is parsed by itself, and the value is a tuple of those.
    short: str = ""  # Such as -r.
    in_config: bool = True
    env_negated: bool = False
    positional: bool = False
    may_be_empty: bool = False
    env_unset: tuple[str, ...] = ()  # The values with which a variable leaves the choice to us.


def option(
    metavar: str,
    help: str,
    parse: Callable[[str], Any] | None = None,
    default: Any = None,
    *,
    env: str | Sequence[str] = (),
    **more: Any,
) -> Any:
    """Declare a field of an options class as a flag that takes a value.

    `parse` turns the flag's text into the value, and is otherwise told from the field's type.
    `env` names the variables that set it where the flag isn't given, the strongest first.
    """
    variables = (env,) if isinstance(env, str) else tuple(env)
    return field(
        default=default, metadata={"option": Option(help, metavar, parse, variables, **more)}
    )


def switch(help: str, *, default: bool | None = False, **more: Any) -> Any:
    """Declare a field of an options class as an on/off flag."""
    return option("", help, boolean, default, **more)


def no_flag(default: Any) -> Any:
    """Declare a field of an options class that no flag, variable or key sets."""
    return field(default_factory=lambda: default, metadata={"option": None})


# Each command defines a dozen of these classes, with some forty fields each. Generating methods
# that nothing calls would be a twentieth of a build with no change.
@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Options:
    """The options of every build. Each field that a frozen dataclass adds to them is a flag."""

    # Set for a build that is also a `kernsmith` command. Under nox it then has this name, works on
    # the tree where nox was started, and is for the user's Python, not the session's.
    command_name: ClassVar[str] = ""
    unsafe_characters: ClassVar[str] = ""  # Its tools can't take these in the work folder's path.

    root: Path = option(
        "DIR",
        "The tree to work in (default: the project that holds this folder)",
        Path,
        in_config=False,
    )
    output_dir: Path | None = option("DIR", "Where artifacts go", Path)
    work_dir: Path | None = option(
        "DIR", "Where work folders go", Path, env=("KERNSMITH_WORK_DIR",)
    )
    arch: str | None = option(
        "LIST",
        "GPU targets, in any spelling",
        str,
        env=("TORCH_CUDA_ARCH_LIST", "CUDAARCHS"),
        repeats=True,
    )
    cuda_home: Path | None = option(
        "DIR", "The CUDA toolkit to use", Path, env=("CUDA_HOME", "CUDA_PATH")
    )
    cuda_version: Version | None = option(
        "X.Y",
        "The CUDA version required: found, else downloaded",
        Version.parse,
        env=("CUDA_VERSION",),
    )
    python: str | Path | None = option(
        "PATH",
        "The Python that will import the result: a path, a virtualenv or a version",
        program,
        env=("VIRTUAL_ENV",),
    )
    torch: Version | None = option(
        "X.Y", "Build against this torch from PyPI, not the target Python's", NamedVersion.parse
    )
    jobs: int | None = option(
        "N",
        "Compilers at once (default: what cores and memory allow)",
        count,
        env=("MAX_JOBS", "PARALLEL_LEVEL", "CMAKE_BUILD_PARALLEL_LEVEL"),
        env_unset=("0",),
    )
    nvcc_threads: int | None = option(
        "N",
        "Cores set aside for each nvcc (default: 1, and any that are idle)",
        count,
        env=("NVCC_THREADS", "FLASHINFER_NVCC_THREADS"),
        env_unset=("0",),
    )
    cache: str = option(
        "KIND",
        "Compiler cache: auto, ccache, sccache or none",
        one_of("auto", "ccache", "sccache", "none"),
        "auto",
        env=("KERNSMITH_CACHE",),
    )
    headers: str = option(
        "KIND",
        "lean: compile only those of torch's headers that a file uses. full: all of them",
        one_of("lean", "full"),
        "lean",
        env=("KERNSMITH_HEADERS",),
    )
    workarounds: bool = switch("Work around known kinds of breakage, and say so", default=True)
    compress: bool = switch("Compress GPU code harder; needs CUDA 12.8 or later, and driver 550")
    provided: tuple[str, ...] = option(
        "NAMES", "Symbols, libraries and modules that the host supplies", names, (), repeats=True
    )
    offline: bool = switch("Download nothing", env=("KERNSMITH_OFFLINE",))
    verbose: bool = switch("Show the tools' output on a terminal too")
    dry_run: bool = switch("Print the settings and commands; change nothing", in_config=False)
    report: Path | None = option("FILE", "Write a JSON report, after a failure too", Path)

    origins: Mapping[str, SettingSource] = no_flag({})  # Where each option's value came from.
    pyproject: Mapping[str, Any] = no_flag({})  # The table [tool.kernsmith].
    started_in: Path = no_flag(Path())
    indexes: "Indexes | None" = no_flag(None)  # In place of those that the settings name.
    # The target is the environment that the result is for, as it will be, with every dependency.
    target_is_complete: bool = no_flag(default=False)

    def usual_work_folder(self) -> Path | None:
        """Return the work folder without --work-dir. None is one under .kernsmith/ in the root."""
        return None

    def output_folder(self, work: Path) -> Path:
        """Return where the results go, given the work folder."""
        return self.output_dir or self.root / "build"

    def from_flag(self, name: str) -> bool:
        """Tell whether an option was given on the command line."""
        return self.origins[name].kind == "flag"

    def is_given(self, name: str) -> bool:
        """Tell whether an option was given at all."""
        return self.origins[name].kind != "default"


def dashed(name: str) -> str:
    """Spell an option's name as its flag and its key do."""
    return name.replace("_", "-")
