"""The options that are particular to one ready-made build, with where it works and publishes."""

import shutil
from dataclasses import dataclass
from pathlib import Path

from kernsmith.builds.installer.options import UvOptions
from kernsmith.builds.targets.options import TargetOptions
from kernsmith.builds.wheels.options import CMakeOptions, PackageOptions, ThirdPartyOptions
from kernsmith.core.errors import SettingError
from kernsmith.core.runtime import storage
from kernsmith.core.settings.options import no_flag, option, switch
from kernsmith.core.settings.values import git_ref, location, names, words
from kernsmith.toolchain.cuda import nvcc

_FLASHINFER_REPO = "https://github.com/flashinfer-ai/flashinfer.git"
_FASTVIDEO_REPO = "https://github.com/hao-ai-lab/FastVideo.git"


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class InstallOptions(UvOptions):
    """The options of `kernsmith install`."""

    command_name = "install"

    source: tuple[str, ...] = option(
        "SOURCE",
        "A requirement, a folder, an sdist, a wheel or git+URL@ref",
        default=(),
        repeats=True,
        is_list=True,
        positional=True,
    )
    editable: tuple[str, ...] = option(
        "FOLDER",
        "A project to build in its own folder, and to install as editable",
        default=(),
        repeats=True,
        is_list=True,
        short="-e",
    )
    repair: bool = switch("Rebuild each installed package that won't load here", in_config=False)
    system: bool = switch("Install into the Python on PATH, and not a virtualenv", in_config=False)
    prefer_binary: bool = switch("Take an older wheel before a newer sdist", in_config=False)
    no_build_isolation: bool = switch("Let builds import the target's packages", in_config=False)
    local_version: bool = switch("Add CUDA and torch to the version, as in +cu130torch2.16")
    install: bool = no_flag(default=False)  # No wheel is installed until all are ready.
    check: bool = no_flag(default=False)

    def usual_work_folder(self) -> Path:
        """Return a folder for this target alone, whose lock keeps two commands from changing it."""
        target = self.python or shutil.which("python3")
        return storage.cached_work(self.root) / f"install-{storage.digest(target)}"

    def output_folder(self, work: Path) -> Path:
        """Keep the wheels in the work folder, unless another is named."""
        return self.output_dir or work / "wheels"


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class AnyWheelOptions(ThirdPartyOptions):
    """The options of `kernsmith wheel`."""

    command_name = "wheel"

    source: str | None = option(
        "SOURCE", "A folder, an sdist, git+URL@ref or a requirement", positional=True
    )
    more_sources: tuple[str, ...] = option(
        "SOURCE", "Another project", default=(), repeats=True, is_list=True, positional=True
    )

    @property
    def has_many(self) -> bool:
        """Whether more than one project may be asked for."""
        return bool(self.more_sources or self.requirement)

    def usual_work_folder(self) -> Path:
        """Return a folder for this project alone, outside every tree."""
        from kernsmith.builds.wheels import third_party

        name = third_party.work_folder_name(self.source or "", self.base_of("source"))
        return storage.cached_work(self.root) / ("wheels" if self.has_many else name)


class AllTargetsOptions(TargetOptions):
    """The options of `kernsmith build`."""

    command_name = "build"

    @property
    def has_own_layout(self) -> bool:
        """Whether the root is a project with targets of its own, and no EX engine."""
        return bool(self.pyproject.get("targets")) and not (self.root / "ex_engine").is_dir()

    def output_folder(self, work: Path) -> Path:
        """Return ex_engine/build/, or plain build/ for a project with its own layout."""
        usual = "build" if self.has_own_layout else "ex_engine/build"
        return self.output_dir or self.root / usual


class ExOptions(AllTargetsOptions):
    """The options of `kernsmith build-ex`."""

    command_name = "build_ex"


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class XllmOptions(AllTargetsOptions):
    """The options of `kernsmith xllm-kernels`."""

    command_name = "xllm_kernels"

    output_dir: Path | None = option("DIR", "Where artifacts go", Path, positional=True)

    def output_folder(self, work: Path) -> Path:
        """On CoreX, return the folder that xllm's server loads the module from."""
        if not self.output_dir and not self.has_own_layout and self.uses_corex:
            return self.root / "qwen3_6_scripts/prebuilt/corex-3.2.3-ivcore10"
        return super().output_folder(work)


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class FlashInferOptions(PackageOptions):
    """The options of `kernsmith flashinfer-wheel`."""

    command_name = "flashinfer_wheel"
    # Upstream writes paths into its ninja files unquoted.
    unsafe_characters = nvcc.UNSAFE + " :;&|()<>#*?[\\"

    arch: str | None = option(
        "LIST",
        "GPU targets, in any spelling",
        env=("FLASHINFER_CUDA_ARCH_LIST", "TORCH_CUDA_ARCH_LIST"),
        repeats=True,
    )
    ref: str | None = option("REF", "Branch, tag or commit", git_ref, env=("FLASHINFER_GIT_REF",))
    repo: str | Path = option(
        "URL", "Repository", location, _FLASHINFER_REPO, env=("FLASHINFER_GIT_REPO",)
    )
    source: Path | None = option(
        "DIR", "Build a copy of this tree or sdist instead of cloning", Path
    )
    ops: tuple[str, ...] = option("NAMES", "Ops, by name or pattern", names, ("*",), repeats=True)
    list_ops: bool = switch("List the ops, and build nothing", in_config=False)
    aot_args: tuple[str, ...] = option("ARGS", "Flags for flashinfer.aot", words, (), repeats=True)
    install: bool = switch(
        "Install into the target Python instead of keeping wheels",
        env=("BUILD_WHEEL",),
        env_negated=True,
    )

    def usual_work_folder(self) -> Path:
        """Return a folder in the user's cache, so that only the wheels land in the tree."""
        return storage.cached_work(self.root) / "flashinfer_wheel"

    def output_folder(self, work: Path) -> Path:
        """Return flashinfer-dist/, unless no wheel is to be kept."""
        keeps_wheels = not (self.install or self.list_ops or self.check)
        return self.output_dir or (
            self.root / "flashinfer-dist" if keeps_wheels else work / "checked"
        )


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class FastVideoOptions(CMakeOptions):
    """The options of `kernsmith fastvideo-kernel`."""

    command_name = "fastvideo_kernel"

    repo: str | Path = option("URL", "Repository", location, _FASTVIDEO_REPO)
    ref: str | None = option("REF", "Clone this branch, tag or commit", git_ref)
    install: bool = switch("Install the wheel into the target Python", default=True)
    wheel_dir: Path | None = option("DIR", "Upstream's name for --output-dir", Path)

    def output_folder(self, work: Path) -> Path:
        """Take --wheel-dir as --output-dir. Where both are set, a flag beats a key."""
        folders = {name: getattr(self, name) for name in ("wheel_dir", "output_dir")}
        named = {name: folder for name, folder in folders.items() if folder}
        strongest = {folder for name, folder in named.items() if self.from_flag(name)}
        chosen = strongest or set(named.values())
        if len(chosen) > 1:
            raise SettingError("--wheel-dir and --output-dir name two folders", "Keep one of them.")
        return chosen.pop() if chosen else super().output_folder(work)


class KernelsWheelOptions(CMakeOptions):
    """The options of `kernsmith kernels-wheel`."""

    command_name = "kernels_wheel"
