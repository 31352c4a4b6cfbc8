"""The options of the builds that make wheels."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from kernsmith.artifacts.publish.store import local_folder
from kernsmith.artifacts.publish.store_files import StoreUrl, parse_place
from kernsmith.core.settings.options import Options, SettingSource, option, switch
from kernsmith.core.settings.projects import ProjectConfig, ProjectTable
from kernsmith.core.settings.values import config_setting, words
from kernsmith.toolchain.tools import cmake

# What some backend can't take in the work folder's path.
UNSAFE_FOR_BACKENDS = cmake.UNSAFE + " &|()<>#"


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class PackageOptions(Options):
    """The options of every build that makes wheels."""

    manylinux: bool = switch("Give the wheel the lowest manylinux tag that is true of it")
    install: bool = switch("Install the wheel into the target Python")
    check: bool = switch("Fetch, configure and preprocess, but compile nothing", in_config=False)

    def output_folder(self, work: Path) -> Path:
        """Return dist/, unless another is named."""
        return self.output_dir or self.root / "dist"


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class WheelOptions(PackageOptions):
    """The options of a build through a project's own backend."""

    rocm: bool = switch("Build for AMD GPUs with hipcc")
    cmake_args: tuple[str, ...] = option(
        "ARGS",
        "Arguments for CMake; they win over ours",
        words,
        (),
        env=("CMAKE_ARGS",),
        repeats=True,
    )
    config_setting: tuple[str, ...] = option(
        "KEY=VALUE",
        "A setting for the build backend",
        config_setting,
        (),
        repeats=True,
        is_list=True,
        short="-C",
    )
    setup_args: tuple[str, ...] = option("ARGS", "Arguments for setup.py", words, (), repeats=True)
    patch: tuple[Path, ...] = option(
        "FILE", "Apply this patch to our copy of the source", Path, (), repeats=True, is_list=True
    )
    local_version: bool = switch("Add CUDA and torch to the version, as in +cu130torch2.16")

    @property
    def project_table(self) -> ProjectTable:
        """What is known of each project."""
        return ProjectTable(self.pyproject.get("projects", {}), self.root)

    @property
    def own_config(self) -> ProjectConfig:
        """What the flags add to a project's settings in the table."""
        cmake_args: Sequence[str] = self.cmake_args
        if not self.from_flag("cmake_args"):
            cmake_args = cmake.without_condas(cmake_args)
        return ProjectConfig(
            patches=self.patch,
            cmake_args=tuple(cmake_args),
            config_settings=self.config_setting,
            setup_args=self.setup_args,
        )

    def stated_to_cmake(self, keys: Sequence[str]) -> dict[SettingSource, str]:
        """Return what the user's CMake arguments say of these variables."""
        defined = cmake.defines(self.cmake_args)
        kind, label = self.origins["cmake_args"]
        keys = [key for key in keys if defined.get(key, "").upper() not in ("", "OFF")]
        return {SettingSource(kind, f"-D{key} in {label}"): defined[key] for key in keys}


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class CMakeOptions(WheelOptions):
    """The options of a ready-made build of a CMake project."""

    unsafe_characters = cmake.UNSAFE

    source: Path | None = option("DIR", "The project to build", Path)


def _path_or_url(text: str) -> Path | str:
    return text if "://" in text or text == "-" else Path(text)


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class ThirdPartyOptions(WheelOptions):
    """The options of `wheel` and `install`, which build projects that kernsmith knows nothing of."""

    unsafe_characters = UNSAFE_FOR_BACKENDS

    requirement: tuple[Path | str, ...] = option(
        "FILE",
        "A requirements file, a pylock.toml or a pyproject.toml, or the URL of one",
        _path_or_url,
        (),
        repeats=True,
        is_list=True,
        short="-r",
    )
    constraint: tuple[Path | str, ...] = option(
        "FILE", "A constraints file", _path_or_url, (), repeats=True, is_list=True, short="-c"
    )
    store: Path | StoreUrl | str | None = option(
        "PLACE",
        "A folder or a URL where finished wheels are shared, or none (default: in the user's cache)",
        parse_place,
        env=("KERNSMITH_STORE",),
    )
    local_version: bool = switch(
        "Add CUDA and torch to the version, as in +cu130torch2.16", default=True
    )

    @property
    def store_place(self) -> Path | StoreUrl | None:
        """The store to use. Whoever turns the compiler cache off wants no local store either."""
        if isinstance(self.store, Path) or (isinstance(self.store, StoreUrl) and not self.offline):
            return self.store
        return None if "none" in (self.store, self.cache) else local_folder()

    def base_of(self, name: str) -> Path:
        """Return where a relative path starts, in an option that may hold paths or other text."""
        return self.root if self.origins[name].kind == "config" else self.started_in
