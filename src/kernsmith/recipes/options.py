"""The options that are particular to one built-in build."""

from dataclasses import dataclass
from pathlib import Path

from kernsmith.builds.targets.options import TargetOptions
from kernsmith.builds.wheels.options import CMakeOptions, ForeignOptions, PackageOptions
from kernsmith.core.settings.options import option, switch
from kernsmith.core.settings.values import git_ref, location, names, words

_FLASHINFER_REPO = "https://github.com/flashinfer-ai/flashinfer.git"
_FASTVIDEO_REPO = "https://github.com/hao-ai-lab/FastVideo.git"


@dataclass(frozen=True, eq=False, repr=False)
class InstallOptions(ForeignOptions):
    """The options of `kernsmith install`."""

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
    install: bool = False  # Not a flag here: no wheel is installed until all are ready.


@dataclass(frozen=True, eq=False, repr=False)
class AnyWheelOptions(ForeignOptions):
    """The options of `kernsmith wheel`."""

    source: str | None = option(
        "SOURCE", "A folder, an sdist, git+URL@ref or a requirement", positional=True
    )
    more_sources: tuple[str, ...] = option(
        "SOURCE", "Another project", default=(), repeats=True, is_list=True, positional=True
    )
    check: bool = switch("Fetch, configure and preprocess, but compile nothing", in_config=False)

    @property
    def has_many(self) -> bool:
        """Whether more than one project may be asked for."""
        return bool(self.more_sources or self.requirement)


@dataclass(frozen=True, eq=False, repr=False)
class XllmOptions(TargetOptions):
    """The options of `kernsmith xllm-kernels`."""

    output_dir: Path | None = option("DIR", "Where artifacts go", Path, positional=True)


@dataclass(frozen=True, eq=False, repr=False)
class FlashInferOptions(PackageOptions):
    """The options of `kernsmith flashinfer-wheel`."""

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


@dataclass(frozen=True, eq=False, repr=False)
class FastVideoOptions(CMakeOptions):
    """The options of `kernsmith fastvideo-kernel`."""

    repo: str | Path = option("URL", "Repository", location, _FASTVIDEO_REPO)
    ref: str | None = option("REF", "Clone this branch, tag or commit", git_ref)
    install: bool = switch("Install the wheel into the target Python", default=True)
