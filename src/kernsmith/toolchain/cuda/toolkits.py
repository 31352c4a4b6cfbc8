"""Find CUDA toolkits, and choose one."""

import glob
import os
import platform
import re
import shutil
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from kernsmith.core import arch
from kernsmith.core.arch import Version
from kernsmith.core.errors import SettingError
from kernsmith.core.runtime import process, storage
from kernsmith.core.runtime.runner import Runner
from kernsmith.core.settings.options import Options, detected
from kernsmith.toolchain import downloads

DEFAULT_VERSION = Version(13, 0)
TARGET = "sbsa-linux" if platform.machine() == "aarch64" else "x86_64-linux"
# For a toolkit that isn't installed: from each version on, the newest gcc that it takes.
_NEWEST_GCC = {(11, 0): 11, (12, 0): 12, (12, 4): 13, (12, 8): 14, (13, 0): 15, (13, 4): 16}
_SEARCH = "/usr/local/cuda:/usr/local/cuda-*:/opt/cuda:/opt/cuda-*"


@dataclass(frozen=True)
class Toolkit:
    """A CUDA toolkit, installed or yet to be downloaded."""

    home: Path
    nvcc: Path  # May be a wrapper that lies outside `home`.
    version: Version
    release: str  # Such as 13.0.88. Empty until the toolkit is installed.
    available: frozenset[str]  # The arch names that it compiles for.

    @classmethod
    def to_install(cls, version: Version) -> "Toolkit":
        """Describe the toolkit that a download of this version will give."""
        home = downloads.folder() / f"cuda-{version}"
        return cls(home, home / "bin/nvcc", version, "", arch.available_in(version))

    def _holder(self, pattern: str, *folders: str) -> Path:
        candidates = [self.home / folder for folder in folders]
        return next((path for path in candidates if any(path.glob(pattern))), candidates[-1])

    @property
    def include(self) -> Path:
        # The last but one is Debian's: /usr/include, from /usr/lib/nvidia-cuda-toolkit.
        folders = (f"targets/{TARGET}/include", "include", "../../include", "include")
        return self._holder("cuda_runtime.h", *folders)

    @property
    def has_own_folder(self) -> bool:
        """Whether it can be copied. Debian's is spread over /usr."""
        return self.include.resolve() != Path("/usr/include")

    @property
    def lib(self) -> Path:
        return self._holder("libcudart*", f"targets/{TARGET}/lib", "lib64", "lib", "lib64")

    @property
    def cccl(self) -> Path:
        """The folder that holds cub/, thrust/ and cuda/."""
        return self.include / "cccl" if self.version.major >= 13 else self.include

    @property
    def newest_gcc(self) -> int | None:
        """The major version of the newest gcc that it takes."""
        header = self.include / "crt/host_config.h"
        if not header.exists():
            limits = [gcc for first, gcc in _NEWEST_GCC.items() if self.version >= first]
            return max(limits, default=None)
        text = header.read_text(errors="replace")
        limit = re.search(r"#if __GNUC__ > (\d+)\s+#error -- unsupported GNU", text)
        return int(limit[1]) if limit else None

    @property
    def label(self) -> str:
        """Its version, as exactly as that is known."""
        return self.release or str(self.version)

    def __str__(self) -> str:
        return f"CUDA {self.label} at {self.home}"


def probe(nvcc: Path) -> Toolkit | None:
    """Return the toolkit behind an nvcc, or None if that nvcc doesn't run."""
    if nvcc.resolve().name == "nvcc":  # Not through a link to ccache, which goes by its name.
        nvcc = nvcc.resolve()
    command = process.program(nvcc)
    banner = re.search(
        r"release (\d+\.\d+), V(\S+)", process.capture_once(command["--version"]).out
    )
    if not banner:
        return None
    home = nvcc.parent.parent
    if not nvcc.with_name("nvcc.profile").exists():  # A wrapper: ask where the real one lives.
        steps = process.capture_once(command["--dryrun", "-E", "-x", "cu", os.devnull]).err
        if here := re.search(r"^#\$ _HERE_=(.+)$", steps, re.M):
            home = Path(here[1]).resolve().parent
    version = Version.parse(banner[1])
    listed = re.findall(r"'sm_(\d+[af]?)'", process.capture_once(command["--help"]).out)
    return Toolkit(home, nvcc, version, banner[2], frozenset(listed) or arch.available_in(version))


def installed() -> Iterator[Toolkit]:
    """Yield PATH's toolkit, then those in the usual places, then those that kernsmith downloaded."""
    homes = [
        Path(home)
        for pattern in os.environ.get("KERNSMITH_CUDA_SEARCH", _SEARCH).split(os.pathsep)
        for home in sorted(glob.glob(pattern), reverse=True)
    ]
    cached = sorted(downloads.folder().glob("cuda-*"), reverse=True)
    homes += [home for home in cached if storage.is_complete(home)]
    seen = set()
    for nvcc in [shutil.which("nvcc"), *(home / "bin/nvcc" for home in homes)]:
        if nvcc and (toolkit := probe(Path(nvcc).absolute())) and toolkit.home not in seen:
            seen.add(toolkit.home)
            yield toolkit


def choose(
    runner: Runner,
    options: Options,
    torch_cuda: Version | None,
    oldest: Version,
    works: Callable[[Toolkit], bool],
) -> Toolkit:
    """Return the toolkit to build with, which may have yet to be downloaded.

    One older than `oldest` is chosen only if it is asked for, or `works` all the same.
    """
    toolkit = _named(runner, options) or _first_fit(options.cuda_version, torch_cuda, oldest, works)
    is_named = options.cuda_home and options.cuda_home.resolve() == toolkit.home
    runner.note_setting(
        "cuda_home", toolkit.home, options.origins["cuda_home"] if is_named else detected()
    )
    if options.cuda_version != toolkit.version:
        runner.note_setting("cuda_version", toolkit.version, detected())
    return toolkit


def _named(runner: Runner, options: Options) -> Toolkit | None:
    """Return the toolkit that --cuda-home or its variable names, if that is the one to use."""
    if not options.cuda_home:
        return None
    named = f"{options.cuda_home}, from {options.origins['cuda_home']},"
    toolkit = probe(options.cuda_home / "bin/nvcc")
    if not toolkit:
        runner.missing(f"{named} has no working bin/nvcc", "Correct it, or unset it.")
        return None
    is_flag = options.from_flag("cuda_home")
    beats_the_version = is_flag and not options.from_flag("cuda_version")
    if options.cuda_version in (None, toolkit.version) or beats_the_version:
        return toolkit
    clash = f"{named} is CUDA {toolkit.version}, "
    clash += f"but {options.origins['cuda_version']} asks for {options.cuda_version}"
    if is_flag:
        raise SettingError(clash, "Drop one of the two.")
    runner.warn(f"{clash}; using another toolkit")
    return None


def _first_fit(
    required: Version | None,
    torch_cuda: Version | None,
    oldest: Version,
    works: Callable[[Toolkit], bool],
) -> Toolkit:
    usual = torch_cuda or DEFAULT_VERSION
    usual = max(usual, oldest) if usual.major == oldest.major else usual
    for toolkit in installed():
        # What was downloaded for another project must not change this one's default.
        is_cached = toolkit.home.is_relative_to(downloads.folder().resolve())
        wanted = required or (usual if is_cached else toolkit.version)
        if toolkit.version == wanted and (required or wanted >= oldest or works(toolkit)):
            return toolkit
    return Toolkit.to_install(required or usual)
